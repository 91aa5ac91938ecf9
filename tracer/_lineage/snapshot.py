"""A birth's operands, copied while they still exist, within a memory budget.

Of an elementwise op only the first bad elements are kept, so its size does not matter.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nandbg.tracer._lineage import elements
from nandbg.tracer._lineage.attribution import Output
from nandbg.tracer._lineage.elements import Mask
from nandbg.tracer._lineage.operands import (
    Operand,
    Operands,
    all_tensors,
    is_plain,
    view_key,
    with_tensors,
)
from nandbg.tracer._ops import Call, Op
from nandbg.tracer._sites import COMPILED_REGION
from nandbg.tracer._stats import Stats, dense_part, to_list, widened

MAX_OPERAND_BYTES = 2 * 2**20
_SITE_BYTES, _ALL_BYTES = 6 * 2**20, 32 * 2**20
_OVERHEAD_BYTES = 4096  # of the Python objects around a snapshot
_SAMPLES, _ROWS = 8, 32
_ALONG_A_ROW = ("_softmax", "_log_softmax", "softmax", "log_softmax")
_FUSED = "they were inside a compiled region. Run it again with NANDBG_COMPILED=eager"

Index = tuple[int, ...]


@dataclass(eq=False)
class Snapshot:
    facts: dict[str, Any]  # stored as the birth's details
    op: Op | None = None
    args: list[Any] | None = None  # what the op can be run on again
    not_kept: str | None = None
    output: int = 0
    stand_ins: list[str] = field(default_factory=list)  # arguments that the op overwrote


class Snapshots:
    def __init__(self) -> None:
        self._held: Counter[int] = Counter()  # bytes by site; site 0 is the total

    def of_input(
        self, dense: Tensor, stats: Stats, mask: Mask | None, site: int
    ) -> Snapshot | None:
        if not self._has_room(site, _OVERHEAD_BYTES):
            return None
        facts, _ = _about_output(dense, stats, mask)
        return self._charged(Snapshot(facts), site, _OVERHEAD_BYTES)

    def of_op(
        self, call: Call, operands: Operands, output: Output, mask: Mask | None, site: int
    ) -> Snapshot | None:
        if output.dense is None or not self._has_room(site, _OVERHEAD_BYTES):
            return None
        facts, indices = _about_output(output.dense, output.stats, mask)
        plain = is_plain(call)
        shape = output.tensor.shape
        by_element = plain and call.op.elementwise and _broadcasts(call, shape) and bool(indices)

        def sampled(tensor: Tensor) -> Tensor:
            operand = operands.get(view_key(tensor))
            value = tensor if operand is None else operand.value
            # A tensor with no dimensions stays so, since that decides the result's dtype.
            value = _at(value.expand(shape), indices) if value.dim() else value.clone()
            return value.nan_to_num(0, 0, 0) if operand and operand.is_overwritten else value

        kept = with_tensors(call.args, sampled) if by_element else None
        facts["arguments"] = _about_arguments(call, operands, kept)
        if plain and indices and call.op.name in _ALONG_A_ROW:
            kept = _one_row(call, indices[0])
            facts["row"] = _about_row(kept[0])
        size = sum(tensor.nbytes for tensor in all_tensors(call)) if plain and not kept else 0
        if size > MAX_OPERAND_BYTES and indices and call.op.name in ("mm", "addmm", "bmm"):
            kept, size = _one_product(call, indices[0]), 0
        snapshot = Snapshot(facts, call.op, kept)
        snapshot.output = next(i for i, t in enumerate(call.written()) if t is output.tensor)
        snapshot.stand_ins = [a["name"] for a in facts["arguments"] if a.get("overwritten")]
        if kept is None:
            is_fused = call.op.name == COMPILED_REGION
            snapshot.not_kept = _FUSED if is_fused else self._refusal(plain, size, site)
            if snapshot.not_kept is None:
                snapshot.args = with_tensors(call.args, lambda tensor: _copy(tensor, operands))
        return self._charged(snapshot, site, _OVERHEAD_BYTES + (size if snapshot.args else 0))

    def _refusal(self, plain: bool, size: int, site: int) -> str | None:
        if not plain:
            return "they are not all ordinary dense tensors"
        if size > MAX_OPERAND_BYTES:
            return f"they take {size / 2**20:.1f} MB, and the limit is {MAX_OPERAND_BYTES >> 20} MB"
        if not self._has_room(site, size):
            return "the operands of earlier births, still alive, had used up the memory for them"
        return None

    def _has_room(self, site: int, size: int) -> bool:
        return self._held[site] + size <= _SITE_BYTES and self._held[0] + size <= _ALL_BYTES

    def _charged(self, snapshot: Snapshot, site: int, size: int) -> Snapshot:
        self._held.update({site: size, 0: size})
        weakref.finalize(snapshot, self._held.subtract, {site: size, 0: size}).atexit = False
        return snapshot


def _copy(tensor: Tensor, operands: Operands) -> Tensor:
    operand = operands.get(view_key(tensor))
    return (tensor if operand is None else operand.as_read()).clone()


def _broadcasts(call: Call, shape: Sequence[int]) -> bool:
    try:
        return np.broadcast_shapes(shape, *(t.shape for t in all_tensors(call))) == tuple(shape)
    except ValueError:
        return False


def _at(tensor: Tensor, indices: Sequence[Index]) -> Tensor:
    if not tensor.dim():
        return tensor.reshape(1).clone()
    return tensor[tuple(torch.tensor(axis) for axis in zip(*indices, strict=True))]


def _numbers(tensor: Tensor) -> list[float]:
    real = tensor.abs() if tensor.is_complex() else widened(tensor)
    return [float(value) for value in to_list(real.reshape(-1))]


def _about_tensor(dense: Tensor, stats: Stats) -> dict[str, Any]:
    return {
        "shape": list(dense.shape),
        "dtype": str(dense.dtype).removeprefix("torch."),
        **{name: getattr(stats, name) for name in ("nan", "inf", "min", "max")},
    }


def _about_output(
    dense: Tensor, stats: Stats, mask: Mask | None
) -> tuple[dict[str, Any], list[Index]]:
    """NaN elements come first, since they decide the birth's kind."""
    facts = _about_tensor(dense, stats)
    if dense.numel() > elements.MAX_ELEMENTS:
        indices = _first_in_large(dense, want_nan=bool(stats.nan))
    else:
        bad = elements.bad_mask(dense) if mask is None else mask
        nan = bad & elements.nan_mask(dense, stats)
        facts |= {"nan": int(nan.sum()), "inf": int(bad.sum() - nan.sum())}
        if bad.ndim:
            rows = np.flatnonzero(bad.any(tuple(range(1, bad.ndim))))
            facts |= {"rows": rows[:_ROWS].tolist(), "row_count": len(rows)}
        flat = np.append(np.flatnonzero(nan)[:_SAMPLES], np.flatnonzero(bad & ~nan)[:_SAMPLES])
        indices = [_unravelled(int(one), dense.shape) for one in flat[:_SAMPLES]]
    results = _numbers(_at(dense, indices)) if indices else []
    return {**facts, "indices": indices, "results": results}, indices


def _unravelled(flat: int, shape: Sequence[int]) -> Index:
    return tuple(int(axis) for axis in np.unravel_index(flat, shape))


def _first_in_large(dense: Tensor, want_nan: bool) -> list[Index]:
    """Halve the tensor until a part with a bad element is small enough for a mask."""
    corner = [0] * dense.dim()
    while dense.numel() > elements.MAX_ELEMENTS:
        dim = next(dim for dim, size in enumerate(dense.shape) if size > 1)
        first, second = dense.tensor_split(2, dim)
        ends = torch.stack(torch.aminmax(first.abs() if first.is_complex() else first))
        if ends.isnan().any() if want_nan else not ends.isfinite().all():
            dense = first
        else:
            dense = second
            corner[dim] += first.shape[dim]
    bad = elements.as_mask(dense.isnan()) if want_nan else elements.bad_mask(dense)
    found = [_unravelled(int(one), dense.shape) for one in np.flatnonzero(bad)[:_SAMPLES]]
    return [tuple(map(sum, zip(corner, index, strict=True))) for index in found]


def _about_arguments(
    call: Call, operands: Operands, sampled: list[Any] | None
) -> list[dict[str, Any]]:
    arguments: list[dict[str, Any]] = []
    for position, (name, value) in enumerate(zip(call.op.arguments, call.args, strict=True)):
        if isinstance(value, Tensor):
            dense = dense_part(value) if position in call.op.reads else None
            operand = None if dense is None else operands.get(view_key(dense))
            if operand is not None:
                samples = None if sampled is None else sampled[position]
                arguments.append({"name": name, **_about_operand(operand, samples)})
        elif isinstance(value, bool | int | float | str):
            arguments.append({"name": name, "value": value})
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value):
            arguments.append({"name": name, "value": list(value)})
    return arguments


def _about_operand(operand: Operand, samples: Tensor | None) -> dict[str, Any]:
    facts = {**_about_tensor(operand.value, operand.stats), "record": operand.record}
    if operand.is_overwritten:
        return {**facts, "overwritten": True}
    if samples is None and operand.value.numel() == 1:
        samples = operand.value
    return facts if samples is None else {**facts, "at": _numbers(samples)}


def _one_row(call: Call, index: Index) -> list[Any]:
    scores, dim, *others = call.args
    along = dim % max(scores.dim(), 1)
    row = scores[tuple(slice(None) if axis == along else at for axis, at in enumerate(index))]
    return [row.clone(), 0, *others]


def _about_row(row: Tensor) -> dict[str, int]:
    return {
        "length": row.numel(),
        "masked": int(row.isneginf().sum()),
        "infinite": int(row.isposinf().sum()),
    }


def _one_product(call: Call, index: Index) -> list[Any]:
    """The row and the column of a matrix product that made one element."""
    *batch, row, column = (slice(at, at + 1) for at in index)
    args = list(call.args)
    left = 1 if call.op.name == "addmm" else 0
    if left:
        args[0] = args[0].expand(call.written()[0].shape)[row, column]
    args[left], args[left + 1] = args[left][*batch, row, :], args[left + 1][*batch, :, column]
    return with_tensors(args, torch.clone)
