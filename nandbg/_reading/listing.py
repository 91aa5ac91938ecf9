"""The list of runs. A finished run's row is kept in a small file, since opening a trace is slow."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading.runs import OpenRun, TracePath
from nandbg._reading.verdict import verdict_of
from nandbg._store.layout import Store, run_id_of

_COLUMNS = "name state verdict probe steps lost_records started path tracer_share"
# The share is of the process that tracing cost most, so that idle workers do not dilute it.
_SUMMARY = """
    SELECT name, state, started, steps,
        (SELECT string_agg(DISTINCT probe, ',' ORDER BY probe) FROM processes) AS probe,
        (SELECT coalesce(sum(records), 0) FROM gaps WHERE reason LIKE 'lost%') AS lost_records,
        (SELECT round(arg_max(tracer_seconds / seconds, tracer_seconds), 3)
         FROM raw.processes WHERE seconds > 0) AS tracer_share
    FROM run"""


def list_runs(paths: Sequence[TracePath]) -> Rows:
    """One row for each trace. One that cannot be read is listed too."""
    stores = {path.parent: Store(path.parent) for path in paths if isinstance(path, Path)}
    unfinished = {
        store.trace(run_id_of(ring))
        for store in stores.values()
        for ring in store.rings() + store.damaged_rings()
    }
    rows = [
        _of_finished(path) if isinstance(path, Path) and path not in unfinished else _read(path)
        for path in paths
    ]
    return Rows.of(_COLUMNS, [row | {"path": str(at)} for row, at in zip(rows, paths, strict=True)])


def row_of(source: Source) -> Row:
    return source.sql(_SUMMARY).dicts()[0] | {"verdict": verdict_of(source)}


def keep_row(trace: Path, row: Row, stamp: list[object] | None = None) -> None:
    """Only in a store, and never at the price of an error: the trace can always tell again."""
    store = Store(trace.parent)
    if row["state"] not in ("finished", "killed") or not store.ring_folder.exists():
        return
    with contextlib.suppress(OSError):
        store.listing(trace).parent.mkdir(mode=0o700, exist_ok=True)
        with open(store.listing(trace), "w", opener=platform.open_private) as file:
            json.dump([stamp or _stamp(trace), row], file)


def _of_finished(trace: Path) -> Row:
    stamp = None
    with contextlib.suppress(OSError, ValueError, TypeError):
        stamp = _stamp(trace)
        kept_for, row = json.loads(Store(trace.parent).listing(trace).read_bytes())
        if kept_for == stamp:
            return dict(row)
    row = _read(trace)
    keep_row(trace, row, stamp)
    return row


def _stamp(trace: Path) -> list[object]:
    """All that a row depends on. What a writer has not yet moved into a trace is in its log."""
    status, log = trace.stat(), trace.with_suffix(".duckdb.wal")
    changes = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return [__version__, _COLUMNS, *changes, log.exists() and log.stat().st_size]


def _read(path: TracePath) -> Row:
    try:
        with OpenRun(path) as run:
            row = row_of(run.for_verdict())
            if run.is_stand_in:
                return {"name": row["name"], "state": "unreadable", "verdict": row["verdict"]}
            return row
    except NandbgError:
        return {"name": path.stem, "state": "unreadable", "verdict": "unknown"}
