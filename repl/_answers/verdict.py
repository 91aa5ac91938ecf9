"""The diagnosis and its parts: `why`, `path` and `dismissed`."""

from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.dismissed import dismissed
from nandbg._render import why
from nandbg.repl._answers.unusual import at_step
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.parser import Clause
from nandbg.repl._show import tables
from nandbg.repl._sql.filters import scope_of


def diagnosis(context: Context, sentence: Clause) -> Answer:
    if (scope := scope_of(sentence)).limits_steps:
        return at_step(context, scope)
    with context.open() as source:
        if context.format != "table":
            return Answer(None, why.why(source.for_verdict(), context.format))
        found = diagnose(source.for_verdict())
    return Answer(why.as_row(found), str(found))


def path(context: Context, _: Clause) -> Answer:
    with context.open() as source:
        rows = why.path(source)
    nothing = "no path from a birth to harm was found; `why` gives the verdict"
    return Answer(rows, tables.path_table(rows), nothing)


def dismissed_births(context: Context, _: Clause) -> Answer:
    with context.open() as source:
        rows = dismissed(source)
    return Answer(rows, tables.dismissed_list(rows), "no birth was dismissed")
