"""Sudden or drifting: the finite quantity behind a birth that left its usual range, and when.

The walk starts at the origin's operands, and goes back for as long as an input is also far from
what its site usually produces.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from nandbg._diagnosis import evidence
from nandbg._diagnosis.evidence import Cause, Row
from nandbg._output import location
from nandbg._sql import Source, id_list

_MAX_HOPS = 16
_BUCKETS, _RECENT = 400, 8  # older steps are pooled, keeping their extremes
_MIN_HISTORY, _SHOWN = 3, 7
_NOTABLE = 0.25  # decades
_AT_ZERO, _ACROSS_ZERO = 20.0, 3.0  # how far those count as, in decades
_NEARLY_ZERO = 5.0  # decades down: an exact zero after this was on its way

_RECORDS = """
    SELECT id, step, site_id, output, min, max, [input0_id, input1_id, input2_id, input3_id] AS inputs
    FROM raw.ops WHERE id IN ({ids}) AND min IS NOT NULL"""
_HISTORY = """
    SELECT site_id, output, max(step), min(min), max(max) FROM raw.ops
    WHERE site_id IN ({sites}) AND id < {before} AND min IS NOT NULL
    GROUP BY site_id, output, CASE WHEN step > {recent} THEN -1 - step ELSE step // {width} END
    ORDER BY 3"""


class _Point(NamedTuple):
    step: int
    value: float


@dataclass(frozen=True)
class _Excursion:
    record: Row
    extreme: str  # "largest" or "smallest"
    points: list[_Point]  # ending with the value that the origin met
    scale: Callable[[float], float]  # grows as things get worse
    decades: float
    of_exp: bool = False  # the points are the input of the exp at this record's site

    @property
    def usual(self) -> list[float]:
        return _early([point.value for point in self.points[:-1]])


def trend_behind(source: Source, origin: Cause) -> Row | None:
    if origin.birth["provenance"] != "computed":
        return None
    found, visited = None, {origin.birth["site_id"]}
    inputs = origin.birth["input_ids"]
    for _ in range(_MAX_HOPS):
        histories = _histories(source, inputs, visited)
        if found is None and origin.site.get("op") in ("exp", "exp_") and histories:
            return _described(source, _of_exponent(*histories[0], origin))
        sites = evidence.sites(source, {record["site_id"] for record, _ in histories})
        needed = _NOTABLE if found is None else max(2 * _NOTABLE, found.decades / 4)
        candidates = [
            excursion
            for record, history in histories
            # Weights move because of the loss, so going on would go round in a circle.
            if sites[record["site_id"]]["phase"] != "optimizer" or found is None
            for excursion in _excursions(record, history)
            if excursion.decades >= needed
        ]
        if not candidates:
            break
        found = max(reversed(candidates), key=lambda excursion: excursion.decades)
        if sites[found.record["site_id"]]["op"] in ("exp", "exp_"):
            return _described(source, replace(found, of_exp=True))
        visited.add(found.record["site_id"])
        inputs = found.record["inputs"]
    return _described(source, found) if found else None


def _histories(
    source: Source, ids: Sequence[int | None], visited: set[int]
) -> list[tuple[Row, list[tuple[int, float, float]]]]:
    """Each record, with the step, min and max of its site at earlier steps."""
    order = [one for one in ids if one]
    records = source.sql(_RECORDS.format(ids=id_list(order))).dicts() if order else []
    records = sorted(
        (r for r in records if r["site_id"] not in visited), key=lambda r: order.index(r["id"])
    )
    if not records:
        return []
    last = max(record["step"] for record in records)
    query = _HISTORY.format(
        sites=id_list({record["site_id"] for record in records}),
        before=max(record["id"] for record in records),
        recent=last - _RECENT,
        width=max(last // _BUCKETS, 1),
    )
    rows = source.sql(query).rows
    histories = [
        (
            r,
            [
                (s, low, high)
                for *key, s, low, high in rows
                if key == [r["site_id"], r["output"]] and s < r["step"]
            ],
        )
        for r in records
    ]
    return [(record, history) for record, history in histories if len(history) >= _MIN_HISTORY]


def _early(values: list[float]) -> list[float]:
    return values[: max(len(values) // 10, _MIN_HISTORY)]


def _decades(value: float) -> float:
    return math.log10(max(value, 1e-320))


def _excursions(record: Row, history: list[tuple[int, float, float]]) -> list[_Excursion]:
    history = [*history, (record["step"], record["min"], record["max"])]
    sizes = [_Point(step, max(-low, high)) for step, low, high in history]
    lows = [_Point(step, low) for step, low, _ in history]
    found = []
    usual_size, size = max(_early([point.value for point in sizes[:-1]])), sizes[-1].value
    if usual_size > 0 and size > 0:
        found.append(_Excursion(record, "largest", sizes, _decades, _decades(size / usual_size)))
    usual_low, low = min(_early([point.value for point in lows[:-1]])), lows[-1].value
    if usual_low > 0 and low < 0:
        found.append(_Excursion(record, "smallest", lows, lambda value: -value, _ACROSS_ZERO))
    elif usual_low > 0:
        decades = _decades(usual_low / low) if low else _AT_ZERO
        found.append(_Excursion(record, "smallest", lows, lambda value: -_decades(value), decades))
    elif usual_size > 0 and size == 0:
        found.append(_Excursion(record, "largest", sizes, lambda v: -_decades(v), _AT_ZERO - 1))
    return found


def _of_exponent(record: Row, history: list[tuple[int, float, float]], origin: Cause) -> _Excursion:
    points = [
        *(_Point(step, high) for step, _, high in history),
        _Point(record["step"], record["max"]),
    ]
    return _Excursion(
        {**record, "site_id": origin.birth["site_id"], "is_input": True},
        "largest",
        points,
        float,
        0,
    )


def _is_drift(found: _Excursion) -> bool:
    """Most of the way had been covered before the step itself."""
    usual = median(map(found.scale, found.usual))
    lately = median(found.scale(point.value) for point in found.points[-4:-1])
    if found.points[-1].value == 0:
        return lately - usual >= _NEARLY_ZERO
    return lately - usual >= 0.5 * (found.scale(found.points[-1].value) - usual) > 0


def _described(source: Source, found: _Excursion) -> Row:
    site = evidence.sites(source, {found.record["site_id"]})[found.record["site_id"]]
    is_drift, points = _is_drift(found), found.points
    worst_usual = max(map(found.scale, found.usual))
    inside = [i for i, point in enumerate(points[:-1]) if found.scale(point.value) <= worst_usual]
    left_at = points[inside[-1] + 1 if is_drift else -1].step
    if is_drift:
        last = len(points) - 1
        points = [points[i] for i in sorted({n * last // (_SHOWN - 1) for n in range(_SHOWN)})]
    shown = (lambda v: math.log(v) if v > 0 else -math.inf) if found.of_exp else float
    is_input = found.of_exp or bool(found.record.get("is_input"))
    return {
        "kind": "drift" if is_drift else "sudden",
        "quantity": _quantity(site, found.extreme, is_input),
        "file": site["file"],
        "line": site["line"],
        "left_range_at": left_at,
        "history": [{"step": step, "value": shown(value)} for step, value in points[-_SHOWN:]],
    }


def _quantity(site: Row, extreme: str, is_input: bool) -> str:
    place = location(site["file"], site["line"])
    extreme = extreme if is_input or extreme == "smallest" else "largest absolute"
    if site["phase"] == "input":
        return f"the {extreme} value of the input at {place}"
    if not is_input:
        inside = site["node"] or site["via"]
        return f"the {extreme} output of {site['op']}{f' in {inside}' if inside else ''} at {place}"
    call = (site["source"] or "")[site["first_column"] : site["end_column"]]
    if name := re.fullmatch(r"(?:torch\.exp\((.+)\)|\((.+)\)\.exp\(\)|([\w.]+)\.exp\(\))", call):
        return (
            f"the {extreme} value of `{next(filter(None, name.groups()))}` (exp's input at {place})"
        )
    return f"the {extreme} input of exp at {place}"
