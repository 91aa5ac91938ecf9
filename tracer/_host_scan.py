"""The Python probe's quick scan of a small, contiguous, finite tensor in host memory.

A torch op costs microseconds, and the statistics take seven. NumPy's cost a tenth of that. The
memory is reached by address because `Tensor.numpy()` would stop the tensor from being resized.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nandbg.tracer._stats import MAX_INTEGERS

_MAX_FLOATS = 2**18
_FIRST_ADDRESS = 4096
# Writable only because NumPy copies a read-only array before it looks for the minimum.
_MEMORY: Any = memoryview((ctypes.c_char * 2**57).from_address(_FIRST_ADDRESS))
_FLOAT32 = np.dtype(np.float32)
_INTEGERS = {torch.int64: np.int64, torch.int32: np.int32, torch.uint8: np.uint8, torch.bool: bool}
_ONES = np.ones(_MAX_FLOATS, np.float32)
# Unlike `dot`, it ignores the program's np.seterr. The wrapper around it is slower than it is.
_dot = getattr(np.vdot, "_implementation", np.vdot)


def quick_scan(dense: Tensor) -> tuple[int, int, float, float, float, float] | None:
    """The fields of a `Stats`, or None if this is not such a tensor."""
    count, dtype = dense.numel(), dense.dtype
    if not (0 < count <= _MAX_FLOATS and dense.is_cpu) or dense.is_neg():
        return None
    offset = dense.data_ptr() - _FIRST_ADDRESS
    if offset < 0 or not (dense.is_contiguous() or dense.stride() == (1, len(dense))):
        return None
    values: Any
    if dtype is torch.float32:
        values = np.frombuffer(_MEMORY, _FLOAT32, count, offset)
    elif dtype in _INTEGERS and count <= MAX_INTEGERS:
        values = np.frombuffer(_MEMORY, _INTEGERS[dtype], count, offset).astype(np.float64)
    else:
        return None
    if count == 1:
        value = values.item()
        return (0, 0, value, value, value, abs(value)) if value - value == 0 else None
    low, high = values.item(values.argmin()), values.item(values.argmax())
    largest = high if high > -low else -low
    if not largest < 1e15:  # or NaN
        return None
    # Tiny values are squared in float64, where they neither vanish nor slow the CPU down.
    wide = values if largest > 1e-12 else values.astype(np.float64)
    mean = float(_dot(values, _ONES[:count])) / count
    return 0, 0, low, high, mean, float(_dot(wide, wide)) ** 0.5
