"""Keeping a run's file within its budget: when to summarise, and what to leave whole.

A checkpoint writes each row group that it changes anew, and only then frees the old blocks. So the
data is held well below the budget, by summarising about as much as has just arrived.
"""

from pathlib import Path

import duckdb

from nandbg._format.schema import PROCESS_SPAN
from nandbg._store.settings import DEFAULT_BUDGET, MIN_BUDGET
from nandbg.daemon._summaries import Summariser
from nandbg.daemon._workers import forget_old_workers

_RECORD_BYTES = 40  # in the file, roughly
_FULL = 0.65  # of a large budget
_REWRITTEN = 60 * 10**6  # bytes that one checkpoint may write: a few row groups of each table
_SWING = 7 * 10**6  # a batch arrives before room is made, and room comes a row group at a time
_MOST_BETWEEN, _MOST_AT_ONCE = 400_000, 1_000_000  # records: the rings must outlast a turn
_MOST_PUT_OFF = 750_000  # records: with one more batch, still fewer than a turn can summarise
_MOST_SUMMARIES = 500_000  # rows: each turn rewrites them
# Shares of the records that the budget would hold. What they keep whole, for as many processes as
# `_STARTS` and `_HARMS` allow, comes to under a third: about half of the data.
_START = 1 / 400  # a process's first records, and those just after its harm
_BEFORE_FIRST_HARM, _BEFORE_OTHER_HARM = 1 / 10, 1 / 200
_SUMMARIES = 1 / 12
_STARTS, _HARMS = 8, 16  # processes
_TROUBLES = 4  # whose onsets are kept, each as much as a later harm
# How many of the earliest ended workers keep their rows, and of the latest: 17 at the least.
_WORKERS, _MOST_WORKERS = 1 / 40_000, 128
_LIVE_LAYOUTS = 100_000  # a tracer's caches have forgotten any older one

_HARM = f"""
    SELECT id // {PROCESS_SPAN}, min(next_record_id) FROM raw.incidents
    GROUP BY 1 ORDER BY min(time) LIMIT {_HARMS}"""
_ONSETS = f"""
    SELECT id - id % {PROCESS_SPAN} + (details->>'position')::BIGINT FROM raw.warnings
    WHERE (details->>'position') IS NOT NULL ORDER BY rowid LIMIT {_TROUBLES}"""
_FORGET_LAYOUTS = f"""
    DELETE FROM raw.layouts WHERE id IN (
        SELECT id FROM raw.layouts
        QUALIFY max(id) OVER (PARTITION BY id // {PROCESS_SPAN}) - id > {_LIVE_LAYOUTS}
        EXCEPT SELECT layout_id FROM raw.ops EXCEPT SELECT layout_id FROM raw.summaries)"""


def _data_within(budget: int) -> float:
    """The bytes that leave a checkpoint room. It may rewrite the whole of a small file."""
    return min(_FULL * budget, max(budget / 2, budget - _REWRITTEN) - _SWING)


class Retention:
    """Decides when a run's old records are summarised, and which are left whole."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, path: Path) -> None:
        self._connection, self._path = connection, path
        self._layouts_kept = _LIVE_LAYOUTS
        self.memory_share = 1.0  # rows stay in memory until a checkpoint
        self.read_budget()
        # A daemon that keeps being killed must not keep putting it off.
        self._arrived = _MOST_BETWEEN if self._is_large() else 0

    def read_budget(self) -> None:
        """A run's budget is that of the first process that gave one."""
        budget = self._value("SELECT arg_min(budget, process) FROM raw.processes")
        self._full = _data_within(max(budget or DEFAULT_BUDGET, MIN_BUDGET))
        self._capacity = round(self._full / _FULL) // _RECORD_BYTES

    def count(self, records: int, event_bytes: int) -> None:
        self._arrived += records + event_bytes // _RECORD_BYTES

    def is_due(self) -> bool:
        """After a twentieth of the budget at most, so that the file cannot overshoot it."""
        return self._arrived >= min(_MOST_BETWEEN * self.memory_share, self._capacity // 20)

    def is_overdue(self) -> bool:
        """A query that is running holds up checkpoints and freeing, so by now it has to stop."""
        most = max(self._capacity // 12, 2**17)
        return self._arrived >= (min(most, _MOST_PUT_OFF) if self._is_large() else most)

    def run(self) -> None:
        self._arrived = 0
        self._connection.execute("CHECKPOINT")
        used = self._value(
            "SELECT used_blocks * block_size FROM pragma_database_size() WHERE total_blocks > 0"
        )
        if (excess := used - self._full) > 0:
            self._connection.execute("BEGIN")
            self._summarise(min(int(excess) // _RECORD_BYTES, _MOST_AT_ONCE))
            self._forget_definitions()
            self._connection.execute("COMMIT")

    def _summarise(self, records: int) -> None:
        done = self._value("SELECT summarised_batch FROM raw.run")
        newest = self._value("SELECT max(last_batch) FROM raw.processes")
        enough = self._value(
            f"SELECT (SELECT batch FROM raw.ops WHERE batch > {done} LIMIT 1 OFFSET {records})"
        )
        if (last := min(enough or newest, newest - 1)) > done:
            room = min(int(self._capacity * _SUMMARIES), _MOST_SUMMARIES)
            Summariser(self._connection, done + 1, last, self._protected(), room).run()
            self._connection.execute(f"UPDATE raw.run SET summarised_batch = {last}")

    def _protected(self) -> list[tuple[int, int]]:
        start = int(self._capacity * _START)
        processes = self._value("SELECT count(*) FROM raw.processes")
        ranges = [
            (n * PROCESS_SPAN, n * PROCESS_SPAN + start) for n in range(min(processes, _STARTS))
        ]
        for order, (process, harm) in enumerate(self._connection.execute(_HARM).fetchall()):
            before = int(self._capacity * (_BEFORE_OTHER_HARM if order else _BEFORE_FIRST_HARM))
            if harm is not None:
                ranges.append((max(harm - before, process * PROCESS_SPAN), harm + start))
        for [onset] in self._connection.execute(_ONSETS).fetchall():
            before = int(self._capacity * _BEFORE_OTHER_HARM)
            ranges.append((max(onset - before, onset - onset % PROCESS_SPAN), onset + start))
        return ranges

    def _forget_definitions(self) -> None:
        layouts = "SELECT count(*) FROM raw.layouts"
        if self._value(layouts) > 1.5 * self._layouts_kept:  # not at each turn: it reads every op
            self._connection.execute(_FORGET_LAYOUTS)
            self._layouts_kept = max(self._value(layouts), _LIVE_LAYOUTS)
        forget_old_workers(self._connection, min(int(self._capacity * _WORKERS), _MOST_WORKERS))

    def _is_large(self) -> bool:
        """Whether the file is near the size at which summarising starts."""
        return self._path.stat().st_size > self._full * 0.8

    def _value(self, statement: str) -> int:
        value: int = self._connection.execute(statement).fetchall()[0][0]
        return value
