"""Trying a fix at the op that failed: an epsilon, a clamp, or a wider dtype for its line.

A fix applies each time that the op's call runs, as it would in the program. The op's own backward
reads the changed operand, and a clamp passes no gradient where it held the value back.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandbg._base.op_facts import AT_THE_EDGE, DIVISORS, EXPONENTIALS, LOGS, ROOTS, family_of
from nandbg._base.text import number
from nandbg._format.inquiry import Trouble
from nandbg._replay.machine import Machine, run_kernel
from nandbg._replay.step import Entry, Step, View
from nandbg.tracer._journal.frames import Frame, Owner
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._torch.tensors import dtype_name

_EPSILONS = (1e-8, 1e-6, 1e-4, 1e-2)  # the least that works is reported
_SiteOf = Callable[[int], Site]


class Mend(NamedTuple):
    """A change to one operand of one op."""

    words: str
    position: int
    epsilon: float = 0
    bounds: tuple[float | None, float | None] | None = None


def mends_for(entry: Entry, trouble: Trouble | None, dtype: torch.dtype) -> list[Mend]:
    """The mildest first. None adds a number that this dtype cannot hold."""
    name, limits = family_of(entry.name), torch.finfo(dtype)
    divisor = entry.args[DIVISORS[name]] if name in DIVISORS else None
    if type(divisor) is View and not divisor.dtype.is_floating_point and trouble == "small":
        return [Mend("the count clamped to at least 1", DIVISORS[name], bounds=(1, None))]
    epsilons = [one for one in _EPSILONS if one >= limits.tiny]
    if name in EXPONENTIALS:
        most = 10 if dtype is torch.float16 else 20
        return [Mend(f"the input of {name} clamped to at most {most}", 0, bounds=(None, most))]
    if name in AT_THE_EDGE | {"log1p"}:
        return [_inside(name, one) for one in epsilons if one >= limits.eps]
    if name in LOGS | ROOTS | {"pow"} and trouble == "negative":
        words = f"the input of {name} clamped to at least"
        return [Mend(f"{words} {number(one)}", 0, bounds=(one, None)) for one in epsilons]
    if trouble == "small" and (name in DIVISORS or name in LOGS | ROOTS | {"pow"}):
        operand = "the divisor" if DIVISORS.get(name) else f"the input of {name}"
        position = DIVISORS.get(name, 0)
        return [Mend(f"{number(one)} added to {operand}", position, one) for one in epsilons]
    return []


def _inside(name: str, margin: float) -> Mend:
    bounds = {"acosh": (1 + margin, None), "log1p": (margin - 1, None)}
    words = f"the input of {name} clamped to {number(margin)} inside its domain"
    return Mend(words, 0, bounds=bounds.get(name, (margin - 1, 1 - margin)))


def forward_entries(step: Step, origin: Site, site_of: _SiteOf) -> list[Entry]:
    """The runs of the op that failed, or of the one whose backward did."""
    op = origin.forward_op if origin.phase == "backward" else origin.op
    sites = {id: site_of(id) for id in {entry.site for entry in step.entries}}
    alike = {id for id, one in sites.items() if one.op == op and _caller(one) is _caller(origin)}
    return [
        one for one in step.entries if one.site in alike and sites[one.site].phase != "backward"
    ]


def _is_backward_of(site: Site, forward: Site) -> bool:
    is_pair = site.phase == "backward" and site.forward_op == forward.op
    return is_pair and _caller(site) is _caller(forward)


class Mended:
    """Runs entries for a `Machine`, with one operand changed in some of them."""

    def __init__(self, step: Step, entries: list[Entry], mend: Mend, site_of: _SiteOf) -> None:
        self._entries, self._mend = set(entries), mend
        forward = site_of(entries[0].site)
        self._backward = {
            one for one in step.entries if _is_backward_of(site_of(one.site), forward)
        }
        following = dict(zip(step.entries, step.entries[1:], strict=False))
        self._last = {one for one in self._backward if following.get(one) not in self._backward}
        self._passed: dict[int, Tensor] = {}  # by the storage of an operand or a result
        self._operands: set[View] = set()
        self._passing: Tensor | None = None  # of the backward that is running

    def run(self, entry: Entry, args: list[Any]) -> Sequence[Any]:
        if entry in self._entries:
            return self._forward(entry, args)
        if entry not in self._backward:
            return run_kernel(entry, args)
        for at, view in enumerate(entry.args):
            if type(view) is View:
                self._passing = self._passed.get(view.storage, self._passing)
                args[at] = self._changed(args[at]) if view in self._operands else args[at]
        results = run_kernel(entry, args)
        passing = self._passing if entry in self._last else None
        is_clamped = self._mend.bounds and not self._mend.position
        if passing is not None and is_clamped and passing.shape == results[0].shape:
            results[0].masked_fill_(~passing, 0)
        return results

    def _forward(self, entry: Entry, args: list[Any]) -> Sequence[Any]:
        at = self._mend.position
        changed = self._changed(args[at])
        if type(view := entry.args[at]) is View:
            self._operands.add(view)
            for one in (view, *entry.written()):
                self._passed[one.storage] = changed == args[at]
        if any(output.position == ~at for output in entry.outputs):
            args[at].copy_(changed)
        else:
            args[at] = changed
        return run_kernel(entry, args)

    def _changed(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._changed, value))
        if self._mend.bounds is None:
            return value + self._mend.epsilon
        return value.clamp(*self._mend.bounds)


class Widened:
    """Runs one line, forward and backward, in a wider dtype. Its results are cast back."""

    def __init__(self, step: Step, origin: Site, dtype: torch.dtype, site_of: _SiteOf) -> None:
        wider = torch.float64 if dtype is torch.float32 else torch.float32
        self.words = f"that line in {dtype_name(wider)}"
        self._step, self._narrow, self._wide = step, Machine(step), Machine(step, wider)
        line = _line_of(origin)
        self._line = {one for one in step.entries if _line_of(site_of(one.site)) == line}
        self._are_wide: set[int] = set()  # the storages whose latest contents the wide machine has

    def entries(self) -> Iterator[Entry]:
        return (
            entry for entry, _ in zip(self._narrow.entries(), self._wide.entries(), strict=True)
        )

    def run(self, entry: Entry) -> list[Tensor]:
        if entry not in self._line or entry.random:
            self._are_wide -= {view.storage for view in entry.written()}
            return self._narrow.run(entry)
        is_in_place = any(output.position < 0 for output in entry.outputs)
        for view in (*entry.read(), *(entry.written() if is_in_place else ())):
            if view.storage not in self._are_wide:
                self._copy(view, self._narrow, self._wide)
        self._wide.run(entry)
        for view in entry.written():
            self._copy(view, self._wide, self._narrow)
        values = [
            one.value if isinstance(one.value, View) else one.value[1] for one in entry.outputs
        ]
        return [self._narrow.heap.tensor(view) for view in values]

    def _copy(self, view: View, source: Machine, destination: Machine) -> None:
        """All that lies between its ends, since an expanded view cannot be written to."""
        count = (view.span[1] - view.span[0]) // view.dtype.itemsize
        flat = View(view.storage, view.dtype, (count,), (1,), view.offset)
        destination.heap.tensor(flat, to_write=True).copy_(source.heap.tensor(flat))
        if count * view.dtype.itemsize == self._step.memories[view.storage].nbytes:
            self._are_wide.add(view.storage)


def _caller(site: Site) -> Frame | None:
    """In a library it is the library's: all of a run may lie under one line of the user's."""
    return next((one for one in site.stack if one.owner is not Owner.TORCH), site.frame)


def _line_of(site: Site) -> tuple[str, int] | None:
    return (frame.file, frame.line) if (frame := _caller(site)) else None
