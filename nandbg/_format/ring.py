"""The ring file: one process's records and evidence, mapped so that they outlive a kill.

It holds a header and two rings. The record ring overwrites its oldest records when nobody
drains it. The evidence ring holds msgpack events and refuses new ones when full, because
everything later refers to the earlier ones. Positions only grow; a head is published after
the bytes that it covers.
"""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any, Self

import msgpack

from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._format import wire
from nandbg._format.schema import PROCESS_SPAN

_MAGIC = int.from_bytes(b"NANDBG\x00\x01", "little")
RECORD_BYTES = 96
HEADER_BYTES = 16384  # whole pages on every system, with room for the longest identity
_IDENTITY_OFFSET = 256
_BATCH_RECORDS = 2**17  # 12 MiB, which leaves room in a message for all the evidence

# Indices of the header's 64-bit words.
MAGIC, SLOTS, EVENT_BYTES, IDENTITY_BYTES = 0, 1, 2, 3
RESERVED, HEAD = 8, 9  # records that may be half written; records that may be shipped
HELD = 10  # how many statistics were ever deferred; once any was, only settling moves the head
EVENT_HEAD, EVENT_TAIL, LOST_EVENTS, ENDED = 16, 17, 18, 19
ASKED = 20  # how often the process has asked for a batch to go at once
# The shipper writes these and EVENT_TAIL: a sign of life, the next record, and that all is stored.
PULSE, STORED, DELIVERED = 24, 25, 26
RUN, TROUBLE = 27, 28  # the lengths of its two texts: the daemon's id for the run, and a warning
AFAR = 29  # the shipper has learnt that another host keeps the run, and cannot read this ring
_TEXTS = {RUN: (HEADER_BYTES - 1280, 256), TROUBLE: (HEADER_BYTES - 1024, 1024)}  # offset, room
FIRST_ID = 1


class BadRing(NandbgError):
    """The file cannot be read as a ring."""


class OtherVersion(BadRing):
    """The file is a ring, but one that only another release can read."""


class Ring:
    """A mapped ring file, which its process writes and others may read at the same time."""

    def __init__(
        self,
        path: Path,
        memory: mmap.mmap,
        identity: dict[str, Any],
        lock: platform.Lock | None = None,
    ) -> None:
        self.path, self.memory, self.identity, self._lock = path, memory, identity, lock
        self.header = _header_of(memory)
        self.slots, self.event_bytes = self.header[SLOTS], self.header[EVENT_BYTES]
        self._events_offset = HEADER_BYTES + self.slots * RECORD_BYTES

    @classmethod
    def create(cls, path: Path, identity: dict[str, Any], slots: int, event_bytes: int) -> Self:
        """Make the ring and hold its lock, which tells the daemon that its process lives."""
        packed = wire.pack(identity)
        size = HEADER_BYTES + slots * RECORD_BYTES + event_bytes
        unfinished = path.with_suffix(".new")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_leave_word_of_failure, path)
            with open(unfinished, "x+b", opener=platform.open_private) as file:
                on_failure.callback(unfinished.unlink, missing_ok=True)
                platform.allocate(file, size)
                memory = platform.map_file(file, size)
            lock = platform.hold_lock(unfinished)
            on_failure.callback(lock.close)
            memory[_IDENTITY_OFFSET : _IDENTITY_OFFSET + len(packed)] = packed
            with _header_of(memory) as header:
                header[MAGIC], header[IDENTITY_BYTES] = _MAGIC, len(packed)
                header[SLOTS], header[EVENT_BYTES] = slots, event_bytes
                header[RESERVED] = header[HEAD] = header[STORED] = FIRST_ID
            unfinished.rename(path)
            on_failure.pop_all()
        return cls(path, memory, identity, lock)

    @classmethod
    def open(cls, path: Path, *, writable: bool = False) -> Self:
        """Map another process's ring. Only its shipper may write to it."""
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        with open(path, "r+b" if writable else "rb", opener=platform.open_private) as file:
            if os.fstat(file.fileno()).st_size < HEADER_BYTES:
                raise BadRing(f"{path} is too short to be a ring")
            memory = mmap.mmap(file.fileno(), 0, access=access)
        try:
            return cls(path, memory, _checked_identity(path, memory))
        except BadRing:
            memory.close()
            raise

    def prefault(self, count: int) -> None:
        """Prepare the next records' pages in one call, instead of a fault for every 42 records."""
        slots = self.header[SLOTS]
        first = self.header[HEAD] % slots
        end = first + min(count, slots)
        for start, stop in ((first, min(end, slots)), (0, end - slots)):
            if stop > start:
                offsets = (HEADER_BYTES + slot * RECORD_BYTES for slot in (start, stop))
                platform.prefault(self.memory, *offsets)

    def release(self) -> None:
        """Give up the lock. The mapping stays, since another thread may still be in an op."""
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def close(self) -> None:
        self.release()
        self.header.release()
        self.memory.close()

    def tell(self, which: int, text: str) -> None:
        """Only the first counts, so a reader never meets half of one."""
        if not self.header[which]:
            offset, room = _TEXTS[which]
            data = text.encode(errors="backslashreplace")[:room]
            self.memory[offset : offset + len(data)] = data
            self.header[which] = len(data)

    def told(self, which: int) -> str:
        offset, _ = _TEXTS[which]
        return self.memory[offset : offset + self.header[which]].decode(errors="ignore")

    def append_records(self, data: bytes) -> int:
        """Write whole records and return the first one's id. One thread at a time."""
        header = self.header
        first = header[RESERVED]
        header[RESERVED] = end = first + len(data) // RECORD_BYTES
        if end - first == 1:
            start = HEADER_BYTES + first % self.slots * RECORD_BYTES
            self.memory[start : start + RECORD_BYTES] = data
        else:
            self.overwrite_records(first, data)
        if not header[HELD]:
            header[HEAD] = end
        return first

    def overwrite_records(self, first: int, data: bytes) -> None:
        """Only for records that are not yet below the head."""
        self._write(HEADER_BYTES, self.slots * RECORD_BYTES, first * RECORD_BYTES, data)

    def append_event(self, event: bytes, share: float) -> bool:
        """Write unless the ring would be fuller than `share`. One thread at a time."""
        head = self.header[EVENT_HEAD]
        if head + len(event) - self.header[EVENT_TAIL] > self.event_bytes * share:
            return False
        self._write(self._events_offset, self.event_bytes, head, event)
        self.header[EVENT_HEAD] = head + len(event)
        return True

    def records(self, first: int, end: int) -> tuple[int, bytes]:
        """Those of the records in [first, end) that are still whole, and the first one's id."""
        first = max(first, min(end, self.header[RESERVED] - self.slots))
        data = self._read(
            HEADER_BYTES, self.slots * RECORD_BYTES, first * RECORD_BYTES, end * RECORD_BYTES
        )
        whole = max(first, min(end, self.header[RESERVED] - self.slots))  # overwritten meanwhile
        return whole, data[(whole - first) * RECORD_BYTES :]

    def batch(self, next_record: int, next_event: int) -> wire.Message:
        """What follows those positions, as the fields of a batch message."""
        # In this order, a record never arrives before the site that it names, and `ended`
        # never arrives before the last record.
        ended, head = self.header[ENDED], self.header[HEAD]
        event_head = self.header[EVENT_HEAD]
        end = min(head, max(next_record, head - self.slots) + _BATCH_RECORDS)
        first_record, records = self.records(min(next_record, end), end)
        first_event = min(max(next_event, self.header[EVENT_TAIL]), event_head)
        return {
            "process": self.identity,
            "first_record": first_record,
            "records": records,
            "first_event": first_event,
            "events": self._read(self._events_offset, self.event_bytes, first_event, event_head),
            "lost_events": self.header[LOST_EVENTS],
            "complete": end == head,
            "ended": bool(ended) and end == head,
        }

    def _write(self, offset: int, capacity: int, position: int, data: bytes) -> None:
        start = position % capacity
        if (room := capacity - start) < len(data):
            self.memory[offset : offset + len(data) - room] = data[room:]
            data = data[:room]
        self.memory[offset + start : offset + start + len(data)] = data

    def _read(self, offset: int, capacity: int, position: int, end: int) -> bytes:
        start = position % capacity
        stop = start + min(end - position, capacity)
        data = self.memory[offset + start : offset + min(stop, capacity)]
        return data + self.memory[offset : offset + stop - capacity] if stop > capacity else data


def is_abandoned(path: Path) -> bool:
    """Whether the ring's process has exited, or has stopped tracing, as this host's locks show."""
    return not platform.is_lock_held(path)


def _header_of(memory: mmap.mmap) -> memoryview:
    return memoryview(memory)[:_IDENTITY_OFFSET].cast("Q")


def _checked_identity(path: Path, memory: mmap.mmap) -> dict[str, Any]:
    """The identity in a ring whose header is sound."""
    with _header_of(memory) as header:
        if header[MAGIC] != _MAGIC:
            if memory[:6] == b"NANDBG":
                raise OtherVersion(f"{path} is from another version of nandbg")
            raise BadRing(f"{path} is not a ring")
        sizes_fit = HEADER_BYTES + header[SLOTS] * RECORD_BYTES + header[EVENT_BYTES] == len(memory)
        if not (sizes_fit and header[SLOTS] and header[EVENT_BYTES]):
            raise BadRing(f"{path} is truncated or damaged")
        # In this order, since a live ring's positions grow meanwhile.
        records = header[HEAD] <= header[RESERVED] < PROCESS_SPAN
        if not (records and header[EVENT_TAIL] <= header[EVENT_HEAD] < PROCESS_SPAN):
            raise BadRing(f"{path} has a damaged header")
        end = min(_IDENTITY_OFFSET + header[IDENTITY_BYTES], HEADER_BYTES)
    try:
        return dict(msgpack.unpackb(memory[_IDENTITY_OFFSET:end]))
    except (ValueError, TypeError, msgpack.UnpackException):
        raise BadRing(f"{path} has a damaged header") from None


def _leave_word_of_failure(path: Path) -> None:
    """An empty file fits a full disk, and tells readers that a process is missing."""
    with contextlib.suppress(OSError):
        path.with_suffix(".damaged").touch(0o600)
