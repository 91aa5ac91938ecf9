"""`--fail-on-harm` and `--fail-on-warning`: a check that could not be made has not passed."""

from collections.abc import Sequence
from typing import NamedTuple

from nandbg._base.errors import NandbgError
from nandbg._base.notices import notice
from nandbg._base.text import printable
from nandbg._reading.runs import OpenRun, RemoteTrace, TracePath
from nandbg._reading.verdict import Status, status_of_launch
from nandbg._store.client import QUERY_SECONDS
from nandbg._store.launch import Launch
from nandbg._store.layout import start_stamp

HARMED, TROUBLED, UNKNOWN = 3, 4, 1
_LAST_CHANCE_SECONDS = 5.0  # for a daemon that has just failed to answer


class Checks(NamedTuple):
    """What a run is to fail on."""

    harm: bool
    warning: bool


def failure_of(
    launch: Launch, traces: Sequence[TracePath] | None, status: int, checks: Checks
) -> int | None:
    """The status to exit with, if not the program's. `traces` is None if storing them failed."""
    seconds = _LAST_CHANCE_SECONDS if traces is None else QUERY_SECONDS
    found = [_status(trace, launch, seconds) for trace in traces or _on_this_disk(launch)]
    if checks.harm and any(one and one.verdict == "harmed" for one in found):
        return HARMED
    if checks.warning and any(one and one.is_troubled for one in found):
        return TROUBLED
    doubts = [one.doubt for one in found if one and one.doubt]
    if doubts:
        notice(printable(f"the verdict is unknown. {doubts[0]}"))
    return UNKNOWN if status == 0 and (doubts or traces is None) else None


def _on_this_disk(launch: Launch) -> list[TracePath]:
    store = launch.store
    began = start_stamp(store.trace(launch.run))
    traces = [trace for trace in store.traces() if start_stamp(trace) >= began]
    return [RemoteTrace(store, trace.stem) if store.remote else trace for trace in traces]


def _status(trace: TracePath, launch: Launch, seconds: float) -> Status | None:
    try:
        with OpenRun(trace, timeout=seconds) as run:
            return status_of_launch(run.for_verdict(), launch.run)
    except NandbgError as error:
        return Status("unknown", f"The trace cannot be read: {error}")
