"""A captured step: a tape of ops on numbered storages, and the contents of those from outside.

Views are not ops here. Each operand says how it lies in its storage, as `as_strided` would.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandbg._format.sql import Row


class View(NamedTuple):
    """A dense tensor."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conjugate: bool = False

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte in the storage, and the one after its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        end = self.offset if 0 in self.shape else self.offset + reach + 1
        return self.offset * self.dtype.itemsize, end * self.dtype.itemsize


class Sparse(NamedTuple):
    """A tensor in coordinate format."""

    indices: View
    values: View
    shape: tuple[int, ...]
    is_coalesced: bool


@dataclass(slots=True, eq=False)
class Output:
    """A tensor that an entry wrote."""

    position: int  # among the results, or ~position among the arguments if it was one
    item: int  # in the list there, or -1
    value: View | Sparse
    record: int = 0  # its id in the view `ops`, within its process
    is_target: bool = False  # the step fails if this is not finite


@dataclass(slots=True, eq=False)
class Entry:
    """One op, with every argument in its schema's order."""

    op: str  # as in aten::add.Tensor
    args: list[Any]
    reads: tuple[int, ...]  # the arguments whose contents matter
    outputs: list[Output]
    site: int
    step: int
    has_grad: bool = False  # some kernels then return more, as an LSTM's does
    random: tuple[str, View] | None = None  # a device, and the state that its generator had
    is_origin: bool = False

    @property
    def name(self) -> str:
        return self.op.partition("::")[2].partition(".")[0]

    def read(self) -> Iterator[View]:
        return views_in([self.args[position] for position in self.reads])

    def written(self) -> Iterator[View]:
        return views_in([output.value for output in self.outputs])

    def views(self) -> Iterator[View]:
        yield from views_in([self.args, self.random and self.random[1]])
        yield from self.written()


@dataclass(slots=True, eq=False)
class Memory:
    """A storage. It has contents if it came from outside the step, and is else written first."""

    nbytes: int
    device: str
    contents: Tensor | None = None  # bytes. They may be the program's own, so never write to them


class Rows(NamedTuple):
    """The tensors of a step that have a row for each sample."""

    tensors: list[tuple[View, int]]  # each with the dimension of its rows
    indices: list[int | None]  # of each row, in its Dataset or table
    suspects: list[int]  # the rows that should not stand in for another


@dataclass(eq=False)
class Step:
    """What it takes to run a step again, and to say where in the program each op was."""

    number: int
    entries: list[Entry]
    memories: dict[int, Memory]
    places: dict[int, Row] = field(default_factory=dict)  # by site
    weights: dict[str, View] = field(default_factory=dict)
    buffers: dict[str, View] = field(default_factory=dict)
    origin: Row | None = None  # as the records have it. It may lie before the step
    remarks: list[str] = field(default_factory=list)
    fails_only_compiled: bool = False
    rows: Rows | None = None
    bound: float | None = None  # of a step whose loss leapt: it fails if the loss is not below this
    noise: set[int] = field(default_factory=set)  # storages that a compiled kernel drew. Not saved

    def with_entries(self, entries: list[Entry]) -> "Step":
        used = {view.storage for entry in entries for view in entry.views()}
        return replace(
            self,
            entries=entries,
            memories={id: self.memories[id] for id in used},
            weights={name: view for name, view in self.weights.items() if view.storage in used},
            buffers={name: view for name, view in self.buffers.items() if view.storage in used},
        )


def views_in(values: Iterable[Any]) -> Iterator[View]:
    for value in values:
        if type(value) is View:
            yield value
        elif type(value) is Sparse:
            yield from value[:2]
        elif type(value) is list:
            yield from views_in(value)


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change everything in some nested lists."""
    return [with_leaves(item, change) for item in value] if type(value) is list else change(value)


def leading_to(entries: list[Entry], is_wanted: Callable[[Entry], bool]) -> list[Entry]:
    """The entries that are wanted, and those whose results they depend on."""
    needed: set[int] = set()
    kept = []
    for entry in reversed(entries):
        if is_wanted(entry) or any(view.storage in needed for view in entry.written()):
            kept.append(entry)
            needed.update(view.storage for view in entry.read())
    return kept[::-1]


def has_target(entry: Entry) -> bool:
    return any(output.is_target for output in entry.outputs)
