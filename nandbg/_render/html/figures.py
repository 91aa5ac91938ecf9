"""The report's pictures, as SVG."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle, groupby, pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from nandbg._base.places import innermost_line
from nandbg._base.text import number, plural, printable
from nandbg._format.sql import Row
from nandbg._reading.series import Point, Series, Span

BAD = "#d1242f"
_LINE, _GREY = "#0969da", "#57606a"
_PHASES = {"input": "#fff8c5", "forward": "#ddf4ff", "backward": "#fbefff", "optimizer": "#dafbe1"}
_PER_ROW, _MOST_BOXES = 4, 12  # what fits across the page, and three rows of that
_MOST_LAYERS = 120  # about two screens of heat map
_FEW_POINTS = 9  # fewer hardly make a line, so each gets a dot
_WIDE = 30  # times: on a linear axis, the smaller values would lie flat on the bottom
_SPIKY = 100  # times the median: the same, for values of both signs
_HUGE = 1e150  # an axis cannot span more
STYLE: dict[str, object] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names from a trace are text
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def curve(series: Series, marks: dict[str, int], width: float = 9.0) -> str:
    figure = Figure(figsize=(width, 2.6))
    axes, steps = figure.subplots(), [point.step for point in series.points]
    lows, highs = (
        np.array([getattr(point, end) for point in series.points], float).clip(-_HUGE, _HUGE)
        for end in ("low", "high")
    )
    sizes = [min(abs(value), _HUGE) for value in series.values if abs(value) > 1 / _HUGE]
    is_wide = bool(sizes) and max(sizes) > _WIDE * min(sizes)
    if is_wide and min(series.values) >= 0:
        axes.set_yscale("log")
        axes.set_ylim(min(sizes) / 3, max(sizes) * 3)
    elif is_wide and max(sizes) > _SPIKY * float(np.median(sizes)):
        axes.set_yscale("symlog", linthresh=float(np.median(sizes)), linscale=1.5)
    axes.fill_between(steps, lows, highs, color=_LINE, alpha=0.15, linewidth=0)
    marker = "." if len(steps) < _FEW_POINTS else ""
    axes.plot(steps, lows, steps, highs, color=_LINE, linewidth=1.2, marker=marker)
    if bad := [point.bad_step for point in series.points if point.bad_step is not None]:
        along_the_top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(bad, [1] * len(bad), "x", color=BAD, label="NaN or Inf", **along_the_top)
    for (label, step), style in zip(marks.items(), cycle(("--", ":", "-.")), strict=False):
        axes.axvline(step, color=_GREY, linestyle=style, linewidth=1, label=f"{label}, step {step}")
    if bad or marks:
        figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value, 3)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    _steps_along(axes)
    return _svg(figure)


def heat_map(layers: dict[str, list[Point]], span: Span) -> str:
    names = list(layers)[:: math.ceil(len(layers) / _MOST_LAYERS)]
    steps = sorted({point.step for name in names for point in layers[name]})
    norms = np.full((len(names), len(steps)), np.nan)
    is_bad = np.zeros(norms.shape, bool)
    for row, name in enumerate(names):
        own = layers[name]
        # A point covers the steps before it, which another optimizer may have taken.
        nearest = np.searchsorted([point.step for point in own], steps).clip(max=len(own) - 1)
        norms[row] = np.array([point.high for point in own], float)[nearest]
        is_bad[row] = np.array([point.bad_step is not None for point in own])[nearest]
    positive = norms[norms > 1 / _HUGE].clip(max=_HUGE)
    high = float(positive.max(initial=1e-30))
    low = min(max(float(positive.min(initial=high)), high / 1e12), high / 10)
    figure = Figure(figsize=(9, 1.1 + 0.2 * len(names)))
    axes = figure.subplots()
    edges = (np.array([span.first - 1, *steps]) + 0.5, np.arange(len(names) + 1) - 0.5)
    colours = matplotlib.colormaps["viridis"].with_extremes(bad=BAD)
    values = np.ma.masked_where(is_bad, np.nan_to_num(norms).clip(low, high))
    mesh = axes.pcolormesh(*edges, values, norm=LogNorm(low, high), cmap=colours, rasterized=True)
    for row in np.flatnonzero(is_bad.any(1)).tolist():  # one step of many is too thin to see
        axes.plot(steps[is_bad[row].argmax()], row, "s", color=BAD, markersize=6, clip_on=False)
    bar = figure.colorbar(mesh, format=FuncFormatter(lambda value, _: number(value, 2)), pad=0.01)
    bar.minorticks_off()
    axes.set_yticks(range(len(names)), [_short(name, 44) for name in names])
    axes.invert_yaxis()
    _steps_along(axes)
    return _svg(figure)


def path_graph(path: Sequence[Row], harm: str) -> str:
    """A box for each line that the value passed, snaking down the page."""
    boxes = [_box(list(hops)) for _, hops in groupby(path, _stage)]
    if len(boxes) >= _MOST_BOXES:
        left_out = len(boxes) - _MOST_BOXES + 2
        boxes[_MOST_BOXES // 2 : _MOST_BOXES // 2 + left_out] = [
            (f"{left_out} more lines", "white", False)
        ]
    boxes.append((f"harm\n{_short(harm, 60, wrap=30)}", "#ffebe9", False))
    rows = math.ceil(len(boxes) / _PER_ROW)
    figure = Figure(figsize=(9, 1.05 * rows))
    axes = figure.subplots()
    axes.set(xlim=(-0.5, _PER_ROW - 0.5), ylim=(rows - 0.5, -0.5))
    axes.axis("off")
    drawn = []
    for index, (text, colour, is_inferred) in enumerate(boxes):
        row, column = divmod(index, _PER_ROW)
        at = (_PER_ROW - 1 - column if row % 2 else column, row)
        edge = BAD if index in (0, len(boxes) - 1) else _GREY
        frame = {"boxstyle": "round,pad=0.5", "facecolor": colour, "edgecolor": edge}
        label = axes.text(*at, text, ha="center", va="center", fontsize=8, bbox=frame)
        drawn.append((at, label.get_bbox_patch(), is_inferred))
    for (start, first, _), (end, second, is_inferred) in pairwise(drawn):
        arrow = {"arrowstyle": "-|>", "color": _GREY, "linestyle": "--" if is_inferred else "-"}
        axes.annotate("", end, start, arrowprops={**arrow, "patchA": first, "patchB": second})
    return _svg(figure)


def _stage(hop: Row) -> tuple[object, ...]:
    return *(hop[name] for name in ("process", "step", "phase", "inferred")), innermost_line(hop)


def _box(hops: list[Row]) -> tuple[str, str, bool]:
    first = hops[0]
    what = first["via"] if first["phase"] == "optimizer" else first["node"]
    more = f" +{plural(len(hops) - 1, 'op')}" if len(hops) > 1 else ""
    rank = f", rank {first['rank']}" if first["rank"] else ""
    lines = [
        _short(str(what or first["op"]), 22) + more,
        _short(str(innermost_line(first)), 28),
        f"{first['phase']}, step {first['step']}{rank}",
    ]
    return "\n".join(lines), _PHASES.get(first["phase"], "white"), first["inferred"]


def _short(text: str, width: int, wrap: int = 0) -> str:
    text = printable(text).replace("\n", " ")
    if wrap:
        return "\n".join(textwrap.wrap(text, wrap, max_lines=width // wrap, placeholder="…"))
    return text if len(text) <= width else f"…{text[1 - width :]}"


def _steps_along(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(text, format="svg", dpi=150)
    svg = text.getvalue()
    return re.sub(r"(?s)<metadata>.*?</metadata>", "", svg[svg.index("<svg") :])
