"""Options that several subcommands take."""

from argparse import ArgumentParser, Namespace

from nandbg._output import FORMATS
from nandbg._runs import OpenRun, find_run
from nandbg._store import Store


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("--run", metavar="NAME_OR_FILE", help="default: the latest run")


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="table", help="default: table")


def open_run(options: Namespace) -> OpenRun:
    return OpenRun(find_run(Store.at(), options.run))
