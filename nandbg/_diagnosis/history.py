"""A record beside what its site produced at earlier steps."""

from collections.abc import Sequence
from typing import NamedTuple

from nandbg._diagnosis.evidence import Row
from nandbg._sql import Source, id_list

MIN_STEPS = 3
_BUCKETS, _RECENT = 400, 32  # older steps are pooled, keeping their extremes

_RECORDS = """
    SELECT o.id, o.step, o.site_id, o.output, o.layout_id, o.min, o.max, s.phase, s.op,
        [input0_id, input1_id, input2_id, input3_id] AS inputs
    FROM raw.ops o JOIN raw.sites s ON s.id = o.site_id
    WHERE o.id IN ({ids}) AND o.min IS NOT NULL"""
# One site can serve several tensors, such as each parameter in turn. Their shapes tell them apart.
_EARLIER = """
    SELECT max(step), min(min), max(max),
        min(min) FILTER (layout_id = {layout_id}), max(max) FILTER (layout_id = {layout_id})
    FROM raw.ops
    WHERE site_id = {site_id} AND output = {output} AND id < {id} AND step < {step}
        AND min IS NOT NULL
    GROUP BY step > {step} - {recent},
        step // CASE WHEN step > {step} - {recent} THEN 1 ELSE {width} END
    ORDER BY 1"""


class Range(NamedTuple):
    step: int
    min: float
    max: float


class History(NamedTuple):
    record: Row
    ranges: list[Range]  # ending with the record's own


def histories(source: Source, ids: Sequence[int | None], skipped_sites: set[int]) -> list[History]:
    """Of those records whose site has a past, in the order given."""
    wanted = [one for one in ids if one][:4]
    records = source.sql(_RECORDS.format(ids=id_list(wanted))).dicts() if wanted else []
    records.sort(key=lambda record: wanted.index(record["id"]))
    found = [_history(source, r) for r in records if r["site_id"] not in skipped_sites]
    return [history for history in found if len(history.ranges) > MIN_STEPS]


def _history(source: Source, record: Row) -> History:
    width = max(record["step"] // _BUCKETS, 1)
    rows = source.sql(_EARLIER.format(**record, recent=_RECENT, width=width)).rows
    ranges = [Range(step, low, high) for step, _, _, low, high in rows if low is not None]
    if len(ranges) < len(rows) / 2 and record["phase"] != "optimizer":  # its shape varies
        ranges = [Range(*row[:3]) for row in rows]
    return History(record, [*ranges, Range(record["step"], record["min"], record["max"])])
