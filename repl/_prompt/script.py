"""Queries from a file or a pipe."""

import codecs
import os
import re
from collections.abc import Iterator

from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg.repl._language.statements import statements
from nandbg.repl._shell import Shell
from nandbg.repl._show.terminal import print_error

_CHUNK = 2**16  # bytes, as many as a pipe holds
_PAUSE_SECONDS = 0.2  # a writer that is silent for so long is waiting for an answer
_NEWLINE = re.compile(r"\r\n|\n|\r(?!\Z)")


def run_file(shell: Shell, path: str) -> int:
    if path == "-":
        return run_script(shell, 0)
    try:
        with open(path, "rb") as file:
            return run_script(shell, file.fileno(), path)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise NandbgError(f"cannot read {path}: {reason_of(error)}.") from None


def run_script(shell: Shell, descriptor: int, name: str | None = None) -> int:
    """The exit status. An error makes it 1, but does not stop the rest."""
    status = 0
    for number, statement in statements(_lines(descriptor)):
        try:
            shell.execute(statement)
        except NandbgError as error:
            print_error(f"{name}:{number}: {error}" if name else str(error))
            status = 1
        if shell.context.finished:
            break
    return status


def _lines(descriptor: int) -> Iterator[str | None]:
    """The lines as they arrive, and None whenever the writer pauses."""
    data = os.read(descriptor, _CHUNK)
    decoder, rest = _decoder_for(data), ""
    while data:
        *lines, rest = _NEWLINE.split(rest + decoder.decode(data))
        yield from lines
        if not platform.has_input(descriptor, _PAUSE_SECONDS):
            yield None
        data = os.read(descriptor, _CHUNK)
    yield (rest + decoder.decode(b"", final=True)).rstrip("\r\x1a")


def _decoder_for(start: bytes) -> codecs.IncrementalDecoder:
    """Windows tools save UTF-16, with a byte order mark."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return codecs.getincrementaldecoder("utf-16")("replace")
    return codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")  # refused line by line
