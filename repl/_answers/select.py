"""Answers to the sentences that compile to SQL."""

import dataclasses
import math
import textwrap
from collections.abc import Callable
from functools import partial

from nandbg._base.errors import NandbgError
from nandbg._base.text import plural
from nandbg._diagnosis.conclusions import sql_with_conclusions
from nandbg._format.sql import Rows, Source
from nandbg._reading.library import counts_by_innermost_line, with_libraries
from nandbg._reading.ranges import summaries_are_finite
from nandbg._render.rows import as_table
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer, empty, incomplete
from nandbg.repl._context.context import Context
from nandbg.repl._context.nearby import nothing_found, what_is_near
from nandbg.repl._language.mistakes import listed
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._show import tables
from nandbg.repl._show.cards import node_card, op_card
from nandbg.repl._sql import lookups
from nandbg.repl._sql.filters import Scope, scope_of
from nandbg.repl._sql.selection import Selection, selection_of

_COLUMNS_WIDTH = 63  # what a view's name leaves of 80 columns


def select(context: Context, sentence: Clause) -> Answer:
    selection = selection_of(sentence)
    with context.open() as source:
        extent.check_rank(source, selection.scope)
        selection, notices = _bounded(context, source, selection)
        rows = source.sql(selection.sql())
        gaps = extent.gap_notice(source, selection.scope, _summaries_do(source, selection))
        if not rows.rows or rows.rows == [[0]]:
            extent.check_steps(source, selection.scope)
        if not rows.rows:
            near = None if gaps else what_is_near(source, selection)
            return empty(rows, nothing_found(selection), near, gaps)
        if rows.rows == [[0]] and not gaps and (near := what_is_near(source, selection)):
            notices.append(f"{nothing_found(selection)}; {near}.")
        if (selection.quantifier, selection.by, context.format) == ("count", "line", "table"):
            lines = counts_by_innermost_line(source, selection.from_clause)
            shown = _found(context, lines, tables.counts_table, gaps)
            return dataclasses.replace(shown, rows=rows)  # its fields are the source location's

    def table(rows: Rows) -> str:
        if selection.quantifier == "count":
            return tables.counts_table(rows)
        if selection.subject.is_gradients:
            return tables.gradients_table(rows, selection.named_columns)
        return _ops_text(context, rows, selection.named_columns)

    answer = _found(context, rows, table, gaps, capped=selection.limit is None)
    return dataclasses.replace(answer, notices=answer.notices + notices)


def _summaries_do(source: Source, selection: Selection) -> bool:
    """Whether no summarised op could be in the answer. Each site's first bad outputs are kept."""
    rules = {one.rule for one in selection.filters}
    if selection.subject.is_gradients or not rules & {"producing", "holding"}:
        return False
    is_first = (selection.quantifier, selection.limit) == ("first", 1) and "producing" in rules
    if is_first and "where" not in rules and math.isinf(selection.scope.first):
        return True
    return summaries_are_finite(source, selection.scope.first, selection.scope.last)


def _bounded(context: Context, source: Source, selection: Selection) -> tuple[Selection, list[str]]:
    """Count before listing: sorting millions of ops only to drop them takes minutes."""
    from nandbg._reading.database import MAX_ROWS  # it loads DuckDB, which the prompt puts off

    if selection.quantifier is not None:
        return selection, []
    [[count]] = source.sql(f"SELECT count(*) {selection.from_clause}").rows
    matching = f"{count:,} {selection.subject.view}"
    advice = f"Add a filter, or start with `{'top' if selection.by else 'first'} N`."
    if context.row_limit is not None and count > context.row_limit:
        notice = f"Showing {context.row_limit} of {matching}. {advice}"
        return dataclasses.replace(selection, limit=context.row_limit), [notice]
    if count > MAX_ROWS:
        raise NandbgError(f"that is {matching}, and an answer holds {MAX_ROWS:,}. {advice}")
    return selection, []


def show(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        rows = source.sql(lookups.show_sql(sentence))
        if (row := rows.first()) is None:
            raise extent.unknown_id(source, lookups.id_of(sentence))
        [row] = with_libraries(source, [row])
    return Answer(rows, op_card(row) if row["kind"] == "op" else node_card(row))


def inputs(context: Context, sentence: Clause) -> Answer:
    id = lookups.id_of(sentence)
    with context.open() as source:
        extent.step_of_op(source, id)
        rows = source.sql(lookups.inputs_sql(sentence))
        [[read]] = source.sql(f"SELECT count(*) FROM edges WHERE consumer = {id}").rows
    missing = read - len(rows.rows)
    gaps = f"{plural(missing, 'input')} of op {id} missing from the trace" if missing else None
    if not rows.rows:
        return empty(rows, f"op {id} read no recorded value", None, gaps)
    return _found(context, rows, partial(_ops_text, context), gaps)


def consumers(context: Context, sentence: Clause) -> Answer:
    id = lookups.id_of(sentence)
    with context.open() as source:
        gaps = extent.gap_notice(source, Scope(first=extent.step_of_op(source, id)))
        rows = source.sql(lookups.consumers_sql(sentence))
    if not rows.rows:
        return empty(rows, f"no recorded op read the output of op {id}", None, gaps)
    return _found(context, rows, partial(_ops_text, context), gaps)


def graph(context: Context, sentence: Clause) -> Answer:
    scope = scope_of(sentence)
    with context.open() as source:
        extent.check_rank(source, scope)
        rows, notices = _nearest_the_loss(source, lookups.graph_sql(sentence), context.row_limit)
        if node := rows.first():
            gaps = extent.gap_notice(source, Scope(node["step"], node["step"], scope.rank))
            text = tables.graph_tree(_placed(source, rows)) if context.format == "table" else None
            return Answer(rows, text, notices=incomplete(gaps) + notices)
        extent.check_steps(source, scope)
        target = scope.first if scope.limits_steps else 0
        [[nearest]] = source.sql(f"SELECT arg_min(step, abs(step - {target})) FROM nodes").rows
        gaps = extent.gap_notice(source, scope)
    nothing = " ".join(["no autograd node was recorded", *(one.words for one in scope.filters())])
    near = None if nearest is None else f"the nearest graph is at step {nearest}"
    return empty(rows, nothing, near, gaps)


def _nearest_the_loss(source: Source, nodes: str, limit: int | None) -> tuple[Rows, list[str]]:
    """A node is numbered after those that it feeds, so the last ones hang together."""
    if limit is None:
        return source.sql(nodes), []
    [[count]] = source.sql(f"SELECT count(*) FROM ({nodes})").rows
    if count <= limit:
        return source.sql(nodes), []
    rows = source.sql(f"FROM (FROM ({nodes}) ORDER BY id DESC LIMIT {limit}) ORDER BY id")
    shown = f"Showing the {limit} of {count:,} nodes that are nearest the loss."
    return rows, [f"{shown} `nandbg query` prints all."]


def views(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        rows = source.sql(lookups.views_sql(sentence))
        if not rows.rows:
            names = listed([name for [name] in source.sql("SHOW TABLES").rows], "and")
            raise NandbgError(f"there is no view `{tokens(sentence)[0]}`. The views are {names}.")
    if tokens(sentence):
        return Answer(rows)
    wrapped = [
        [view, textwrap.fill(", ".join(columns), _COLUMNS_WIDTH)] for view, columns in rows.rows
    ]
    return Answer(rows, as_table(Rows(rows.columns, wrapped)))


def sql(context: Context, statement: str) -> Answer:
    with context.open() as source:
        rows = sql_with_conclusions(source, statement)
    if rows.columns == ["explain_key", "explain_value"]:  # a plan is a drawing, not a table
        return Answer(rows, "\n".join(str(plan).rstrip() for _, plan in rows.rows))
    return _found(context, rows, as_table, None)


def _ops_text(context: Context, rows: Rows, named: list[str] | None = None) -> str:
    with context.open() as source:
        rows = _placed(source, rows)
    if len(rows.rows) == 1:
        return op_card(rows.dicts()[0])
    return tables.ops_table(rows, named or [])


def _placed(source: Source, rows: Rows) -> Rows:
    """With each one's library line, which is shown but is not among a sentence's fields."""
    return Rows.of(" ".join([*rows.columns, "library"]), with_libraries(source, rows.dicts()))


def _found(
    context: Context,
    rows: Rows,
    table: Callable[[Rows], str],
    gaps: str | None,
    *,
    capped: bool = True,
) -> Answer:
    notices = incomplete(gaps)
    limit = context.row_limit
    if capped and limit is not None and len(rows.rows) > limit:
        notices.append(f"Showing {limit} of {len(rows.rows):,} rows. `nandbg query` prints all.")
        rows = Rows(rows.columns, rows.rows[:limit])
    text = table(rows) if context.format == "table" else None
    return Answer(rows, text, notices=notices, is_a_table=True)
