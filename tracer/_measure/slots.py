"""Bringing figures from the devices to the host, where each tensor's have a slot.

Copies go to pinned memory on the stream that made the figures, and an event follows them. So the
host waits for nothing but the program's own work on that stream.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nandbg._base.notices import log_swallowed
from nandbg.tracer._compat.devices import on_stream
from nandbg.tracer._compat.private import to_list, to_numpy
from nandbg.tracer._measure import batches
from nandbg.tracer._measure.batches import Hold, Results

SLOTS = 2**18  # twice as many as may wait, so that none is used again before it is read
UNMEASURED_WITNESS = -1.0
_MAX_UNSENT = 4096  # results: each takes a block of the device's allocator
# Ranges cost a launch each. They are taken for whole steps, and of one output in so many.
_RANGED_ONE_IN = 16
_FIRST_RANGES, _MOST_RANGES_AT_ONCE = 1024, 8192


class Pending(NamedTuple):
    """Stands in a record for statistics that are still on a device, and says what was written."""

    slot: int
    reads_part: bool = False  # the op read only part of some storage
    is_solid: bool = True  # it wrote every byte from `start` to `end`
    left_in_place: int = 0  # the earlier write that this one, being partial, did not cover
    start: int = 0
    end: int = 0


class Fetch:
    """The value of a one-element tensor, there once the slots have been received."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)

    @property
    def value(self) -> float:
        return float(to_list(self._copy.reshape(1))[0])


class Slots:
    """Has batches measured on their own streams, and files the figures as they arrive."""

    def __init__(self) -> None:
        self.is_in_use = False
        self.has_lost = False  # a device refused work, as it does once an assertion has failed
        self.figures = np.empty((SLOTS, 4))
        self.lock = threading.RLock()
        self._unsent: dict[torch.Stream | None, list[Results]] = defaultdict(list)
        self._unsent_count = 0
        self._sent: list[tuple[Sequence[Results], Tensor]] = []
        self._events: dict[torch.Stream, torch.Event] = {}
        self._range_credit, self._takes_ranges = float(_FIRST_RANGES), True

    def measure(self, holds: Sequence[Hold]) -> None:
        self.is_in_use = True
        self.figures[[hold[0] for hold in holds]] = np.nan, UNMEASURED_WITNESS, np.nan, np.nan
        by_stream, ranged = defaultdict(list), defaultdict(list)
        for slot, tensor, stream, may_range in holds:
            if tensor is not None:
                by_stream[stream].append((slot, tensor))
                if may_range and self._affords_a_range() and tensor.is_contiguous():
                    ranged[stream].append((slot, tensor))
        for stream, held in by_stream.items():
            with self._on(stream):
                self._unsent[stream] += [*batches.norms(held), *batches.ranges(ranged[stream])]
            self._unsent_count += len(held)
        if self._unsent_count > _MAX_UNSENT:
            self.send()

    def _affords_a_range(self) -> bool:
        self._takes_ranges &= self._range_credit > -_MOST_RANGES_AT_ONCE
        self._range_credit += 1 / _RANGED_ONE_IN - self._takes_ranges
        return self._takes_ranges

    def fetch(self, tensor: Tensor) -> Fetch:
        with self.lock:
            self.is_in_use = True
            self._unsent.setdefault(stream_of(tensor), [])
            return Fetch(tensor)

    def sum_now(self, tensors: Sequence[Tensor]) -> float:
        """Of all their elements, in one wait. 0 if the device refuses."""
        with self._on(None):
            sums = [tensor.sum(dtype=torch.float32) for tensor in tensors]
            return float(functools.reduce(torch.add, sums)) if sums else 0
        return 0

    def send(self) -> None:
        """Start copying all that has been measured."""
        with self.lock:
            unsent, self._unsent, self._unsent_count = self._unsent, defaultdict(list), 0
            for stream, results in unsent.items():
                with self._on(stream):
                    self._send(results)
                    if stream is not None:
                        self._events[stream] = stream.record_event()

    def _send(self, results: Sequence[Results]) -> None:
        by_dtype = defaultdict(list)
        for some in results:
            by_dtype[some.values[0].dtype].append(some)
        for alike in by_dtype.values():
            values = torch.stack([value for some in alike for value in some.values])
            places = [some._replace(values=()) for some in alike]
            self._sent.append((places, values.to("cpu", non_blocking=True)))

    def have_arrived(self) -> bool:
        with self.lock, self._on(None):
            return all(event.query() for event in self._events.values())
        return True

    def receive(self) -> None:
        """Wait for what has been sent."""
        with self.lock, self._on(None):
            events, self._events, sent, self._sent = self._events, {}, self._sent, []
            self._takes_ranges = self._range_credit > 0
            for event in events.values():
                event.synchronize()
            for places, values in sent:
                self._file(places, to_numpy(values.double()))

    def _file(self, places: Sequence[Results], values: NDArray[np.float64]) -> None:
        start = 0
        for columns, slots, _ in places:
            for column in columns:
                self.figures[list(slots), column] = values[start : start + len(slots)]
            start += len(slots)

    @contextlib.contextmanager
    def _on(self, stream: torch.Stream | None) -> Iterator[None]:
        try:
            with on_stream(stream) if stream else contextlib.nullcontext():
                yield
        except RuntimeError as error:  # the program will hear of it from its own next op
            log_swallowed(error, "measuring on a device")
            self.has_lost = True


def stream_of(tensor: Tensor) -> torch.Stream | None:
    return None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)
