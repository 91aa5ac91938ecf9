"""Run a Python program as `python` would, traced.

nandbg's own options come before the script. Everything after it goes to the program.
"""

import argparse
import contextlib
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace

from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._base.notices import notice
from nandbg._cli.harm_check import HARMED, TROUBLED, Checks, failure_of
from nandbg._cli.options import add_address
from nandbg._reading.runs import OpenRun, RemoteTrace, TracePath
from nandbg._reading.unheard import unheard_findings
from nandbg._render.unheard import say_unheard
from nandbg._store.client import Client
from nandbg._store.launch import Launch, stderr_identity
from nandbg._store.layout import start_stamp
from nandbg._store.settings import (
    COMPILED,
    HARM_ACTIONS,
    PROBES,
    STATISTICS,
    as_its_ranks_had_it,
    choice,
    launch_for,
)
from nandbg._store.shipping import has_shipper, start_shipper

_SETTINGS = ("name", "address", "probe", "on_harm", "compiled", "budget", "capture")
_DAEMON_SECONDS = 5.0  # for each request: the user is waiting, and what is left over keeps


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "nandbg run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--name", help="the run's name (default: the script's name and the time)")
    parser.add_argument("--probe", choices=PROBES, help="overrides NANDBG_PROBE")
    parser.add_argument("--on-harm", choices=HARM_ACTIONS, help="overrides NANDBG_ON_HARM")
    parser.add_argument("--compiled", choices=COMPILED, help="overrides NANDBG_COMPILED")
    parser.add_argument("--budget", metavar="SIZE", help="overrides NANDBG_BUDGET")
    parser.add_argument("--capture", metavar="SIZE", help="overrides NANDBG_CAPTURE")
    add_address(parser)
    parser.add_argument(
        "--fail-on-harm", action="store_true", help=f"exit with status {HARMED} if there was harm"
    )
    parser.add_argument(
        "--fail-on-warning",
        action="store_true",
        help=f"exit with status {TROUBLED} if it was ruined without a NaN, as by a loss spike",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(options: Namespace) -> int:
    program = _program(options)
    script = program[1].replace(".", "_") if program[0] == "-m" else program[0]
    try:
        choice("NANDBG_STATISTICS", None, STATISTICS)
        launch = launch_for(None, script, **{name: getattr(options, name) for name in _SETTINGS})
    except ValueError as error:
        raise NandbgError(f"{error}.") from None
    launch = replace(launch, parent=os.getpid(), launched_as=launch.run)
    launch.store.create()
    if not has_shipper(launch.store):  # so that the program has no child that it did not start
        start_shipper(launch.store)
    command = [sys.executable, *program]
    status = platform.run_in_our_place(command, {**os.environ, **launch.variables(os.environ)})
    launch = as_its_ranks_had_it(launch)
    try:
        traces: list[TracePath] | None = _finish(launch, command)
    except (NandbgError, OSError) as error:
        notice(f"{error} The rest of the run waits on this disk, for the next command to store.")
        traces = None
    checks = Checks(options.fail_on_harm, options.fail_on_warning)
    if any(checks) and (failure := failure_of(launch, traces, status, checks)):
        return failure
    return platform.end_as_child_did(status)


def _program(options: Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.program]
    program: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        options.parser.error("give a script, or -m MODULE")
    if not os.path.exists(program[0]):
        is_python = os.path.basename(program[0]).startswith("python")
        hint = " Leave out `python`: nandbg run SCRIPT." if is_python else ""
        raise NandbgError(f"cannot run {program[0]}: there is no such file.{hint}")
    return program


def _finish(launch: Launch, command: list[str]) -> list[TracePath]:
    """Have the daemon store what is left in the rings. Returns the runs that may be this one's."""
    from nandbg._diagnosis.diagnose import diagnose
    from nandbg._store.leftovers import send_leftovers

    store, run = launch.store, launch.run
    if store.remote:
        with Client(store) as client:
            send_leftovers(store, client, _DAEMON_SECONDS)
            reply = client.request("traces", _DAEMON_SECONDS, job=launch.job, run=run)
        traces: Sequence[TracePath] = [RemoteTrace(store, one) for one in reply["runs"]]
        run = reply["run"]
    else:
        traces = store.traces()
    # The program may have started a run of its own, with install(name=...).
    began = start_stamp(store.trace(run))
    traces = [trace for trace in traces if start_stamp(store.trace(trace.stem)) >= began]
    if not traces:
        _leave_empty_run(launch, command)
    if store.rings():
        with Client.started(store) as client:
            if store.remote:
                send_leftovers(store, client, _DAEMON_SECONDS)
            else:
                client.request("sweep", _DAEMON_SECONDS)
    for trace in traces:
        if trace.stem == run:
            with (
                contextlib.suppress(NandbgError),
                OpenRun(trace, timeout=_DAEMON_SECONDS) as source,
            ):
                if which := unheard_findings(source, stderr_identity()):
                    say_unheard(which, diagnose(source))
    return traces


def _leave_empty_run(launch: Launch, command: list[str]) -> None:
    """Otherwise `nandbg why` would answer for the run before this one."""
    from nandbg._format.ring import ENDED, Ring

    identity = launch.identity("main", command)
    ring = Ring.create(launch.store.ring(launch.run, identity["uid"]), identity, 1, 1)
    ring.header[ENDED] = 1
    ring.close()
    notice("nothing was recorded: the program ran no torch op")
