"""The range of the values that each site produced, in one step or over the run."""

from typing import NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source, id_list
from nandbg._reading.evidence import LibraryFrame
from nandbg._reading.library import LIBRARY

# `empty` and its kin return whatever the memory held.
_IN_A_STEP = """
    SELECT site, output, min(id), first(phase), first(op), first(node), first(file), first(line),
        min(min), max(max), bool_or(has_nan OR has_inf), bool_or(born_nan), bool_or(born_inf),
        list(DISTINCT shape ORDER BY shape)
    FROM ops WHERE step = {step} AND id BETWEEN {first} AND {last} AND op NOT LIKE '%empty%'
    GROUP BY site, output ORDER BY 3"""
_STEP_BEFORE = """
    SELECT coalesce(max(step) FILTER (site_id = (
        SELECT first(site_id) FROM raw.steps WHERE step = {step} AND id // {span} = {process}
    )), max(step)) FROM raw.steps WHERE step < {step} AND id // {span} = {process}"""
_UNTIL_HARM = f"""
    SELECT s.site, s.phase, s.op, s.node, s.file, s.line, trim(s.source), l.dtype, e.low, e.high,
        e.example, s.model, s.module, {LIBRARY}
    FROM (SELECT site_id, min(min) AS low, max(max) AS high, max(id) AS example,
              max(layout_id) AS layout_id
          FROM (SELECT site_id, id, layout_id, step, min, max FROM raw.ops UNION ALL
                SELECT site_id, NULL, NULL, last_step, min, max FROM raw.summaries)
          WHERE step <= coalesce((SELECT min(step) FROM incidents), step) GROUP BY 1) e
    JOIN sites s ON s.site = e.site_id JOIN raw.layouts l ON l.id = e.layout_id
    WHERE NOT (s.phase = 'optimizer' AND s.op LIKE '%add_' AND l.shape = []) -- its step counter
    ORDER BY 1"""
_OPERAND_SITES = """
    SELECT o.id, p.site_id FROM (FROM raw.ops WHERE id IN ({ids})) o
    JOIN (SELECT unnest(?::BIGINT[]) AS id, unnest(?::INTEGER[]) AS position) w ON w.id = o.id
    JOIN raw.ops p ON p.id = [o.input0_id, o.input1_id, o.input2_id, o.input3_id][w.position + 1]
    ORDER BY p.id, o.id"""
_BAD_SUMMARY = """
    FROM raw.summaries
    WHERE non_finite > 0 AND last_step >= ?::DOUBLE AND first_step <= ?::DOUBLE LIMIT 1"""


class StepRange(NamedTuple):
    """What one output of a site held in one step, over all the times that it ran."""

    site: int
    output: int
    id: int  # of the first time
    phase: str
    op: str
    node: str | None
    file: str | None
    line: int | None
    min: float | None
    max: float | None
    is_bad: bool
    born_nan: bool
    born_inf: bool
    shapes: list[list[int]]


class RunRange(NamedTuple):
    """The extremes of a site's finite values, up to the step of the first harm."""

    site: int
    phase: str
    op: str
    node: str | None
    file: str | None
    line: int | None
    source: str | None
    dtype: str
    min: float | None
    max: float | None
    example: int  # the id of its latest output
    model: str | None
    module: str | None
    library: LibraryFrame | None


def ranges_in_step(source: Source, process: int, step: int) -> list[StepRange]:
    """In the order in which they first ran."""
    first = process * PROCESS_SPAN
    statement = _IN_A_STEP.format(step=step, first=first, last=first + PROCESS_SPAN - 1)
    return [StepRange(*row) for row in source.sql(statement).rows]


def step_before(source: Source, process: int, step: int) -> int:
    """The last that ran the same optimizer, since the one just before may have run other code."""
    [[found]] = source.sql(_STEP_BEFORE.format(step=step, process=process, span=PROCESS_SPAN)).rows
    return step - 1 if found is None else int(found)


def ranges_until_harm(source: Source) -> list[RunRange]:
    return [RunRange(*row) for row in source.sql(_UNTIL_HARM).rows]


def operand_sites(source: Source, positions: dict[int, int]) -> dict[int, int]:
    """Given a position for each op's id, the site that made the operand at that position."""
    statement = _OPERAND_SITES.format(ids=id_list(set(positions)))
    return dict(source.sql(statement, [list(positions), list(positions.values())]).rows)


def summaries_are_finite(source: Source, first: float, last: float) -> bool:
    """Whether every op in those steps that is left only as a summary was finite."""
    return not source.sql(_BAD_SUMMARY, [str(first), str(last)]).rows
