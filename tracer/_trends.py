"""Early warning: a quantity that keeps moving toward the limit of its dtype.

Sizes are in decades from 1, on the side that fails. Only records that are already far from 1 are
looked at, so a healthy run pays for one vectorised filter every few steps.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nandbg import _records, _ring
from nandbg._output import number
from nandbg._records import Kind
from nandbg.tracer._cache import Cache
from nandbg.tracer._findings import Findings
from nandbg.tracer._probe import Probe
from nandbg.tracer._sites import Site

_WINDOW = 4  # steps; each coarser level's window is this many of the one below
_LEVELS, _POINTS = 9, 6
_MAX_RECORDS = 2**16
_LARGE, _SMALL = 256.0, 1e-4
_HORIZON = 3.0  # it must be on course to arrive within this many times the span it was seen for
# The position of the operand that must stay away from 0.
_DIVISORS = {"div": 1, "div_": 1, "reciprocal": 0, "reciprocal_": 0}
_UNDER_A_SLOPE = dict.fromkeys(("log", "log_", "log2", "log10", "rsqrt"), 0)


class _Quantity(NamedTuple):
    site: int  # 0 for the gradient norm
    is_small: bool


class _Limit(NamedTuple):
    decades: float
    alarming: float  # the share of the way there at which a trend is reported
    dtype: str


@dataclass
class _Level:
    points: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_POINTS))
    window: int = -1


class Trends:
    def __init__(self, probe: Probe, findings: Findings) -> None:
        self._probe, self._findings = probe, findings
        self._steps = 0
        self._next_record = _ring.FIRST_ID
        self._levels: Cache[_Quantity, list[_Level]] = Cache()
        self._is_done = False

    def after_step(self, step_site: Site) -> None:
        self._steps += 1
        if self._steps % _WINDOW or self._is_done or self._findings.is_harmed:
            return
        end = self._probe.ring.header[_ring.HEAD]
        first, data = self._probe.ring.records(max(self._next_record, end - _MAX_RECORDS), end)
        self._next_record = end
        records = np.frombuffer(data, _records.VALUE)
        found = {**self._large(records), **self._small(records, first), **_gradient_norm(records)}
        alarms = [
            ((round(size / limit.decades, 2), -quantity.site), quantity, limit, trend)
            for quantity, (size, limit) in found.items()
            if (trend := self._add(quantity, size, limit))
        ]
        if alarms:  # the closest to its limit, and of equals the one that the program runs first
            self._warn(*max(alarms)[1:], step_site)

    def _large(self, records: NDArray[np.void]) -> dict[_Quantity, tuple[float, _Limit]]:
        sizes = np.fmax(records["max"], -records["min"])
        chosen = np.flatnonzero((sizes > _LARGE) & (records["kind"] == Kind.VALUE))
        found = {}
        for index in _largest_by_site(records["site"][chosen], sizes[chosen], chosen):
            site = self._probe.sites.by_id(int(records["site"][index]))
            _, dtype = self._probe.sites.layouts.get(int(records["layout"][index]), ((), None))
            if _is_model_code(site) and (limit := _limit(dtype, is_squared=True)):
                found[_Quantity(site.id, False)] = (math.log10(sizes[index]), limit)
        return found

    def _small(
        self, records: NDArray[np.void], first: int
    ) -> dict[_Quantity, tuple[float, _Limit]]:
        """A divisor that is exactly 0, or of either sign, shows no trend."""
        is_value, lowest = records["kind"] == Kind.VALUE, records["min"]
        is_small = is_value & (lowest > 0) & (lowest < _SMALL)
        found = {}
        for position in (0, 1) if is_small.any() else ():
            operands = records["inputs"][:, position].astype(np.int64) - first
            readers = np.flatnonzero(is_value & (operands >= 0))
            readers = readers[is_small[operands[readers]]]
            sites, sizes = records["site"][readers], -lowest[operands[readers]]
            for index in _largest_by_site(sites, sizes, readers):
                site = self._probe.sites.by_id(int(records["site"][index]))
                if not _is_model_code(site):
                    continue
                divides = _DIVISORS.get(site.op or "") == position
                _, dtype = self._probe.sites.layouts.get(int(records["layout"][index]), ((), None))
                if (divides or _UNDER_A_SLOPE.get(site.op or "") == position) and (
                    limit := _limit(dtype, is_squared=divides)
                ):
                    found[_Quantity(site.id, True)] = (-math.log10(lowest[operands[index]]), limit)
        return found

    def _add(self, quantity: _Quantity, size: float, limit: _Limit) -> list[tuple[int, float]]:
        """Take a window's extreme. Returns the points of a trend, if they are alarming."""
        levels = self._levels.get(quantity)
        levels = levels or self._levels.put(quantity, [_Level() for _ in range(_LEVELS)])
        window, point = self._steps // _WINDOW, (self._probe.step, size)
        for level in levels:
            if level.window != window:
                level.points.append(point)
                level.window = window
            elif size > level.points[-1][1]:
                level.points[-1] = point
            is_near = size >= limit.alarming * limit.decades and level.points[-1] is point
            if is_near and _is_on_course([size for _, size in level.points], limit.decades):
                return list(level.points)
            window //= _WINDOW
        return []

    def _warn(
        self, quantity: _Quantity, limit: _Limit, trend: list[tuple[int, float]], step_site: Site
    ) -> None:
        self._is_done = True
        site = self._probe.sites.by_id(quantity.site) if quantity.site else step_site
        sign = -1 if quantity.is_small else 1
        (start, before), (_, now) = trend[0], trend[-1]
        bound = limit.decades if now < limit.decades else 2 * limit.decades  # it is not squared
        values = [number(10 ** (sign * min(decades, 308)), 2) for decades in (before, now, bound)]
        message = (
            f"{_described(quantity, site)} has {'fallen' if quantity.is_small else 'grown'} "
            f"steadily from {values[0]} at step {start} to {values[1]}, and {limit.dtype} "
            f"arithmetic on it can fail near {values[2]}"
        )
        self._findings.warn("approaching-limit", (), site, message)


def _largest_by_site(
    sites: NDArray[np.uint32], sizes: NDArray[np.float64], indices: NDArray[np.intp]
) -> list[int]:
    if not len(indices):
        return []
    order = np.argsort(-sizes)
    largest: list[int] = indices[order[np.unique(sites[order], return_index=True)[1]]].tolist()
    return largest


def _gradient_norm(records: NDArray[np.void]) -> dict[_Quantity, tuple[float, _Limit]]:
    norms = records.view(_records.PARAMETER)["grad"][records["kind"] == Kind.PARAMETER, 0]
    norms = norms[(norms > _LARGE) & (norms < math.inf)]
    limit = _limit(torch.float32, is_squared=True)
    return {_Quantity(0, False): (math.log10(norms.max()), limit)} if len(norms) and limit else {}


def _is_model_code(site: Site) -> bool:
    """GradScaler pushes its products toward the limit on purpose."""
    is_scaling = bool(site.stack) and site.stack[0].in_torch.startswith("amp/")
    return site.phase == "forward" and not is_scaling


def _limit(dtype: object, is_squared: bool) -> _Limit | None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        return None
    decades, name = math.log10(torch.finfo(dtype).max), str(dtype).removeprefix("torch.")
    if (
        dtype is torch.float16
    ):  # its squares are taken in float32, and values in the hundreds are usual
        return _Limit(decades, 0.75, name)
    return _Limit(decades / 2 if is_squared else decades, 0.5, name)


def _is_on_course(sizes: list[float], limit: float) -> bool:
    if len(sizes) < _POINTS:
        return False
    moves = [after - before for before, after in pairwise(sizes)]
    rise = sizes[-1] - sizes[0]
    is_steady = sum(move > 0 for move in moves) >= len(moves) - 1 and max(moves) < 0.7 * rise
    # A counter, or any power of the step, slows down like this on a log scale.
    is_slowing = all(b < a for a, b in pairwise(moves)) and moves[-1] < moves[0] / 2
    has_not_stopped = moves[-1] > 0.05 * rise and not is_slowing
    is_far_enough = rise >= limit / 20 and limit - sizes[-1] <= _HORIZON * rise
    return is_steady and has_not_stopped and is_far_enough


def _described(quantity: _Quantity, site: Site) -> str:
    if not quantity.site:
        return f"the largest gradient norm at {site.where}"
    place = f"at {site.where}" + (f" (in {site.via})" if site.via else "")
    if not quantity.is_small:
        return f"the largest output of {site.op} {place}"
    return f"the smallest {'divisor' if site.op in _DIVISORS else f'input of {site.op}'} {place}"
