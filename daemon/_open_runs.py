"""Which runs the daemon holds open, and the recovery of rings whose process has died."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from nandbg._base.errors import NandbgError, reason_of
from nandbg._format import wire
from nandbg._format.ring import BadRing, OtherVersion, Ring
from nandbg._format.sql import Query, Rows, Unstored
from nandbg._reading import listing, unstored
from nandbg._reading.database import DAEMON_SETTINGS, OlderFormat, open_trace, run_read_only
from nandbg._store.layout import Store, foreign_host_of, is_run_id, run_id_of, uid_of
from nandbg._store.leftovers import hand_over, is_left_over, retire
from nandbg.daemon._batch import Batch
from nandbg.daemon._queries import Queries
from nandbg.daemon._writer import Writer

SILENCE_SECONDS = 60.0  # a tracer sends a batch, if only an empty one, far more often
_FRESH_SECONDS = 0.25  # the queries behind one answer need not each read the rings
_RETRY_SECONDS = 5.0  # a full disk or a held file will not mend sooner, and each try is logged
_LINGER_SECONDS = 1.0  # one answer takes several queries
_IN_THE_WAY = NandbgError(
    "the query was stopped, since recording needed the room. Narrow it, or ask once the run ends."
)
_BEING_UPGRADED = NandbgError("the query was stopped, since the run is recording again. Ask again.")

log = logging.getLogger("nandbg.daemon")


class _Whole(NamedTuple):
    """A run whose trace lacks nothing, as a `Source`."""

    cursor: duckdb.DuckDBPyConnection

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        return run_read_only(self.cursor, Query(statement, parameters))

    def unstored(self) -> list[Unstored]:
        return []


class OpenRuns:
    """The runs whose files the daemon holds. It opens each on demand and closes it when it ends."""

    def __init__(self, store: Store, queries: Queries) -> None:
        self._store, self._queries = store, queries
        self._read_remotely: dict[str, float] = {}
        self._writers: dict[str, Writer] = {}
        self._read_only: dict[str, duckdb.DuckDBPyConnection] = {}  # in an older format
        self._last_pulled: dict[str, float] = {}
        self._retry_at: dict[Path, float] = {}
        self._refused: dict[str, dict[str, Unstored]] = {}  # by run and process, until it is stored

    def ids(self) -> list[str]:
        return [*self._writers, *self._read_only]

    def ingest(self, message: wire.Message) -> wire.Message:
        """Store a shipped batch, and return its acknowledgement."""
        batch = Batch.parse(message, self._store)
        next_record, next_event = self._store_batch(batch, killed=message.get("killed") is True)
        if batch.events:  # a question about harm may follow, and need other processes' evidence
            self._last_pulled.pop(batch.run, None)
        if batch.ended:
            retire(self._store.ring(batch.run, batch.uid), has_ended=True)  # if it is this host's
            self.sweep()  # closes the file, if this was the run's last process
        return {"run": batch.run, "next_record": next_record, "next_event": next_event}

    def for_query(self, run: str, reopen: bool) -> duckdb.DuckDBPyConnection:
        """The run's database, brought up to date with what its local rings hold.

        A local client reads a finished run from its file. For a remote one, it is reopened.
        """
        if not is_run_id(run):
            raise wire.RunClosed
        obstacle = ""
        if reopen:
            self._read_remotely[run] = time.monotonic()
        if time.monotonic() - self._last_pulled.get(run, 0) > _FRESH_SECONDS:
            for path in self._store.rings(run):
                try:
                    self._pull(path)
                except FileNotFoundError:
                    pass
                except NandbgError as error:  # on a full disk, what is stored must still answer
                    refused = self._refused.setdefault(run, {})
                    refused.setdefault(uid_of(path), unstored.not_stored(str(error), {}))
                    obstacle = str(error)
                    if not self._store.trace(run).exists():
                        raise
            self._close_ended()
            self._last_pulled[run] = time.monotonic()
        if run not in self.ids() and reopen:
            self._reopen(run)
        if run not in self.ids():
            self._last_pulled.pop(run, None)
            raise wire.RunClosed(obstacle)
        return self._database(run)

    def unstored(self, run: str) -> list[Unstored]:
        """What the trace lacks, as of the last query on it."""
        found = [*self._refused.get(run, {}).values(), *unstored.set_aside(self._store, run)]
        if run in self.ids():
            rows = self._database(run).execute(unstored.PROCESSES).fetchall()
            stored = unstored.by_uid(rows)
            if writer := self._writers.get(run):
                stored = {uid: one for uid, one in stored.items() if uid in writer.unheard}
            found += unstored.cut_short(self._store, run, stored)
        return found

    def _reopen(self, run: str) -> None:
        path = self._store.trace(run)
        self._keep(run)
        try:
            self._writers[run] = Writer(path, may_upgrade=False)
        except OlderFormat:  # reading a file must not change it
            self._read_only[run] = open_trace(path, settings=DAEMON_SETTINGS)

    def _keep(self, run: str) -> None:
        if not self._store.hosts.keep(run):
            raise NandbgError(f"another host has just taken over {run}. Try again.")

    def die_if_succeeded(self) -> None:
        """After a suspension another host may keep a run, and closing its file would write."""
        for run in filter(self._store.hosts.keeper_elsewhere, self._writers):
            log.warning("another host has taken over %s, so this daemon ends", run)
            os._exit(1)

    def _database(self, run: str) -> duckdb.DuckDBPyConnection:
        return self._writers[run].connection if run in self._writers else self._read_only[run]

    def sweep(self) -> None:
        for path in self._store.rings():
            if time.monotonic() >= self._retry_at.get(path, 0):
                self._retry_at.pop(path, None)
                self._recover(path)
        self._close_ended()

    def _recover(self, path: Path) -> None:
        try:
            if not is_left_over(self._store, path):
                return
            if self._store.hosts.keeper_elsewhere(run_id_of(path)):
                hand_over(path)
            else:
                self._pull(path)
        except FileNotFoundError:
            pass
        except OtherVersion as error:
            log.warning("%s; it is left for that version's daemon", error)
            self._retry_at[path] = math.inf
        except (BadRing, wire.BadMessage) as error:
            log.warning("%s; it is set aside", error)
            path.rename(path.with_suffix(".damaged"))
        except Exception as error:  # a reader holds the file, or the disk is full
            log.warning("cannot recover %s yet: %s", path, error)
            self._retry_at[path] = time.monotonic() + _RETRY_SECONDS

    def _pull(self, path: Path) -> None:
        """Read a ring directly. The watermarks keep this and shipping from storing a row twice."""
        abandoned = is_left_over(self._store, path)
        if foreign_host_of(path) and not abandoned:  # its pages reach this host late, in any order
            return
        with contextlib.closing(Ring.open(path)) as ring:
            writer = self._writers.get(run_id_of(path))
            marks = writer.watermarks(ring.identity.get("uid")) if writer else (0, 0)
            # A live ring is read once, since it may fill as fast as it is read.
            while True:
                fields = ring.batch(*marks)
                batch = Batch.parse(fields, self._store)
                marks = self._store_batch(batch, killed=abandoned and fields["complete"])
                if fields["complete"] or not abandoned:
                    break
        if abandoned:
            retire(path, batch.ended)

    def _store_batch(self, batch: Batch, killed: bool = False) -> tuple[int, int]:
        try:
            marks = self._write(batch, killed)
        except Exception as error:
            refusal = unstored.not_stored(reason_of(error), batch.process, batch.events)
            self._refused.setdefault(batch.run, {})[batch.uid] = refusal
            raise
        self._refused.get(batch.run, {}).pop(batch.uid, None)
        self._keep_within_budget(batch.run)
        return marks

    def _write(self, batch: Batch, killed: bool) -> tuple[int, int]:
        path = self._store.trace(batch.run)
        if batch.run in self._read_only:
            self._close(batch.run, _BEING_UPGRADED)
        if batch.run in self._writers and not path.exists():
            self._close(batch.run)
            raise NandbgError(f"{path} was deleted, and what follows goes to a new file.")
        try:
            if batch.run not in self._writers:
                self._keep(batch.run)
                self._writers[batch.run] = Writer.for_batch(path, batch)
            return self._writers[batch.run].ingest(batch, killed)
        except (duckdb.ConversionException, duckdb.InvalidInputException, OverflowError) as error:
            raise wire.BadMessage(
                f"a batch holds a value that does not fit: {error!s:.200}"
            ) from None
        except duckdb.Error as error:
            if batch.run in self._writers:  # after a full disk, the file works only once reopened
                is_greedy = isinstance(error, duckdb.OutOfMemoryException)
                self._close(batch.run, _IN_THE_WAY if is_greedy else None)
            is_full = "No space left" in str(error)
            cause = "no space left on device" if is_full else str(error).partition("\n")[0]
            raise NandbgError(f"cannot write to {path}: {cause}") from None

    def _keep_within_budget(self, run: str) -> None:
        writer = self._writers[run]
        writer.share_memory(len(self._writers))
        if writer.retention.is_overdue():
            self._queries.stop(writer.connection, _IN_THE_WAY)
        if writer.retention.is_due() and not self._queries.is_reading(writer.connection):
            try:
                writer.retention.run()
            except duckdb.Error as error:  # the batch is stored, and must be acknowledged
                log.warning("cannot summarise %s: %s", run, error)
                self._close(run)

    def _close_ended(self) -> None:
        for run, writer in list(self._writers.items()):
            with_rings = {uid_of(ring) for ring in self._store.rings(run)}
            with contextlib.suppress(duckdb.Error):
                writer.give_up_on_silent(SILENCE_SECONDS, with_rings)
            if not (with_rings or writer.is_running() or self._is_read_remotely(run)):
                self._close_and_list(run)
        for run in list(self._read_only):
            if not self._is_read_remotely(run):
                self._close(run)
        self._release_closed()

    def _release_closed(self) -> None:
        for run in self._store.hosts.kept_here().difference(self.ids()):
            self._store.hosts.release(run)

    def _close_and_list(self, run: str) -> None:
        """While the file is open, its row in the list of runs costs little."""
        row = None
        with contextlib.suppress(NandbgError, duckdb.Error), self._database(run).cursor() as cursor:
            row = None if self.unstored(run) else listing.row_of(_Whole(cursor))
        self._close(run)
        if row:
            listing.keep_row(self._store.trace(run), row)

    def _is_read_remotely(self, run: str) -> bool:
        if (last := self._read_remotely.get(run)) is None:
            return False
        is_recent = time.monotonic() - last < _LINGER_SECONDS
        return is_recent or self._queries.is_reading(self._database(run))

    def _close(self, run: str, why: NandbgError | None = None) -> None:
        database = self._database(run)
        for kept in (self._writers, self._read_only, self._last_pulled, self._read_remotely):
            kept.pop(run, None)
        self._queries.stop(database, why or wire.RunClosed())  # then they are repeated on the file
        try:
            database.close()
        except duckdb.Error as error:
            log.warning("closing %s failed: %s", run, error)

    def close_all(self) -> None:
        for run in self.ids():
            self._close(run)
        self._release_closed()
