"""Choosing how much of a step is saved, so that its file stays within the limit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from nandbg._replay import file
from nandbg._replay.file import Runs
from nandbg._replay.heap import bytes_of
from nandbg._replay.machine import Machine
from nandbg._replay.step import Entry, Memory, Step, has_target, leading_to
from nandbg.tracer._capture.trial import merged
from nandbg.tracer._inquiry.deadline import check

_Kept = dict[int, Runs]


def save_within(
    step: Step, read: Mapping[int, list[Runs]], path: Path, limit: int, deadline: float
) -> str | None:
    """Returns what to say if the whole did not fit. If nothing does, there is no file."""
    everything = _kept(step, read, {view.storage for view in step.weights.values()})
    size = file.size_of(step, everything)
    if size <= limit:
        file.save(step, everything, path)
        return None
    too_large = (
        f"The step takes {size / 1e6:,.1f} MB, and the limit on a capture is {limit / 1e6:,.1f} MB"
    )
    for part, kept, what in _parts(step, read, deadline):
        part.remarks = [*step.remarks, remark := f"{too_large}, so {what}."]
        if file.size_of(part, kept) <= limit:
            file.save(part, kept, path)
            return remark
    return f"{too_large}, so it is not saved."


def _parts(
    step: Step, read: Mapping[int, list[Runs]], deadline: float
) -> Iterator[tuple[Step, _Kept, str]]:
    """Ever smaller ones."""
    harm = step.with_entries(leading_to(step.entries, has_target))
    yield harm, _kept(harm, read, set()), "only what led to the harm is saved"
    if (origin := next((one for one in step.entries if one.is_origin), None)) is None:
        return
    failing = replace(origin, outputs=[replace(one, is_target=True) for one in origin.outputs])
    start = step.with_entries([*leading_to(step.entries, lambda one: one is origin)[:-1], failing])
    yield start, _kept(start, read, set()), "only what led to the origin is saved"
    alone = _alone(start, failing, deadline)
    spans = {view.storage: [] for view in failing.read()}  # type: ignore[var-annotated]
    for view in failing.read():
        spans[view.storage].append(np.array([view.span]))
    yield alone, _kept(alone, spans, set()), "only the origin's op is saved"


def _kept(step: Step, read: Mapping[int, list[Runs]], whole: set[int]) -> _Kept:
    return {
        id: merged(np.concatenate(read[id]))
        if id in read and id not in whole
        else np.array([[0, memory.nbytes]])
        for id, memory in step.memories.items()
        if memory.contents is not None
    }


def _alone(step: Step, last: Entry, deadline: float) -> Step:
    """The last entry, with what it read as if that came from outside."""
    machine, alone = Machine(step), step.with_entries([last])
    for entry in machine.entries():
        check(deadline)
        if entry is last:
            break
        machine.run(entry)
    for view in last.read():
        contents = bytes_of(machine.heap.tensor(view).untyped_storage())
        alone.memories[view.storage] = Memory(len(contents), str(contents.device), contents)
    return alone
