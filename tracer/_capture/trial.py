"""Running a step again in the process that recorded it, and comparing it with the records."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from nandbg._format.records import UNKNOWN_COUNT
from nandbg._replay.file import Runs
from nandbg._replay.kernels import kernel_named
from nandbg._replay.machine import REFUSALS, Machine, Run, run_kernel
from nandbg._replay.outcome import kind_of, refusal
from nandbg._replay.step import Entry, Output, Step, View, has_target, leading_to, with_leaves
from nandbg.tracer._capture.unwinding import GRAPH
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._lineage import elements, indexing
from nandbg.tracer._measure.stats import Stats
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.tape import SMALL_STORAGE
from nandbg.tracer._torch.calls import Call
from nandbg.tracer._torch.ops import GATHERS, describe

# Of a tensor's largest value. Kernels that add with atomics round differently each time.
TOLERANCE = 0.02
_SCATTERED = 4  # a view that spans this many times its own size is kept element by element


@dataclass
class Trial:
    """How one run of a step went."""

    fails: bool = False
    first_difference: Entry | None = None  # among the ops that the harm depends on
    refusal: str | None = None
    read: dict[int, list[Runs]] = field(default_factory=lambda: defaultdict(list))  # by storage


def tried(
    step: Step,
    scanner: Scanner,
    recorded: Mapping[Output, Stats],
    deadline: float,
    run: Run = run_kernel,
) -> Trial:
    machine, trial = Machine(step, run=run), Trial()
    relevant = set(leading_to(step.entries, has_target))
    for entry in machine.entries():
        check(deadline)
        try:
            for id, runs in _parts_read(machine, step, entry):
                trial.read[id].append(runs)
            values = machine.run(entry)
        except REFUSALS as error:
            if entry not in relevant:
                continue
            trial.refusal = refusal(step, entry, error)
            return trial
        for output, value in zip(entry.outputs, values, strict=True):
            trial.fails |= output.is_target and kind_of(value) is not None
        # Its other outputs may be workspaces that are only partly written.
        then = recorded.get(entry.outputs[0]) if entry in relevant else None
        if then and trial.first_difference is None and _differ(then, scanner.scan(values[0])):
            trial.first_difference = entry
    return trial


def _differ(then: Stats, now: Stats) -> bool:
    if then.nan == UNKNOWN_COUNT:  # it was not measured
        return False
    if then.nan and then.inf == UNKNOWN_COUNT:  # on a device, a NaN hides any Inf
        return not now.nan
    return then.flags != now.flags or (then[:2] == now[:2] and _are_apart(then, now))


def _are_apart(then: Stats, now: Stats) -> bool:
    slack = TOLERANCE * max(abs(then.min), abs(then.max))
    is_scaled = math.isfinite(then.norm) and abs(then.norm - now.norm) > TOLERANCE * then.norm
    return is_scaled or abs(then.min - now.min) > slack or abs(then.max - now.max) > slack


def _parts_read(machine: Machine, step: Step, entry: Entry) -> Iterator[tuple[int, Runs]]:
    """Of the large storages from outside, so that a saved step need not have all of each."""
    for view in entry.read() if entry.op != GRAPH else ():
        memory, (start, end) = step.memories[view.storage], view.span
        if memory.contents is None or memory.nbytes <= SMALL_STORAGE:
            continue
        if entry.name in GATHERS and view is entry.args[0]:
            offsets = indexing.gathered_offsets(_call(machine, entry))
        elif end - start > _SCATTERED * math.prod(view.shape) * view.dtype.itemsize:
            offsets = elements.picked_offsets(machine.heap.tensor(view), lambda whole: whole)
        else:
            yield view.storage, np.array([[start, end]])
            continue
        starts = np.unique(offsets)
        yield view.storage, merged(np.stack([starts, starts + view.dtype.itemsize], 1))


def _call(machine: Machine, entry: Entry) -> Call:
    def tensor(value: Any) -> Tensor | Any:
        return machine.heap.tensor(value) if isinstance(value, View) else value

    return Call(describe(kernel_named(entry.op).overload), with_leaves(entry.args, tensor))


def merged(runs: Runs) -> Runs:
    """In order, and with those that touch made one."""
    if not len(runs):
        return runs
    starts, ends = runs[runs[:, 0].argsort()].T
    reach = np.maximum.accumulate(ends)
    is_first = np.append(True, starts[1:] > reach[:-1])
    return np.stack([starts[is_first], reach[np.roll(is_first, -1)]], 1)
