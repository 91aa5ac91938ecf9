"""The hook on DataLoader, which gives each batch a ticket that says what is in it."""

import bisect
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate, get_worker_info

from nandbg._base.notices import swallowing
from nandbg.tracer._compat.private import fetchers, to_list, worker_loop
from nandbg.tracer._inquiry import tickets
from nandbg.tracer._inquiry.tickets import Parcel, Ticket
from nandbg.tracer._journal.frames import Owner, owner_of, position_of, return_in
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.patches import Patches

_COUNT = "_nandbg_items"  # on an iterable dataset's fetcher: how many it has given
_MAX_MARKED = 4096  # items of one batch


class LoaderHooks:
    """Stands around the making of each batch, in the process that makes it."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    def install(self, patches: Patches) -> None:
        for fetcher in fetchers():
            patches.wrap(fetcher, "fetch", self._fetch)

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if not self._switch.is_on:
            return fetch(fetcher, indices)
        collate, marks = fetcher.collate_fn, list[list[float]]()
        if fetcher.auto_collation and collate is not default_collate:
            fetcher.collate_fn = functools.partial(self._collate, collate, marks)
        try:
            batch = fetch(fetcher, indices)
        finally:
            fetcher.collate_fn = collate
        if (ticket := self._switch.guarded(_ticket, fetcher, indices, batch, marks)) is None:
            return batch
        if ticket.worker is not None and _is_called_by_the_worker_loop():
            return Parcel(batch, ticket)
        return tickets.received(batch, ticket)

    def _collate(self, collate: Callable[[Any], Any], marks: list[list[float]], items: Any) -> Any:
        """It may sort the items, drop some, or change them in place."""
        if type(items) is list and len(items) <= _MAX_MARKED:
            self._switch.guarded(_mark, items, marks)
        return collate(items)


def _mark(items: list[Any], marks: list[list[float]]) -> None:
    with swallowing("marking a batch's items"):
        marks += list(map(tickets.marks_of, items))


def _ticket(fetcher: Any, indices: Any, batch: object, marks: list[list[float]]) -> Ticket | None:
    """A dataset may take anything for an index, and a batch may be anything."""
    with swallowing("making a batch's ticket"):
        dataset, is_iterable = fetcher.dataset, isinstance(fetcher, fetchers()[1])
        if not (fetcher.auto_collation or type(indices) in (list, np.ndarray, Tensor)):
            return None
        leaves, worker = tickets.leaves_of(batch), get_worker_info()
        if is_iterable:
            size = len(marks) or next((one.shape[0] for one in leaves if one.shape), len(indices))
            first = vars(fetcher).get(_COUNT, 0)
            vars(fetcher)[_COUNT] = first + size
            known: list[Any] = list(range(first, first + size))
        else:
            dataset, known = _underlying(dataset, _numbers(indices))
        kind: Any = type(dataset)
        getter = _getter(kind, "__iter__" if is_iterable else "__getitem__")
        return Ticket(
            kind.__name__, known, is_iterable, worker.id if worker else None, getter, leaves, marks
        )
    return None


def _underlying(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """Through each `Subset`, and through a `ConcatDataset` whose parts are all of one dataset."""
    if None in indices or _base_of(dataset) is dataset:
        return dataset, indices
    if isinstance(dataset, Subset):
        return _underlying(dataset.dataset, _picked(dataset.indices, indices))
    found = []
    for index in indices:
        part = bisect.bisect_right(dataset.cumulative_sizes, index % len(dataset))
        within = index % len(dataset) - (dataset.cumulative_sizes[part - 1] if part else 0)
        found += _underlying(dataset.datasets[part], [within])[1]
    return _base_of(dataset), found


def _base_of(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        return _base_of(dataset.dataset)
    if not isinstance(dataset, ConcatDataset):
        return dataset
    bases = map(_base_of, dataset.datasets)
    first = next(bases)
    return first if all(one is first for one in bases) else dataset


def _numbers(indices: Any) -> list[int | None]:
    values = to_list(indices) if isinstance(indices, Tensor) else indices
    return [operator.index(one) if hasattr(one, "__index__") else None for one in values]


def _picked(indices: Any, chosen: list[Any]) -> list[int | None]:
    is_array = isinstance(indices, Tensor | np.ndarray)
    return _numbers(indices[chosen] if is_array else [indices[one] for one in chosen])


@functools.lru_cache(maxsize=64)
def _getter(kind: type, method: str) -> tuple[str, int, str] | None:
    code = getattr(inspect.unwrap(getattr(kind, method)), "__code__", None)
    if code is None or owner_of(code.co_filename) is not Owner.USER:
        return None
    return code.co_filename, position_of(code, return_in(code))[0], code.co_qualname


def _is_called_by_the_worker_loop() -> bool:
    """A dataset may run a loader of its own inside a worker."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        if frame.f_code is worker_loop():
            return True
        if owner_of(frame.f_code.co_filename) is not Owner.NANDBG:
            return False
        frame = frame.f_back
    return False
