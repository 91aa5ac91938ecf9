"""Ask questions at a prompt.

With piped input, it answers each line and exits.
"""

from argparse import ArgumentParser, Namespace

from nandbg._cli.options import add_format, add_run, open_run
from nandbg._store import Store


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    add_format(parser)


def main(options: Namespace) -> int:
    from nandbg.repl._prompt import run_prompt
    from nandbg.repl._session import Session

    if options.run:  # a mistyped name is an error here, not at every query
        with open_run(options) as source:
            source.sql("SELECT 1")
    return run_prompt(Session(Store.at(), options.run, options.format))
