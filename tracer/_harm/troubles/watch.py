"""Following each optimizer's course, and warning of a trouble once it has lasted.

An ordinary step costs a few comparisons here. The rest is done for one step in each block.
"""

import math
import weakref
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Protocol

from torch.optim import Optimizer

from nandbg._format.inquiry import Inquiry
from nandbg.tracer._harm.findings import Findings
from nandbg.tracer._harm.optimizers import Known
from nandbg.tracer._harm.readings import Gauge
from nandbg.tracer._harm.troubles.gradients import GradientCourse, Look, When
from nandbg.tracer._harm.troubles.loss import BLOCK, Leap, LossCourse
from nandbg.tracer._harm.troubles.passes import Passes
from nandbg.tracer._harm.troubles.states import Buffers, Moments, Normalisers
from nandbg.tracer._harm.troubles.trouble import Trouble
from nandbg.tracer._journal.names import Names
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.cache import Cache

_MAX_INQUIRIES = 4  # leaps that are replayed in one run: each holds it up, and may come to nothing
_BUFFER_BLOCKS = 2  # between looks at the buffers
_SOON = 5  # steps after the learning rate was raised


class AskOfLoss(Protocol):
    """Replays the step that is under way. Returns what that showed, and the step's file."""

    def __call__(self, loss: float, bound: float) -> tuple[Inquiry, Path | None]: ...


class Course:
    """How training has gone for one optimizer's parameters, since they were new."""

    def __init__(self, loss: LossCourse, gradients: GradientCourse, moments: Moments) -> None:
        self.loss, self.gradients, self.moments = loss, gradients, moments
        self.known: Known | None = None
        self.steps = 0
        self.norms: list[float] = []  # the largest gradient's, at each step of the block
        self.usual_norm = 0.0
        self.last: tuple[weakref.ref[Optimizer], Site] | None = None
        self.saved: Path | None = None  # the step of the leap that is open


class Troubles:
    """Is told of each backward pass and update."""

    def __init__(
        self,
        sites: Sites,
        names: Names,
        writer: RecordWriter,
        clock: Clock,
        gauge: Gauge,
        findings: Findings,
        ask: AskOfLoss,
    ) -> None:
        self._sites, self._names, self._writer, self._clock = sites, names, writer, clock
        self._findings, self._ask = findings, ask
        self._courses: Cache[int, Course] = Cache()  # by an optimizer's generation
        self._passes, self._normalisers = Passes(sites, writer), Normalisers()
        self._buffers = Buffers(sites, names, writer, gauge)
        self._inquiries = self._blocks = self._began_at = 0

    def course_of(self, known: Known, loss: float | None) -> Course:
        """Another optimizer for the same parameters goes on with it, unless its loss is another."""
        course = self._courses.get(known.generation)
        if course is not None and course.known is known:
            return course
        if course is None or (loss is not None and loss > course.loss.level.leap_at):
            gradients = GradientCourse(self._sites, self._names, self._writer)
            course = Course(LossCourse(self._writer), gradients, Moments(self._names))
            self._courses.put(known.generation, course)
        course.known = known
        return course

    def backward(self) -> None:
        passes = self._passes
        passes.count += 1
        if passes.count >= passes.look_at:
            self._tell(passes.look(self._clock.step))

    def leapt(self, course: Course, known: Known, loss: float, site: Site, may_ask: bool) -> None:
        """For a loss above the course's `leap_at`, before the update if that can be."""
        step = self._clock.step
        leap = course.loss.leapt(loss, step, site, step - known.rate_raised_at <= _SOON)
        if leap and may_ask and math.isfinite(loss) and not self._findings.is_harmed:
            self._inquire(course, leap)

    def _inquire(self, course: Course, leap: Leap) -> None:
        if self._inquiries < _MAX_INQUIRIES:
            self._inquiries += 1
            inquiry, course.saved = self._ask(leap.loss, leap.bound)
            self._findings.inquired({**inquiry, "of_the_loss_at": leap.trouble.step})
            leap.trouble.details |= {"capture": str(course.saved)} if course.saved else {}

    def updated(self, course: Course, loss: float | None, norm: float, site: Site) -> bool:
        """`norm` is the largest gradient's. Returns whether to call `look` for this step."""
        course.steps += 1
        course.norms.append(norm)
        if norm > course.moments.largest:
            trouble = Trouble("state-poisoned", self._clock.step, site)
            course.moments.rose(norm, trouble, course.steps)
        if norm:
            course.gradients.all_zero_since = None
        elif course.gradients.all_zero_since is None:
            course.gradients.all_zero_since = self._clock.step
        if loss is not None and math.isfinite(loss):
            course.loss.block.append(loss)
            if course.loss.leap is not None:
                self._follow(course, loss)
        place = course.steps % BLOCK
        if place == BLOCK - 1:
            self._began_at = self._writer.position()
        return place == 0

    def after_update(self, site: Site) -> None:
        self._passes.updated(site, not self._passes.updates % BLOCK)

    def _follow(self, course: Course, loss: float) -> None:
        found = course.loss.follow(loss, self._clock.step)
        if course.loss.leap is None:
            self._closed(course, found)

    def _closed(self, course: Course, found: Trouble | None) -> None:
        if course.saved and not found:
            course.saved.unlink(missing_ok=True)
        course.saved = None
        self._tell(filter(None, [found]))

    def look(self, course: Course, look: Look) -> None:
        if self._findings.is_harmed:
            return
        step, optimizer, site = self._clock.step, look.optimizer, look.site
        course.last = weakref.ref(optimizer), site
        if len(course.loss.block) >= BLOCK // 2:
            self._tell(course.loss.end_block(step, site))
        course.usual_norm, course.norms = median(course.norms), []
        when = When(step, course.steps, self._began_at)
        self._tell(course.gradients.look(look, when, course.loss.level.start))
        self._tell(course.moments.look(optimizer, course.steps, course.usual_norm, is_last=False))
        self._tell(self._normalisers.look())
        self._blocks += 1
        if self._blocks <= _BUFFER_BLOCKS or not self._blocks % _BUFFER_BLOCKS:
            self._tell(self._buffers.look(step, site, is_last=False))

    def outlier(self, site: Site, value: float) -> None:
        """An environment is returning it."""
        trouble = Trouble("state-poisoned", self._clock.step, site, "", {"outlier": value})
        self._normalisers.outlier(trouble)

    def at_end(self) -> None:
        step = self._clock.step
        for course in self._courses.values():
            self._closed(course, course.loss.close())
            if course.last is not None:
                optimizer, site = course.last[0](), course.last[1]
                self._tell([*course.loss.at_end(step - 1, site), *course.gradients.at_end()])
                norm = median(course.norms) if course.norms else course.usual_norm
                self._tell(
                    course.moments.look(optimizer, course.steps, norm, True) if optimizer else ()
                )
        self._tell([*self._passes.at_end(step), *self._normalisers.look()])
        if self._passes.step_site is not None:
            self._tell(self._buffers.look(step, self._passes.step_site, is_last=True))

    def _tell(self, troubles: Iterable[Trouble]) -> None:
        for one in troubles:
            self._findings.trouble(one.code, one.step, one.site, one.message, one.details)
