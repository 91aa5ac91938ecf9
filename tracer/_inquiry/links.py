"""Following one finite value back through a step, element by element.

The walk needs each op's operands, which a replay frees as it goes. So the step runs once for each
stretch of ops whose operands fit in memory together, from the last stretch to the first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nandbg._format.inquiry import Link, Trouble
from nandbg._replay.heap import bytes_of, elements_in
from nandbg._replay.kernels import random_state
from nandbg._replay.machine import Machine, at, run_kernel
from nandbg._replay.step import Entry, Output, Step, View, leading_to
from nandbg.tracer._inquiry import troubles
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._inquiry.dependence import (
    Element,
    Index,
    Ran,
    byte_of,
    index_in,
    number_at,
    sources,
)
from nandbg.tracer._torch.tensors import dtype_name

_STRETCH_BYTES = 2**28
_MAX_LINKS, _MAX_OPEN = 1500, 12  # in all, which takes some 300 kB to store; and at one time
_LEAST_PEERS, _MOST_PEERS = 4, 2**16
_FAR = 1e3  # a factor or a term of this size may be what made a value large


@dataclass
class Found:
    """A link, with where its element lies."""

    link: Link
    view: View
    index: Index
    reader: Entry
    operand: int  # its place among the inputs of that entry's record


class Walk:
    """Collects the links behind one element. What it has found stands, if time runs out."""

    def __init__(self, step: Step, start: Entry, deadline: float) -> None:
        self._step = step.with_entries(leading_to(step.entries, lambda entry: entry is start))
        self._deadline, self._learnt = deadline, learnt_storages(step)
        self._order = {entry: at for at, entry in enumerate(self._step.entries)}
        self._first_write: dict[int, int] = {}
        self._last_write: dict[int, int] = {}
        for entry, place in self._order.items():
            for view in entry.written():
                self._first_write.setdefault(view.storage, place)
                self._last_write[view.storage] = place
        drawn = [entry for entry in self._order if entry.random and not any(entry.read())]
        self._noise = step.noise | {view.storage for entry in drawn for view in entry.written()}
        self._open: dict[int, int] = {}  # by storage: the link whose writer is still to come
        self.found: list[Found] = []

    def run(self, output: Output, choose: Callable[[Tensor], Index]) -> None:
        """The first link is that element of the last entry's output."""
        solvers = {entry for entry in self._order if entry.name.endswith("_ex")}
        for ran in self._backwards():
            check(self._deadline)
            if not self.found:
                self._begin(ran, output, choose)
            else:
                self._visit(ran)
            solvers.discard(ran.entry)
            if not (self._open or solvers) or len(self.found) >= _MAX_LINKS:
                return

    def _begin(self, ran: Ran, output: Output, choose: Callable[[Tensor], Index]) -> None:
        assert isinstance(output.value, View)
        tensor = ran.outputs[ran.entry.outputs.index(output)]
        index = choose(tensor)
        self._add(-1, ran, Element(0, output.value, tensor, index), "large")
        self._resolve(0, ran, output, index)

    def _visit(self, ran: Ran) -> None:
        is_on_the_way = False
        for output in ran.entry.outputs:
            view = output.value
            if isinstance(view, View) and (number := self._open.get(view.storage)) is not None:
                wanted = self.found[number]
                if (index := index_in(view, byte_of(wanted.view, wanted.index))) is not None:
                    del self._open[view.storage]
                    self._resolve(number, ran, output, index)
                    is_on_the_way = True
        # What a failed solver returns is garbage, whichever element was followed.
        first = ran.entry.outputs[0]
        if not is_on_the_way and troubles.failure_of(ran) and isinstance(first.value, View):
            index = (0,) * len(first.value.shape)
            self._add(0, ran, Element(0, first.value, ran.outputs[0], index), "exact")
            self._resolve(len(self.found) - 1, ran, first, index)

    def _resolve(self, number: int, ran: Ran, output: Output, index: Index) -> None:
        link, entry = self.found[number].link, ran.entry
        trouble, value = link["trouble"], float(link["value"])
        link.update({"site": entry.site, "record": output.record, "step": entry.step})
        link["output"] = 0 if ran.op.per_item else entry.outputs.index(output)
        del link["making"]
        made = troubles.failure_of(ran)
        given = [] if made else sources(ran, output, index, trouble)
        if math.isfinite(value):
            made = made or troubles.making_of(ran, output, index, trouble, value, given)
            passed = [] if made else list(troubles.passed_on(ran, trouble, value, given))
        else:
            passed = troubles.at_a_birth(ran, value, given)
        if made:
            is_drawn = made.making == "test" and any(e.view.storage in self._noise for e in given)
            link["making"] = "random" if is_drawn else made.making
        factor = troubles.largest_number(ran) if trouble == "large" else None
        if made and made.given is not None:
            link["given"] = made.given
        elif factor and abs(factor) >= _FAR:
            link["given"] = factor
        for element, theirs in passed:
            self._follow(number, ran, element, theirs, output)

    def _follow(
        self, parent: int, ran: Ran, element: Element, trouble: Trouble, output: Output
    ) -> None:
        storage = element.view.storage
        if (rival := self._open.get(storage)) is not None:
            if _urgency(self.found[rival].link) >= _urgency_of(trouble, element.value):
                return
            self.found[rival].link.pop("making")
        self._add(parent, ran, element, trouble, output.item)
        if self._first_write.get(storage, math.inf) < self._order[ran.entry]:
            self._open[storage] = len(self.found) - 1
        if len(self._open) > _MAX_OPEN:
            least = min(self._open, key=lambda id: _urgency(self.found[self._open[id]].link))
            self.found[self._open.pop(least)].link.pop("making")

    def _add(
        self, parent: int, ran: Ran, element: Element, trouble: Trouble, item: int = -1
    ) -> None:
        usual, share = _among_its_peers(element, trouble)
        link: Link = {
            "parent": parent,
            "site": 0,
            "record": 0,
            "step": ran.entry.step,
            "output": 0,
            "trouble": trouble,
            "value": element.value,
            "dtype": dtype_name(element.view.dtype),
            "usual": usual,
            "share": share,
            "is_learnt": element.view.storage in self._learnt,
            "making": "outside",  # until its writer is met
        }
        place = _place_among_inputs(ran, element, item)
        self.found.append(Found(link, element.view, element.index, ran.entry, place))

    def _backwards(self) -> Iterator[Ran]:
        entries, end = self._step.entries, len(self._step.entries)
        while end:
            start, held = end - 1, {view.storage for view in entries[end - 1].views()}
            size = 0
            while start and size < _STRETCH_BYTES:
                start -= 1
                new = {view.storage for view in entries[start].views()} - held
                held |= new
                size += sum(self._step.memories[id].nbytes for id in new & self._last_write.keys())
            yield from reversed(self._stretch(start, end))
            end = start

    def _stretch(self, start: int, end: int) -> list[Ran]:
        stretch: list[Ran] = []

        def run(entry: Entry, args: list[Any]) -> Sequence[Any]:
            if (place := self._order[entry]) < start:
                return run_kernel(entry, args)
            kept = self._kept(entry.args, args, place)
            state = random_state(torch.device(entry.random[0])) if entry.random else None
            results = run_kernel(entry, args)
            outputs = [at(args if one.position < 0 else results, one) for one in entry.outputs]
            stretch.append(Ran(entry, kept, outputs, state))
            return results

        machine = Machine(self._step.with_entries(self._step.entries[:end]), run=run)
        for entry in machine.entries():
            check(self._deadline)
            machine.run(entry)
        return stretch

    def _kept(self, recorded: Any, value: Any, place: int) -> Any:
        """A copy, if it will be overwritten. It lies in its storage as the original does."""
        if type(recorded) is list:
            return [self._kept(*pair, place) for pair in zip(recorded, value, strict=True)]
        if type(recorded) is not View or self._last_write.get(recorded.storage, -1) < place:
            return value
        copy = elements_in(bytes_of(value.untyped_storage()).clone(), value.dtype)
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())


def learnt_storages(step: Step) -> set[int]:
    """Those of the weights, and of all that is computed from one."""
    learnt = {view.storage for view in step.weights.values()}
    for entry in step.entries:
        if any(view.storage in learnt for view in entry.read()):
            learnt.update(view.storage for view in entry.written())
    return learnt


def first_of_kind(is_nan: bool, known: Sequence[int] | None) -> Callable[[Tensor], Index]:
    """`known` is the element that lineage found to be born, among others that may be inherited."""

    def choose(tensor: Tensor) -> Index:
        is_known = known is not None and len(known) == tensor.dim()
        if is_known and known is not None and not math.isfinite(number_at(tensor, tuple(known))):
            return tuple(known)
        bad = tensor.isnan() if is_nan else tensor.isinf()
        return tuple(map(int, torch.unravel_index(bad.byte().argmax(), bad.shape)))

    return choose


def _urgency(link: Link) -> float:
    return _urgency_of(link["trouble"], float(link["value"]))


def _urgency_of(trouble: Trouble, value: float) -> float:
    """In decades from 1."""
    decades = math.log10(max(abs(value), 1e-300))
    return decades if trouble == "large" else -decades if trouble == "small" else 1


def _place_among_inputs(ran: Ran, element: Element, item: int) -> int:
    views: list[Any] = []
    for position in ran.op.reads:
        value = ran.entry.args[position]
        listed = value[item : item + 1] if ran.op.per_item and type(value) is list else value
        views += listed if type(listed) is list else [listed]
    tensors = [view for view in views if isinstance(view, tuple)]
    return tensors.index(element.view) if element.view in tensors else -1


def _among_its_peers(element: Element, trouble: Trouble) -> tuple[float | None, float]:
    """The usual size at its place in the other rows, and the share of those with its trouble."""
    tensor, value = element.tensor, element.value
    has_rows = tensor.dim() > 1 and len(tensor) >= _LEAST_PEERS
    peers = tensor.movedim(0, -1)[element.index[1:]] if has_rows else tensor
    while peers.numel() > _MOST_PEERS:
        longest = max(range(peers.dim()), key=peers.size)
        peers = peers.movedim(longest, 0)[::2]
    peers = (peers.abs() if peers.is_complex() else peers).double().flatten()
    alike = {
        "large": peers.abs() >= abs(value) / 10,
        "small": peers.abs() <= abs(value) * 10,
        "negative": peers < 0,
        "exact": peers == value,
    }[trouble]
    sizes = peers[peers.isfinite()].abs()
    has_peers = len(sizes) >= _LEAST_PEERS
    usual = float(sizes.quantile(0.7, interpolation="lower")) if has_peers else None
    return usual, float(alike.double().mean())
