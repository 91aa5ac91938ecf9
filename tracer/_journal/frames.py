"""Python stack frames: whose code each is, and its source text."""

import dis
import functools
import inspect
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType

import torch

import nandbg
from nandbg._base.text import slashed
from nandbg._format.events import FrameEvent
from nandbg.tracer._compat.landmarks import FX_SOURCE, INDUCTOR_CACHE
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._torch.cache import Cache

Place = tuple[CodeType, int]  # a code object and an instruction's offset in it
_MAX_SOURCE = 400  # characters: a longer line was generated, and no report could show it

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = (f"{Path(nandbg.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_INSTALLED = tuple(
    os.path.normcase(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "platstdlib")
)
_SCRIPTS = sysconfig.get_path("scripts")


class Owner(Enum):
    """Whose code a file holds."""

    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    NANDBG = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One instruction of one function, with its line of source."""

    id: int
    code: CodeType
    file: str  # as the user knows it
    line: int
    column: int  # in bytes
    source: str
    owner: Owner
    in_torch: str  # the file's path inside torch, or ""
    columns: tuple[int, int] | None  # in characters


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_OURS):
        return Owner.NANDBG
    if file.startswith((_TORCH, FX_SOURCE)) or os.sep + INDUCTOR_CACHE in file:
        return Owner.TORCH
    installed = (
        os.path.normcase(file).startswith((*_INSTALLED, "<frozen "))
        or "site-packages" in file
        or "dist-packages" in file
        or file.endswith(".pyx")  # Cython's tracebacks have relative paths
        or os.path.dirname(file) == _SCRIPTS
        or (file == "<string>" and "--multiprocessing-fork" in sys.orig_argv)
    )
    return Owner.LIBRARY if installed else Owner.USER


def places_from(frame: FrameType | None) -> list[Place]:
    places = []
    while frame is not None:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return places


def position_of(code: CodeType, offset: int) -> tuple[int, int]:
    """An instruction's line, and its first byte there."""
    line, _, column, _ = _span_of(code, offset)
    return line or code.co_firstlineno, column or 0


def return_in(code: CodeType) -> int:
    """The offset of its one return or yield, or else of its `def`: which ran is not known."""
    kind = "YIELD_" if code.co_flags & inspect.CO_GENERATOR else "RETURN_"
    returns = {
        one.positions.lineno: one.offset
        for one in dis.get_instructions(code)
        if one.opname.startswith(kind) and one.positions
    }
    return next(iter(returns.values())) if len(returns) == 1 else 0


def _span_of(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)


class Frames:
    """Gives each instruction that the tracer meets one `Frame`, and stores it once."""

    def __init__(self, journal: Journal, other_name: Callable[[str], str | None]) -> None:
        """`other_name` gives a better name for a file that has one, as a notebook's cell does."""
        self._journal, self._other_name = journal, other_name
        self._ids = itertools.count(1)
        # Each entry holds its code, so that no other code takes that id.
        self._known: Cache[tuple[int, int], tuple[Frame, CodeType]] = Cache()
        # Ray unpickles a function anew for each call, and that must not make new sites.
        self._alike: Cache[tuple[object, ...], Frame] = Cache()

    def at(self, code: CodeType, offset: int) -> Frame:
        if known := self._known.get((id(code), offset)):
            return known[0]
        alike = (code, code.co_filename, code.co_qualname, offset)
        frame = self._alike.get(alike)
        frame = frame or self._alike.put(alike, self._define(code, _span_of(code, offset)))
        return self._known.put((id(code), offset), (frame, code))[0]

    def described(
        self, file: str, line: int, function: str, columns: tuple[int, int] | None
    ) -> Frame:
        """One that is known only from a traceback's text, whose columns omit the indentation."""
        if known := self._alike.get(key := (file, line, function, columns)):
            return known
        code = compile("", file, "exec").replace(co_name=function, co_qualname=function)
        text = linecache.getline(file, line).rstrip()
        indent = len(text) - len(text.lstrip())
        first, end = (len(text[: indent + at].encode()) for at in columns or (0, len(text)))
        return self._alike.put(key, self._define(code, (line, line, first, end)))

    def _define(self, code: CodeType, span: tuple[int | None, ...]) -> Frame:
        file, (first_line, end_line, first_byte, end_byte) = code.co_filename, span
        line = first_line or code.co_firstlineno
        source = linecache.getline(file, line).rstrip()[:_MAX_SOURCE]
        owner = owner_of(file)
        in_torch = file[len(_TORCH) :].replace(os.sep, "/") if file.startswith(_TORCH) else ""
        name = self._other_name(file) or (file if file.startswith("<") else os.path.abspath(file))
        name, in_torch = slashed(name), slashed(in_torch)
        first = _column(source, first_byte)
        end = _column(source, end_byte) if end_line == line else len(source)
        columns = None if first is None or end is None else (first, end)
        id = next(self._ids)
        event = FrameEvent(
            id, name, line, code.co_qualname, source, first, end, owner is Owner.USER
        )
        self._journal.emit(Priority.DEFINITION, event)
        return Frame(id, code, name, line, first_byte or 0, source, owner, in_torch, columns)


def _column(source: str, utf8_offset: int | None) -> int | None:
    if utf8_offset is None:
        return None
    return len(source.encode(errors="replace")[:utf8_offset].decode(errors="ignore"))
