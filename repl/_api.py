"""Reading a run from Python. `nandbg` exports these names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

from nandbg._base.text import data_frame, printable
from nandbg._diagnosis.conclusions import sql_with_conclusions
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.sql import Row, Rows
from nandbg._reading.runs import find_run
from nandbg._render.html.markup import Html, joined, tag
from nandbg._render.rows import as_table
from nandbg._store.layout import Store
from nandbg.repl._answers.replays import sites_at
from nandbg.repl._context.context import Context
from nandbg.repl._shell import answer_to

if TYPE_CHECKING:
    from nandbg._replay.capture import Capture

_SHOWN = 50  # rows, so that showing a result does not flood a notebook


@dataclass(frozen=True, repr=False)
class Result:
    """Holds a query's rows, which index and iterate as dicts, and prints as the prompt would."""

    columns: list[str]
    rows: list[list[Any]]
    notices: list[str] = field(default_factory=list)  # such as why it is empty, or incomplete
    _text: str | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return dict(zip(self.columns, self.rows[index], strict=True))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def to_pandas(self) -> Any:
        return data_frame(self.rows, self.columns)

    def __repr__(self) -> str:
        shown = self._text or (
            as_table(Rows(self.columns, self.rows[:_SHOWN])) if self.rows else None
        )
        return printable("\n".join(filter(None, [shown, *self._remarks()]))) or "no rows"

    def _repr_html_(self) -> str:
        if self._text or not self.rows:
            return f"<pre>{escape(repr(self))}</pre>"
        # Notebooks style a table's `thead` and `tbody`, which the report's tables do without.
        head = tag("thead", _html_row("th", self.columns))
        body = tag("tbody", *(_html_row("td", row) for row in self.rows[:_SHOWN]))
        return joined([tag("table", head, body), *(tag("p", one) for one in self._remarks())])

    def _remarks(self) -> list[str]:
        if self._text or len(self) <= _SHOWN:
            return self.notices
        return [f"Showing {_SHOWN} of {len(self):,} rows.", *self.notices]


def _html_row(kind: str, cells: Sequence[object]) -> Html:
    return tag("tr", *(tag(kind, cell) for cell in cells))


class Run:
    """Answers questions about the run that `nandbg.open` found.

    It holds no file between calls, so the run may still be recording.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.path = str(context.path)
        with context.open() as source:
            self.name: str = source.for_verdict().sql("SELECT name FROM run").rows[0][0]

    def __repr__(self) -> str:
        return f"<nandbg run {self.name!r} at {self.path!r}>"

    def why(self) -> Diagnosis:
        with self._context.open() as source:
            return diagnose(source.for_verdict())

    def capture(self) -> "Capture":
        """The step that was saved at the harm. This imports torch."""
        from nandbg._replay.capture import Capture
        from nandbg._replay.finding import step_of

        with self._context.open() as source:
            path, step = step_of(source)
        return Capture(path, step, partial(sites_at, self._context, path))

    def query(self, text: str) -> Result:
        """A sentence or an SQL statement, as at the prompt."""
        answer = answer_to(replace(self._context), text)  # a copy, so that `use` changes nothing
        rows = answer.rows or Rows([], [])
        if not rows.rows:
            return Result(rows.columns, [], [*filter(None, [answer.instead]), *answer.notices])
        is_a_listing = len(rows.rows) > 1 and answer.is_a_table
        return Result(
            rows.columns, rows.rows, answer.notices, None if is_a_listing else answer.text
        )

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Result:
        """One read-only statement on the views, with `?` for each parameter."""
        with self._context.open() as source:
            rows = sql_with_conclusions(source, statement, list(parameters))
        return Result(rows.columns, rows.rows)


def open(
    run_or_file: str | os.PathLike[str] | None = None,
    *,
    dir: str | os.PathLike[str] | None = None,
    address: str | None = None,
    trial: str | None = None,
) -> Run:
    """A run by its name or file, or the latest. Anything that goes wrong raises `nandbg.Error`."""
    store = Store.at(dir).through(address)
    path = find_run(store, None if run_or_file is None else os.fspath(run_or_file))
    return Run(Context(store, None, "table", trial, path))
