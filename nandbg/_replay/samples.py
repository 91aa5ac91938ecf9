"""Running a step without some of its samples. Its shapes are fixed, so others take their rows."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from nandbg._base.errors import NandbgError
from nandbg._replay.heap import Heap
from nandbg._replay.kernels import kernel_named
from nandbg._replay.step import Entry, Rows, Step, View


class StandIns:
    """Copies other samples over some rows, in each tensor of the batch just before it is used."""

    def __init__(self, rows: Rows, left_out: Collection[int]) -> None:
        self._size = len(rows.indices)
        others = [row for row in range(self._size) if row not in left_out]
        donors = [row for row in others if row not in rows.suspects] or others
        self._donors = dict(zip(left_out, itertools.cycle(donors), strict=False))
        self._waiting: dict[int, list[tuple[View, int]]] = defaultdict(list)
        for view, dim in rows.tensors:
            self._waiting[view.storage].append((view, dim))

    def before(self, entry: Entry, heap: Heap) -> None:
        """A tensor that the entry also writes may still be in the making."""
        used = {view.storage for view in entry.read()} - {one.storage for one in entry.written()}
        for id in used & self._waiting.keys():
            for view, dim in self._waiting.pop(id):
                tensor = heap.tensor(view, to_write=True).movedim(dim, 0)
                tensor[list(self._donors)] = tensor[list(self._donors.values())]

    def adapt(self, entry: Entry, args: list[Any]) -> None:
        """A sequence loss takes its lengths as Python numbers."""
        for at, name in enumerate(kernel_named(entry.op).names):
            if name.endswith("lengths") and type(args[at]) is list and len(args[at]) == self._size:
                args[at] = [args[at][self._donors.get(row, row)] for row in range(self._size)]


def without_sample(step: Step, index: int) -> StandIns:
    """Where a batch's indices are not known, a sample goes by its row."""
    if step.rows is None or not step.rows.tensors:
        raise NandbgError("no batch was found in this step, so no sample can be left out of it.")
    known = [row if one is None else one for row, one in enumerate(step.rows.indices)]
    if not (left_out := [row for row, one in enumerate(known) if one == index]):
        listed = ", ".join(map(str, sorted(set(known))[:16]))
        more = ", ..." if len(set(known)) > 16 else "."
        raise NandbgError(f"sample {index} is not in this step's batch, which has {listed}{more}")
    if len(left_out) == len(known):
        raise NandbgError(f"sample {index} is the whole batch, so there is no step without it.")
    return StandIns(step.rows, left_out)
