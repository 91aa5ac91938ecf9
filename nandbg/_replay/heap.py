"""The storages of a step that is being run. Contents from outside are copied before any write."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from nandbg._replay.private import sparse_parts
from nandbg._replay.step import Sparse, Step, View

ALIGNMENT = 64  # bytes. A copy keeps its place within these, since kernels round by that
# Smaller contents are copied even to be read: a few kernels write to an operand without saying
# so, as cuDNN's RNN does to its random state.
_SHARED_BYTES = 4 * 2**20


class Diverged(Exception):
    """An op gave a result of another shape than it did, so the tape does not fit from here on."""


class Heap:
    """Gives each view its tensor, in the dtype and on the device that the run asks for."""

    def __init__(
        self, step: Step, dtype: torch.dtype | None, device: torch.device | None, may_reshape: bool
    ) -> None:
        """With other data a result may have another shape, which does if it is only read whole."""
        self._may_reshape = may_reshape
        self._reshaped: dict[int, tuple[View, Tensor]] = {}
        self._memories, self._dtype, self._device = step.memories, dtype, device
        self._bytes: dict[int, Tensor] = {}
        self._borrowed: set[int] = set()
        self._was_on_one_device = len({memory.device for memory in step.memories.values()}) == 1
        self._converted = _floating(step) if dtype else {}

    def device_for(self, recorded: str) -> torch.device:
        """What a step on an accelerator kept on the host stays there."""
        stays = recorded == "cpu" and not self._was_on_one_device
        return torch.device(recorded) if stays or self._device is None else self._device

    def dtype_for(self, view: View) -> torch.dtype:
        return self._dtype if self._dtype and view.storage in self._converted else view.dtype

    def tensor(self, value: View | Sparse, to_write: bool = False) -> Tensor:
        if isinstance(value, Sparse):
            indices, values = (self.tensor(part, to_write) for part in value[:2])
            return torch.sparse_coo_tensor(
                indices, values, value.shape, is_coalesced=value.is_coalesced, check_invariants=True
            )
        if reshaped := self._reshaped.get(value.storage):
            if reshaped[0] != value:
                raise Diverged("it reads a part of a tensor that now has another shape")
            return reshaped[1]
        memory = self._bytes.get(id := value.storage)
        if memory is None:
            memory = self._bytes[id] = self._made(id)
        if to_write and id in self._borrowed:
            memory = self._bytes[id] = memory.clone()
            self._borrowed.remove(id)
        elements = elements_in(memory, self.dtype_for(value))
        tensor = elements.as_strided(value.shape, value.strides, value.offset)
        return tensor.conj() if value.is_conjugate else tensor

    def put(self, value: View | Sparse, result: Tensor, operands: set[int]) -> None:
        """`operands` has the addresses of storages that the result must not share."""
        if isinstance(value, Sparse):
            for view, part in zip(value[:2], sparse_parts(result), strict=True):
                self.put(view, part, operands)
            return
        if result.shape != value.shape and self._may_reshape:
            self._reshaped[value.storage] = value, result
            return
        if result.shape != value.shape:
            raise Diverged(f"its result has shape {list(result.shape)}, not {list(value.shape)}")
        storage, memory = result.untyped_storage(), self._memories[value.storage]
        form = (self.dtype_for(value), self.device_for(memory.device), *value[3:])
        lies = (result.stride(), result.storage_offset(), result.is_conj())
        is_new = value.storage not in self._bytes and memory.contents is None
        if is_new and form == (result.dtype, result.device, *lies):
            whole = bytes_of(storage)
            self._bytes[value.storage] = whole.clone() if storage.data_ptr() in operands else whole
        else:
            self.tensor(value, to_write=True).copy_(result)

    def free(self, id: int) -> None:
        self._bytes.pop(id, None)

    def _made(self, id: int) -> Tensor:
        memory = self._memories[id]
        device, recorded = self.device_for(memory.device), self._converted.get(id)
        if memory.contents is None:
            scale = self._dtype.itemsize / recorded.itemsize if self._dtype and recorded else 1
            return zero_bytes(int(memory.nbytes * scale)).to(device)
        if self._dtype and recorded and recorded is not self._dtype:
            return elements_in(memory.contents, recorded).to(device, self._dtype).view(torch.uint8)
        if memory.nbytes < _SHARED_BYTES or memory.contents.device != device:
            return memory.contents.to(device, copy=True)
        self._borrowed.add(id)
        return memory.contents


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def zero_bytes(count: int) -> Tensor:
    """Of a large block, only the pages that get written take memory."""
    if count < _SHARED_BYTES:
        return torch.zeros(count, dtype=torch.uint8, device="cpu")
    block = np.zeros(count + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return torch.from_numpy(block[start : start + count])


def elements_in(memory: Tensor, dtype: torch.dtype) -> Tensor:
    if not (count := len(memory) // dtype.itemsize):
        return memory.new_empty(0, dtype=dtype)
    return memory[: count * dtype.itemsize].view(dtype)


def _floating(step: Step) -> dict[int, torch.dtype]:
    """The storages that only ever hold one floating dtype."""
    dtypes = defaultdict(set)
    for entry in step.entries:
        for view in entry.views():
            dtypes[view.storage].add(view.dtype)
    single = {id: used.pop() for id, used in dtypes.items() if len(used) == 1}
    return {id: dtype for id, dtype in single.items() if dtype.is_floating_point}
