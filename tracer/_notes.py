"""Keeping something on a storage's Python object, which torch keeps for as long as the storage."""

import ctypes
from typing import Any

import torch
from torch import Tensor

# Before 2.10 the collector empties that object if a garbage cycle holds it, as after torch.save.
_IS_CLEARED_BY_GC = torch.__version__ < "2.10"  # compares as a version


def note_on(dense: Tensor, name: str) -> Any:
    return dense.untyped_storage().__dict__.get(name)


def set_note(dense: Tensor, name: str, value: object) -> None:
    storage = dense.untyped_storage()
    storage.__dict__[name] = value
    if _IS_CLEARED_BY_GC:
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))
