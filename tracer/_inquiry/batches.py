"""Finding the batch in a step: the tensors with a row for each sample, and each row's index."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nandbg._replay.heap import bytes_of
from nandbg._replay.machine import Machine
from nandbg._replay.step import Entry, Step, View, leading_to, views_in
from nandbg.tracer._compat.private import to_list
from nandbg.tracer._inquiry import tickets
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._inquiry.links import learnt_storages
from nandbg.tracer._inquiry.tickets import Leaf, Ticket
from nandbg.tracer._journal.names import held_by_the_program
from nandbg.tracer._torch.tensors import as_array

_MAX_SEARCHED = 2**24  # rows of an array in which a sample is looked for
_MAX_KEPT = 2**26  # bytes of one tensor of a batch


@dataclass
class Candidate:
    """A set of tensors that may be the batch."""

    size: int
    tensors: list[tuple[View, int]]  # each with the dimension of its rows
    indices: list[int | None]
    ticket: Ticket | None = None
    values: list[Tensor] = field(default_factory=list)  # of those tensors, rows first
    is_whole: bool = True  # else the samples lie end to end in some other tensor too

    def index_of(self, row: int) -> tuple[int | None, str | None]:
        """With the name of the Dataset or array that it is an index into."""
        values = [one[row] for one in self.values]
        if self.ticket:
            return self.ticket.indices[
                tickets.item_in(self.ticket, row, values)
            ], self.ticket.source
        found = (_in_an_array(one, self.size) for one in sorted(values, key=torch.numel)[::-1])
        index, name = next(filter(None, found), (None, None))
        known = self.indices[row]
        return (index, name) if known in (None, index) else (known, None)


class Batches:
    """Runs the part of a step that depends on no weight, and notes how its tensors are used."""

    def __init__(self, step: Step, start: Entry, deadline: float) -> None:
        self._step = step
        self._behind = set(leading_to(step.entries, lambda entry: entry is start))
        self._not_data = learnt_storages(step) | {view.storage for view in step.buffers.values()}
        self._not_data |= step.noise
        self._made: dict[int, View] = {}  # by storage, as the op that made it shaped it
        self._first: dict[int, tuple[View, Entry]] = {}  # by storage, as it was first read
        self._values: dict[View, Tensor] = {}
        self._matches: dict[int, dict[View, Leaf]] = defaultdict(dict)  # by a ticket's place
        self._tickets = list(tickets.latest)
        self._leaves: dict[int, list[tuple[int, Leaf]]] = defaultdict(list)  # by their size
        for place, ticket in enumerate(self._tickets):
            for leaf in ticket.leaves:
                self._leaves[leaf.nbytes].append((place, leaf))
        self._gathers: list[tuple[int, list[int]]] = []  # a table's size, and the rows taken
        # As they meet a weight in forward, each with whether that is beside the trouble.
        self._joined: list[tuple[bool, View]] = []
        self._run(deadline)

    def candidates(self) -> Iterator[Candidate]:
        """The likeliest first. A step may have several, as when gradients are accumulated."""
        sure = self._sure_tickets()
        for place in sure:
            yield self._of_ticket(place)
        if sure:
            return
        if self._gathers:
            rows = max(self._gathers, key=lambda gather: gather[0])[1]
            yield self._of_size(len(rows), list(rows))
        elif (first := next(filter(None, map(self._slice, self._used())), None)) is not None:
            yield self._of_size(len(first), list(first))
        elif self._joined:
            size = self._whole(min(self._joined, key=lambda one: one[0])[1]).shape[0]
            yield self._of_size(size, [None] * size)

    def _run(self, deadline: float) -> None:
        machine = Machine(self._step)
        for entry in machine.entries():
            check(deadline)
            place, read = self._step.places[entry.site], list(entry.read())
            data = [view for view in read if view.storage not in self._not_data]
            is_forward = place["phase"] in ("forward", "input")
            for view in data if is_forward else ():
                self._note(view, entry, machine)
            if len(data) < len(read) or not is_forward or (place["module"] and not read):
                # A module's own noise and constants are no more data than its weights are.
                self._not_data.update(view.storage for view in entry.written())
                joined = [view for view in data if view.shape and is_forward]
                self._joined += [(entry not in self._behind, view) for view in joined]
                continue
            self._note_gather(entry, machine)
            machine.run(entry)
            for view in entry.written():
                if self._step.memories[view.storage].contents is None:
                    self._made.setdefault(view.storage, view)

    def _note(self, view: View, entry: Entry, machine: Machine) -> None:
        known = self._first.get(view.storage)
        if known and (known[1] in self._behind or entry not in self._behind):
            return
        self._first[view.storage] = view, entry
        whole = self._whole(view)
        if whole.span[1] - whole.span[0] <= _MAX_KEPT:
            self._values[whole] = machine.heap.tensor(whole).clone()
        memory = bytes_of(machine.heap.tensor(view).untyped_storage())
        size = self._step.memories[view.storage].nbytes
        # The tape's copy of a storage has a few bytes in front, to keep its alignment.
        spans = {view.span, *((size - n, size) for n in self._leaves if 0 <= size - n < 64)}
        for start, end in spans:
            digest = tickets.digest_of(memory[start:end]) if end - start in self._leaves else None
            for place, leaf in self._leaves.get(end - start, ()):
                item = view.dtype.itemsize
                if leaf.digest == digest and leaf.nbytes == item * int(np.prod(leaf.shape)):
                    found = View(view.storage, view.dtype, leaf.shape, leaf.strides, start // item)
                    self._matches[place][found] = leaf
                    self._values[found] = machine.heap.tensor(found).clone()

    def _note_gather(self, entry: Entry, machine: Machine) -> None:
        if entry.name == "index":
            is_by_rows = len(entry.args[1]) == 1 or not any(entry.args[1][1:])
            index = entry.args[1][0] if is_by_rows else None
        else:
            index = entry.args[2] if entry.name == "index_select" and entry.args[1] == 0 else None
        if type(index) is not View or len(index.shape) != 1 or index.dtype.itemsize < 4:
            return
        table = next(views_in(entry.args))
        if entry in self._behind and table.shape[0] >= index.shape[0] > 0:
            rows = [row % table.shape[0] for row in to_list(machine.heap.tensor(index))]
            self._gathers.append((int(np.prod(table.shape)), rows))

    def _used(self) -> list[View]:
        return [view for view, entry in self._first.values() if entry in self._behind]

    def _slice(self, view: View) -> range | None:
        """The rows that it is of a longer table, if it is that."""
        if not view.shape or view.strides[0] < max(*view.strides, 1) or 0 in view.shape:
            return None
        row = view.strides[0] * view.dtype.itemsize
        first, size = view.offset // view.strides[0], self._step.memories[view.storage].nbytes
        is_part = size % row == 0 and size >= 2 * row * view.shape[0] and size >= 128 + row
        return range(first, first + view.shape[0]) if is_part else None

    def _whole(self, view: View) -> View:
        """With the shape that it was made with, since a view may have merged its dimensions."""
        made = self._made.get(view.storage)
        return made if made and made.shape and self._slice(view) is None else view

    def _sure_tickets(self) -> list[int]:
        """Those that match a tensor which no better ticket does: every mask may be all ones."""
        sure, taken = [], set[View]()
        behind = {view.storage for entry in self._behind for view in entry.read()}
        for place in sorted(self._matches, key=lambda one: (len(self._matches[one]), one))[::-1]:
            if any(view.storage in behind for view in self._matches[place].keys() - taken):
                sure.append(place)
            taken |= self._matches[place].keys()
        return sure

    def _of_ticket(self, place: int) -> Candidate:
        ticket, views = self._tickets[place], self._matches[place]
        size = len(ticket.indices)
        tensors = [(view, view.shape.index(size)) for view in views if size in view.shape[:2]]
        values = [self._values[view].movedim(dim, 0) for view, dim in tensors]
        is_whole = len(tensors) == len(views)
        tensors += self._copies_of(tensors)
        return Candidate(size, tensors, list(ticket.indices), ticket, values, is_whole)

    def _of_size(self, size: int, indices: list[int | None]) -> Candidate:
        """What is computed from one such tensor follows by itself, but is kept for its values."""
        views = [self._whole(view) for view in self._used()]
        views = [view for view in views if view.shape[:1] == (size,) and view.strides[0]]
        values = [self._values[view] for view in views if view in self._values]
        tensors = [(view, 0) for view in views]
        return Candidate(size, tensors + self._copies_of(tensors), indices, None, values)

    def _copies_of(self, tensors: list[tuple[View, int]]) -> list[tuple[View, int]]:
        """The tape copies memory that is shared with a worker or NumPy anew for each reader."""
        memories, known = self._step.memories, {view.storage for view, _ in tensors}
        others = {
            id: memory.contents
            for id, memory in memories.items()
            if memory.contents is not None and id not in known and id not in self._not_data
        }
        copies = []
        for view, dim in tensors:
            if (own := memories[view.storage].contents) is not None:
                part = slice(*view.span)
                copies += [
                    (view._replace(storage=id), dim)
                    for id, other in others.items()
                    if (len(other), other.device) == (len(own), own.device)
                    if torch.equal(other[part], own[part])
                ]
        return copies


def _in_an_array(row: Tensor, batch_size: int) -> tuple[int, str] | None:
    """The one place at which a variable of the program's holds this row."""
    if not row.is_floating_point() or not row.numel():
        return None
    wanted = as_array(row.float().contiguous()).view(np.float32).reshape(row.shape)
    probe = np.unravel_index(np.argmax(np.nan_to_num(abs(wanted), nan=np.inf)), wanted.shape)

    def floats(part: np.ndarray | Tensor) -> np.ndarray:
        if isinstance(part, Tensor):
            return as_array(part.float().contiguous()).view(np.float32).reshape(part.shape)
        return part.astype(np.float32)

    for name, table in held_by_the_program(np.ndarray, Tensor):
        is_numeric = isinstance(table, Tensor) or table.dtype.kind in "iuf"
        if not (is_numeric and table.ndim and batch_size < len(table) <= _MAX_SEARCHED):
            continue
        if tuple(table.shape[1:]) == wanted.shape:
            with np.errstate(all="ignore"):
                column = floats(table[(slice(None), *map(int, probe))])
                near = np.flatnonzero(np.isclose(column, wanted[probe], 0, 0, equal_nan=True))[:64]
                same = [
                    i for i in near if np.array_equal(floats(table[i : i + 1])[0], wanted, True)
                ]
            if len(same) == 1:
                return int(same[0]), name
    return None
