"""Answers sentences and SQL about one run at a time."""

from nandbg._errors import NandbgError
from nandbg._output import as_table, printable, render
from nandbg._store import Store
from nandbg.repl import _answers, _commands
from nandbg.repl._context import Answer, Context
from nandbg.repl._mistakes import Mistake
from nandbg.repl._parser import parse
from nandbg.repl._terminal import print_notice, print_text
from nandbg.repl._words import clean_sql, is_sql, without_comments


class Session:
    def __init__(
        self, store: Store, run: str | None, format: str, trial: str | None = None
    ) -> None:
        self.context = Context(store, run, format, trial)

    def execute(self, text: str) -> None:
        """Print the answer to one sentence or SQL statement, or raise NandbgError."""
        text = without_comments(text)
        try:
            self._print(self._answer(text))
        except Mistake as mistake:
            raise NandbgError(printable(mistake.shown_in(text))) from None
        except NandbgError as error:  # it may quote the trace
            raise NandbgError(printable(str(error))) from None
        except RecursionError:
            raise NandbgError("the answer's values nest too deeply to show.") from None

    def _answer(self, text: str) -> Answer:
        if not text:
            raise NandbgError("the query is empty. Try `why`, or `help` for the other sentences.")
        if is_sql(text):
            return _answers.sql(self.context, clean_sql(text))
        return _commands.answer(self.context, parse(text))

    def _print(self, answer: Answer) -> None:
        if answer.rows is None:
            if answer.text is not None:
                print(answer.text, flush=True)
            return
        instead = None if answer.rows.rows else answer.instead
        if self.context.format == "table":
            print_text(instead or answer.text or as_table(answer.rows))
        else:
            print(render(answer.rows, self.context.format), flush=True)
            if instead:
                print_notice(instead)
        for notice in answer.notices:
            print_notice(notice)
