"""Parsing the command line, and turning errors into a message and an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._base.text import printable
from nandbg._cli import (
    daemon,
    doctor,
    export,
    keys,
    prune,
    query,
    repl,
    replay,
    report,
    repro,
    rm,
    run,
    runs,
    why,
)

_COMMANDS = (
    *(run, why, replay, query, repl, runs, report, repro, export),
    *(rm, prune, daemon, keys, doctor),
)
_EPILOG = """\
environment:
  NANDBG_DIR         the store, where runs are kept (default: ./.nandbg)
  NANDBG_PROBE       auto, native or python (default: auto)
  NANDBG_ON_HARM     report or raise (default: report)
  NANDBG_STATISTICS  deferred treats CPU tensors as it would a GPU's (default: auto)
  NANDBG_COMPILED    keep, or eager to switch torch.compile off and record each op
  NANDBG_BUDGET      the size that a run's file stays within (default: 1GB)
  NANDBG_CAPTURE     the largest failing step that is saved or opened, or off (default: 2GB)
  NANDBG_ADDRESS     tcp://HOST:PORT of a daemon on another machine
  NANDBG_KEY         the client's key for that daemon (default: keys/client.key in the store)
  NANDBG_JOB         launches that give the same job are one run
  NANDBG_DEBUG       1 logs every error that the tracer swallows
  CXX, CXXFLAGS      build the native probe, which is kept under XDG_CACHE_HOME
  PAGER              shows the prompt's long answers (default: less)
  NO_COLOR           turns colour off

exit status: 0 answered, whatever the verdict; 1 error; 2 usage. `run` exits as its program does,
or under --fail-on-harm with 3 on harm, and with 1 instead of 0 if the verdict is unknown.
Under --fail-on-warning it exits with 4 if the run was ruined without a NaN.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):  # a trace may hold text that the terminal cannot
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `nandbg query ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return platform.INTERRUPTED_STATUS
    except (NandbgError, OSError) as error:
        file = getattr(error, "filename", None)
        message = f"{file}: {reason_of(error)}" if file else reason_of(error)
        print(f"error: {printable(message)}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="nandbg",
        description="Find where a PyTorch run's NaN came from.\n\n"
        "  nandbg run train.py\n  nandbg why",
        epilog=_EPILOG,
        formatter_class=style,
    )
    parser.add_argument("--version", action="version", version=f"nandbg {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=summary[:1].lower() + summary.partition("\n")[0][1:].rstrip("."),
            description=summary,
            epilog=_EPILOG,
            formatter_class=style,
            allow_abbrev=False,
        )
        command.set_defaults(command=module.main, parser=command)
        module.add_arguments(command)
    return parser
