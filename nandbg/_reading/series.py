"""Figures over a run's steps, pooled into as many points as a picture can show."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from nandbg._base import drift
from nandbg._base.errors import NandbgError
from nandbg._format.evidence import TROUBLES
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source, id_list

_PROCESS = f"""
    SELECT process FROM processes p WHERE coalesce(rank = ?::BIGINT, true)
    ORDER BY (SELECT min(time) FROM incidents i WHERE i.process = p.process) NULLS LAST,
        process IN (SELECT id // {PROCESS_SPAN} FROM raw.parameters) DESC, process LIMIT 1"""
_STEPS = """
    SELECT min(step), max(step), (SELECT min(step) FROM incidents WHERE process = {process})
    FROM (SELECT step FROM raw.steps WHERE id BETWEEN {first} AND {last}
          UNION ALL SELECT unnest([min(step), max(step)]) FROM raw.ops
          WHERE id BETWEEN {first} AND {last})"""
_POOLED = """
    SELECT {key}, max(step), min({low}) FILTER (isfinite({low})),
        max({high}) FILTER (isfinite({high})), min(step) FILTER ({is_bad})
    FROM {rows} WHERE step BETWEEN {span.first} AND {span.last} AND ({where})
    GROUP BY 1, {pools} ORDER BY 1, 2"""


class Point(NamedTuple):
    """A figure's range over one step, or over several that are pooled."""

    step: int  # the last of those that it pools
    low: float | None  # of the finite values
    high: float | None
    bad_step: int | None  # the first with NaN or Inf


@dataclass(frozen=True)
class Series:
    """The points of one figure, under the title that a picture gives it."""

    title: str
    points: list[Point]

    @property
    def first_bad_step(self) -> int | None:
        return next((p.bad_step for p in self.points if p.bad_step is not None), None)

    @property
    def values(self) -> list[float]:
        return [value for p in self.points for value in (p.low, p.high) if value is not None]


class Span(NamedTuple):
    """The steps of one process that a picture covers, with both ends included."""

    process: int
    first: int
    last: int


def process_of(source: Source, rank: int | None = None) -> int:
    """The process that was harmed first, or else the first that trains."""
    if not (found := source.sql(_PROCESS, [rank]).rows):
        raise NandbgError(f"there is no rank {rank}." if rank is not None else "the run is empty.")
    return int(found[0][0])


def span_of(
    source: Source, first: float = -math.inf, last: float = math.inf, rank: int | None = None
) -> Span:
    """The steps of `process_of`. With no bounds given, they end soon after its first harm."""
    process = process_of(source, rank)
    ids = process * PROCESS_SPAN
    steps = _STEPS.format(process=process, first=ids, last=ids + PROCESS_SPAN - 1)
    [[start, end, harm]] = source.sql(steps).rows
    start, end = start or 0, end or 0
    if harm is not None and math.isinf(first) and math.isinf(last):
        # Enough to show that it stayed bad, without squeezing what led up to it.
        last = harm + max(2, (harm - start) // 20)
    if first > end or last < start:
        raise NandbgError(f"the run has none of those steps. It has steps {start} to {end}.")
    return Span(process, int(max(first, start)), int(min(last, end)))


def of_steps(source: Source, span: Span, column: str, points: int) -> dict[str, Series]:
    """One for each optimizer, by its name."""
    where = f"process = {span.process} AND {column} IS NOT NULL"
    key = "coalesce(optimizer_name, '')"
    pooled = _pooled(source, span, points, rows="steps", key=key, where=where, figure=column)
    title = column.replace("_", " ")
    return {
        name: Series(f"{title} of {name}" if name and len(pooled) > 1 else title, its_points)
        for name, its_points in pooled.items()
    }


def onsets(source: Source, span: Span) -> dict[int, str]:
    """The troubles without NaN that began in these steps: their codes, by the step."""
    found: dict[int, list[str]] = {}
    statement = f"SELECT step, code FROM raw.warnings WHERE id // {PROCESS_SPAN} = {span.process}"
    for step, code in source.sql(f"{statement} ORDER BY step, id").rows:
        if code in TROUBLES and span.first <= step <= span.last:
            found.setdefault(step, []).append(code)
    return {step: " and ".join(codes) for step, codes in found.items()}


def of_sites(
    source: Source, span: Span, sites: set[int], *points: int
) -> dict[tuple[int, int], list[Point]]:
    """The range of each output of these sites, by site and output.

    Given several numbers of points, it keeps enough for `thinned` to make any one of them.
    """
    rows = """(
        SELECT site_id, output, step, min, max, has_nan OR has_inf AS is_bad FROM raw.ops
        UNION ALL SELECT site_id, output, last_step, min, max, non_finite > 0 FROM raw.summaries)"""
    where = f"site_id IN ({id_list(sites)})"
    statement = _POOLED.format(
        key="[site_id, output]",
        low="min",
        high="max",
        is_bad="is_bad",
        rows=rows,
        where=where,
        span=span,
        pools=_pools(span, *points),
    )
    return _grouped([[tuple(key), *rest] for key, *rest in source.sql(statement).rows])


def of_parameters(
    source: Source, span: Span, column: str, points: int, where: str = "true"
) -> dict[str, list[Point]]:
    """One column of `gradients` for each parameter, by its name and in the model's order."""
    chosen = (
        f"SELECT id FROM raw.parameters WHERE id // {PROCESS_SPAN} = {span.process} AND {where}"
    )
    rows, where = "raw.gradients", f"{column} IS NOT NULL AND parameter_id IN ({chosen})"
    pooled = _pooled(
        source, span, points, rows=rows, key="parameter_id", where=where, figure=column
    )
    names = source.sql(
        f"SELECT id, model, name FROM raw.parameters WHERE id IN ({id_list(set(pooled))})"
    ).rows
    is_ambiguous = len({model for _, model, _ in names}) > 1
    named: dict[str, list[Point]] = {}
    for id, model, name in sorted(names, key=lambda row: row[0]):
        in_full = model and (is_ambiguous or name[:1].isdigit() or "." not in name)
        named.setdefault(f"{model}.{name}" if in_full else name, []).extend(pooled[id])
    return named


def by_layer(parameters: dict[str, list[Point]], span: Span, points: int) -> dict[str, list[Point]]:
    layers: dict[str, list[list[Point]]] = {}
    for name, its_points in parameters.items():
        layers.setdefault(name.rpartition(".")[0] or name, []).append(its_points)
    return {layer: combined(parts, span, points) for layer, parts in layers.items()}


def combined(norms: list[list[Point]], span: Span, points: int) -> list[Point]:
    """The norm of them all. Where a point pools steps, it is the norm of their extremes."""
    width, together = _width(span, points), []
    everything = sorted((point for part in norms for point in part), key=lambda point: point.step)
    for _, group in groupby(everything, lambda point: (point.step - span.first) // width):
        steps, lows, highs, bad_steps = zip(*group, strict=True)
        low, high = (None if None in some else math.hypot(*some) for some in (lows, highs))
        bad_step = min((step for step in bad_steps if step is not None), default=None)
        together.append(Point(max(steps), low, high, bad_step))
    return together


def thinned(finer: list[Point], span: Span, points: int) -> list[Point]:
    """The same figure in fewer points, as if it had been read so."""
    width, pooled = _width(span, points), []
    for _, group in groupby(finer, lambda point: (point.step - span.first) // width):
        steps, lows, highs, bad_steps = (
            [one for one in some if one is not None] for some in zip(*group, strict=True)
        )
        low, high = min(lows, default=None), max(highs, default=None)
        pooled.append(Point(max(steps), low, high, min(bad_steps, default=None)))
    return pooled


def departure(points: list[Point]) -> drift.Departure | None:
    """Points that pool no finite value are left out."""
    return drift.departure(
        [
            drift.Range(p.step, p.low, p.high)
            for p in points
            if not (p.low is None or p.high is None)
        ]
    )


def _width(span: Span, points: int) -> int:
    return (span.last - span.first) // points + 1


def _pools(span: Span, *points: int) -> str:
    return ", ".join(f"(step::HUGEINT - {span.first}) // {_width(span, one)}" for one in points)


def _pooled(
    source: Source, span: Span, points: int, figure: str, **parts: str
) -> dict[Any, list[Point]]:
    parts |= {"low": figure, "high": figure, "is_bad": f"NOT isfinite({figure})"}
    return _grouped(source.sql(_POOLED.format(span=span, pools=_pools(span, points), **parts)).rows)


def _grouped(rows: list[list[Any]]) -> dict[Any, list[Point]]:
    return {
        key: [Point(*row[1:]) for row in group] for key, group in groupby(rows, lambda row: row[0])
    }
