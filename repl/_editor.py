"""The line editor: saved history and keyword completion."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from nandbg.repl._parser import next_keywords


class _Keywords(Completer):
    def get_completions(self, document: Document, _: CompleteEvent) -> Iterable[Completion]:
        before = document.text_before_cursor
        partial = re.split(r"\s", before)[-1]
        for keyword in next_keywords(before.removesuffix(partial)):
            if keyword.startswith(partial.lower()):
                yield Completion(keyword, -len(partial))


class _SavedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk is no reason to stop debugging.
        with contextlib.suppress(OSError, UnicodeError):
            super().store_string(string)


def _history() -> History:
    try:
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        folder = (state if state.is_absolute() else Path.home() / ".local/state") / "nandbg"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "history").open("a+b").close()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return InMemoryHistory()
    return _SavedHistory(folder / "history")


def line_editor() -> PromptSession[str]:
    # With answers redirected to a file, the prompt must stay on the terminal.
    screen = sys.stdout if sys.stdout.isatty() else sys.stderr
    return PromptSession(
        "nandbg> ",
        history=_history(),
        completer=_Keywords(),
        complete_while_typing=False,
        output=create_output(screen),
    )
