"""Write a script that makes the origin's NaN or Inf again.

The script holds the op's operands, and needs only torch.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nandbg._cli.options import add_run, open_run
from nandbg._errors import NandbgError, reason_of
from nandbg._output import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE.py", default="repro.py", help="default: repro.py"
    )
    parser.add_argument("--force", action="store_true", help="overwrite the file if it exists")
    add_run(parser)


def main(options: Namespace) -> int:
    from nandbg._diagnosis.repro import reproducer

    with open_run(options) as source:
        script, remark = reproducer(source)
    try:
        with Path(options.output).open("w" if options.force else "x", encoding="utf-8") as file:
            file.write(script)
    except FileExistsError:
        raise NandbgError(f"{options.output} exists. Pass --force to overwrite it.") from None
    except OSError as error:
        raise NandbgError(f"cannot write {options.output}: {reason_of(error)}.") from None
    print(printable(f"wrote {options.output}. {remark}".strip()), file=sys.stderr)
    return 0
