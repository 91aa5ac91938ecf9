"""What differs between two steps."""

import math
from collections import Counter
from typing import NamedTuple

from nandbg._base.errors import NandbgError
from nandbg._base.places import innermost_line
from nandbg._base.text import number, paragraph, plural
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading.library import with_libraries
from nandbg._reading.ranges import StepRange, ranges_in_step, step_before
from nandbg._reading.series import process_of
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer, incomplete
from nandbg.repl._context.context import Context
from nandbg.repl._context.defaults import origin_of
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._show.tables import fitted
from nandbg.repl._sql.filters import Scope, scope_of

_SHOWN = 12  # changes, so that the answer fits one screen
# A range that moved weighs the powers of ten by which it moved.
_NOTABLE = 0.5  # about 3 times; one batch differs from the next by less
_LARGE = 2  # 100 times, which is seldom chance
# The other changes are given weights that rank them among the moves.
_NEW_SHAPE = 1  # as of a last, shorter batch: worth showing, but not large
_REACHED_ZERO = 10  # more than most moves
_EMPTIED = 100  # more than any move of a float32, since the mean of nothing is NaN
_NEW_BIRTH = 1000  # more than any move at all

_Outputs = dict[tuple[object, ...], StepRange]


class _Change(NamedTuple):
    """How one output differs from its counterpart in the other step."""

    output: StepRange
    what: str
    weight: float
    before: str
    after: str

    def as_row(self) -> Row:
        cells = {"change": self.what, "before": self.before, "after": self.after}
        return {**self.output._asdict(), **cells}


def diff(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        process, steps = _asked(source, sentence)
        old, new = (_outputs_at(source, process, step) for step in steps)
        gaps = [extent.gap_notice(source, Scope(step, step)) for step in steps]
    if len(old.keys() & new.keys()) < len(new) / 2:
        old, new = _by_line(old), _by_line(new)
    changes = [change for key in new if key in old and (change := _change(old[key], new[key]))]
    rows = Rows.of("id phase op node file line change before after", [c.as_row() for c in changes])
    with context.open() as source:
        table = with_libraries(source, [change.as_row() for change in _most_telling(changes)])
    table = [{**row, "location": str(innermost_line(row))} for row in table]
    remarks = paragraph(*_remarks(old, new, steps, left_out=len(changes) - len(table)))
    title = f"From step {steps[0]} to step {steps[1]}"
    order = ["id", "phase", "op", "location", "change", "before", "after"]
    text = f"{title}, in program order:\n{fitted(table, order, order[2:], order[:2])}\n{remarks}"
    same = paragraph(f"{title}, no shape changed and no range moved by 3 times.", remarks)
    return Answer(rows, text.rstrip(), same, incomplete(*gaps))


def _asked(source: Source, sentence: Clause) -> tuple[int, list[int]]:
    """The process, and its two steps."""
    steps, rank = [int(token) for token in tokens(sentence)], scope_of(sentence).rank
    process = process_of(source, rank)
    if not steps:
        origin = origin_of(source, "diff step A and B")
        steps = [origin["step"]]
        if rank is None:
            process = origin["process"]
    if len(steps) == 1:
        steps.insert(0, step_before(source, process, steps[0]))
    return process, steps


def _outputs_at(source: Source, process: int, step: int) -> _Outputs:
    if found := ranges_in_step(source, process, step):
        return {(one.site, one.output): one for one in found}
    extent.check_steps(source, Scope(step, step))
    gap = extent.gap_notice(source, Scope(step, step))
    raise NandbgError(f"no op is recorded at step {step}{f', with {gap}' if gap else ''}.")


def _by_line(outputs: _Outputs) -> _Outputs:
    """For steps that ran the same code from different callers, and so have different sites."""
    seen: Counter[tuple[object, ...]] = Counter()
    keyed: _Outputs = {}
    for one in outputs.values():
        place = (one.file, one.line, one.phase, one.op, one.node, one.output)
        seen[place] += 1
        keyed[(*place, seen[place])] = one
    return keyed


def _change(old: StepRange, new: StepRange) -> _Change | None:
    """The most telling change of an output. One that merely passes on a NaN has none."""
    if (new.born_nan, new.born_inf) > (old.born_nan, old.born_inf):
        return _Change(new, "births", _NEW_BIRTH, "none", "NaN" if new.born_nan else "Inf")
    if old.shapes != new.shapes:
        before, after = _shape_only_in(old, new), _shape_only_in(new, old)
        weight = _EMPTIED if 0 in (after or []) else _NEW_SHAPE
        return _Change(new, "shape", weight, str(before or ""), str(after or ""))
    if old.min is None or old.max is None or new.min is None or new.max is None:
        return None
    if new.is_bad and not old.is_bad:
        return None
    moves = [_move(new, "largest", max(-old.min, old.max), max(-new.min, new.max))]
    if min(old.min, new.min) >= 0:
        moves.append(_move(new, "smallest", old.min, new.min))
    most = max(moves, key=lambda move: move.weight)
    return most if most.weight >= _NOTABLE else None


def _shape_only_in(one: StepRange, other: StepRange) -> list[int] | None:
    return min((shape for shape in one.shapes if shape not in other.shapes), default=None, key=str)


def _move(output: StepRange, what: str, before: float, after: float) -> _Change:
    before, after = abs(before), abs(after)  # either may be -0.0
    if before and after:
        weight = abs(math.log10(after) - math.log10(before))
    else:
        weight = 0 if before == after else _REACHED_ZERO
    return _Change(output, what, weight, number(before, 3), number(after, 3))


def _most_telling(changes: list[_Change]) -> list[_Change]:
    """The first large changes are the likely cause, and the largest are what came of it."""
    earliest = [change for change in changes if change.weight >= _LARGE][: _SHOWN // 3]
    chosen = sorted(changes, key=lambda change: (change not in earliest, -change.weight))[:_SHOWN]
    return [change for change in changes if change in chosen]


def _remarks(old: _Outputs, new: _Outputs, steps: list[int], left_out: int) -> list[str]:
    remarks = [f"{left_out:,} smaller changes are left out."] if left_out else []
    if passed_on := sum(new[key].is_bad and not old[key].is_bad for key in new if key in old):
        remarks.append(f"{plural(passed_on, 'output')} held NaN or Inf only at step {steps[1]}.")
    for step, alone in zip(steps, (old.keys() - new.keys(), new.keys() - old.keys()), strict=True):
        if alone:
            remarks.append(f"{plural(len(alone), 'output')} ran only at step {step}.")
    return remarks
