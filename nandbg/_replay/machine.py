"""Running a step's entries in order. The caller keeps them unobserved."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nandbg._replay.heap import Diverged, Heap
from nandbg._replay.kernels import drawing_from, kernel_named
from nandbg._replay.private import sparse_parts
from nandbg._replay.samples import StandIns
from nandbg._replay.step import Entry, Output, Sparse, Step, View, views_in, with_leaves

REFUSALS = (RuntimeError, IndexError, TypeError, ValueError, Diverged)  # how an entry fails to run
# Random ops that mainly compute. Any other is run as it was, since its draws depend on the dtype.
_COMPUTING = ("attention", "dropout", "rnn")
Run = Callable[[Entry, list[Any]], Sequence[Any]]


def run_kernel(entry: Entry, args: list[Any]) -> Sequence[Any]:
    return kernel_named(entry.op)(args)


class Machine:
    """Runs a step as it was, in another dtype, on another device, or without some samples."""

    def __init__(
        self,
        step: Step,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        run: Run = run_kernel,
        stand_ins: StandIns | None = None,
    ) -> None:
        self.heap = Heap(step, dtype, device, may_reshape=stand_ins is not None)
        self._stand_ins = stand_ins
        self._step, self._dtype, self._device, self._run = step, dtype, device, run
        self.left_as_they_were: set[str] = set()  # ops that refused the change

    def entries(self) -> Iterator[Entry]:
        """Each one in turn, for the caller to `run`. A storage is freed after its last use."""
        last = {view.storage: entry for entry in self._step.entries for view in entry.views()}
        dying = defaultdict(list)
        for id, entry in last.items():
            dying[entry].append(id)
        for entry in self._step.entries:
            yield entry
            for id in dying[entry]:
                self.heap.free(id)

    def run(self, entry: Entry) -> list[Tensor]:
        """Returns the values of each output."""
        is_changed = self._dtype is not None or self._device is not None
        only_draws = entry.random is not None and not any(word in entry.op for word in _COMPUTING)
        if self._stand_ins:
            self._stand_ins.before(entry, self.heap)
        try:
            self._attempt(entry, as_it_was=is_changed and only_draws)
        except REFUSALS:
            if not is_changed or only_draws:
                raise
            self._attempt(entry, as_it_was=True)
            self.left_as_they_were.add(entry.name)
        return [self.heap.tensor(_dense(output.value)) for output in entry.outputs]

    def _attempt(self, entry: Entry, as_it_was: bool) -> None:
        given = self._given(entry)
        for view in views_in([at(given, one) for one in entry.outputs if one.position < 0]):
            self.heap.tensor(view, to_write=True)
        args = with_leaves(given, lambda value: self._argument(value, as_it_was))
        if entry.op.startswith("aten::"):
            self._adapt(entry, args, as_it_was)
        operands = {address for value in args for address in _addresses(value)}
        with torch.set_grad_enabled(entry.has_grad), self._drawing(entry):
            results = self._run(entry, list(args))
        for output in entry.outputs:
            result = at(args if output.position < 0 else results, output)
            was_given = output.position < 0 and at(given, output) == output.value
            if result is not None and (as_it_was or not was_given or result.is_sparse):
                self.heap.put(output.value, result, operands)

    def _given(self, entry: Entry) -> list[Any]:
        """An `out` argument that the op resized is given at its later size."""
        given = with_leaves(entry.args, lambda value: value)
        for output in entry.outputs:
            if output.position < 0 and ~output.position not in entry.reads:
                place = given if output.item < 0 else given[~output.position]
                place[~output.position if output.item < 0 else output.item] = output.value
        return list(given)

    def _argument(self, value: Any, as_it_was: bool) -> Any:
        if isinstance(value, View | Sparse):
            tensor, dense = self.heap.tensor(value), _dense(value)
            device = _at_hand(self._step.memories[dense.storage].device)
            return tensor.to(device, dense.dtype) if as_it_was else tensor
        if isinstance(value, torch.device):
            return _at_hand(str(value)) if as_it_was else self.heap.device_for(str(value))
        is_float = isinstance(value, torch.dtype) and value.is_floating_point
        return self._dtype if self._dtype and is_float and not as_it_was else value

    def _adapt(self, entry: Entry, args: list[Any], as_it_was: bool) -> None:
        names, first = kernel_named(entry.op).names, _dense(entry.outputs[0].value)
        changes: dict[str, object] = {"pin_memory": None, "non_blocking": False}
        if self._dtype and not as_it_was:
            changes["half_to_float"] = False
        if not any(views_in(entry.args)):  # the program may have had other defaults
            device = self._step.memories[first.storage].device
            changes["dtype"] = first.dtype if as_it_was else self.heap.dtype_for(first)
            changes["device"] = self._argument(torch.device(device), as_it_was)
        for name in changes.keys() & names:
            args[names.index(name)] = changes[name]
        if self._stand_ins:
            self._stand_ins.adapt(entry, args)

    def _drawing(self, entry: Entry) -> contextlib.AbstractContextManager[None]:
        if entry.random is None or not is_at_hand(entry.random[0]):
            return contextlib.nullcontext()
        device, state = entry.random
        return drawing_from(self.heap.tensor(state).to("cpu", copy=True), torch.device(device))


def is_at_hand(device: str) -> bool:
    wanted = torch.device(device)
    if wanted.type == "cpu":
        return True
    module = getattr(torch, wanted.type, None)
    return bool(module and module.is_available() and (wanted.index or 0) < module.device_count())


def _at_hand(device: str) -> torch.device:
    return torch.device(device if is_at_hand(device) else "cpu")


def _dense(value: View | Sparse) -> View:
    return value.values if isinstance(value, Sparse) else value


def at(values: Sequence[Any], output: Output) -> Any:
    """The output among an entry's results, or among its arguments if it was one."""
    value = values[output.position if output.position >= 0 else ~output.position]
    return value if output.item < 0 else value[output.item]


def _addresses(value: Any) -> Iterator[int]:
    for one in value if type(value) is list else [value]:
        if isinstance(one, Tensor):
            parts = sparse_parts(one) if one.is_sparse else (one,)
            yield from (part.untyped_storage().data_ptr() for part in parts)
