"""Writing the records that end a step: one for each parameter, and one for the step."""

import math
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from nandbg._format.records import (
    HAS_LEARNING_RATE,
    HAS_LOSS,
    SKIPPED,
    Kind,
    pack_parameter,
    pack_step,
)
from nandbg._format.schema import COUNTERS
from nandbg.tracer._harm.counters import CounterSource
from nandbg.tracer._harm.optimizers import Known
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._measure.stats import Measure
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._probes.probe import GraphRecorder
from nandbg.tracer._probes.writer import RecordWriter

_NO_COUNTERS = (math.nan,) * len(COUNTERS)
# A parameter's weights, its gradient as backward left it, and the gradient that was applied.
Measures = tuple[Measure, Measure, Measure]
# It takes each parameter's measures, the loss, the learning rate, and whether it was skipped.
WriteStep = Callable[[Sequence[Measures], float | None, float | None, bool], None]


class StepLog:
    """Numbers the steps, and writes each one's records."""

    def __init__(
        self, writer: RecordWriter, graph: GraphRecorder, clock: Clock, counters: CounterSource
    ) -> None:
        self._writer, self._graph, self._clock, self._counters = writer, graph, clock, counters

    def begin(self, number: int) -> None:
        self._writer.set_step(number)

    def prepare(self, parameters: list[Tensor], site: Site, optimizer: Known | None) -> WriteStep:
        """Take what is known only now. The measures of a device's parameters come later."""
        now, ids, counters = time.time(), self._graph.parameter_ids(parameters), self._at(site)
        whose = _numbers_of(optimizer)

        def write(
            measures: Sequence[Measures], loss: float | None, rate: float | None, is_skipped: bool
        ) -> None:
            step = self._clock.step
            packed = [
                pack_parameter(Kind.PARAMETER, id, step, *weight, *raw, *applied)
                for id, (weight, raw, applied) in zip(ids, measures, strict=True)
            ]
            packed.append(_step_record(site, step, loss, rate, is_skipped, now, counters, whose))
            self._writer.append(b"".join(packed))

        return write

    def record_now(
        self, site: Site, loss: float | None, rate: float, optimizer: Known | None
    ) -> bytes:
        """The step's own record, for a step that was not skipped."""
        step, whose = self._writer.step, _numbers_of(optimizer)
        return _step_record(site, step, loss, rate, False, time.time(), self._at(site), whose)

    def _at(self, site: Site) -> Sequence[float]:
        found = self._counters.at(site)
        return [found.get(name, math.nan) for name in COUNTERS] if found else _NO_COUNTERS


def _numbers_of(optimizer: Known | None) -> tuple[int, int]:
    return (optimizer.id, optimizer.steps) if optimizer else (0, 0)


def _step_record(
    site: Site,
    step: int,
    loss: float | None,
    rate: float | None,
    is_skipped: bool,
    now: float,
    counters: Sequence[float],
    whose: tuple[int, int],
) -> bytes:
    flags = (SKIPPED if is_skipped else 0) | (0 if loss is None else HAS_LOSS)
    flags |= 0 if rate is None else HAS_LEARNING_RATE
    figures = (loss or 0.0, rate or 0.0, now, *counters)
    return pack_step(Kind.STEP, flags, site.id, whose[0], step, *figures, whose[1])
