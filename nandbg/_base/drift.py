"""Telling whether a series of numbers has drifted, and since when. It knows nothing of traces.

`Level` follows a loss during a run, and says what would be a leap and whether it has run away.
`Approach` asks, during a run, whether a quantity is on course for a
limit. `excursions` asks how the last value of a finished series stands out, and `start_of_drift`
whether it got there gradually. `departure` asks when a series left its early range for good.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from statistics import median
from typing import Literal, NamedTuple

MIN_EARLY = 3  # points: fewer say nothing of what is usual
_FAR = 1.0  # decades: healthy values wander by less than ten times
# A log scale has no place for a value that reached zero or crossed it, so it counts as this many
# decades. Zero outranks nearly any finite move, since it is what makes a pole. A tensor that is
# all zeros comes just after one whose smallest value alone fell there, which says more.
_AT_ZERO, _ALL_ZERO, _ACROSS_ZERO = 20.0, 19.0, 3.0
_NEARLY_ZERO = 5.0  # decades down: an exact zero after this was on its way
_TINY = 1e-320  # stands in for zero under a logarithm
_TINY_RATIO = 1e-45  # the same for a ratio: float32 holds nothing smaller

_COARSER = 4  # each scale's window is this many of the one below
_SCALES = 9  # so the slowest drift that shows takes 4^8 windows for each point
_POINTS = 6  # fewer rise steadily by chance too often
_COUNTER_POWER = 3  # of the step: a sum of sums of a counter grows no faster
_HORIZON = 3.0  # it must be on course to arrive within this many times the span it was seen for

_RECENT_BLOCKS = 3
_LEAP = 100.0  # times a loss's spread: heavy tails at a batch size of 1 reach about half of that
_RUNAWAY_DECADES = 5  # above its best: a critic's loss may grow by four as the returns do


@dataclass
class _Scale:
    """The latest windows of one width, each with the step and size of its largest value."""

    points: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_POINTS))
    window: int = -1


class Approach:
    """Watches one quantity, as it comes in, for a steady rise toward a limit at any time scale."""

    def __init__(self) -> None:
        self._scales = [_Scale() for _ in range(_SCALES)]

    def add(
        self, window: int, step: int, size: float, *, near: float, limit: float
    ) -> list[tuple[int, float]]:
        """Take a window's largest size. Past `near`, returns the points of a rise if it has one."""
        point = (step, size)
        for scale in self._scales:
            if scale.window != window:
                scale.points.append(point)
                scale.window = window
            elif size > scale.points[-1][1]:
                scale.points[-1] = point
            is_near = size >= near and scale.points[-1] is point
            if is_near and _is_on_course(scale.points, limit):
                return list(scale.points)
            window //= _COARSER
        return []


def _is_on_course(points: Sequence[tuple[int, float]], limit: float) -> bool:
    if len(points) < _POINTS:
        return False
    steps, sizes = zip(*points, strict=True)
    moves = [after - before for before, after in pairwise(sizes)]
    rise = sizes[-1] - sizes[0]
    # One dip is noise. One move that is most of the rise is a jump, which foretells nothing.
    is_steady = sum(move > 0 for move in moves) >= len(moves) - 1 and max(moves) < 0.7 * rise
    # A counter, or any power of the step, slows down like this on a log scale.
    is_slowing = all(b < a for a, b in pairwise(moves)) and moves[-1] < moves[0] / 2
    # A device's values are sampled at uneven steps, which hides that.
    gaps = [b - a for a, b in pairwise(steps[:-1])]  # the last window has only begun
    if max(gaps) > 2 * min(gaps) and 0 < steps[0] < steps[-1]:
        is_slowing |= rise <= _COUNTER_POWER * math.log10(steps[-1] / steps[0])
    has_not_stopped = moves[-1] > 0.05 * rise and not is_slowing  # a quarter of an even move
    # A rise of under a twentieth of the range is within what healthy values wander.
    is_far_enough = rise >= limit / 20 and limit - sizes[-1] <= _HORIZON * rise
    return is_steady and has_not_stopped and is_far_enough


class Range(NamedTuple):
    """The smallest and largest finite values of a quantity at one step."""

    step: int
    min: float
    max: float

    @property
    def size(self) -> float:
        return abs(max(-self.min, self.max))


@dataclass(frozen=True)
class Excursion:
    """One extreme of a quantity, step by step, and the way in which its last value stands out."""

    extreme: Literal["largest", "smallest"]
    values: list[float]
    direction: Literal[1, -1]  # up or down
    is_logarithmic: bool  # its moves are measured in decades
    decades: float  # from its early values to its last one

    def distances(self) -> list[float]:
        """The values on a scale that rises toward the trouble."""
        if self.is_logarithmic:
            return [self.direction * _decades(value) for value in self.values]
        return [self.direction * value for value in self.values]

    def as_exponent(self) -> "Excursion":
        """The same excursion in the input of exp, if these positive values are its output."""
        return replace(self, values=[math.log(v) for v in self.values], is_logarithmic=False)


class Departure(NamedTuple):
    """The step at which a quantity left its early range for good, and how."""

    step: int
    decades: float  # how far away it ended
    words: str


def excursions(ranges: Sequence[Range]) -> Iterator[Excursion]:
    """How far the last range is above the early ones, and how far below. Either may be negative."""
    sizes = [one.size for one in ranges]
    lows = [one.min + 0.0 for one in ranges]  # -0.0 + 0.0 is 0.0
    usual_size, usual_low = max(_early(sizes)), min(_early(lows))
    if usual_size > 0 and sizes[-1] > 0:
        yield Excursion("largest", sizes, 1, True, _decades(sizes[-1] / usual_size))
    if usual_low > 0 and lows[-1] < 0:
        yield Excursion("smallest", lows, -1, False, _ACROSS_ZERO)
    elif usual_low > 0 and lows[-1] > 0:
        yield Excursion("smallest", lows, -1, True, _decades(usual_low / lows[-1]))
    elif usual_low > 0 and lows[-2] > 0:  # a zero that was there before did no harm then
        yield Excursion("smallest", lows, -1, True, _AT_ZERO)
    elif usual_size > 0 and sizes[-1] == 0:
        yield Excursion("largest", sizes, -1, True, _ALL_ZERO)


def start_of_drift(excursion: Excursion) -> int | None:
    """The index at which it left its usual range, or None if it got where it is at once.

    It drifted if the three points before the last had already covered half of the way. It left its
    range when it had covered a tenth, for good.
    """
    distances = excursion.distances()
    early, lately = _early(distances), median(distances[-4:-1])
    is_zero = excursion.values[-1] == 0 and excursion.is_logarithmic
    whole_way = 2 * _NEARLY_ZERO if is_zero else distances[-1] - median(early)
    if not 0 < whole_way <= 2 * (lately - median(early)):
        return None
    return _beyond_from(distances[:-1], max(early) + whole_way / 10)


def start_of_growth(sizes: list[float]) -> int | None:
    """The index from which a size has stayed over twice its early one. None if it has not."""
    if not sizes or not 0 < (bound := 2 * median(_early(sizes))) < sizes[-1]:
        return None
    return _beyond_from(sizes, bound)


def departure(ranges: Sequence[Range]) -> Departure | None:
    """When it went ten times beyond what its first tenth held, never to come back."""
    sizes, lows = [one.size for one in ranges], [one.min for one in ranges]
    if len(ranges) <= MIN_EARLY:
        return None
    found = []
    for values, direction, words in (
        (sizes, 1, "largest magnitude has been over 10 times"),
        (lows, -1, "smallest value has been under a tenth of"),
        (sizes, -1, "largest magnitude has been under a tenth of"),
    ):
        usual = max(_early(values)) if direction > 0 else min(_early(values))
        if usual > 0:
            away = [direction * math.log10(max(value / usual, _TINY_RATIO)) for value in values]
            if (start := _beyond_from(away, _FAR)) < len(away):
                step = ranges[start].step
                found.append(Departure(step, away[-1], f"{words} its early {usual:.3g}"))
    return max(found, key=lambda one: one.decades, default=None)


def _early(values: list[float]) -> list[float]:
    """The first tenth of a series is taken to show what is usual for it."""
    return values[: max(len(values) // 10, MIN_EARLY)]


def _beyond_from(distances: list[float], bound: float) -> int:
    """The index from which every distance is over the bound. An early one must be within it."""
    return max(index for index, distance in enumerate(distances) if distance <= bound) + 1


def _decades(value: float) -> float:
    return math.log10(max(value, _TINY))


class Level:
    """Where a loss has lately been, and where it began. It is fed a block of steps at a time."""

    def __init__(self) -> None:
        self._blocks: deque[list[float]] = deque(maxlen=_RECENT_BLOCKS)
        self.start = self.peak = 0.0  # the largest sizes, in the first block and in all
        self.usual = self.spread = 0.0
        self.leap_at = math.inf
        self.best, self.left_best_at = math.inf, 0  # the least median size, and a step
        self._decades_reached_at: list[int] = []  # each one above the best

    def add(self, block: list[float], step: int) -> None:
        """`step` is the one after the block."""
        self._blocks.append(block)
        sizes, recent = sorted(map(abs, block)), sorted(chain.from_iterable(self._blocks))
        self.start, self.peak = self.start or sizes[-1], max(self.peak, sizes[-1])
        self.usual = recent[len(recent) // 2]
        # A loss that is mostly 0 has only its peak to go by.
        high = recent[len(recent) * 9 // 10]
        self.spread = max(high - self.usual, abs(self.usual)) or self.peak
        self.leap_at = self.usual + _LEAP * self.spread if self.spread else math.inf
        if not (size := sizes[len(sizes) // 2]):
            return
        self.best = min(self.best, size)
        if size <= 2 * self.best:
            self.left_best_at = step
        decades = int(math.log10(size) - math.log10(self.best))
        reached = self._decades_reached_at[:decades]
        self._decades_reached_at = reached + [step] * (decades - len(reached))

    @property
    def has_run_away(self) -> bool:
        """Far above its best and its start, and not slowing, as a critic's loss does."""
        steps = self._decades_reached_at
        if len(steps) < _RUNAWAY_DECADES or abs(self.usual) < _LEAP * self.start:
            return False
        return steps[-1] - steps[-2] <= 2 * (steps[-2] - steps[-3]) + len(self._blocks[-1])
