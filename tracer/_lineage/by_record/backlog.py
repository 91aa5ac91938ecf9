"""Records whose statistics are still on a device, and the judgements that wait for them.

Once anything has been deferred, the ring ships only what `settle` has completed.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nandbg._format.records import VALUE, Kind
from nandbg._format.ring import HEAD, HELD
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._lineage.by_record.ancestry import Ancestry, Exact
from nandbg.tracer._lineage.by_record.window import Window
from nandbg.tracer._lineage.by_record.writes import Writes, whole
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._lineage.operands import Operand
from nandbg.tracer._measure.slots import Slots
from nandbg.tracer._probes.clock import Clock, Moment
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.storages import StorageTable
from nandbg.tracer._probes.writer import RecordWriter


class Examination(Protocol):
    """A replay of the ops behind some records, which goes on as it is asked about them."""

    @property
    def records(self) -> Collection[int]: ...

    def of(self, record: int) -> Exact | None:
        """Ask in order. None if the replay did not give what was recorded."""


class _Waiting(NamedTuple):
    """A judgement that needs the statistics of the records before its moment."""

    moment: Moment
    action: Callable[[], None]


class _Sent(NamedTuple):
    """How far the statistics are on their way to the host."""

    end: int  # record
    judgements: int


class Backlog:
    """Holds what waits for a device, and runs it in its original order once that has answered."""

    def __init__(
        self,
        storages: StorageTable,
        writer: RecordWriter,
        scanner: Scanner,
        clock: Clock,
        slots: Slots,
        writes: Writes,
        ancestry: Ancestry,
        examine: Callable[[Window, Sequence[int]], Examination | None],
    ) -> None:
        self._storages, self._writer, self._scanner, self._clock = storages, writer, scanner, clock
        self.slots, self._writes, self._ancestry, self._examine = slots, writes, ancestry, examine
        self._waiting: deque[_Waiting] = deque()
        self._sent: _Sent | None = None
        self._lock = threading.RLock()
        self._is_settling = False
        self.exchanges = 0  # how many tensors collectives have been given

    @property
    def is_in_use(self) -> bool:
        return self.slots.is_in_use

    # Queueing

    def adopt(self, operand: Operand) -> None:
        """A CPU tensor, whose label is exact, is on its way to a device."""
        if label := operand.label:
            write = whole(operand.value, label, bool(operand.stats.nan))
            self._writes.remember(operand.record, write)

    def note_scalars(self, records: Sequence[int], scalars: Sequence[float]) -> None:
        """The op that wrote these records was given non-finite Python numbers."""
        for record in records:
            self._ancestry.note_scalars(record, scalars)

    def escape(self, dense: Tensor, site: Site) -> None:
        writer = self._storages.writer(dense)
        self.later(lambda: self._ancestry.escape(writer, site))

    def exchange(self, dense: Tensor, site: Site, send: Callable[[Label], None]) -> None:
        writer, self.exchanges = self._storages.writer(dense), self.exchanges + 1
        self._scanner.before_write(dense, is_overwritten=False)
        self._writes.exchanged.put(writer, site)
        self.later(lambda: send(self._writes.label_of(writer)))

    def later(self, action: Callable[[], None]) -> None:
        """Run it when what has been queued so far is known: at once, if nothing has been."""
        if not self.is_in_use:
            action()
            return
        with self._lock:
            moment = Moment(self._clock.step, self._writer.position())
            self._waiting.append(_Waiting(moment, action))

    # Settling

    def settle(self) -> None:
        """Wait for the devices, complete the records, and run what was waiting for them."""
        if self.is_in_use:
            with self._lock:
                if not self._is_settling:
                    self._settle(self._send())

    def settle_if_arrived(self) -> None:
        """In the middle of an op, where no wait is safe. Call it again until the ring has room."""
        with self._lock:
            if not self._is_settling:
                self._sent = self._sent or self._send()
                if self.slots.have_arrived():
                    self._settle(self._sent)

    def _send(self) -> _Sent:
        sent = _Sent(self._writer.position(), len(self._waiting))
        self._scanner.measure_held()
        self.slots.send()
        return sent

    def _settle(self, sent: _Sent) -> None:
        self._is_settling, self._sent, ring = True, None, self._writer.ring
        try:
            self.slots.receive()
            window = Window(*ring.records(ring.header[HEAD], sent.end), self.slots.figures)
            ring.overwrite_records(window.first, window.records.tobytes())  # births read from it
            self._follow(window, deque(self._waiting.popleft() for _ in range(sent.judgements)))
            if ring.header[HELD]:
                ring.header[HEAD] = self._first_pending(sent.end)
        finally:
            self._is_settling = False

    def _follow(self, window: Window, waiting: deque[_Waiting]) -> None:
        self._ancestry.note_partial_writes(window)
        suspects = self._ancestry.unexplained(window)
        examination = self._examine(window, suspects) if suspects else None
        notable = [*window.non_finite(), *(examination.records if examination else ())]
        for id in sorted({*notable, *window.touching([*self._writes.records(), *notable])}):
            while waiting and waiting[0].moment.position <= id:
                self._run(waiting.popleft())
            with self._clock.as_of(Moment(int(window[id]["step"]), id + 1)):
                self._ancestry.follow(window, id, examination.of(id) if examination else None)
        self._ancestry.forget_scalars_before(window.end)
        if notable:
            self._writer.ring.overwrite_records(window.first, window.records.tobytes())
        for rest in waiting:
            self._run(rest)

    def _run(self, waiting: _Waiting) -> None:
        with self._clock.as_of(waiting.moment):
            waiting.action()

    def _first_pending(self, start: int) -> int:
        """The judgements have written records too, and a killed process would lose them."""
        first, data = self._writer.ring.records(start, end := self._writer.position())
        pending = np.flatnonzero(np.frombuffer(data, VALUE)["kind"] == Kind.PENDING)
        return first + int(pending[0]) if len(pending) else end
