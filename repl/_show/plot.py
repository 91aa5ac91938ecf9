"""A series as a picture in text."""

import math
import sys
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

from nandbg._base.text import number, paragraph
from nandbg._reading.series import Point, Series

COLUMNS = 66  # with the labels, it fits 80
_ROWS = 12  # with the title and the axis, it fits 24
_OUTLIER = 100  # times the median: on a linear scale, the other values would share one row
_LEAST_DECADES = 2  # of a sparkline's height, so that noise looks flat
_HIGH, _LOW, _BAD, _ONSET = "*", ".", "x", "^"
_BARS = "▁▂▃▄▅▆▇█"


class _Scale(NamedTuple):
    """Turns a value into its height in the picture, and back."""

    name: str
    height_of: Callable[[float], float]
    value_at: Callable[[float], float]


def picture(series: Series, first: int, onsets: Mapping[int, str]) -> str:
    points, values = series.points, series.values
    scale = _scale_for(values)
    is_log = scale.name == "log"
    placed = [scale.height_of(value) for value in values if value or not is_log] or [0.0]
    bottom, height = min(placed), max(placed) - min(placed)
    rows = _ROWS if height else 1
    grid = [[" "] * COLUMNS for _ in range(rows + 2)]  # with a row for NaN, and one for log(0)
    last = points[-1].step

    def column_of(step: int) -> int:
        return min(round((step - first) / (last - first or 1) * (COLUMNS - 1)), COLUMNS - 1)

    for point in points:
        column = column_of(point.step)
        for value, mark in ((point.low, _LOW), (point.high, _HIGH)):
            if value == 0 and is_log:
                grid[-1][column] = mark
            elif value is not None:
                row = round((scale.height_of(value) - bottom) / (height or 1) * (rows - 1))
                grid[rows - row][column] = mark
        if point.bad_step is not None:
            grid[0][column] = _BAD
    labels = ["NaN/Inf", *[""] * rows, "0"]
    for row in {0, (rows - 1) // 3, 2 * (rows - 1) // 3, rows - 1}:
        labels[rows - row] = number(scale.value_at(bottom + height * row / (rows - 1 or 1)), 3)
    lines = [
        f"{label:>10} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)
    ]
    shown = [line for row, line in enumerate(lines) if 0 < row <= rows or set(grid[row]) != {" "}]
    axis = f"{'step':>10}  {first:<{COLUMNS // 2}}{last if last != first else '':>{COLUMNS // 2}}"
    title = paragraph(f"{series.title} ({scale.name} scale)")
    marked = set(map(column_of, onsets))
    rule = "".join(_ONSET if column in marked else "-" for column in range(COLUMNS))
    begun = [f"{'':>12}{_ONSET} {codes}, from step {step}" for step, codes in onsets.items()]
    return "\n".join([title, *shown, f"{'':>10} +{rule}", axis.rstrip(), *_legend(series), *begun])


def _legend(series: Series) -> list[str]:
    parts = []
    if any(point.low != point.high for point in series.points):
        parts.append(f"{_HIGH} largest  {_LOW} smallest")
    if series.first_bad_step is not None:
        parts.append(f"{_BAD} NaN or Inf, first at step {series.first_bad_step}")
    return [f"{'':>12}{'  '.join(parts)}"] if parts else []


def _scale_for(values: list[float]) -> _Scale:
    if values and min(values) >= 0 and max(values) > 0:
        return _Scale("log", math.log10, _power_of_ten)
    sizes = [abs(value) for value in values if value]
    if not sizes or max(sizes) < _OUTLIER * (unit := median(sizes)):
        return _Scale("linear", float, float)
    return _Scale(
        "signed log",
        lambda value: math.copysign(math.log10(abs(value) + unit) - math.log10(unit), value),
        lambda y: math.copysign(_power_of_ten(abs(y) + math.log10(unit)) - unit, y),
    )


def _power_of_ten(exponent: float) -> float:
    return 10 ** min(exponent, sys.float_info.max_10_exp)  # a larger one raises OverflowError


def sparkline(points: list[Point]) -> str:
    """One character for each point, on a log scale."""
    logs = [math.log10(point.high) for point in points if point.high] or [0.0]
    bottom, height = min(logs), max(max(logs) - min(logs), _LEAST_DECADES)

    def bar(point: Point) -> str:
        if point.bad_step is not None:
            return _BAD
        if not point.high:
            return "0"
        return _BARS[round((math.log10(point.high) - bottom) / height * (len(_BARS) - 1))]

    return "".join(map(bar, points))
