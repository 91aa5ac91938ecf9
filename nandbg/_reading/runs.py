"""Finding a run, and reading it from its file or, while it is live, through the daemon."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nandbg._base.errors import NandbgError
from nandbg._format.sql import Query, Rows, Unstored
from nandbg._format.wire import BadMessage, RunClosed
from nandbg._store.client import QUERY_SECONDS, Client, DaemonUnavailable, is_listening
from nandbg._store.layout import Store, slug_of

if TYPE_CHECKING:
    import duckdb

_HANDOVER_SECONDS = 5.0  # the daemon checkpoints a file as it closes it
_BATCH_SECONDS = 30.0  # for a full batch on a slow link
_TRIALS = "SELECT DISTINCT trial FROM processes WHERE trial IS NOT NULL ORDER BY trial"
_WAITING = "its latest records wait in a ring file, for the daemon"


@dataclass(frozen=True)
class RemoteTrace:
    """A run that is kept on another machine. It stands where a file's path would."""

    store: Store
    stem: str

    @property
    def name(self) -> str:
        return f"{self.stem}.duckdb"

    def __str__(self) -> str:
        return f"{self.store.remote and self.store.remote.address}/{self.name}"


TracePath = Path | RemoteTrace


class OpenRun:
    """One run, as a `Source`. Hold it only while answering: a reader locks the daemon out."""

    def __init__(
        self, path: TracePath, trial: str | None = None, timeout: float = QUERY_SECONDS
    ) -> None:
        self.path, self._wanted_trial, self._timeout = path, trial, timeout
        self._trial: str | None = None
        self._store = Store.at(path.parent) if isinstance(path, Path) else path.store
        self._file: duckdb.DuckDBPyConnection | None = None
        self._daemon: Client | None = None
        self._obstacle = ""  # why the daemon is not storing this run, if that is known
        self.is_stand_in = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next query opens it again."""
        for opened in (self._file, self._daemon):
            if opened is not None:
                opened.close()
        self._file = self._daemon = None
        self._obstacle, self.is_stand_in = "", False

    def for_verdict(self) -> Self:
        """A run whose trace cannot be read has a verdict still, if it left rings on this disk.

        An empty trace then stands in, so ask it for nothing else.
        """
        from nandbg._reading.database import empty_trace
        from nandbg._reading.unstored import name_in_rings

        store, run = self._store, self.path.stem
        try:
            self._answer(Query("SELECT 1"))
        except NandbgError as error:
            if not (store.rings(run) or store.damaged_rings(run)):
                raise
            self._file, self._trial = empty_trace(name_in_rings(store, run)), self._wanted_trial
            self._obstacle, self.is_stand_in = str(error), True
        return self

    def unstored(self) -> list[Unstored]:
        from nandbg._reading import unstored

        store, run = self._store, self.path.stem
        stored = unstored.by_uid(self.sql(unstored.PROCESSES).rows)
        found = list(unstored.set_aside(store, run))
        cause, is_live = self._obstacle or _WAITING, self._file is None
        told = self._told_by_daemon() if is_live else None
        if told is None or store.remote:  # else the daemon has just read these rings
            found += unstored.in_rings(store, run, stored, cause, is_shipping=is_live)
        if not is_live:
            found += unstored.cut_short(store, run, stored)
        if self.is_stand_in:
            found.append(unstored.not_stored(cause, {}))
        found += told or []
        return [one for one in found if self._trial is None or one.trial in (self._trial, None)]

    def _told_by_daemon(self) -> list[Unstored] | None:
        try:
            reply = self._client().request("unstored", self._timeout, run=self.path.stem)
        except DaemonUnavailable:
            raise
        except NandbgError:  # it is too old to know the request
            return None
        return [Unstored(*one) for one in reply["unstored"]]

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        if self._wanted_trial is not None and self._trial is None:
            trials = [trial for [trial] in self._answer(Query(_TRIALS)).rows]
            self._trial = _trial_named(self._wanted_trial, trials)
        return self._answer(Query(statement, parameters, self._trial))

    def _answer(self, query: Query) -> Rows:
        if self._file is None and not isinstance(self.path, Path):
            return self._ask_daemon(query)
        from nandbg._reading.database import Locked, open_trace, run_read_only

        # The file passes between the daemon and its readers when a run starts or ends.
        deadline = time.monotonic() + _HANDOVER_SECONDS
        daemon_may_hold_it = self._daemon is not None
        while self._file is None:
            trouble: NandbgError | None = None
            if daemon_may_hold_it or self._is_live():
                try:
                    return self._ask_daemon(query)
                except RunClosed as closed:
                    self._obstacle = str(closed)
                except (DaemonUnavailable, BadMessage) as error:
                    trouble, self._obstacle = error, str(error)
            try:
                self._file = open_trace(Path(str(self.path)))
            except Locked as error:
                if time.monotonic() > deadline:
                    raise trouble or error from None
                daemon_may_hold_it = is_listening(self._store)
                time.sleep(0.05)
            except NandbgError as error:
                raise trouble or error from None
        return run_read_only(self._file, query)

    def _is_live(self) -> bool:
        run = self.path.stem
        return bool(self._store.rings(run) or self._store.hosts.keeper_elsewhere(run))

    def _ask_daemon(self, query: Query) -> Rows:
        return self._client().sql(self.path.stem, query, self._timeout)

    def _client(self) -> Client:
        if self._daemon is None:
            self._daemon = Client.started(self._store)
        return self._daemon


def _trial_named(wanted: str, trials: list[str]) -> str:
    """By its id, the end of that, or Tune's longer name for it."""
    matching = [t for t in trials if t == wanted] or [
        t for t in trials if t.endswith(wanted) or f"_{t}" in wanted
    ]
    if len(matching) != 1:
        has = f"Its trials are {', '.join(trials[:12])}" if trials else "It has no Tune trials"
        count = "more than one" if matching else "no"
        raise NandbgError(f"this run has {count} trial {wanted!r}. {has}.")
    return matching[0]


def traces_in(store: Store) -> Sequence[TracePath]:
    """Latest first."""
    if store.remote is None:
        return store.traces()
    from nandbg._store.leftovers import send_leftovers  # it loads NumPy

    with Client(store) as client:
        send_leftovers(store, client, _BATCH_SECONDS)
        return [RemoteTrace(store, run) for run in client.request("traces")["runs"]]


def find_run(store: Store, name_or_file: str | None = None) -> TracePath:
    """A trace file's path, a file in the store by its stem, or the latest run of that name."""
    if name_or_file and os.path.isfile(name_or_file):
        return Path(os.path.realpath(name_or_file))
    traces = traces_in(store)
    if not name_or_file:
        if not traces:
            raise NandbgError(
                f"there are no runs in {store}. Record one with `nandbg run SCRIPT`, or "
                "point NANDBG_DIR or --run at an existing one."
            )
        return traces[0]
    for path in traces:
        if name_or_file in (path.stem, path.name, str(path)):
            return path
    for path in traces:
        if path.stem.startswith(slug_of(name_or_file)) and name_of(path) == name_or_file:
            return path
    if os.path.isdir(name_or_file):
        raise NandbgError(f"{name_or_file} is a folder. To read a store, set NANDBG_DIR to it.")
    raise NandbgError(
        f"there is no file {name_or_file!r}, and no run of that name in {store}. "
        "`nandbg runs` lists the runs."
    )


def name_of(path: TracePath) -> str | None:
    try:
        with OpenRun(path) as run:
            return str(run.for_verdict().sql("SELECT name FROM run").rows[0][0])
    except NandbgError:
        return None
