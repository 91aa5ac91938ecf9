"""Single records, and what their sites gave at earlier steps, for the walk to a cause."""

from collections.abc import Iterable
from typing import NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source, id_list

_LEAST_STEPS = 2  # one says nothing of how much a site varies
_RECORDS = """
    SELECT o.id, step, site_id, output, min, max, l.dtype, l.shape,
        list_filter([input0_id, input1_id, input2_id, input3_id], lambda id: id IS NOT NULL)
    FROM raw.ops o LEFT JOIN raw.layouts l ON l.id = o.layout_id WHERE o.id IN ({ids})"""
_MORE_INPUTS = "SELECT target_id FROM raw.more_inputs WHERE owner_id = {id} ORDER BY position"
_PASTS = """
    WITH by_step AS (
        SELECT site_id, output, step, min(min) AS low, max(greatest(-min, max)) AS size,
            step - min(step) OVER site
                <= greatest(2, ({step} - min(step) OVER site) // 10) AS is_early
        FROM (SELECT site_id, output, step, min, max FROM raw.ops
              UNION ALL SELECT site_id, output, last_step, min, max FROM raw.summaries)
        WHERE site_id IN ({ids}) AND step < {step} AND min IS NOT NULL
        GROUP BY site_id, output, step WINDOW site AS (PARTITION BY site_id, output))
    SELECT site_id, output, quantile_disc(size, 0.5) FILTER (is_early), quantile_disc(size, 0.5),
        max(size), min(size), min(low)
    FROM by_step GROUP BY site_id, output HAVING count(*) >= {least}"""
_FIRST_HOLDING = """
    SELECT min(id) FROM raw.ops WHERE id BETWEEN {first} AND {last} AND ?::DOUBLE IN (min, max)"""
_READERS = """
    SELECT o.id, s.op, [input0_id, input1_id, input2_id, input3_id]
    FROM raw.ops o JOIN raw.sites s ON s.id = o.site_id
    WHERE o.id BETWEEN {id} AND {id} + {span} AND s.phase = 'forward' ORDER BY o.id"""
_NEAR, _HOPS = 200, 4  # the records, and the ops in a row, in which one idiom is written


class Stored(NamedTuple):
    """One output of one op."""

    id: int
    step: int
    site_id: int
    output: int
    min: float | None
    max: float | None
    dtype: str | None
    shape: list[int] | None
    inputs: list[int]

    @property
    def extreme(self) -> float | None:
        return None if self.min is None or self.max is None else max(self.max, self.min, key=abs)


class Past(NamedTuple):
    """A site's largest magnitude at each earlier step, in a few figures, and its lowest value."""

    early: float  # usually, in the first tenth of them
    usual: float
    most: float
    least: float
    lowest: float


def records(source: Source, ids: Iterable[int]) -> dict[int, Stored]:
    rows = source.sql(_RECORDS.format(ids=id_list(set(ids)))).rows
    return {row[0]: Stored(*row) for row in rows}


def all_inputs(source: Source, record: Stored) -> list[int]:
    """With those past the first few, as of a `stack`."""
    return [*record.inputs, *(id for [id] in source.sql(_MORE_INPUTS.format(id=record.id)).rows)]


def pasts(source: Source, sites: set[int], step: int) -> dict[tuple[int, int], Past]:
    """By site and output, of those that ran before this step."""
    rows = source.sql(_PASTS.format(ids=id_list(sites), step=step, least=_LEAST_STEPS)).rows
    return {(site, output): Past(*figures) for site, output, *figures in rows}


def first_holding(source: Source, value: float, before: int) -> int | None:
    """The process's first record whose least or greatest element is just this number."""
    statement = _FIRST_HOLDING.format(first=before - before % PROCESS_SPAN, last=before)
    found: int | None = source.sql(statement, [value]).rows[0][0]
    return found


def ops_after(source: Source, id: int) -> list[str]:
    """The forward ops that read a record, or what was just made of it, in their order."""
    hops, ops = {id: 0}, []
    for own, op, inputs in source.sql(_READERS.format(id=id, span=_NEAR)).rows:
        if (nearest := min(hops.get(one, _HOPS) for one in inputs)) < _HOPS:
            hops[own] = nearest + 1
            ops.append(op)
    return ops


def ops_of(source: Source, ids: list[int | None]) -> list[str | None]:
    statement = f"SELECT id, op FROM ops WHERE id IN ({id_list(list(filter(None, ids)))})"
    return list(map(dict(source.sql(statement).rows).get, ids))
