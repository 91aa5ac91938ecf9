"""Python stack frames: whose code each is, and its source text."""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType, FrameType

import torch

import nandbg
from nandbg.tracer._cache import Cache
from nandbg.tracer._frameworks.notebook import cell_name
from nandbg.tracer._journal import Journal, Priority

Place = tuple[CodeType, int]  # a code object and an instruction's offset in it
_MAX_SOURCE = 400

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = tuple(os.path.dirname(file) + os.sep for file in (nandbg.__file__, __file__))
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
_SCRIPTS = sysconfig.get_path("scripts")


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    NANDBG = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    id: int
    code: CodeType
    line: int
    source: str
    owner: Owner
    in_torch: str  # the file's path inside torch, or ""


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_OURS):
        return Owner.NANDBG
    if file.startswith((_TORCH, "<eval_with_key>")) or f"{os.sep}torchinductor_" in file:
        return Owner.TORCH
    installed = (
        file.startswith((*_INSTALLED, "<frozen "))
        or "site-packages" in file
        or "dist-packages" in file
        or file.endswith(".pyx")  # Cython's tracebacks have relative paths
        or os.path.dirname(file) == _SCRIPTS
        or (file == "<string>" and "--multiprocessing-fork" in sys.orig_argv)
    )
    return Owner.LIBRARY if installed else Owner.USER


def name_of_file(file: str) -> str:
    return cell_name(file) or (file if file.startswith("<") else os.path.abspath(file))


def places_from(frame: FrameType | None) -> list[Place]:
    places = []
    while frame is not None:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return places


class Frames:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._ids = itertools.count(1)
        # Each entry holds its code, so that no other code takes that id.
        self._known: Cache[tuple[int, int], tuple[Frame, CodeType]] = Cache()
        # Ray unpickles a function anew for each call, and that must not make new sites.
        self._alike: Cache[tuple[object, ...], Frame] = Cache()

    def at(self, code: CodeType, offset: int) -> Frame:
        if known := self._known.get((id(code), offset)):
            return known[0]
        alike = (code, code.co_filename, code.co_qualname, offset)
        frame = self._alike.get(alike) or self._alike.put(alike, self._define(code, offset))
        return self._known.put((id(code), offset), (frame, code))[0]

    def _define(self, code: CodeType, offset: int) -> Frame:
        file = code.co_filename
        positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
        first_line, end_line, first_byte, end_byte = next(positions, (None,) * 4)
        line = first_line or code.co_firstlineno
        source = linecache.getline(file, line).rstrip()[:_MAX_SOURCE]
        owner, in_torch = owner_of(file), file[len(_TORCH) :] if file.startswith(_TORCH) else ""
        frame = Frame(next(self._ids), code, line, source, owner, in_torch)
        self._journal.emit(
            Priority.DEFINITION,
            "frames",
            id=frame.id,
            file=name_of_file(file),
            line=line,
            function=code.co_qualname,
            source=source,
            first_column=_column(source, first_byte),
            end_column=_column(source, end_byte) if end_line == line else len(source),
            is_user=owner is Owner.USER,
        )
        return frame


def _column(source: str, utf8_offset: int | None) -> int | None:
    if utf8_offset is None:
        return None
    return len(source.encode(errors="replace")[:utf8_offset].decode(errors="ignore"))
