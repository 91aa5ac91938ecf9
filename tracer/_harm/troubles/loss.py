"""One optimizer's loss: a leap from which it does not recover, or a run away from its best."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from nandbg._base.drift import Level
from nandbg._base.text import number
from nandbg._format.records import PARAMETER, Kind
from nandbg.tracer._harm.troubles.trouble import Trouble, records_since
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._probes.writer import RecordWriter

BLOCK = 16  # steps
_NEW = 30.0  # times any earlier loss: a new task or a target's update takes it back to its start
_WATCHED, _LEAST_WATCHED = 50, 5  # steps after a leap: for it to recover, and at the run's end
_WATCHED_SHIFT = 200  # steps, for a new task to be learnt
_HURT, _BADLY_HURT = 3.0, 10.0  # times the spread, above the level from before
# An update throws a weight if it moves its norm by this share, and this many times any before.
_THROWN_SHARE, _THROWN = 0.05, 30.0
_NOTABLE = 0.01  # of the loss's start: a model that has converged may leap far and lose nothing
_STAYING_BLOCKS = 3  # a test of learning rates is over sooner


@dataclass
class Leap:
    """A loss far above its level, and those that have followed it."""

    trouble: Trouble
    loss: float
    usual: float
    spread: float
    peak: float  # of the losses before it
    is_thrown: bool  # the update before it moved a weight as none had
    after: list[float] = field(default_factory=list)

    @property
    def is_a_shift(self) -> bool:
        """Whether the next batches were like it, as a new task's are, with no weight thrown."""
        return not self.is_thrown and median(self.after[:_LEAST_WATCHED]) > self.loss / _BADLY_HURT

    @property
    def bound(self) -> float:
        """Below it, the step has no leap."""
        return self.usual + max(_BADLY_HURT * self.spread, (self.loss - self.usual) / 100)


class LossCourse:
    """Takes each step's loss. `leap_at` is all that a step has to be compared with."""

    def __init__(self, writer: RecordWriter) -> None:
        self._writer, self.level = writer, Level()
        self.block: list[float] = []
        self.leap: Leap | None = None
        self._before: list[float] = []
        self._positions: deque[int] = deque([0], maxlen=2)  # of the records, at the last blocks
        self._runaway: Trouble | None = None
        self._blocks_away = 0
        self._is_told = False  # of a trouble that has not passed

    def leapt(self, loss: float, step: int, site: Site, was_rate_raised: bool) -> Leap | None:
        """For a loss above `leap_at`. Returns the leap, if it is a new one that may be trouble."""
        level = self.level
        if self.leap is not None or self._is_told:
            return None
        is_new = loss > _NEW * max(level.peak, *map(abs, self.block), 0)
        was_level = (
            max([*self._before, *self.block][-2:]) < level.usual + _BADLY_HURT * level.spread
        )
        may_be_thrown = was_level and not was_rate_raised and loss > _NOTABLE * level.start
        thrown = self._thrown_parameter() if may_be_thrown else None
        if not (is_new or thrown):
            return None
        trouble = Trouble("loss-spike", step, site, "", {"position": self._writer.position()})
        trouble.details |= {"parameter": thrown} if thrown else {}
        self.leap = Leap(trouble, loss, level.usual, level.spread, level.peak, bool(thrown))
        return self.leap

    def _thrown_parameter(self) -> int | None:
        _, records = records_since(self._writer, self._positions[0])
        own = records[records["kind"] == Kind.PARAMETER].view(PARAMETER)
        for parameter in np.unique(own["parameter"]).tolist():
            norms = own["weight"][own["parameter"] == parameter, 0]
            moves = np.abs(np.diff(norms))
            if len(moves) >= BLOCK // 2:
                last, before = moves[-2:].max(), moves[:-2].max()
                if last > _THROWN_SHARE * norms[-3] and last > _THROWN * before:
                    return int(parameter)
        return None

    def follow(self, loss: float, step: int) -> Trouble | None:
        """While a leap is open. It is closed once it is known whether the run recovered."""
        assert self.leap is not None
        if step > self.leap.trouble.step:
            self.leap.after.append(loss)
        is_over = self.leap.is_thrown and len(self.leap.after) == BLOCK
        if is_over and (found := self._lasting(_BADLY_HURT)):
            return found
        count = len(self.leap.after)
        is_due = count >= _WATCHED and (count >= _WATCHED_SHIFT or not self.leap.is_a_shift)
        return self.close() if is_due else None

    def close(self) -> Trouble | None:
        is_known = self.leap is not None and len(self.leap.after) >= _LEAST_WATCHED
        found, self.leap = self._lasting(_HURT) if is_known else None, None
        return found

    def _lasting(self, spreads: float) -> Trouble | None:
        leap = self.leap
        assert leap is not None
        # A model learns a new task from about where it began the first.
        least = _BADLY_HURT * leap.peak if leap.is_a_shift else leap.usual + spreads * leap.spread
        if not (now := median(leap.after[-BLOCK:])) > least:
            return None
        figures = (number(one, 2) for one in (leap.usual, max(leap.loss, *leap.after), now))
        told = "the loss leapt from about {} to {}, and was still {}".format(*figures)
        leap.trouble.message = f"{told} after {len(leap.after)} more steps"
        self.leap, self._is_told = None, True
        return leap.trouble

    def end_block(self, step: int, site: Site) -> Iterator[Trouble]:
        level, self._before, self.block = self.level, self.block, []
        level.add(self._before, step + 1)
        self._positions.append(self._writer.position())
        self._is_told &= level.left_best_at <= step
        if self._is_told or self.leap or not level.has_run_away:
            self._runaway, self._blocks_away = None, 0
            return
        sizes = (number(one, 2) for one in (level.best, max(self._before, key=abs)))
        message = "the loss has grown from about {} to {}".format(*sizes) + f" by step {step}"
        self._runaway = Trouble("diverged", level.left_best_at, site, message)
        self._blocks_away += 1
        if self._blocks_away >= _STAYING_BLOCKS:
            self._is_told = True
            yield self._runaway

    def at_end(self, step: int, site: Site) -> Iterator[Trouble]:
        if len(self.block) >= _LEAST_WATCHED:
            yield from self.end_block(step, site)
        if self._runaway and not self._is_told:
            yield self._runaway
