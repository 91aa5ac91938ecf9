"""A step's file. It holds only data: a msgpack header, bytes of storages, and a checksum."""

import ctypes
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._replay.heap import zero_bytes
from nandbg._replay.kernels import kernel_named
from nandbg._replay.step import Entry, Memory, Output, Rows, Sparse, Step, View, with_leaves

VERSION = 1
_MAGIC = b"NANDBG STEP\n"
_START, _END = struct.Struct("<12sIQ"), struct.Struct("<I")  # magic, version, header size; CRC-32
_MAX_HEADER = 2**28  # bytes: ten times the longest tape
_CHUNK = 2**24  # bytes that are copied at a time
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_PLACE = ("phase", "op", "node", "file", "line", "source", "columns", "model", "module", "via")

Runs = NDArray[np.int64]  # the parts of a storage that are kept: rows of a start and an end


class _Damaged(Exception):
    """A file that has the right checksum says something that no step does."""


def size_of(step: Step, runs: Mapping[int, Runs]) -> int:
    kept = sum(int(np.diff(one).sum()) for one in runs.values())
    return _START.size + len(_header(step, runs)) + kept + _END.size


def save(step: Step, runs: Mapping[int, Runs], path: Path) -> None:
    """It is whole or absent, and only its owner can read it."""
    header, partial = _header(step, runs), path.with_suffix(".part")
    try:
        with open(partial, "wb", opener=platform.open_private) as file:
            checksum = 0
            for data in _parts(header, step, runs):
                file.write(data)
                checksum = zlib.crc32(data, checksum)
            file.write(_END.pack(checksum))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _parts(header: bytes, step: Step, runs: Mapping[int, Runs]) -> Iterator[Any]:
    yield _START.pack(_MAGIC, VERSION, len(header)) + header
    for id, kept in runs.items():
        contents = step.memories[id].contents
        for start, end in kept.tolist() if contents is not None else ():
            # A copy, since sharing the program's tensor with NumPy would stop it being resized.
            for part in contents[start:end].split(_CHUNK):  # type: ignore[index]
                yield np.from_dlpack(part.to("cpu", copy=True))


def _header(step: Step, runs: Mapping[int, Runs]) -> bytes:
    def entry(one: Entry) -> list[Any]:
        outputs = [
            [out.position, out.item, _packed(out.value), out.record, out.is_target]
            for out in one.outputs
        ]
        args, random = with_leaves(one.args, _packed), one.random
        state = random and [random[0], _packed(random[1])]
        rest = [one.site, one.step, one.has_grad, state, one.is_origin]
        return [one.op, args, one.reads, outputs, *rest]

    sites = {one.site for one in step.entries}
    header = {
        "written_by": __version__,
        "torch": str(torch.__version__),
        "number": step.number,
        "memories": [[id, one.nbytes, one.device] for id, one in step.memories.items()],
        "runs": [[id, kept.astype("<i8").tobytes()] for id, kept in runs.items()],
        "entries": list(map(entry, step.entries)),
        "places": [[site, place] for site, place in step.places.items() if site in sites],
        "weights": {name: _packed(view) for name, view in step.weights.items()},
        "buffers": {name: _packed(view) for name, view in step.buffers.items()},
        "origin": step.origin,
        "remarks": step.remarks,
        "fails_only_compiled": step.fails_only_compiled,
        "bound": step.bound,
        "rows": step.rows and _packed_rows(step.rows, step),
    }
    packed: bytes = msgpack.packb(header, unicode_errors="replace")
    return packed


def _packed_rows(rows: Rows, step: Step) -> list[Any]:
    kept = [[_packed(view), dim] for view, dim in rows.tensors if view.storage in step.memories]
    return [kept, rows.indices, rows.suspects]


def _packed(value: Any) -> Any:
    if isinstance(value, View):
        return {"view": [value.storage, _packed(value.dtype), *value[2:]]}
    if isinstance(value, Sparse):
        return {"sparse": [_packed(value.indices), _packed(value.values), *value[2:]]}
    if isinstance(value, _CONSTANTS):
        return {"constant": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    return {"complex": [value.real, value.imag]} if isinstance(value, complex) else value


def _unpacked(value: Any) -> Any:
    match value:
        case {"view": [int(storage), dtype, shape, strides, int(offset), bool(is_conjugate)]}:
            sizes = _whole_numbers(shape), _whole_numbers(strides)
            return View(
                storage, _unpacked(dtype), *sizes, _whole_numbers([offset])[0], is_conjugate
            )
        case {"sparse": [indices, values, shape, bool(is_coalesced)]}:
            return Sparse(_unpacked(indices), _unpacked(values), tuple(shape), is_coalesced)
        case {"constant": str(name)} if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case {"device": str(name)}:
            return torch.device(name)
        case {"complex": [float(real), float(imaginary)]}:
            return complex(real, imaginary)
        case None | bool() | int() | float() | str():
            return value
    raise _Damaged(f"it has the value {value!r:.60}")


def _whole_numbers(values: list[Any]) -> tuple[int, ...]:
    if not all(type(one) is int and one >= 0 for one in values):
        raise _Damaged("a tensor has a size that is not a whole number")
    return tuple(values)


def load(path: Path, limit: int) -> Step:
    """`limit` is the size of the largest file that is accepted."""
    try:
        with path.open("rb") as file:
            header_size = _checked(file, path, limit)
            header = msgpack.unpackb(file.read(header_size))
            step = _step_of(header)
            _check_sizes(step)
            _read_contents(file, step, header["runs"])
            return step
    except OSError as error:
        raise NandbgError(f"cannot read {path}: {reason_of(error)}.") from None
    except NandbgError as error:
        raise NandbgError(f"cannot replay {path}: {error}.") from None
    except (_Damaged, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise NandbgError(f"cannot replay {path}: it is damaged ({error!s:.100}).") from None


def _checked(file: IO[bytes], path: Path, limit: int) -> int:
    """Returns the header's size, with the file at the header's start."""
    size, start = os.fstat(file.fileno()).st_size, file.read(_START.size)
    if not start.startswith(_MAGIC) or size < _START.size + _END.size:
        raise NandbgError("it is not a saved step. Those are the .step files in a store")
    _, version, header_size = _START.unpack(start)
    if version > VERSION:
        raise NandbgError(
            f"it has step format {version}, and nandbg {__version__} reads formats up to "
            f"{VERSION}. Upgrade nandbg to open it"
        )
    if size > limit:
        raise NandbgError(
            f"it takes {size / 1e6:,.1f} MB, and the limit is {limit / 1e6:,.1f} MB. "
            "NANDBG_CAPTURE raises that"
        )
    checksum = zlib.crc32(start)
    for at in range(_START.size, size - _END.size, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, size - _END.size - at)), checksum)
    if _END.pack(checksum) != file.read() or header_size > min(size, _MAX_HEADER):
        raise NandbgError("it is damaged, or was cut short. Copy it again")
    file.seek(_START.size)
    return int(header_size)


def _step_of(header: dict[str, Any]) -> Step:
    def entry(op: str, args: Any, reads: Any, outputs: Any, *rest: Any) -> Entry:
        if len(args) != len(kernel_named(op).names):
            raise NandbgError(
                f"{op} took other arguments in torch {header['torch']!s:.40}, which saved it"
            )
        site, step, has_grad, state, is_origin = rest
        written = [
            Output(int(position), int(item), _unpacked(value), int(record), bool(is_target))
            for position, item, value, record, is_target in outputs
        ]
        random = state and (str(torch.device(state[0])), _unpacked(state[1]))
        values, flags = with_leaves(list(args), _unpacked), (bool(has_grad), random, is_origin)
        made = Entry(op, values, _whole_numbers(reads), written, int(site), int(step), *flags)
        if len(list(made.written())) < max(len(written), 1) or max(reads, default=-1) >= len(args):
            raise _Damaged("an op writes no tensor")
        return made

    step = Step(
        number=int(header["number"]),
        entries=[entry(*one) for one in header["entries"]],
        memories={
            id: Memory(_whole_numbers([nbytes])[0], str(torch.device(device)))
            for id, nbytes, device in header["memories"]
        },
        places={site: _place(place) for site, place in header["places"]},
        weights={name: _unpacked(view) for name, view in header["weights"].items()},
        buffers={name: _unpacked(view) for name, view in header["buffers"].items()},
        origin=header["origin"] and _place(header["origin"]),
        remarks=list(map(str, header["remarks"])),
        fails_only_compiled=bool(header["fails_only_compiled"]),
        bound=None if header.get("bound") is None else float(header["bound"]),
        rows=_rows(*header["rows"]) if header.get("rows") else None,
    )
    step.places = {one.site: step.places.get(one.site) or _place({}) for one in step.entries}
    if header["torch"] != torch.__version__:
        step.remarks.append(f"It was saved under torch {header['torch']!s:.40}.")
    return step


def _rows(tensors: list[Any], indices: list[Any], suspects: list[Any]) -> Rows:
    rows = Rows(
        [(_unpacked(view), int(dim)) for view, dim in tensors],
        [None if index is None else int(index) for index in indices],
        list(_whole_numbers(suspects)),
    )
    if any(view.shape[dim] != len(indices) for view, dim in rows.tensors):
        raise _Damaged("the tensors of its batch differ in length")
    return rows


def _place(stored: dict[str, Any]) -> dict[str, Any]:
    place = dict.fromkeys(_PLACE) | stored
    texts = [
        value for name, value in place.items() if name in _PLACE and name not in ("line", "columns")
    ]
    numbers = _whole_numbers([place["line"] or 0, *(place["columns"] or (0, 0))])
    if len(numbers) != 3 or not all(isinstance(text, str | None) for text in texts):
        raise _Damaged("a line of source is not text")
    return place


def _check_sizes(step: Step) -> None:
    """Before anything is allocated."""
    memory = platform.memory_bytes()
    for entry in step.entries:
        views = list(entry.views())
        if any(view.span[1] > step.memories[view.storage].nbytes for view in views):
            raise _Damaged("a tensor lies outside its storage")
        needed = [step.memories[view.storage].nbytes for view in views]
        needed += [math.prod(view.shape) * view.dtype.itemsize for view in entry.written()]
        if max(needed) > memory:
            raise NandbgError(
                f"it has a tensor of {max(needed) / 1e9:,.1f} GB, and this machine has "
                f"{memory / 1e9:,.1f} GB of memory"
            )


def _read_contents(file: IO[bytes], step: Step, runs: list[tuple[int, bytes]]) -> None:
    for id, kept in runs:
        memory = step.memories[id]
        memory.contents = zero_bytes(memory.nbytes)
        # Through DLPack it would be read-only, with an older torch or NumPy.
        block = (ctypes.c_char * memory.nbytes).from_address(memory.contents.data_ptr())
        target = memoryview(block)
        for start, end in np.frombuffer(kept, "<i8").reshape(-1, 2).tolist():
            is_inside = 0 <= start <= end <= memory.nbytes
            if not is_inside or file.readinto(target[start:end]) != end - start:  # type: ignore[attr-defined]
                raise _Damaged("a storage's contents do not fit it")
