"""What was out of the ordinary in one step: `why at step N`."""

from nandbg._base.places import innermost_line
from nandbg._base.text import number, paragraph, plural
from nandbg._diagnosis.cause.search import cause_of_loss
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading import pasts
from nandbg._reading.library import with_libraries
from nandbg._reading.ranges import StepRange, ranges_in_step
from nandbg._reading.series import process_of
from nandbg.repl._answers.causes import explained
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer, incomplete
from nandbg.repl._context.context import Context
from nandbg.repl._show.tables import fitted
from nandbg.repl._sql.filters import Scope

_FAR = 10  # times the most that a site had given: healthy batches differ by less
_SHOWN = 6
_COLUMNS = "id phase op node file line before value"


def at_step(context: Context, scope: Scope) -> Answer:
    step = int(scope.first)
    with context.open() as source:
        process = process_of(source, scope.rank)
        if not (outputs := ranges_in_step(source, process, step)):
            extent.check_steps(source, scope)
        gap = extent.gap_notice(source, scope)
        known = pasts.pasts(source, {one.site for one in outputs}, step)
        found = [
            row for one in outputs if (row := _unusual(one, known.get((one.site, one.output))))
        ]
        table = with_libraries(source, found[:_SHOWN])
        why = _cause_at(source, diagnose(source), process, step, bool(found))
    rows = Rows.of(_COLUMNS, found)
    if not known:
        why_not = "nothing ran before it to compare it with" if outputs else "it has no records"
        return Answer(
            rows, why or None, f"step {step} cannot be judged: {why_not}", incomplete(gap)
        )
    if not (found or why):
        nothing = (
            f"nothing was unusual at step {step}: no value was {_FAR} times beyond its line's past"
        )
        return Answer(rows, None, nothing, incomplete(gap))
    headline = f"At step {step}, {plural(len(found), 'output')} left the range of their past."
    table = [{**row, "location": str(innermost_line(row))} for row in table]
    order = ["id", "phase", "op", "location", "before", "value"]
    listed = f"{paragraph(headline, 'The first:')}\n{fitted(table, order, order[2:], order[:2])}"
    text = "\n\n".join(filter(None, [listed if found else None, why]))
    return Answer(rows if found else None, text, notices=incomplete(gap))


def _unusual(output: StepRange, past: pasts.Past | None) -> Row | None:
    if past is None or output.min is None or output.max is None:
        return None
    size = max(-output.min, output.max)
    if size > _FAR * past.most > 0:
        before, value = f"up to {number(past.most, 3)}", max(output.min, output.max, key=abs)
    elif past.lowest > _FAR * max(output.min, 0) and output.phase != "optimizer":
        before, value = f"{number(past.lowest, 3)} or more", output.min
    elif size == 0 < past.least:
        before, value = "never all 0", 0
    else:
        return None
    return {**output._asdict(), "before": before, "value": value + 0.0}


def _cause_at(source: Source, diagnosis: Diagnosis, process: int, step: int, is_odd: bool) -> str:
    if (
        diagnosis.cause
        and diagnosis.origin
        and step in (diagnosis.origin["step"], diagnosis.cause["step"])
    ):
        return explained(diagnosis.cause, diagnosis.chain[1:], diagnosis.fixes)
    for warning in diagnosis.warnings:
        if warning["step"] == step and warning["cause"]:
            return explained(warning["cause"], warning["chain"][1:], warning["fixes"])
    blame = cause_of_loss(source, process, step, may_be_weights=True) if is_odd else None
    return explained(blame.row(), blame.links, []) if blame else ""
