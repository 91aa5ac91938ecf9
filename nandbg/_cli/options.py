"""Options that several subcommands take."""

from argparse import ArgumentParser, Namespace

from nandbg._output import FORMATS
from nandbg._runs import OpenRun, find_run
from nandbg._store import Store


def add_address(parser: ArgumentParser) -> None:
    parser.add_argument("--address", metavar="tcp://HOST:PORT", help="overrides NANDBG_ADDRESS")


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("--run", metavar="NAME_OR_FILE", help="default: the latest run")
    parser.add_argument("--trial", metavar="ID", help="only this Tune trial of the run")
    add_address(parser)


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="table", help="default: table")


def store_of(options: Namespace) -> Store:
    return Store.at().through(options.address)


def open_run(options: Namespace) -> OpenRun:
    return OpenRun(find_run(store_of(options), options.run), options.trial)
