"""An op's operands as it read them, and running it again on others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandbg.tracer._lineage import elements
from nandbg.tracer._lineage.elements import Mask
from nandbg.tracer._lineage.labels import Label, union
from nandbg.tracer._ops import Call, Op, tensors_in
from nandbg.tracer._stats import Stats, dense_part

ViewKey = tuple[object, ...]


class Part(NamedTuple):
    """The NaN or the Inf elements of an operand that share a label."""

    label: Label
    is_nan: bool
    mask: Mask | None  # None: every element of that kind


@dataclass(slots=True)
class Operand:
    value: Tensor
    stats: Stats
    record: int
    parts: list[Part] = field(default_factory=list)
    is_overwritten: bool = False  # `value` then holds the op's result instead

    @property
    def label(self) -> Label:
        return union(part.label for part in self.parts)

    def mask(self, part: Part) -> Mask:
        if part.mask is not None:
            return part.mask
        nan = elements.nan_mask(self.value, self.stats)
        return nan if part.is_nan else elements.bad_mask(self.value) & ~nan

    def as_read(self) -> Tensor:
        """An overwritten operand was finite, so finite values stand in for it."""
        return self.value.nan_to_num(0, 0, 0) if self.is_overwritten else self.value


Operands = dict[ViewKey, Operand]


def view_key(dense: Tensor) -> ViewKey:
    """Equal for the same elements of the same memory. Good for the length of one op."""
    return dense.data_ptr(), dense.shape, dense.stride(), dense.dtype


def dense_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [dense for tensor in tensors if (dense := dense_part(tensor)) is not None]


def all_tensors(call: Call) -> list[Tensor]:
    """all_gather's outputs are a list of lists."""
    nested = [item for argument in call.args if type(argument) is list for item in argument]
    lists = [item for item in nested if type(item) is list]
    return [tensor for argument in (*call.args, *lists) for tensor in tensors_in(argument)]


def is_plain(call: Call) -> bool:
    return all(dense_part(tensor) is tensor for tensor in (*all_tensors(call), *call.written()))


def with_tensors(args: Sequence[Any], change: Callable[[Tensor], Any]) -> list[Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, Tensor) else value

    return [changed(argument) for argument in args]


def can_rerun(op: Op) -> bool:
    """A random op would move the user's random stream, and a custom op may do anything."""
    seeded = torch.Tag.nondeterministic_seeded in op.overload.tags
    return op.overload.namespace == "aten" and not seeded


def as_schema_takes(op: Op, args: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments. One item of a foreach op goes back into lists."""
    positional, keywords = [], {}
    for declared, value in zip(op.overload._schema.arguments, args, strict=True):
        if op.per_item and isinstance(declared.type, torch.ListType) and type(value) is not list:
            value = [value]
        if declared.kwarg_only:
            keywords[declared.name] = value
        else:
            positional.append(value)
    return positional, keywords


def rerun(op: Op, args: Sequence[Any]) -> list[Tensor] | None:
    """What the op writes for these arguments, which stay as they are. None if it refuses them."""
    args = [
        with_tensors([value], torch.clone)[0] if position in op.writes else value
        for position, value in enumerate(args)
    ]
    positional, keywords = as_schema_takes(op, args)
    try:
        result = op.overload(*positional, **keywords)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    return Call(op, args, result if type(result) is tuple else (result,)).written()
