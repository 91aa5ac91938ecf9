"""The prompt on a terminal, and its stand-in for piped input."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterable

from nandbg._errors import NandbgError
from nandbg.repl._session import Session
from nandbg.repl._terminal import print_error, print_notice
from nandbg.repl._words import without_comments

ROW_LIMIT = 200


def run_prompt(session: Session) -> int:
    if sys.stdin is None:  # closed
        return 0
    if not sys.stdin.isatty():
        return _run_lines(session, _piped_lines())
    _converse(session)
    return 0


def _run_lines(session: Session, lines: Iterable[str]) -> int:
    status = 0
    for line in lines:
        if not _attempt(session, line):
            status = 1
        if session.context.finished:
            break
    return status


def _piped_lines() -> Iterable[str]:
    """Windows tools save UTF-16, with a byte order mark."""
    data = sys.stdin.buffer
    start = data.peek(2)[:2] if isinstance(data, io.BufferedReader) else b""
    is_utf16 = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
    return io.TextIOWrapper(data, encoding, errors)


def _converse(session: Session) -> None:
    from nandbg.repl._editor import line_editor

    if sys.stdout.isatty():
        session.context.row_limit = ROW_LIMIT
    editor = line_editor()
    with contextlib.suppress(KeyboardInterrupt):
        print_notice(_greeting(session))
    while not session.context.finished:
        try:
            _attempt(session, editor.prompt())
        except KeyboardInterrupt:
            print_notice("cancelled")
        except EOFError:
            return


def _greeting(session: Session) -> str:
    try:
        with session.context.open() as source:
            [[name, state]] = source.sql("SELECT name, state FROM run").rows
    except NandbgError as error:
        return f"No run is open: {error}"
    return f"Run {name} ({state}). Try `why` or `help`. Ctrl-D leaves."


def _attempt(session: Session, line: str) -> bool:
    try:
        if without_comments(line):
            session.execute(line)
    except NandbgError as error:
        print_error(str(error))
        return False
    return True
