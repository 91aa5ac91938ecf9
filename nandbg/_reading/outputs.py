"""Ops' outputs, looked up by their ids."""

import json
from typing import NamedTuple

from nandbg._format.evidence import BirthDetails
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source, id_list
from nandbg._reading.evidence import LibraryFrame
from nandbg._reading.library import LIBRARY

_BY_ID = """
    SELECT id, step, phase, op, node, node_id, module, file, line, dtype, has_nan, has_inf,
        nan_count, inf_count, min, max, {library},
        (SELECT [input0_id, input1_id, input2_id, input3_id] FROM raw.ops r
         WHERE r.id = s.id AND r.id IN ({ids})) AS inputs
    FROM ops s WHERE id IN ({ids})"""
_ID_RANGES = f"""
    SELECT min(id), max(id) FROM (SELECT id FROM ops UNION ALL SELECT id FROM nodes)
    GROUP BY id // {PROCESS_SPAN} ORDER BY 1"""


class Output(NamedTuple):
    """One output of an op, with the columns of the `ops` view that tell of its values."""

    id: int
    step: int
    phase: str | None
    op: str | None
    node: str | None
    node_id: int | None
    module: str | None
    file: str | None
    line: int | None
    dtype: str | None
    has_nan: bool
    has_inf: bool
    nan_count: int | None
    inf_count: int | None
    min: float | None
    max: float | None
    library: LibraryFrame | None
    inputs: list[int]  # the ids of the first four values that the op read


def outputs_by_id(source: Source, ids: list[int]) -> dict[int, Output]:
    """An id that is not in the trace is left out."""
    rows = source.sql(_BY_ID.format(ids=id_list(ids), library=LIBRARY)).rows if ids else []
    return {row[0]: Output._make([*row, list(filter(None, inputs))]) for *row, inputs in rows}


def birth_details(source: Source, id: int) -> BirthDetails:
    """They are empty unless the output is a birth whose evidence was kept."""
    stored = source.sql(f"SELECT details FROM raw.births WHERE id = {id}").rows
    details: BirthDetails = json.loads(stored[0][0] or "{}") if stored else {}
    return details


def id_ranges(source: Source) -> list[tuple[int, int]]:
    """For each process, the first and the last id of its ops and autograd nodes."""
    return [(first, last) for first, last in source.sql(_ID_RANGES).rows]
