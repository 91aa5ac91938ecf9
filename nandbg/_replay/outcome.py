"""Replaying a saved step: whether it fails, and from which op."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from nandbg._base.errors import NandbgError
from nandbg._base.text import json_ready, location, number, paragraph, printable
from nandbg._diagnosis.text import snippet
from nandbg._format.sql import Row, Rows
from nandbg._replay.machine import REFUSALS, Machine, is_at_hand
from nandbg._replay.private import plain_kernels
from nandbg._replay.samples import without_sample
from nandbg._replay.step import Entry, Step, View

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Replay:
    """What happened when a saved step was run again. `str()` says it in words."""

    outcome: str  # fails, finite or differs
    change: str | None
    step: int
    origin: Row | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        ready: dict[str, Any] = json_ready(asdict(self))
        return ready

    def __str__(self) -> str:
        how = f"Replayed {self.change}" if self.change else "Replayed"
        result = {
            "fails": "fails again",
            "finite": "is finite",
            "differs": "did not do what it did in the run",
        }[self.outcome]
        blocks = [paragraph(f"{self.outcome}: {how}, step {self.step} {result}.")]
        blocks += [snippet(self.origin)] if self.origin else []
        return printable("\n\n".join([*blocks, *filter(None, [paragraph(*self.notes)])]))


def as_row(replay: Replay) -> Rows:
    fields = {**(replay.origin or {}), "outcome": replay.outcome, "change": replay.change}
    return Rows.of("outcome change step phase op node kind file line", [fields])


def replay(
    step: Step,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    without: int | None = None,
) -> Replay:
    machine, change = machine_for(step, dtype, device, without)
    spread, notes = _Spread(machine, step), list(step.remarks)
    with plain_kernels():
        for entry in machine.entries():
            try:
                spread.follow(entry)
            except REFUSALS as error:
                return Replay("differs", change, step.number, None, [refusal(step, entry, error)])
    if refused := ", ".join(sorted(machine.left_as_they_were)):
        notes.append(f"These ops refused the change, and ran as they were: {refused}.")
    if step.bound is not None and spread.loss is not None:
        said = f"Its loss is {number(spread.loss)}. Under {number(step.bound, 2)} it is no leap."
        if not spread.loss < step.bound:
            return Replay("fails", change, step.number, step.origin, [said, *notes])
        notes.insert(0, said)
    if spread.failure is None:
        is_expected = change or step.fails_only_compiled
        return Replay("finite" if is_expected else "differs", change, step.number, None, notes)
    origin, note = _origin(step, spread)
    return Replay("fails", change, step.number, origin, [*filter(None, [note]), *notes])


def machine_for(
    step: Step,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
    without: int | None = None,
) -> tuple[Machine, str | None]:
    """With the change in words. A step from a device that is not here runs on the CPU."""
    name = None if dtype is None else str(dtype).lower().removeprefix("torch.")
    if name is not None and (name := _SHORT_NAMES.get(name, name)) not in _DTYPES:
        raise NandbgError(f"the dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    if device is None and not all(is_at_hand(one.device) for one in step.memories.values()):
        device = "cpu"
    place = None if device is None else _device(device)
    stand_ins = None if without is None else without_sample(step, without)
    changes = [
        name and f"in {name}",
        place and f"on {place}",
        stand_ins and f"without sample {without}",
    ]
    machine = Machine(step, getattr(torch, name) if name else None, place, stand_ins=stand_ins)
    return machine, " ".join(str(one) for one in changes if one) or None


def _device(given: torch.device | str) -> torch.device:
    try:
        if is_at_hand(str(given)):
            return torch.empty(0, device=given).device
    except (RuntimeError, AttributeError):
        raise NandbgError(f"{given!r} is not a device, such as cpu or cuda:0.") from None
    raise NandbgError(f"this machine has no device {given}.")


def refusal(step: Step, entry: Entry, error: Exception) -> str:
    place = step.places.get(entry.site, {})
    where, cause = location(place.get("file"), place.get("line")), str(error).partition("\n")[0]
    return f"{entry.name} at {where} could not be run: {cause[:200].rstrip('.')}."


def is_failing(step: Step, target: Tensor) -> bool:
    return kind_of(target) is not None or (step.bound is not None and float(target) >= step.bound)


def kind_of(tensor: Tensor) -> str | None:
    """`nan` if it holds one, else `inf` if it holds one."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = tensor.float() if tensor.element_size() == 1 else tensor
    if values.sum().isfinite():
        return None
    return "nan" if values.isnan().any() else "inf" if values.isinf().any() else None


@dataclass(frozen=True)
class _Source:
    """Where a storage's non-finite values come from."""

    kind: str
    entry: Entry  # that made them, or first read them
    is_from_outside: bool = False
    is_mask: bool = False


class _Spread:
    """Runs entries, and follows non-finite values from storage to storage."""

    def __init__(self, machine: Machine, step: Step) -> None:
        self._machine, self._step = machine, step
        self._sources: dict[int, _Source] = {}
        self._seen: set[View] = set()
        self.failure: _Source | None = None
        self.origin_recurred = False
        self.loss: float | None = None  # if it is a step whose loss leapt

    def follow(self, entry: Entry) -> None:
        read = [source for view in entry.read() if (source := self._source_of(view, entry))]
        values = self._machine.run(entry)
        for output, value in zip(entry.outputs, values, strict=True):
            view = output.value if isinstance(output.value, View) else output.value.values
            self._seen.add(view)
            if output.is_target and self._step.bound is not None:
                self.loss = float(value.sum())
            if kind := kind_of(value):
                source = self._sources[view.storage] = _passed_on(kind, read, entry)
                self.origin_recurred |= entry.is_origin
                self.failure = self.failure or (source if output.is_target else None)
            elif value.nbytes >= value.untyped_storage().nbytes():
                self._sources.pop(view.storage, None)

    def _source_of(self, view: View, entry: Entry) -> _Source | None:
        if view not in self._seen and self._step.memories[view.storage].contents is not None:
            self._seen.add(view)
            if kind := kind_of(value := self._machine.heap.tensor(view)):
                is_mask = kind == "inf" and not (value.is_complex() or value.isposinf().any())
                self._sources.setdefault(view.storage, _Source(kind, entry, True, is_mask))
        return self._sources.get(view.storage)


def _passed_on(kind: str, read: list[_Source], entry: Entry) -> _Source:
    """A mask is blamed last, as in a diagnosis."""
    for source in sorted(read, key=lambda one: (one.is_mask, one.kind != kind)):
        if not source.is_mask or kind == "inf":
            return source
    is_mask = kind == "inf" and any(type(one) is float and math.isinf(one) for one in entry.args)
    return _Source(kind, entry, is_mask=is_mask)


def _origin(step: Step, spread: _Spread) -> tuple[Row | None, str | None]:
    """The records were exact to the element, so their origin stands unless it is gone."""
    source = spread.failure
    if source is None or spread.origin_recurred:
        return step.origin, None
    if step.origin and not any(entry.is_origin for entry in step.entries):
        return step.origin, "The value was born outside the replay, and was saved as it came in."
    origin = {**step.places.get(source.entry.site, {}), "step": source.entry.step}
    if source.is_from_outside:
        note = "The run's origin is finite now, but this op reads a saved value that is not."
    else:
        note = "The run's origin is finite now, and this op fails instead."
    return {**origin, "kind": source.kind}, note
