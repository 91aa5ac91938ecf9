"""The terms that add up to the loss, and which of them carried the bad gradient."""

from nandbg._base.places import innermost_line, library_columns
from nandbg._base.text import number, paragraph
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading.outputs import Output, outputs_by_id
from nandbg._reading.series import process_of
from nandbg._reading.terms import Term, carriers, terms_at
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.parser import Clause
from nandbg.repl._show.tables import plain_table
from nandbg.repl._show.wording import line_of
from nandbg.repl._sql.filters import scope_of

_TERM_WIDTH = 39  # half a screen, which leaves room for the other columns


def terms(context: Context, sentence: Clause) -> Answer:
    scope = scope_of(sentence)
    with context.open() as source:
        diagnosis, process = diagnose(source), process_of(source, scope.rank)
        bad = _first_bad_in_backward(source, diagnosis)
        if scope.limits_steps:
            step = int(scope.first)
        else:
            step = bad.step if bad else _harm_or_last_step(source, diagnosis, process)
        if not (found := terms_at(source, process, step, bad.node_id if bad else None)):
            extent.check_steps(source, scope)
            return Answer(Rows([], []), instead=f"no autograd graph was recorded at step {step}")
    blamed = carriers(found)
    is_in_backward = all(term.is_finite for term in blamed)
    where = f"{bad.node} at {line_of(bad)}" if bad and is_in_backward else None
    rows = [_row(term, term.id in {one.id for one in blamed}) for term in found]
    columns = "id term file line value carries library_file library_line"
    return Answer(Rows.of(columns, rows), _text(rows, step, where))


def _first_bad_in_backward(source: Source, diagnosis: Diagnosis) -> Output | None:
    ids = [hop["id"] for hop in diagnosis.path if hop["phase"] == "backward" and hop["id"]][:1]
    return next(iter(outputs_by_id(source, ids).values()), None)


def _harm_or_last_step(source: Source, diagnosis: Diagnosis, process: int) -> int:
    if diagnosis.harm:
        return int(diagnosis.harm["step"])
    [[latest]] = source.sql(f"SELECT max(step) FROM nodes WHERE process = {process}").rows
    return int(latest or 0)


def _row(term: Term, carries: bool) -> Row:
    row = {**term._asdict(), "term": term.text, "carries": carries}
    return row | library_columns(row)


def _text(rows: list[Row], step: int, where: str | None) -> str:
    headline = f"The loss at step {step} has {len(rows)} {'terms' if len(rows) > 1 else 'term'}."
    blame = _blame([row["term"] for row in rows if row["carries"]], where)
    table = [
        {
            "term": _shortened(row["term"]),
            "location": str(innermost_line(row)),
            "value": None if row["value"] is None else number(row["value"] + 0.0),  # no -0
            "bad": "<--" if row["carries"] else None,
        }
        for row in rows
    ]
    return f"{paragraph(headline, blame)}\n{plain_table(table, 'term location value bad')}"


def _blame(carriers: list[str], where: str | None) -> str:
    """`where` is the node at which the gradient went bad, if the terms themselves were finite."""
    if not carriers:
        return "None carried a non-finite gradient."
    if len(carriers) == 1:
        how = f"in {where}" if where else "which was not finite"
        return f"The bad gradient came through `{carriers[0]}`, {how}."
    if where:
        return f"The gradient went bad in {where}, which several feed."
    return "Several were not finite."


def _shortened(term: str) -> str:
    return term if len(term) <= _TERM_WIDTH else term[: _TERM_WIDTH - 3] + "..."
