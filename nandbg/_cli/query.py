"""Answer one sentence or one SQL statement.

nandbg query "first op producing NaN in backward at step 16"
nandbg query "SELECT step, loss FROM steps"
nandbg query help
"""

from argparse import ArgumentParser, Namespace

from nandbg._cli.options import add_format, add_run, store_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("text", nargs="+", metavar="TEXT")
    add_run(parser)
    add_format(parser)


def main(options: Namespace) -> int:
    from nandbg.repl._session import Session

    session = Session(store_of(options), options.run, options.format, options.trial)
    session.execute(" ".join(options.text))
    return 0
