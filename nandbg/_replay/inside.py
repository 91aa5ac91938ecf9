"""The tensors in a saved step. Any that an op made is computed by running the step that far."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nandbg._base.errors import NandbgError
from nandbg._base.text import location
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Row
from nandbg._replay.machine import REFUSALS, Machine
from nandbg._replay.outcome import kind_of, machine_for, refusal
from nandbg._replay.private import plain_kernels
from nandbg._replay.step import Entry, Output, Step, View, leading_to


class Values(NamedTuple):
    """One output of one op."""

    place: Row
    tensor: Tensor
    site: int  # as the step's own process numbers it


def weights_in(step: Step) -> dict[str, Tensor]:
    named = step.weights | step.buffers
    unread = {view.storage for view in named.values()}

    def first_read(entry: Entry) -> list[View]:
        written = {view.storage for view in entry.written()}
        being_made = {id for id in written if step.memories[id].contents is None}
        ids = unread & {view.storage for view in entry.read()} - being_made
        unread.difference_update(ids)
        return [view for view in named.values() if view.storage in ids] if ids else []

    found = _operands(step, first_read)
    return {name: found[view] for name, view in named.items() if view in found}


def batch_in(step: Step) -> list[Tensor]:
    learnt = {view.storage for view in step.weights.values()}
    models_own = {view.storage for view in step.buffers.values()}

    def joining(entry: Entry) -> list[View]:
        place, read = step.places[entry.site], list(entry.read())
        if any(view.storage in learnt for view in read):
            learnt.update(view.storage for view in entry.written())
            if place["phase"] == "forward" and entry.step == step.number:
                others = [view for view in read if view.storage not in learnt]
                return [view for view in others if view.shape and view.storage not in models_own]
        elif place["module"] and all(view.storage in models_own for view in read):
            models_own.update(view.storage for view in entry.written())  # as dropout's noise is
        return []

    return list(_operands(step, joining).values())


def values_in(
    step: Step, op: int | str | None, dtype: torch.dtype | str | None, sites: Collection[int] = ()
) -> Values:
    """Of several outputs, the first that is not finite, or else the last.

    A step knows only each op's own line. `sites` are those that a trace has at the line in `op`.
    """
    wanted = _outputs_named(step, op, {site % PROCESS_SPAN for site in sites})
    entries = leading_to(step.entries, lambda entry: not wanted.isdisjoint(entry.outputs))
    machine = machine_for(step.with_entries(entries), dtype, None)[0]
    with plain_kernels():
        for entry in machine.entries():
            for output, tensor in zip(entry.outputs, _run(step, machine, entry), strict=True):
                if output in wanted:
                    found = Values(step.places[entry.site], tensor.clone(), entry.site)
                    if kind_of(tensor):
                        return found
    return found


def _outputs_named(step: Step, op: int | str | None, sites: set[int]) -> set[Output]:
    if isinstance(op, str):
        file, _, line = op.rpartition(":")
        places = {
            site: place
            for site, place in step.places.items()
            if site in sites
            or (str(place["line"]) == line and f"/{place['file']}".endswith(f"/{file}"))
        }
        forward = {site for site, place in places.items() if place["phase"] != "backward"}
        entries = [entry for entry in step.entries if entry.site in (forward or places)]
        found, what = {one for entry in entries for one in entry.outputs}, f"op at {op}"
    elif op is None:
        origin = step.origin or {}
        found = {one for entry in step.entries if entry.is_origin for one in entry.outputs}
        what = f"op for the origin at {location(origin.get('file'), origin.get('line'))}"
    else:
        outputs = (one for entry in step.entries for one in entry.outputs)
        found, what = {one for one in outputs if 0 < one.record == op % PROCESS_SPAN}, f"op {op}"
    if not found:
        raise NandbgError(
            f"the saved step has no {what}. It holds what was computed in step {step.number}, "
            "up to the harm."
        )
    return found


def _operands(step: Step, choose: Callable[[Entry], list[View]]) -> dict[View, Tensor]:
    """As each was just before the first entry for which it is chosen."""
    chosen = {entry: views for entry in step.entries if (views := choose(entry))}
    machine, found = machine_for(step, None, None)[0], {}
    with plain_kernels():
        for entry in machine.entries():
            for view in chosen.pop(entry, ()):
                if view not in found:
                    found[view] = machine.heap.tensor(view).clone()
            if not chosen:
                break
            _run(step, machine, entry)
    return found


def _run(step: Step, machine: Machine, entry: Entry) -> list[Tensor]:
    try:
        return machine.run(entry)
    except REFUSALS as error:
        raise NandbgError(refusal(step, entry, error)) from None
