"""Measuring tensors: at once where that stalls nothing, and otherwise on their own device."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from nandbg._base.notices import log_swallowed
from nandbg.tracer._compat.devices import peak_bytes_on
from nandbg.tracer._measure.located import Located
from nandbg.tracer._measure.slots import Pending, Slots
from nandbg.tracer._measure.stats import EMPTY, UNMEASURED, UNSCANNED, Measure, Stats
from nandbg.tracer._probes.holds import Holds
from nandbg.tracer._torch.tensors import can_be_non_finite, dense_part

MAX_INPUT_SCAN = 2**22  # elements: a larger input may be a whole data set, mapped from disk
# What a batch may keep alive: some bytes, or a share of the most that the device has had allocated.
_HELD_BYTES, _HELD_SHARE = 4 * 2**20, 0.015
_BATCHES_BETWEEN_LOOKS = 32  # at that memory


class _Replaying(threading.local):
    """Set while this thread runs a step again, and may wait for a device as it likes."""

    is_so = False


class Scanner(ABC):
    """Decides when a tensor is measured. Each probe adds its own fast way to do it at once."""

    def __init__(self, holds: Holds, slots: Slots, defers_cpu: bool) -> None:
        self._holds, self._slots, self.defers_cpu = holds, slots, defers_cpu
        self._replaying, self._batches = _Replaying(), 0

    def is_deferred(self, dense: Tensor) -> bool:
        """Whether reading its values now would stall a device."""
        return (self.defers_cpu or not dense.is_cpu) and not self._replaying.is_so

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """In here, this thread treats a device's tensors as it does the host's."""
        before, self._replaying.is_so = self._replaying.is_so, True
        try:
            yield
        finally:
            self._replaying.is_so = before

    def defer(
        self,
        dense: Tensor | None,
        *,
        is_new: bool = True,
        is_needed: bool = False,
        may_range: bool = True,
    ) -> Pending | Stats:
        """Hold the tensor for the next batch, unless there is nothing to learn from it."""
        if dense is None:
            return UNSCANNED
        if not (can_be_non_finite(dense) and dense.numel()):
            return EMPTY
        end = dense.untyped_storage().nbytes()
        if dense.is_complex():
            dense, may_range = torch.view_as_real(dense.resolve_conj()), False
        elif dense.element_size() == 1:
            dense, is_new = dense.bfloat16(), True  # it holds every float8, which no norm takes
        slot, is_full = self._holds.add(dense, is_new, is_needed, may_range)
        if is_full:
            self.measure_held()
        return Pending(slot, end=end)

    def before_write(self, dense: Tensor, is_overwritten: bool) -> None:
        if self.is_deferred(dense) and self._holds.release(dense, is_overwritten):
            self.measure_held()

    def measure_held(self) -> None:
        """Call this too before anything writes to a device unseen."""
        with self._slots.lock:
            if not (holds := self._holds.take()):
                return
            if self._batches % _BATCHES_BETWEEN_LOOKS == 0:
                self._holds.allow(max(_HELD_BYTES, int(_HELD_SHARE * _peak_bytes(holds[0][2]))))
            self._batches += 1
            self._slots.measure(holds)

    def measure_one(self, tensor: Tensor | None, may_stall: bool = False) -> Measure | None:
        """None if it is deferred."""
        dense = None if tensor is None else dense_part(tensor)
        if dense is None or not can_be_non_finite(dense):
            return UNMEASURED
        if self.is_deferred(dense) and not may_stall:
            return None
        stats = self.scan(dense)
        norm = math.nan if stats.nan else math.inf if stats.inf else stats.norm
        return norm if dense.numel() else 0, stats.nan, stats.inf

    def locate(self, dense: Tensor, stats: Stats) -> Located | None:
        """None if the probe has no quick way."""
        return None

    @abstractmethod
    def scan(self, dense: Tensor) -> Stats:
        """Now, even if a device must be waited for."""

    @abstractmethod
    def measure(self, tensors: list[Tensor], gradients: bool) -> list[Measure | None]:
        """`measure_one` of each tensor or its gradient, reusing what this step's ops have found."""

    @abstractmethod
    def end_step(self) -> None:
        """The weights have been measured, and anything may write to them from here on."""


def _peak_bytes(stream: torch.Stream | None) -> int:
    try:
        return peak_bytes_on(stream.device) if stream else 0
    except (AttributeError, RuntimeError) as error:  # not every allocator keeps count
        log_swallowed(error, "asking for a device's memory")
        return 0
