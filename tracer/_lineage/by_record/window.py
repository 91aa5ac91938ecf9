"""The records that one wait for the devices completes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nandbg._format.records import HAS_INF, HAS_NAN, PENDING, UNKNOWN_COUNT, VALUE, Kind
from nandbg.tracer._measure.batches import HIGH, LOW, NORM, WITNESS
from nandbg.tracer._measure.slots import UNMEASURED_WITNESS
from nandbg.tracer._measure.stats import Stats
from nandbg.tracer._torch.tensors import Span

_FIGURES = ("nan_count", "inf_count", "min", "max", "mean", "norm")
_MAX_UNMEASURED_IN_A_ROW = 16  # each takes a pass over the window; past that, every output is taken


class Written(NamedTuple):
    """What a pending record said of its op, beside its slot."""

    span: Span
    left_in_place: int
    reads_part: bool


class Window:
    """A copy of some records, by their ids, with the figures of the pending ones filled in."""

    def __init__(self, first: int, data: bytes, figures: NDArray[np.float64]) -> None:
        self.first, self.records = first, np.frombuffer(bytearray(data), VALUE)
        self.end = first + len(self.records)
        self._as_queued = np.frombuffer(data, PENDING)
        self._was_pending = self._as_queued["kind"] == Kind.PENDING
        self._complete(figures[self._as_queued["slot"][self._was_pending]])

    def _complete(self, figures: NDArray[np.float64]) -> None:
        """The witness tells finite, Inf and NaN apart, but counts nothing. A NaN hides any Inf."""
        records, pending, witness = self.records, self._was_pending, figures[:, WITNESS]
        has_nan, has_inf = np.isnan(witness), np.isinf(witness)
        is_unknown = has_nan | (witness == UNMEASURED_WITNESS)
        records["kind"][pending] = Kind.VALUE
        records["flags"][pending] = np.select([has_nan, has_inf], [HAS_NAN, HAS_INF])
        records["nan_count"][pending] = np.where(is_unknown, UNKNOWN_COUNT, 0)
        records["inf_count"][pending] = np.where(is_unknown | has_inf, UNKNOWN_COUNT, 0)
        finite = np.where(np.isfinite(figures), figures, np.nan)
        for name, column in (("min", LOW), ("max", HIGH), ("norm", NORM)):
            records[name][pending] = finite[:, column]
        records["mean"][pending] = np.nan

    def __contains__(self, id: int) -> bool:
        return self.first <= id < self.end

    def __getitem__(self, id: int) -> np.void:
        record: np.void = self.records[id - self.first]
        return record

    def was_pending(self, id: int) -> bool:
        return id in self and bool(self._was_pending[id - self.first])

    def written(self, id: int) -> Written:
        if not self.was_pending(id):
            return Written(Span(0, 0, False), 0, False)
        one = self._as_queued[id - self.first]
        span = Span(int(one["start"]), int(one["end"]), bool(one["is_solid"]))
        return Written(span, int(one["left_in_place"]), bool(one["reads_part"]))

    def inputs(self, id: int) -> list[int]:
        """In the order of the op's operands."""
        start, kinds = id - self.first, self.records["kind"]
        end = start + 1
        while end < len(kinds) and kinds[end] == Kind.MORE_INPUTS:
            end += 1
        return [one for one in self.records["inputs"][start:end].ravel().tolist() if one]

    def is_measured(self, id: int) -> bool:
        return bool(self[id]["flags"] or self[id]["nan_count"] != UNKNOWN_COUNT)

    def set_figures(self, id: int, stats: Stats, born: int) -> None:
        record = self[id]
        record["flags"] = stats.flags | born
        for name, value in zip(_FIGURES, stats, strict=True):
            record[name] = value

    def non_finite(self) -> list[int]:
        return self._ids(self._was_pending & (self.records["flags"] != 0))

    def partial_writes(self) -> list[int]:
        return self._ids(self._was_pending & (self._as_queued["left_in_place"] != 0))

    def touching(self, tainted: list[int]) -> list[int]:
        """The other outputs that may have read one of these writes, or left part of it in place.

        An output that went unmeasured may pass the value on, and so may a partial write.
        """
        if not tainted:
            return []
        records, kinds = self.records, self.records["kind"]
        is_open = ((kinds == Kind.VALUE) & (records["flags"] == 0)) | (kinds == Kind.MORE_INPUTS)
        is_unmeasured = (kinds == Kind.VALUE) & (records["nan_count"] == UNKNOWN_COUNT)
        left = np.where(self._was_pending, self._as_queued["left_in_place"], 0)
        # A partial write may be one of thousands in a row, so all are taken at once.
        found = is_open & (left != 0)
        reached = np.array([*tainted, *self._ids(found)], np.uint64)
        for _ in range(_MAX_UNMEASURED_IN_A_ROW):
            if not len(reached):
                break
            reads = is_open & ~found & np.isin(records["inputs"], reached).any(1)
            continued = np.flatnonzero(reads & (kinds == Kind.MORE_INPUTS))
            reads[continued - records["link"][continued]] = True
            reads &= is_open & ~found
            found |= reads
            reached = np.array(self._ids(reads & is_unmeasured), np.uint64)
        else:
            found = is_open
        return self._ids(found & (kinds == Kind.VALUE))

    def _ids(self, chosen: NDArray[np.bool_]) -> list[int]:
        return [self.first + index for index in np.flatnonzero(chosen).tolist()]
