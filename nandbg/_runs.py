"""Finding a run, and reading it from its file or, while it is live, through the daemon."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nandbg._client import Client, DaemonUnavailable, is_listening
from nandbg._errors import NandbgError
from nandbg._sql import Rows
from nandbg._store import Store, slug_of
from nandbg._wire import RunClosed

if TYPE_CHECKING:
    import duckdb

_HANDOVER_SECONDS = 5.0
_SUMMARY = """
    SELECT name, state, started,
        (SELECT string_agg(DISTINCT probe, ',' ORDER BY probe) FROM processes) AS probe,
        (SELECT count(DISTINCT step) FROM steps) AS steps,
        (SELECT coalesce(sum(records), 0) FROM gaps WHERE reason LIKE 'lost%') AS lost_records
    FROM run"""
_COLUMNS = ["name", "state", "verdict", "probe", "steps", "lost_records", "started", "path"]


class OpenRun:
    """A `Source` for one run. Hold it only while answering: a reader locks the daemon out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = Store.at(path.parent)
        self._file: duckdb.DuckDBPyConnection | None = None
        self._daemon: Client | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for opened in (self._file, self._daemon):
            if opened is not None:
                opened.close()
        self._file = self._daemon = None

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        from nandbg._database import Locked, open_trace, run_read_only

        # The file passes between the daemon and its readers when a run starts or ends.
        deadline = time.monotonic() + _HANDOVER_SECONDS
        daemon_may_hold_it = self._daemon is not None
        while self._file is None:
            trouble: NandbgError | None = None
            if daemon_may_hold_it or self._store.rings(self.path.stem):
                try:
                    return self._ask_daemon(statement, parameters)
                except RunClosed:
                    pass
                except DaemonUnavailable as error:
                    trouble = error
            try:
                self._file = open_trace(self.path)
            except Locked as error:
                if time.monotonic() > deadline:
                    raise trouble or error from None
                daemon_may_hold_it = is_listening(self._store)
                time.sleep(0.05)
            except NandbgError as error:
                raise trouble or error from None
        return run_read_only(self._file, statement, parameters)

    def _ask_daemon(self, statement: str, parameters: Sequence[Any]) -> Rows:
        if self._daemon is None:
            self._daemon = Client.started(self._store)
        return self._daemon.sql(self.path.stem, statement, parameters)


def find_run(store: Store, name_or_file: str | None = None) -> Path:
    """A trace file's path, a file in the store by its stem, or the latest run of that name."""
    if name_or_file and os.path.isfile(name_or_file):
        return Path(os.path.realpath(name_or_file))
    traces = store.traces()
    if not name_or_file:
        if not traces:
            raise NandbgError(
                f"there are no runs in {store.folder}. Record one with `nandbg run SCRIPT`, or "
                "point NANDBG_DIR or --run at an existing one."
            )
        return traces[0]
    for path in traces:
        if name_or_file in (path.stem, path.name):
            return path
    for path in traces:
        if path.stem.startswith(slug_of(name_or_file)) and _name_of(path) == name_or_file:
            return path
    if os.path.isdir(name_or_file):
        raise NandbgError(f"{name_or_file} is a folder. To read a store, set NANDBG_DIR to it.")
    raise NandbgError(
        f"there is no file {name_or_file!r}, and no run of that name in {store.folder}. "
        "`nandbg runs` lists the runs."
    )


def _name_of(path: Path) -> str | None:
    try:
        with OpenRun(path) as run:
            return str(run.sql("SELECT name FROM run").rows[0][0])
    except NandbgError:
        return None


def list_runs(paths: Sequence[Path]) -> Rows:
    """One row for each trace. One that cannot be read is listed too."""
    from nandbg._diagnosis.verdict import verdict_of

    rows = []
    for path in paths:
        try:
            with OpenRun(path) as run:
                found = {**run.sql(_SUMMARY).dicts()[0], "verdict": verdict_of(run)}
        except NandbgError:
            found = {"name": path.stem, "state": "unreadable", "verdict": "unknown"}
        rows.append([{**found, "path": str(path)}.get(column) for column in _COLUMNS])
    return Rows(_COLUMNS, rows)
