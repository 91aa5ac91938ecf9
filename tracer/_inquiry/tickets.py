"""What is remembered of the latest batches that a DataLoader made.

A batch is known again by its contents. That holds whichever way it came: from a worker, through
pinned memory, past a wrapper that reads ahead, or onto a device.
"""

import ctypes
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nandbg.tracer._compat.private import to_list
from nandbg.tracer._torch.tensors import covers_storage

_REMEMBERED = 256  # batches: more than the workers of any loader make ahead
_MAX_LEAVES, _MAX_DEPTH = 8, 4
_CHUNKS, _CHUNK = 8, 256  # of a digest, and the bytes in each
_MARKS, _MARKED_LEAVES = 8, 2  # of an item: values from each of its first arrays


class Leaf(NamedTuple):
    """One tensor or array of a batch."""

    nbytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    digest: int


class Ticket(NamedTuple):
    """Where a batch came from."""

    source: str  # the Dataset's class
    indices: list[int | None]  # in the order in which the items were fetched
    is_iterable: bool
    worker: int | None
    getter: tuple[str, int, str] | None  # the file, line and function that return an item
    leaves: list[Leaf]
    marks: list[list[float]]  # a few values of each item, if the collate function may reorder them


# Of the process, since a worker's ticket arrives in the middle of unpickling its batch.
latest: deque[Ticket] = deque(maxlen=_REMEMBERED)


class Parcel:
    """What a worker sends in place of a batch. It unpickles as that batch alone."""

    def __init__(self, batch: object, ticket: Ticket) -> None:
        self._contents = batch, ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return received, self._contents


def received(batch: object, ticket: Ticket) -> object:
    latest.append(ticket)
    return batch


def leaves_of(batch: object) -> list[Leaf]:
    leaves = []
    for one in islice(_arrays(batch), _MAX_LEAVES):
        if isinstance(one, np.ndarray) and one.flags.c_contiguous and one.size:
            strides = tuple(stride // one.itemsize for stride in one.strides)
            leaves.append(
                Leaf(one.nbytes, one.shape, strides, _digest(one.ctypes.data, one.nbytes))
            )
        elif isinstance(one, Tensor) and one.is_cpu and one.numel() and _is_solid(one):
            digest = _digest(one.data_ptr(), one.nbytes)
            leaves.append(Leaf(one.nbytes, tuple(one.shape), one.stride(), digest))
    return leaves


def digest_of(memory: Tensor) -> int:
    """Of a run of bytes, on any device."""
    on_the_host = memory.cpu()
    return _digest(on_the_host.data_ptr(), len(on_the_host))


def marks_of(item: object) -> list[float]:
    marks: list[float] = []
    for one in islice(_arrays(item), _MARKED_LEAVES):
        flat = one if type(one) is list else one.reshape(-1)
        spread = flat[:: len(flat) // _MARKS + 1]
        if isinstance(spread, Tensor):
            spread = to_list(spread) if spread.is_cpu else []
        marks += [float(x) for x in spread if isinstance(x, int | float | np.integer | np.floating)]
    return marks


def item_in(ticket: Ticket, row: int, values: Sequence[Tensor]) -> int:
    """Which of the items went into the row that holds these values."""
    if not ticket.marks:
        return row
    held = torch.cat([one.flatten().float().cpu() for one in values if not one.is_complex()])

    def likeness(item: int) -> tuple[float, bool]:
        marks = torch.tensor(ticket.marks[item], dtype=torch.float32, device="cpu")
        found = torch.isin(marks, held) | (marks.isnan() & held.isnan().any())
        return float(found.float().mean().nan_to_num()), item == row

    best = max(range(len(ticket.marks)), key=likeness)
    return best if likeness(best)[0] > 0.5 else row  # else the collate function changed them all


def _is_solid(tensor: Tensor) -> bool:
    return bool(tensor.data_ptr()) and (tensor.is_contiguous() or covers_storage(tensor))


def _digest(address: int, nbytes: int) -> int:
    if nbytes <= _CHUNKS * _CHUNK:
        return zlib.crc32(ctypes.string_at(address, nbytes))
    starts = range(address, address + nbytes - _CHUNK + 1, (nbytes - _CHUNK) // (_CHUNKS - 1))
    return zlib.crc32(b"".join([ctypes.string_at(start, _CHUNK) for start in starts]))


def _arrays(value: Any, depth: int = 0) -> Iterator[Any]:
    """Plain tensors, arrays of numbers and lists of numbers. No code of the program's is run."""
    kind = type(value)
    if kind is Tensor:
        yield from [value] if value.layout is torch.strided and not value.is_nested else []
    elif kind is np.ndarray:
        yield from [value] if value.dtype.kind in "biuf" else []
    elif kind is list and value and type(value[0]) in (int, float):
        yield value
    elif depth < _MAX_DEPTH:
        for part in islice(_parts(value), _MAX_LEAVES):
            yield from _arrays(part, depth + 1)


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple):
        return cast(Sequence[Any], value)
    # A dataclass, or a mapping such as a tokenizer's, which keeps a dict of its own.
    is_holder = issubclass(kind, Mapping) or hasattr(kind, "__dataclass_fields__")
    return iter(getattr(value, "__dict__", {}).values() if is_holder else ())
