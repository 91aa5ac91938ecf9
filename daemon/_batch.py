"""A batch of records and events from one process, checked before anything is stored."""

import re
from dataclasses import dataclass
from typing import Any, Self

from nandbg import _records
from nandbg._store import is_run_id
from nandbg._wire import BadMessage, Message, field

MAX_POSITION = 10**12


@dataclass(frozen=True)
class Batch:
    run: str
    uid: str
    process: dict[str, Any]
    first_record: int
    records: bytes
    first_event: int
    events: bytes
    lost_events: int
    ended: bool

    @classmethod
    def parse(cls, message: Message) -> Self:
        process = field(message, "process", dict)
        batch = cls(
            run=field(process, "run", str),
            uid=field(process, "uid", str),
            process=process,
            first_record=field(message, "first_record", int),
            records=field(message, "records", bytes),
            first_event=field(message, "first_event", int),
            events=field(message, "events", bytes),
            lost_events=field(message, "lost_events", int),
            ended=field(message, "ended", bool),
        )
        field(process, "name", str)
        field(process, "started", float)
        # Both become parts of file names.
        if not is_run_id(batch.run) or not re.fullmatch(r"\w{1,64}", batch.uid):
            raise BadMessage("a batch has a malformed run or process id")
        if len(batch.records) % _records.SIZE:
            raise BadMessage("a batch holds part of a record")
        positions = (batch.first_record, batch.first_event, batch.lost_events)
        if not all(0 <= position < MAX_POSITION for position in positions):
            raise BadMessage("a batch has a position out of range")
        return batch
