"""What a command is given, and what it gives back."""

from dataclasses import dataclass, field

from nandbg._runs import OpenRun, TracePath, find_run
from nandbg._sql import Rows
from nandbg._store import Store
from nandbg.repl._interruptible import InterruptibleRun


@dataclass
class Context:
    store: Store
    run: str | None
    format: str
    trial: str | None = None
    path: TracePath | None = None  # once found it stays, since ids mean nothing in a later run
    row_limit: int | None = None
    finished: bool = False

    def open(self) -> OpenRun:
        self.path = self.path or find_run(self.store, self.run)
        return InterruptibleRun(self.path, self.trial)


@dataclass
class Answer:
    rows: Rows | None  # None: `text` is already in the format that was asked for
    text: str | None = None  # what a reader sees in place of the plain table
    instead: str | None = None  # why there are no rows
    notices: list[str] = field(default_factory=list)
