"""Counting steps, recording each one's loss and parameters, and noticing harm in them."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandbg import _records
from nandbg._records import Kind, pack_parameter, pack_step
from nandbg.tracer._cache import Cache
from nandbg.tracer._damage import Damage, is_bad
from nandbg.tracer._findings import Findings
from nandbg.tracer._guards import Guards
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._probe import UNMEASURED, Measure, Probe
from nandbg.tracer._sites import Site
from nandbg.tracer._stats import dense_part
from nandbg.tracer._trends import Trends


class Steps:
    def __init__(self, probe: Probe, findings: Findings) -> None:
        self._probe, self._findings = probe, findings
        self._damage = Damage(probe, findings)
        self._trends = Trends(probe, findings)
        self.guards = Guards(probe, findings)
        self.finished = 0
        self._is_renumbered = False
        # Of the step in progress. Measures are by the parameter's id().
        self._loss: float | None = None
        self._is_scaled = self._was_skipped = False
        self._scaled_loss: tuple[Label, Site] | None = None  # harm, unless the step is skipped
        self._raw: Cache[int, Measure] = Cache()
        self._applied: dict[int, Measure] = {}
        self._leaves: dict[int, Tensor] = {}  # stand in for an optimizer's, under tracer.step
        self._has_optimizer = False

    def scaling(self, loss: object) -> None:
        self._is_scaled = True
        if self._probe.recording:
            self._read_loss([loss])

    def before_backward(self, roots: Sequence[object]) -> None:
        self.guards.before_backward()
        if not self._is_scaled:
            self._read_loss(roots)

    def _read_loss(self, roots: Sequence[object]) -> None:
        for root in roots:
            dense = dense_part(root) if isinstance(root, Tensor) else None
            if dense is None or dense.numel() != 1 or not dense.is_floating_point():
                continue
            self._loss = dense.item()
            if not math.isfinite(self._loss):
                site = self._probe.sites.here("backward", "backward")
                label = self._probe.lineage.label_of(dense, site)
                if self._is_scaled:
                    self._scaled_loss = (label, site)
                else:
                    self._damage.loss(label, site, self._loss)

    def after_backward(self, leaves: Sequence[Tensor]) -> None:
        measures = self._measure_raw(leaves)
        bad = [leaf for leaf, measure in zip(leaves, measures, strict=True) if is_bad(measure)]
        self.guards.after_backward(leaves, bad)
        self._damage.note_first_hit(bad)
        if self._is_renumbered and not self._has_optimizer:
            self._leaves.update({id(leaf): leaf for leaf in leaves})

    def unscaled(self, optimizer: Optimizer) -> None:
        if self._probe.recording:
            self._measure_raw(_parameters_of(optimizer))

    def _measure_raw(self, tensors: Sequence[Tensor]) -> list[Measure]:
        measures = self._probe.measure([tensor.grad for tensor in tensors])
        for tensor, measure in zip(tensors, measures, strict=True):
            self._raw.put(id(tensor), measure)
        return measures

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._probe.recording:
            return
        parameters = [p for p in _parameters_of(optimizer) if p.grad is not None]
        measures = self._probe.measure([parameter.grad for parameter in parameters])
        self._applied = dict(zip(map(id, parameters), measures, strict=True))
        if _will_skip(optimizer):
            return
        if self._scaled_loss is not None:
            self._damage.loss(*self._scaled_loss, self._loss)
            self._scaled_loss = None
        is_damaged = any(map(is_bad, measures))
        self.guards.before_update(parameters, is_damaged)
        if is_damaged:
            raw = [self._raw.get(id(parameter), UNMEASURED) for parameter in parameters]
            self._damage.gradients(parameters, raw, measures, self._site(optimizer), self._loss)

    def after_update(self, optimizer: Optimizer, skipped: bool = False) -> None:
        self._has_optimizer, self._was_skipped = True, skipped or _will_skip(optimizer)
        if self._probe.recording:
            site, rate = self._site(optimizer), _learning_rate(optimizer)
            self._record(_parameters_of(optimizer), site, rate, self._was_skipped)
            self._damage.optimizer_state(optimizer, site)
        self._end_step()
        if not self._is_renumbered:
            self._probe.set_step(self.finished)

    def after_scaled_step(self, scaler: Any, optimizer: Optimizer, stepped: bool) -> None:
        if self._probe.recording:
            skipped = self._was_skipped if stepped else True
            self.guards.after_scaled_step(scaler, skipped, self._site(optimizer))
        if not stepped:
            self.after_update(optimizer, skipped=True)

    def renumber(self, number: int) -> None:
        self.finish()
        self._is_renumbered = True
        self._probe.set_step(number)

    def finish(self) -> None:
        """End a step that no optimizer has ended."""
        if self._is_renumbered and not self._has_optimizer and self._probe.recording:
            leaves = list(self._leaves.values())
            parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
            self._record(parameters or leaves, self._probe.sites.here("step"), None, False)
            self._end_step()
        self._leaves, self._has_optimizer = {}, False

    def poisoned(self, label: Label, site: Site) -> None:
        self._damage.running_statistic(label, site)

    def _record(
        self, parameters: Sequence[Tensor], site: Site, rate: float | None, skipped: bool
    ) -> None:
        probe, raw, applied = self._probe, self._raw, self._applied
        trained = [p for p in parameters if id(p) in raw or id(p) in applied]
        weights = probe.measure(trained)
        records = [
            pack_parameter(
                Kind.PARAMETER,
                probe.names.of_parameter(parameter),
                probe.step,
                *weight,
                *raw.pop(id(parameter), UNMEASURED),
                *applied.get(id(parameter), UNMEASURED),
            )
            for parameter, weight in zip(trained, weights, strict=True)
        ]
        flags = _records.SKIPPED * skipped | _records.HAS_LOSS * (self._loss is not None)
        flags |= _records.HAS_LEARNING_RATE * (rate is not None)
        numbers = (self._loss or 0.0, rate or 0.0, time.time())
        probe.append(
            b"".join([*records, pack_step(Kind.STEP, flags, site.id, probe.step, *numbers)])
        )
        self._damage.weights(parameters, any(map(is_bad, weights)), site, self._loss, rate)
        self._trends.after_step()

    def _end_step(self) -> None:
        self.finished += 1
        self._loss = self._scaled_loss = None
        self._is_scaled = False
        self._applied, self._leaves = {}, {}
        self._damage.end_step()

    def _site(self, optimizer: Optimizer) -> Site:
        return self._probe.sites.here("step", "optimizer", type(optimizer).__name__)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _will_skip(optimizer: Optimizer) -> bool:
    """GradScaler lets a fused optimizer skip the step itself."""
    found_inf = vars(optimizer).get("found_inf")
    return isinstance(found_inf, Tensor) and bool(found_inf.item())


def _learning_rate(optimizer: Optimizer) -> float | None:
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    try:
        return None if rate is None else float(rate)
    except (TypeError, ValueError, RuntimeError):
        return None
