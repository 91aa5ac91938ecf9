"""Check the installation, and build the native probe ahead of time.

The exit status is 1 if tracing would not work. A fallback to the Python probe is not an error,
unless NANDBG_PROBE is `native`. A torch that is newer than any tested gets a self-check.
"""

import os
import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nandbg import __version__
from nandbg._base.errors import NandbgError, reason_of
from nandbg._base.text import plural
from nandbg._cli.options import add_format
from nandbg._format.sql import Rows
from nandbg._render.rows import render
from nandbg._store.client import Client, is_listening
from nandbg._store.layout import Store
from nandbg._store.settings import PROBES, choice

if TYPE_CHECKING:
    from nandbg.tracer._probes.choice import Choice

_Finding = tuple[str, str]  # "ok", "warning" or "error", and the detail
# An AttributeError means that torch has moved a name without which nothing can be traced.
_FAILURES = (NandbgError, AttributeError, ImportError, OSError, ValueError)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="also train on this device, such as cuda: find planted faults, compare the results "
        "with and without the tracer, and measure the overhead",
    )
    add_format(parser)


def main(options: Namespace) -> int:
    from importlib.metadata import version

    checks: dict[str, Callable[[], _Finding]] = {
        "nandbg": lambda: ("ok", __version__),
        "python": lambda: ("ok", platform.python_version()),
        "torch": _torch,
        "duckdb": lambda: ("ok", version("duckdb")),
        "pyzmq": lambda: ("ok", version("pyzmq")),
        **_tracing_checks(),
        "store": _store,
        "daemon": _daemon,
    }
    rows = [[name, *_attempt(check)] for name, check in checks.items()]
    if options.device is not None:
        from nandbg._cli import checkup

        rows += checkup.check(options.device)
    print(render(Rows(["check", "status", "detail"], rows), options.format))
    return int(any(status == "error" for _, status, _ in rows))


def _tracing_checks() -> dict[str, Callable[[], _Finding]]:
    try:
        from nandbg.tracer._probes.choice import choose

        chosen = choose(choice("NANDBG_PROBE", None, PROBES) or "auto", anew=True)
    except _FAILURES as error:
        reason = reason_of(error)
        return {"probe": lambda: ("error", reason)}
    return {"probe": lambda: _probe(chosen), "features": lambda: _features(chosen)}


def _attempt(check: Callable[[], _Finding]) -> _Finding:
    try:
        return check()
    except _FAILURES as error:
        return "error", reason_of(error)


def _torch() -> _Finding:
    import torch

    devices = plural(torch.cuda.device_count(), "CUDA device")
    return "ok", f"{torch.__version__}, {devices}"


def _probe(chosen: "Choice") -> _Finding:
    from nandbg.tracer._probes.native import build

    if chosen.why_not_native:
        return "warning", f"python, since the native one is not available: {chosen.why_not_native}"
    if chosen.probe == "python":
        return "ok", "python, as NANDBG_PROBE asks"
    native = build.load(insist=True)
    folder = Path(str(native.__file__)).parent
    return "ok", f"native, with {8 * native.limit_vector_width(64)}-bit vectors, in {folder}"


def _features(chosen: "Choice") -> _Finding:
    from nandbg.tracer._compat.fitness import IS_UNTESTED, described

    if faults := chosen.faults:
        return "warning", described(faults)
    return "ok", "all, by a self-check of this untested torch" if IS_UNTESTED else "all"


def _store() -> _Finding:
    store = Store.at()
    nearest = next(folder for folder in (store.folder, *store.folder.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return "error", f"cannot write to {store.folder}; set NANDBG_DIR to another folder"
    traces = store.traces()
    megabytes = sum(trace.stat().st_size for trace in filter(Path.exists, traces)) / 2**20
    return "ok", f"{store.folder}, {plural(len(traces), 'run')}, {megabytes:,.0f} MB"


def _daemon() -> _Finding:
    store = Store.at().through()
    if not (store.remote or is_listening(store)):
        return "ok", "not running; a tracer starts it"
    with Client(store) as client:
        status = client.request("status")
    where = f" at {store.remote.address}" if store.remote else ""
    return "ok", f"pid {status['pid']}{where}, recording {plural(len(status['runs']), 'run')}"
