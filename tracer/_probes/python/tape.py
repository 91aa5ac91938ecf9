"""The Python probe's tape. taping.h does the same for the native one."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nandbg._replay.heap import ALIGNMENT, bytes_of
from nandbg._replay.kernels import random_state
from nandbg._replay.private import sparse_parts
from nandbg._replay.step import Sparse, View
from nandbg.tracer._probes.python.storages import PythonStorages, StorageState
from nandbg.tracer._probes.tape import (
    MAX_SHARED_COPY,
    SMALL_STORAGE,
    WORK_OF_A_STRETCH,
    WORK_OF_AN_OP,
    Outside,
    Taped,
    TapedOp,
    Undo,
)
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.calls import Call, all_tensors, tensors_in
from nandbg.tracer._torch.ops import Op
from nandbg.tracer._torch.tensors import PLAIN, covers_storage, dense_part, dense_parts, view_of

_ENTRY_BYTES = 1500  # of the Python objects for a typical op
_CONSTANTS: set[type] = {type(None), bool, int, float, complex, str}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Opaque(Exception):
    """The op has an argument that a tape cannot hold."""


@dataclass(slots=True)
class _Held:
    """A storage from outside."""

    family: int
    undos_before: int
    weak: weakref.ref[torch.UntypedStorage]
    strong: torch.UntypedStorage | None
    is_read: bool = False
    is_saved: bool = False  # all of it
    is_spoilt: bool = False


@dataclass(slots=True, eq=False)
class _Reel:
    """All that a restart drops."""

    ops: list[TapedOp] = field(default_factory=list)
    storages: list[tuple[int, torch.device]] = field(default_factory=list)
    outside: dict[int, _Held] = field(default_factory=dict)
    undos: list[Undo] = field(default_factory=list)
    token: object = field(default_factory=object)  # by which a storage names it
    nbytes: int = 0
    work: int = 0
    is_open: bool = False  # it has ops that a backward pass may go through
    may_cut: bool = False
    keeps_whole: bool = False


@dataclass(slots=True)
class Draft:
    """An op that has begun."""

    reel: _Reel
    args: list[Any] | None  # none if it is left off the tape
    random: tuple[torch.device, View] | None = None


class PythonTape:
    """A `Tape` that the mode puts ops on."""

    def __init__(self, storages: PythonStorages, writer: RecordWriter) -> None:
        self._storages, self._writer = storages, writer
        self._reel, self._allowance, self.is_on = _Reel(), 0, False
        self._marker = threading.local()  # has the site of this thread's last

    def allow(self, nbytes: int, /) -> None:
        was_allowed, self._allowance = bool(self._allowance), nbytes
        if was_allowed != bool(nbytes):
            self.restart(True)

    def restart(self, is_on: bool, /) -> None:
        self._reel, self.is_on = _Reel(), is_on and self._allowance > 0

    def keep_whole(self) -> None:
        self._reel.keeps_whole = True

    def may_cut(self) -> None:
        self._reel.may_cut = True

    def id_of(self, dense: Tensor, /) -> int | None:
        state = self._storages.state(dense)
        return state.tape_id if state.reel is self._reel.token else None

    def take(self) -> Taped:
        reel = self._reel
        outside = [
            Outside(id, held.weak(), held.is_spoilt, held.family, held.undos_before)
            for id, held in reel.outside.copy().items()
        ]
        return Taped(reel.ops.copy(), reel.storages.copy(), outside, reel.undos)

    def begin(self, call: Call) -> Draft | None:
        op = call.op
        if op.is_marker or not (op.fresh or op.writes):
            return Draft(self._reel, None) if op.is_marker else None
        generator = op.draws and (call.argument("generator") or _drawing_device(call))
        draft = self._begin(op, call.args, op.tape_reads, call.mutated(), op.is_builtin)
        return self._with_state(draft, generator) if generator else draft

    def end(self, draft: Draft, call: Call, site: int) -> None:
        if call.op.is_marker:
            self._marker.site = site
            return
        op, written = call.op, [(at, call.results[at]) for at in call.op.fresh]
        if op.writes and (op.writes_if is None or call.args[op.writes_if]):
            written += [(~at, call.args[at]) for at in op.writes]
        self._end(draft, op, written, site)

    def exchanging(self, call: Call) -> None:
        tensors = all_tensors(call)
        self._end(self._begin(None, (), (), tensors, False), None, [(-1, tensors)], 0)

    def begin_graph(
        self, graph: int, read: list[Tensor], mutated: list[Tensor], numbers: list[int], /
    ) -> Draft | None:
        if not self.is_on:
            return None
        draft = self._begin(None, [graph, read, mutated, numbers], (1, 2), mutated, graph >= 0)
        return self._with_state(draft, _device_of(read))

    def end_graph(
        self, draft: Draft | None, results: list[Tensor | None], mutated: list[Tensor], /
    ) -> None:
        if draft is not None:
            self._end(draft, None, [(0, results), (~2, mutated)], self._marker.site)

    def _begin(
        self,
        op: Op | None,
        args: Sequence[Any],
        reads: Sequence[int],
        mutated: list[Tensor],
        is_taped: bool,
    ) -> Draft:
        if not self._reel.is_open or self._reel.work > WORK_OF_A_STRETCH:
            self._look_at_the_stretch([one for at in reads for one in tensors_in(args[at])])
        if self._reel.nbytes > self._allowance * (2 if self._reel.keeps_whole else 1):
            self._reel = _Reel(is_open=self._reel.is_open)
        draft, mutated = Draft(self._reel, None), dense_parts(mutated)
        are_read = op is None or any(at in reads for at in op.writes)
        if is_taped and not any(self._is_better_unseen(one, op, are_read) for one in mutated):
            try:
                picks = bool(op and op.only_picks)
                draft.args = [
                    self._value(value, at in reads, picks and at == 0)
                    for at, value in enumerate(args)
                ]
            except _Opaque:
                pass
        for dense in mutated:
            self._save(dense, op, args)
        return draft

    def _look_at_the_stretch(self, read: list[Tensor]) -> None:
        reel = self._reel
        makes_node = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read)
        is_quiet = not reel.is_open or (reel.may_cut and makes_node)
        is_due = reel.work > WORK_OF_A_STRETCH and is_quiet and not reel.keeps_whole
        if is_due and not any(map(self._storages.is_marked, dense_parts(read))):
            self._reel = _Reel()
        if makes_node:
            self._reel.is_open, self._reel.may_cut = True, False

    def _end(self, draft: Draft, op: Op | None, written: list[tuple[int, Any]], site: int) -> None:
        reel = self._reel
        if draft.args is None or draft.reel is not reel:
            for dense in dense_parts([t for at, one in written if at < 0 for t in tensors_in(one)]):
                self._storages.state(dense).is_stale = True
            return
        outputs, first_id = [], len(reel.storages)
        for position, value in written:
            for item, tensor in enumerate(value) if type(value) is list else [(-1, value)]:
                if isinstance(tensor, Tensor) and (values := _values_of(tensor)) is not None:
                    kept = self._tensor(
                        tensor, lambda part, at=position: self._written(part, at >= 0, first_id)
                    )
                    outputs.append((position, item, kept, self._storages.writer(values)))
                    reel.work += values.numel()
        reel.work, reel.nbytes = reel.work + WORK_OF_AN_OP, reel.nbytes + _ENTRY_BYTES
        if outputs:
            head = (op, site, self._writer.step, torch.is_grad_enabled(), draft.random)
            reel.ops.append(TapedOp(*head, draft.args, outputs))

    def _with_state(self, draft: Draft, source: torch.Generator | torch.device) -> Draft:
        if draft.args is None:
            return draft
        try:
            if isinstance(source, torch.device):
                device, state = source, random_state(source)
            else:
                device, state = source.device, source.get_state()
        except (RuntimeError, AttributeError):  # its device's backend does not tell it
            return Draft(draft.reel, None)
        return Draft(
            draft.reel, draft.args, (device, view_of(state, self._copy(state.untyped_storage())))
        )

    def _value(self, value: Any, is_read: bool, is_picked: bool) -> Any:
        if type(value) in _CONSTANTS:
            return value
        if isinstance(value, Tensor) and _values_of(value) is not None:
            return self._tensor(value, lambda part: self._operand(part, is_read, is_picked))
        if isinstance(value, list | tuple):
            return [self._value(item, is_read, is_picked) for item in value]
        if isinstance(value, torch.Generator):
            return None
        raise _Opaque

    def _tensor(self, tensor: Tensor, view: Any) -> Any:
        if not tensor.is_sparse:
            return view(tensor)
        indices, values = map(view, sparse_parts(tensor))
        return Sparse(indices, values, tuple(tensor.shape), tensor.is_coalesced())

    def _operand(self, dense: Tensor, is_read: bool, is_picked: bool) -> View:
        state = self._storages.state(dense)
        if is_read and _is_shared(dense):
            start, end = view_of(dense, 0).span
            most = SMALL_STORAGE if is_picked else MAX_SHARED_COPY
            # The views of one batch then have the same copy, by which a replay knows the batch.
            storage, item = dense.untyped_storage(), dense.element_size()
            if storage.nbytes() <= min(most, 2 * (end - start)):
                start, end = 0, storage.nbytes()
            if end - start <= min(most, self._allowance - self._reel.nbytes):
                lead = (storage.data_ptr() + start) % ALIGNMENT // item * item
                copy = torch.zeros(lead + end - start, dtype=torch.uint8, device="cpu")
                copy[lead:] = bytes_of(storage)[start:end]
                view = view_of(dense, self._copy(copy.untyped_storage()))
                return view._replace(offset=view.offset + (lead - start) // item)
        if not self._is_known(state):
            self._take_in(dense, state, is_read)
        if is_read and (held := self._reel.outside.get(state.tape_id)):
            held.is_read = True
        return view_of(dense, state.tape_id)

    def _written(self, dense: Tensor, is_result: bool, first_id: int) -> View:
        state = self._storages.state(dense)
        held = self._held(state)
        if held is not None:
            is_new = not (held.is_read or is_result) and covers_storage(dense)
        else:
            is_new = not self._is_known(state) or (is_result and state.tape_id < first_id)
        if is_new:
            if held is not None:
                held.strong = None
            state.reel, state.is_stale, state.was_outside = self._reel.token, False, False
            state.tape_id = self._new_id(dense.untyped_storage())
        return view_of(dense, state.tape_id)

    def _take_in(self, dense: Tensor, state: StorageState, is_read: bool) -> None:
        reel, storage, before = self._reel, dense.untyped_storage(), self._held(state)
        id, nbytes = self._new_id(storage), storage.nbytes()
        is_wanted = nbytes <= SMALL_STORAGE or (is_read and not state.was_outside)
        is_kept = is_wanted and reel.nbytes + nbytes <= self._allowance // 2
        reel.nbytes += nbytes if is_kept else 0
        family, was_read = (before.family, before.is_read) if before else (id, False)
        strong = storage if is_kept else None
        reel.outside[id] = _Held(family, len(reel.undos), weakref.ref(storage), strong, was_read)
        state.reel, state.tape_id, state.is_stale, state.was_outside = reel.token, id, False, True

    def _is_better_unseen(self, dense: Tensor, op: Op | None, is_read: bool) -> bool:
        """Then what it writes comes from outside, and the old contents need no copy."""
        state = self._storages.state(dense)
        held = self._held(state)
        if (self._is_known(state) and held is None) or (held and held.is_read):
            return False
        if _is_shared(dense):
            return not covers_storage(dense) or bool(op and op.source is not None)
        return is_read and dense.nbytes > SMALL_STORAGE and not self._reel.keeps_whole

    def _save(self, dense: Tensor, op: Op | None, args: Sequence[Any]) -> None:
        reel, held = self._reel, self._held(self._storages.state(dense))
        if held is None or not held.is_read or held.is_saved:
            return
        is_sparse_write = bool(op and op.writes_little(args)) and dense.nbytes > SMALL_STORAGE
        if is_sparse_write and op and op.is_index_put:
            indices = [index if index is None else index.clone() for index in args[1]]
            try:
                values = torch.ops.aten.index(dense, indices)
            except (RuntimeError, IndexError):  # and so will the op
                return
        elif dense.nbytes > self._allowance - reel.nbytes or (
            is_sparse_write and not reel.keeps_whole
        ):
            held.is_spoilt = True
            return
        else:
            indices, values, held.is_saved = None, dense.clone(), covers_storage(dense)
        reel.nbytes += values.nbytes
        reel.undos.append(Undo(view_of(dense, held.family), indices, values))

    def _copy(self, storage: torch.UntypedStorage) -> int:
        id = self._new_id(storage)
        self._reel.outside[id] = _Held(id, 0, weakref.ref(storage), storage, is_saved=True)
        self._reel.nbytes += storage.nbytes()
        return id

    def _new_id(self, storage: torch.UntypedStorage) -> int:
        self._reel.storages.append((storage.nbytes(), storage.device))
        return len(self._reel.storages) - 1

    def _is_known(self, state: StorageState) -> bool:
        return state.reel is self._reel.token and not state.is_stale

    def _held(self, state: StorageState) -> _Held | None:
        return self._reel.outside.get(state.tape_id) if state.reel is self._reel.token else None


def _values_of(tensor: Tensor) -> Tensor | None:
    """None unless it is a plain tensor, dense or in coordinate format."""
    dense = dense_part(tensor)
    is_plain = dense is tensor or (tensor.is_sparse and type(tensor) in PLAIN)
    return dense if is_plain and not tensor.is_neg() else None


def _is_shared(dense: Tensor) -> bool:
    return dense.is_cpu and not (dense.requires_grad or dense.untyped_storage().resizable())


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((one.device for one in tensors if not one.is_cpu), torch.device("cpu"))


def _drawing_device(call: Call) -> torch.device:
    device: torch.device = call.argument("device") or _device_of(all_tensors(call))
    return device if device.type != "meta" else torch.device("cpu")
