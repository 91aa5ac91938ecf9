"""Counting steps, recording each one's loss and parameters, and noticing harm in them.

Each hook measures now and judges `later`. On the CPU that is at once. Otherwise it is at the next
wait, which `Waits` places.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandbg.tracer._capture.keeper import Keeper
from nandbg.tracer._capture.risk import PLAIN_OPTIMIZERS
from nandbg.tracer._harm.damage import Damage
from nandbg.tracer._harm.early_warning import EarlyWarning
from nandbg.tracer._harm.findings import Findings
from nandbg.tracer._harm.meter import Meter
from nandbg.tracer._harm.optimizers import Known, Optimizers, parameters_of
from nandbg.tracer._harm.outcomes import Outcomes
from nandbg.tracer._harm.parameters import ParameterWatch
from nandbg.tracer._harm.readings import Gauge, Readings
from nandbg.tracer._harm.step_log import StepLog
from nandbg.tracer._harm.troubles.gradients import Look
from nandbg.tracer._harm.troubles.watch import Course, Troubles
from nandbg.tracer._harm.waits import Waits
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._measure.stats import UNMEASURED, Measure
from nandbg.tracer._probes.calm import Calm
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.cache import MAX_ENTRIES, Cache
from nandbg.tracer._torch.tensors import dense_part

_METERED_STEPS = 16
_PAUSED = "the last update, which was made under tracer.paused()"
_LOST = "what a device had computed when it refused more work"
_UNREADABLE = "gradients whose device or tensor type the tracer cannot read"


@dataclass(slots=True)
class _Step:
    """What has been seen of the step that is under way."""

    loss: float | None = None
    peak: float | None = None  # the largest of its losses, where gradients are accumulated
    largest: float = 0  # of its gradients' norms, in a calm step
    reached: Sequence[int] = ()  # the id() of each leaf of its last backward pass
    optimizer: Known | None = None
    course: Course | None = None
    is_scaled: bool = False
    is_skipped: bool = False
    applied: dict[int, Measure] = field(default_factory=dict)  # by the parameter's id()
    leaves: dict[int, Tensor] = field(default_factory=dict)  # the parameters, with no optimizer

    def had(self, loss: float) -> None:
        self.loss = loss
        if self.peak is None or loss > self.peak:
            self.peak = loss


class Steps:
    """Is told of each stage of a step, measures what that produced, and has it judged."""

    def __init__(
        self,
        switch: Switch,
        sites: Sites,
        gauge: Gauge,
        log: StepLog,
        damage: Damage,
        outcomes: Outcomes,
        watch: ParameterWatch,
        early_warning: EarlyWarning,
        findings: Findings,
        calm: Calm,
        meter: Meter,
        keeper: Keeper,
        waits: Waits,
        optimizers: Optimizers,
        troubles: Troubles,
    ) -> None:
        self._optimizers, self._troubles = optimizers, troubles
        self._calm, self._meter, self._keeper, self._waits = calm, meter, keeper, waits
        self._switch, self._sites, self._gauge, self._log = switch, sites, gauge, log
        self._damage, self._outcomes, self._watch = damage, outcomes, watch
        self._early_warning, self._findings = early_warning, findings
        self._backlog, self._later = gauge.backlog, gauge.backlog.later
        self.finished = 0
        self._step = _Step()
        self._raw: Cache[int, Measure] = Cache()  # gradients as backward left them, by id()
        self._is_renumbered = self._has_optimizer = self._was_skipped = False
        self._is_behind = False  # the last update was made while the tracer was paused

    def scaling(self, loss: object) -> None:
        self._step.is_scaled = True
        self._calm.set(False)
        if self._switch.is_on:
            self._read_loss(loss)

    def before_backward(self, roots: Sequence[object]) -> None:
        self._troubles.backward()
        if (loss := self._calm.loss(tuple(roots))) is not None:
            self._step.had(loss)
            self._outcomes.before_backward(is_scaled=False)
            return
        self._calm.set(False)
        is_scaled = self._step.is_scaled
        self._watch.check()
        self._later(lambda: self._outcomes.before_backward(is_scaled))
        for root in () if is_scaled else roots:
            self._read_loss(root)

    def _read_loss(self, root: object) -> None:
        gauge, step = self._gauge, self._step
        dense = dense_part(root) if isinstance(root, Tensor) else None
        if dense is None or dense.numel() != 1 or not dense.is_floating_point():
            return
        if gauge.scanner.is_deferred(dense):
            value, writer = self._gauge.number(dense), gauge.storages.writer(dense)
            site = self._sites.here("backward", "backward")
            self._later(
                lambda: self._judge_loss(step, value(), gauge.writes.label_of(writer), site)
            )
        elif math.isfinite(loss := dense.item()):
            step.had(loss)
            self._later(self._outcomes.finite_loss)
        else:
            site = self._sites.here("backward", "backward")
            self._judge_loss(step, loss, gauge.reader.label_of(dense, site), site)

    def _judge_loss(self, step: _Step, loss: float, label: Label, site: Site) -> None:
        step.had(loss)
        if math.isfinite(loss):
            self._outcomes.finite_loss()
        else:
            self._outcomes.non_finite_loss(label, site, loss)

    def after_backward(self, leaves: list[Tensor]) -> None:
        self._step.reached = [*map(id, leaves)]
        if not self._has_optimizer:
            self._keeper.after_backward_alone()
        if len(self._raw) < MAX_ENTRIES and self._calm.gradients(leaves, self._raw) is not None:
            return
        self._calm.set(False)
        readings = Readings(self._gauge, leaves, gradients=True)
        if self._is_renumbered and not self._has_optimizer:
            self._step.leaves.update({id(leaf): leaf for leaf in leaves})
        if not (self._backlog.is_in_use or self._outcomes.is_waiting or readings.bad()):
            self._keep_raw(readings)
            self._outcomes.after_finite_backward()
            return
        site = self._sites.here("backward", "backward")

        def judge() -> None:
            self._keep_raw(readings)
            bad = readings.bad()
            self._watch.expose(leaves if bad else ())
            self._outcomes.after_backward(readings, site)
            self._damage.note_first_hit(readings, bad)

        self._later(judge)
        if self._backlog.is_in_use:
            self._waits.after_backward(readings)

    def unscaled(self, optimizer: Optimizer) -> None:
        if self._switch.is_on:
            readings = Readings(self._gauge, parameters_of(optimizer), True)
            self._later(lambda: self._keep_raw(readings))

    def _keep_raw(self, readings: Readings) -> None:
        self._raw.put_all(zip(map(id, readings.tensors), readings.known(), strict=True))

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._switch.is_on:
            return
        self._meet(optimizer)
        if largest := self._calm.gradients(parameters_of(optimizer), self._step.applied):
            self._step.largest = largest
            self._keeper.before_update(optimizer, largest, is_settled=True)
            if type(optimizer) in PLAIN_OPTIMIZERS:
                self._calm.update()
            self._outcomes.updated(optimizer.param_groups[0]["params"] or parameters_of(optimizer))
            return
        self._calm.set(False)
        self._watch.check()
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
        readings, step = Readings(self._gauge, parameters, True), self._step
        # GradScaler lets a fused optimizer skip the step itself.
        found_inf, site = (
            self._gauge.number(vars(optimizer).get("found_inf")),
            self._site(optimizer),
        )
        if self._backlog.is_in_use and (largest := self._known_largest(readings)) is not None:
            step.applied = dict.fromkeys(map(id, parameters), UNMEASURED)
            self._later(lambda: self._judge_update(optimizer, step, readings, site))
        else:
            self._backlog.settle()
            step.is_skipped = found_inf() > 0
            self._judge_update(optimizer, step, readings, site)
            if step.is_skipped or readings.bad():
                return
            largest = max((norm for norm, _, _ in readings.known()), default=0)
        if self._backlog.is_in_use and type(optimizer) not in PLAIN_OPTIMIZERS:
            self._keeper.leave_out_update()  # its every step would take a second wait
        else:
            self._keeper.before_update(optimizer, largest, not self._outcomes.is_unsettled)

    def _meet(self, optimizer: Optimizer) -> None:
        step = self._step
        known = step.optimizer = self._optimizers.of(optimizer)
        course = step.course = self._troubles.course_of(known, step.peak)
        self._optimizers.note_settings(optimizer, known, self._site)
        if step.peak is not None and step.peak > course.loss.level.leap_at:
            self._troubles.leapt(course, known, step.peak, self._site(optimizer), may_ask=True)

    def _known_largest(self, gradients: Readings) -> float | None:
        """The largest gradient's norm, if the update need not wait for a device to be judged."""
        insists = self._step.is_scaled or self._findings.must_stop_updates
        if not self._waits.are_known(gradients, insists) or self._outcomes.is_unsettled:
            return None
        norms = [self._raw.get(id(tensor), UNMEASURED)[0] for tensor in gradients.tensors]
        is_known = all(map(math.isfinite, norms)) or self._findings.is_ruined
        return max(norms, default=0) if is_known else None

    def _judge_update(
        self, optimizer: Optimizer, step: _Step, readings: Readings, site: Site
    ) -> None:
        parameters = readings.tensors
        step.applied = dict(zip(map(id, parameters), readings.known(), strict=True))
        if step.is_skipped:
            return
        if readings.bad():
            self._outcomes.applying_damage(parameters)
            raw = [self._raw.get(id(parameter), UNMEASURED) for parameter in parameters]
            self._damage.gradients(readings, raw, site, step.loss)
            return
        if self._outcomes.is_waiting:
            self._watch.expose(())
            self._outcomes.applying(parameters, readings, site)
        if any(norm for norm, _, _ in readings.known()):
            self._outcomes.updated(optimizer.param_groups[0]["params"] or parameters)
        if UNMEASURED in readings.known() and not all(p.is_meta for p in parameters):
            self._findings.note_unwatched(_UNREADABLE, hides_harm=True)

    def after_update(self, optimizer: Optimizer) -> None:
        self._has_optimizer, self._was_skipped = True, self._step.is_skipped
        self._is_behind = not self._switch.is_on
        if self._switch.is_on and self._step.optimizer is None:  # it was skipped
            self._meet(optimizer)
        if self._switch.is_on and self._has_ended_calmly(optimizer):
            return
        if self._switch.is_on:
            site, groups = self._site(optimizer), optimizer.param_groups
            rate = self._gauge.number(groups[0].get("lr")) if groups else None
            self._troubles.after_update(site)
            self._record(parameters_of(optimizer), site, rate, optimizer)
            if self._keeper.has_the_update:  # the tape is about to start anew
                self._backlog.settle()
        self._end_step()
        if not self._is_renumbered:
            self._log.begin(self.finished)
            is_busy = self._outcomes.is_unsettled or self._watch.has_suspects
            self._calm.set(not (is_busy or self._findings.is_harmed or self._backlog.is_in_use))

    def _has_ended_calmly(self, optimizer: Optimizer) -> bool:
        step, groups = self._step, optimizer.param_groups
        if not groups or type(rate := groups[0].get("lr")) is not float:
            return False
        site = self._site(optimizer)
        record = self._log.record_now(site, step.loss, rate, step.optimizer)
        if not self._calm.step(parameters_of(optimizer), self._raw, step.applied, record):
            return False
        self._early_warning.after_step(site)
        self._troubles.after_update(site)
        if step.course and self._troubles.updated(step.course, step.peak, step.largest, site):
            weights = Readings(self._gauge, parameters_of(optimizer), gradients=False)
            self._look(optimizer, step, weights, site)
        self._begin_step(keeps_the_tape=False)
        self._log.begin(self.finished)
        return True

    def _look(self, optimizer: Optimizer, step: _Step, weights: Readings, site: Site) -> None:
        parameters = parameters_of(optimizer)
        applied = [step.applied.get(id(one)) for one in parameters]
        norms = [one and one[0] for one in applied], [norm for norm, _, _ in weights.known()]
        is_reached = not set(step.reached).isdisjoint(map(id, parameters))
        assert step.course is not None
        self._troubles.look(
            step.course, Look(site, optimizer, parameters, *norms, step.loss, is_reached)
        )

    def after_scaled_step(self, scaler: Any, optimizer: Optimizer, stepped: bool) -> None:
        if self._switch.is_on:
            if not stepped:
                self._backlog.settle()  # in place of the wait before the update
            skipped = self._was_skipped or not stepped
            scale = scaler.get_scale() if skipped else None
            self._outcomes.scaler_stepped(scale, self._site(optimizer))
        if not stepped:
            self._step.is_skipped = True
            self.after_update(optimizer)

    def renumber(self, number: int) -> None:
        self.finish()
        self._calm.set(False)
        self._is_renumbered = True
        self._log.begin(number)

    def at_end(self) -> None:
        """Judge what was waiting to see how the run would go on. The backlog must be settled."""
        self._meter.read(is_last=True)
        self._watch.at_end()
        self._outcomes.at_end()
        self._troubles.at_end()
        if self._backlog.slots.has_lost:
            self._findings.note_unwatched(_LOST, hides_harm=True)
        if self._is_behind:
            self._findings.note_unwatched(_PAUSED, hides_harm=True)

    def finish(self) -> None:
        """End a step that no optimizer has ended."""
        self._watch.check()
        if self._is_renumbered and not self._has_optimizer and self._switch.is_on:
            leaves = list(self._step.leaves.values())
            parameters: list[Tensor] = [
                one for one in leaves if isinstance(one, torch.nn.Parameter)
            ]
            self._record(parameters or leaves, self._sites.here("step"), None, None)
            self._end_step()
            self._backlog.settle()
        self._has_optimizer = False

    def _record(
        self,
        parameters: list[Tensor],
        site: Site,
        rate: Callable[[], float] | None,
        optimizer: Optimizer | None,
    ) -> None:
        step, raw = self._step, self._raw
        trained = [p for p in parameters if id(p) in step.applied or p.grad is not None]
        weights, write_step = (
            Readings(self._gauge, trained, False),
            self._log.prepare(trained, site, step.optimizer),
        )

        def write() -> None:
            learning_rate = rate() if rate else None
            measures = [
                (weight, raw.pop(key, UNMEASURED), step.applied.get(key, UNMEASURED))
                for key, weight in zip(map(id, trained), weights.known(), strict=True)
            ]
            write_step(measures, step.loss, learning_rate, step.is_skipped)
            self._damage.weights(parameters, bool(weights.bad()), site, step.loss, learning_rate)
            if optimizer is not None:
                self._damage.optimizer_state(optimizer, site)
            self._early_warning.after_step(site)
            if optimizer is not None and not step.is_skipped:
                self._follow_course(optimizer, step, weights, site)

        self._later(write)

    def _follow_course(
        self, optimizer: Optimizer, step: _Step, weights: Readings, site: Site
    ) -> None:
        course, known, troubles = step.course, step.optimizer, self._troubles
        if course is None or known is None:
            return
        if step.peak is not None and step.peak > course.loss.level.leap_at:  # a device's came late
            troubles.leapt(course, known, step.peak, site, may_ask=False)
        largest = max((norm for norm, _, _ in step.applied.values()), default=0)
        if troubles.updated(course, step.peak, largest, site):
            self._look(optimizer, step, weights, site)

    def _end_step(self) -> None:
        self._gauge.scanner.end_step()
        self._later(self._damage.end_step)
        self._begin_step(self._step.is_skipped or self._outcomes.is_unsettled)

    def _begin_step(self, keeps_the_tape: bool) -> None:
        self._keeper.after_update(keeps_the_tape)
        self.finished += 1
        if self._step.optimizer is not None:
            self._step.optimizer.steps += 1
        self._step = _Step()
        if self.finished % _METERED_STEPS == 0:
            self._meter.read()

    def _site(self, optimizer: Optimizer) -> Site:
        return self._sites.here("step", "optimizer", type(optimizer).__name__)
