"""One run's file, open for writing: each batch is stored exactly once, in one transaction."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import duckdb
import numpy as np

from nandbg import __version__
from nandbg._format import upgrade
from nandbg._format.events import CauseEvent, IncidentEvent, WarningEvent
from nandbg._format.records import VALUE
from nandbg._format.ring import FIRST_ID
from nandbg._format.schema import PROCESS_SPAN
from nandbg._reading.database import WRITER_MEGABYTES, connect_to_write, open_to_write
from nandbg.daemon._batch import Batch
from nandbg.daemon._load_events import EventLoader
from nandbg.daemon._load_records import load_records
from nandbg.daemon._retention import Retention
from nandbg.daemon._summaries import restore_cited_births

_LEAST_MEGABYTES = 64  # with less, one full batch may not fit
_IDENTITY = (
    *("uid", "host", "pid", "rank", "world_size", "role", "trial", "command", "stderr"),
    *("probe", "python", "torch", "budget", "launched_as"),
)


@dataclass(frozen=True)
class _Process:
    """How far one process's records and events have been stored, and whether it still runs."""

    process: int
    state: str = "running"
    next_record: int = FIRST_ID
    next_event: int = 0
    last_step: int = 0
    lost_events: int = 0
    last_batch: int = 0
    is_silent: bool = False  # taken for dead, so neither its end nor its last records are known
    heard: float = field(default_factory=time.monotonic, compare=False)

    @property
    def base(self) -> int:
        return self.process * PROCESS_SPAN


class Writer:
    """The daemon's hold on one run's file, through which that run's batches are stored."""

    def __init__(self, path: Path, *, may_upgrade: bool) -> None:
        self._megabytes = WRITER_MEGABYTES
        self.connection = connection = open_to_write(path, may_upgrade=may_upgrade)
        self.retention = Retention(connection, path)
        self._events = EventLoader(connection)
        stored = connection.execute(
            "SELECT uid, process, state, next_record, next_event, last_step, lost_events, "
            "last_batch, state = 'killed' AND ended IS NULL FROM raw.processes ORDER BY process"
        )
        self._processes = {uid: _Process(*rest) for uid, *rest in stored.fetchall()}
        self.unheard = set(self._processes)  # since the file was opened
        self._last_batch = max((one.last_batch for one in self._processes.values()), default=0)

    @classmethod
    def for_batch(cls, path: Path, batch: Batch) -> Self:
        """An older file is upgraded, since it is about to be changed anyway."""
        if not path.exists():
            _create(path, batch)
        return cls(path, may_upgrade=True)

    def share_memory(self, runs: int) -> None:
        """Each open run has a DuckDB of its own. Together they get twice what one may have."""
        megabytes = max(min(2 * WRITER_MEGABYTES // runs, WRITER_MEGABYTES), _LEAST_MEGABYTES)
        if megabytes != self._megabytes:
            self._megabytes = megabytes
            self.retention.memory_share = megabytes / WRITER_MEGABYTES
            with contextlib.suppress(duckdb.Error):  # it holds more than that just now
                self.connection.execute(f"SET max_memory = '{megabytes}MB'")

    def watermarks(self, uid: object) -> tuple[int, int]:
        process = self._processes.get(uid, _Process(0))
        return process.next_record, process.next_event

    def is_running(self) -> bool:
        return any(process.state == "running" for process in self._processes.values())

    def give_up_on_silent(self, seconds: float, with_rings: set[str]) -> None:
        for uid, process in self._processes.items():
            is_late = process.state == "running" and time.monotonic() - process.heard > seconds
            if is_late and uid not in with_rings:
                self._save(silent := replace(process, state="killed", is_silent=True))
                self._processes[uid] = silent

    def ingest(self, batch: Batch, killed: bool) -> tuple[int, int]:
        """Store what is new in the batch, and return the watermarks after it."""
        known = self._processes.get(batch.uid)
        self.connection.execute("BEGIN")
        try:
            process = known or self._register(batch)
            process = self._add_records(self._add_events(process, batch), batch)
            ended = batch.ended or process.state == "finished"
            state = "finished" if ended else "killed" if killed else "running"
            process = replace(process, state=state, is_silent=False, heard=time.monotonic())
            if process != known:
                self._save(process)
            self.connection.execute("COMMIT")
        except BaseException:
            with contextlib.suppress(duckdb.Error):
                self.connection.execute("ROLLBACK")
            raise
        self._processes[batch.uid] = process
        self.unheard.discard(batch.uid)
        if known is None or batch.events:
            self.retention.read_budget()
        return process.next_record, process.next_event

    def _register(self, batch: Batch) -> _Process:
        latest = next(reversed(self._processes.values()), _Process(-1))
        process = _Process(latest.process + 1)  # not their count: retention forgets some
        values = [process.process, _utc(batch.process["started"])]
        values += [batch.process.get(column) for column in _IDENTITY]
        self.connection.execute(
            f"INSERT INTO raw.processes (process, started, {', '.join(_IDENTITY)}) "
            f"VALUES ({', '.join('?' for _ in values)})",
            values,
        )
        return process

    def _add_events(self, process: _Process, batch: Batch) -> _Process:
        repeated = process.next_event - batch.first_event
        kinds = self._events.load(batch.events[max(repeated, 0) :], process.process, process.base)
        self.retention.count(0, len(batch.events))
        if kinds & {CauseEvent, IncidentEvent, WarningEvent}:
            restore_cited_births(self.connection)
        # Events are skipped only if the file that acknowledged them is gone.
        skipped = 1 if repeated < 0 else 0
        return replace(
            process,
            next_event=max(process.next_event, batch.first_event + len(batch.events)),
            lost_events=max(process.lost_events + skipped, batch.lost_events),
        )

    def _add_records(self, process: _Process, batch: Batch) -> _Process:
        first = max(batch.first_record, process.next_record)
        records = np.frombuffer(batch.records, VALUE)[first - batch.first_record :]
        if not len(records):
            return process
        if first > process.next_record:
            ids = (process.base + process.next_record, process.base + first - 1)
            self.connection.execute(
                "INSERT INTO raw.gaps (process, first_id, last_id, first_step, last_step, reason) "
                "VALUES (?, ?, ?, ?, ?, 'lost')",
                [process.process, *ids, process.last_step, int(records["step"][0])],
            )
        self._last_batch += 1
        load_records(self.connection, records, first, process.base, self._last_batch)
        self.retention.count(len(records), 0)
        process, last_step = replace(process, last_batch=self._last_batch), int(records["step"][-1])
        return replace(process, next_record=first + len(records), last_step=last_step)

    def _save(self, process: _Process) -> None:
        ended = None if process.state == "running" or process.is_silent else _utc(time.time())
        marks = [process.next_record, process.next_event, process.last_step, process.lost_events]
        self.connection.execute(
            "UPDATE raw.processes SET state = ?, ended = ?, next_record = ?, next_event = ?, "
            "last_step = ?, lost_events = ?, last_batch = ? WHERE process = ?",
            [process.state, ended, *marks, process.last_batch, process.process],
        )


def _create(path: Path, batch: Batch) -> None:
    """Build the file under another name, so that nobody ever sees half a schema."""
    unfinished = path.with_suffix(".new")
    for leftover in (unfinished, path.with_suffix(".new.wal"), path.with_suffix(".duckdb.wal")):
        leftover.unlink(missing_ok=True)
    name, started = batch.process["name"], _utc(batch.process["started"])
    with connect_to_write(unfinished) as connection:
        connection.execute("BEGIN")
        upgrade.CURRENT.create(connection)
        connection.execute(
            "INSERT INTO raw.run (format_version, written_by, name, started, continues) "
            "VALUES (?, ?, ?, ?, ?)",
            [upgrade.CURRENT.version, __version__, name, started, batch.process.get("continues")],
        )
        connection.execute("COMMIT")
        connection.execute("CHECKPOINT")
    unfinished.rename(path)


def _utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
