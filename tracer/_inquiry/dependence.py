"""Which elements of an op's operands one element of its output depends on most.

An elementwise op is followed by broadcasting, and a gather by its indices. For any other, autograd
says how much each element contributed, so no op needs a rule of its own.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandbg._base.notices import swallowing
from nandbg._base.op_facts import family_of, names
from nandbg._format.inquiry import Trouble
from nandbg._replay.kernels import drawing_from, kernel_named
from nandbg._replay.machine import REFUSALS, at
from nandbg._replay.step import Entry, Output, View, with_leaves
from nandbg.tracer._compat import private
from nandbg.tracer._lineage import indexing
from nandbg.tracer._torch.calls import Call
from nandbg.tracer._torch.ops import Cut, Op, describe

Index = tuple[int, ...]
_INDICES = names("index indices target targets mask condition offsets attn_mask pivots")
_MAX_DIFFERENTIATED = 2**25  # elements, each of which then takes 24 bytes
_NUDGE = 1e-3  # off a zero, where the slope of a square or a norm hides what it depends on


class Ran(NamedTuple):
    """An entry, with the tensors that it was given and those that it wrote."""

    entry: Entry
    args: list[Any]
    outputs: Sequence[Any]  # a later op may have written over them
    random_state: Tensor | None

    @property
    def op(self) -> Op:
        return describe(kernel_named(self.entry.op).overload)

    @property
    def name(self) -> str:
        return family_of(self.entry.name)


class Element(NamedTuple):
    """One element of one operand."""

    position: int
    view: View
    tensor: Tensor
    index: Index  # type: ignore[assignment]

    @property
    def value(self) -> float:
        return number_at(self.tensor, self.index)


def number_at(tensor: Tensor, index: Index) -> float:
    value = tensor[index].item()
    return abs(value) if isinstance(value, complex) else float(value)


def index_in(view: View, byte: int) -> Index | None:
    """Of the element that has this byte of the view's storage."""
    rest, index = byte // view.dtype.itemsize - view.offset, [0] * len(view.shape)
    for dim in sorted(range(len(index)), key=lambda dim: -view.strides[dim]):
        if view.strides[dim] and rest > 0:
            index[dim] = min(rest // view.strides[dim], view.shape[dim] - 1)
            rest -= index[dim] * view.strides[dim]
    return None if rest or 0 in view.shape else tuple(index)


def byte_of(view: View, index: Index) -> int:
    steps = sum(at * stride for at, stride in zip(index, view.strides, strict=True))
    return (view.offset + steps) * view.dtype.itemsize


def sources(ran: Ran, output: Output, index: Index, trouble: Trouble) -> list[Element]:
    """At most one for each operand."""
    operands = list(_operands(ran, output))
    if ran.op.elementwise:
        return _selected(ran, [one._replace(index=_broadcast(index, one)) for one in operands])
    if not operands:
        return []
    if indexing.is_gather(call := Call(ran.op, ran.args)):
        picked = index_in(operands[0].view, int(indexing.gathered_offsets(call)[index]))
        return [] if picked is None else [operands[0]._replace(index=picked)]
    if ran.op.cut is Cut.ROW:  # a saturated softmax has no slope to go by
        return [_largest_in_row(operands[0], index, ran.args[1])]
    operands = [one for one in operands if not _is_an_index(ran, one)]
    found: list[Element] = []
    with swallowing("differentiating an op", *REFUSALS):
        found = _contributing(ran, output, index, operands, trouble)
    if found or trouble != "large":
        return found
    return [_at_most(one, _wide(one.tensor).abs()) for one in operands]  # it has no derivative


def _operands(ran: Ran, output: Output) -> Iterator[Element]:
    for position in ran.entry.reads:
        views, tensors = ran.entry.args[position], ran.args[position]
        pairs = zip(views, tensors, strict=True) if type(views) is list else [(views, tensors)]
        for item, (view, tensor) in enumerate(pairs):
            is_anothers = ran.op.per_item and type(views) is list and item != output.item
            if type(view) is View and tensor.numel() and not is_anothers:
                yield Element(position, view, tensor, ())


def _is_an_index(ran: Ran, operand: Element) -> bool:
    is_named_so = ran.op.arguments[operand.position] in _INDICES
    return is_named_so and not operand.view.dtype.is_floating_point


def _broadcast(index: Index, operand: Element) -> Index:
    shape = operand.view.shape
    padded = (0,) * len(shape) + index
    return tuple(min(padded[dim - len(shape)], size - 1) for dim, size in enumerate(shape))


def _selected(ran: Ran, elements: list[Element]) -> list[Element]:
    by_position = {one.position: one for one in elements}
    if ran.name == "where":
        chosen = 1 if by_position[0].value else 2
    elif ran.name == "masked_fill":
        chosen = 2 if by_position[1].value else 0
    else:
        return elements
    return [one for one in elements if one.position == chosen]


def _largest_in_row(scores: Element, index: Index, dim: int) -> Element:
    if not index:
        return scores
    dim %= len(index)
    row = scores.tensor.movedim(dim, -1)[index[:dim] + index[dim + 1 :]].double()
    place = index[dim] if row[index[dim]].abs() >= row.max() else int(row.argmax())
    return scores._replace(index=(*index[:dim], place, *index[dim + 1 :]))


def _at_most(operand: Element, scores: Tensor) -> Element:
    flat = scores.nan_to_num(0, 0, 0).argmax()
    return operand._replace(index=tuple(map(int, torch.unravel_index(flat, scores.shape))))


def _contributing(
    ran: Ran, output: Output, index: Index, operands: list[Element], trouble: Trouble
) -> list[Element]:
    if sum(one.tensor.numel() for one in operands) > _MAX_DIFFERENTIATED:
        raise ValueError("too large")
    found = []
    # For a zero, each argument is nudged alone: in a product, the others' zeros must stay.
    positions = {one.position for one in operands} if trouble == "small" else {None}
    for nudged in positions:
        slopes = _slopes(ran, output, index, operands, nudged)
        for operand, slope in zip(operands, slopes, strict=True):
            if slope is None or nudged not in (None, operand.position) or not slope.any():
                continue
            values = _wide(operand.tensor)
            if trouble == "small":
                scores = (values.abs() + 1) * (slope != 0)
            elif trouble == "negative" and not values.is_complex():
                scores = (-slope * values).clamp(min=0) + 1e-300 * (slope != 0)
            else:
                scores = (slope * values).abs() + 1e-300 * (slope != 0)
            found.append(_at_most(operand, scores))
    return found


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def _slopes(
    ran: Ran, output: Output, index: Index, operands: list[Element], nudged: int | None
) -> Sequence[Tensor | None]:
    with torch.inference_mode(False), private.with_autograd(), torch.enable_grad():
        leaves = {id(one.tensor): _wide(one.tensor) for one in operands}
        for one in operands:
            if one.position == nudged:
                ramp = torch.linspace(1, 2, one.tensor.numel(), device=one.tensor.device)
                leaves[id(one.tensor)] += _NUDGE * ramp.view(one.tensor.shape)
        for leaf in leaves.values():
            leaf.requires_grad_()

        def given(value: Any) -> Any:
            if isinstance(value, Tensor):
                is_wide = value.is_floating_point()
                return leaves.get(id(value), _wide(value) if is_wide else value).clone()
            return torch.float64 if isinstance(value, torch.dtype) else value

        args = with_leaves(ran.args, given)
        with _drawing_as_then(ran):
            results = kernel_named(ran.entry.op)(args)
        element = at(args if output.position < 0 else results, output)[index]
        element = element.abs() if element.is_complex() else element
        return private.gradients_of(element, [leaves[id(one.tensor)] for one in operands])


def _drawing_as_then(ran: Ran) -> contextlib.AbstractContextManager[None]:
    if ran.random_state is None or ran.entry.random is None:
        return contextlib.nullcontext()
    return drawing_from(ran.random_state, torch.device(ran.entry.random[0]))
