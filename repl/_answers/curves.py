"""Values over the run: `history` and `plot`."""

from statistics import median

from nandbg._base.errors import NandbgError
from nandbg._base.places import innermost_line
from nandbg._base.text import number, paragraph, plural
from nandbg._diagnosis.diagnose import diagnose
from nandbg._format.sql import Row, Rows, Source, id_list
from nandbg._reading import evidence, series
from nandbg._reading.series import Point, Series, Span
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer, empty, incomplete
from nandbg.repl._context.context import Context
from nandbg.repl._context.defaults import span_in
from nandbg.repl._context.nearby import unknown_name
from nandbg.repl._language.mistakes import Mistake, listed
from nandbg.repl._language.parser import Clause, branches, tokens
from nandbg.repl._show.plot import COLUMNS, picture
from nandbg.repl._show.tables import history_table
from nandbg.repl._show.wording import site_words
from nandbg.repl._sql import conditions, lookups
from nandbg.repl._sql.filters import scope_of, where_clause

_POINTS = 400  # enough to date a change to within a quarter of a percent of the run
_TABLES = 3  # of 20 rows each, which is already more than a screen
_PICTURES = 4  # one for each optimizer
_SPIKE = 100  # times the median; batches seldom differ by so much
_NARROW = "`named OP`, `in forward` or `in backward` picks another."
_NORMS = {"gradient_norm": "grad_norm", "weight_norm": "weight_norm"}
_OF_TRAINING = (*_NORMS, "loss", "learning_rate")

_SiteOutput = tuple[int, int]  # a site, and which of its outputs


def history(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        if not (sites := _sites_in(source, sentence)):
            return _nothing_at(source, sentence)
        rows = source.sql(lookups.history_sql(sentence, f"site IN ({id_list(sites)})"))
        gaps = extent.gap_notice(source, scope_of(sentence), summaries_do=True)
        curves = series.of_sites(source, span_in(source, sentence), sites, _POINTS)
    ranges: dict[_SiteOutput, list[Row]] = {}
    for row in rows.dicts():
        ranges.setdefault((row["site"], row["output"]), []).append(row)
    chosen = sorted(ranges, key=lambda key: -_interest(curves.get(key, [])))[:_TABLES]
    tables = [
        "\n".join(filter(None, [history_table(ranges[key]), _when_it_left(curves.get(key, []))]))
        for key in ranges
        if key in chosen
    ]
    if len(ranges) > _TABLES:
        tables.append(
            paragraph(f"Of {plural(len(ranges), 'output')} there, these moved most.", _NARROW)
        )
    nothing = "nothing was recorded there in those steps"
    return Answer(rows, "\n\n".join(tables), nothing, incomplete(gaps))


def plot(context: Context, sentence: Clause) -> Answer:
    curve = next((part for part in branches(sentence) if part.data in _OF_TRAINING), None)
    remarks: list[str | None] = []
    with context.open() as source:
        span = span_in(source, sentence)
        if curve is not None:
            shown = _of_training(source, span, curve)
        elif sites := _sites_in(source, sentence):
            one, remarks = _of_a_site(source, span, sites)
            shown = {"": one}
        else:
            return _nothing_at(source, sentence)
        onsets = series.onsets(source, span)
    points = [[*point, name or None] for name, one in shown.items() for point in one.points]
    rows = Rows(["step", "min", "max", "first_bad_step", "optimizer_name"], points)
    if len(shown) == 1:
        rows = Rows(rows.columns[:-1], [point[:-1] for point in points])
    if not points:
        return Answer(rows, instead=f"no {next(iter(shown.values())).title} was recorded")
    pictures = [picture(one, span.first, onsets) for one in list(shown.values())[:_PICTURES]]
    if len(shown) > _PICTURES:
        remarks.append(paragraph(f"`of NAME` picks one of {listed(list(shown), 'and')}."))
    return Answer(rows, "\n".join(filter(None, ["\n\n".join(pictures), *remarks])))


def _of_training(source: Source, span: Span, curve: Clause) -> dict[str, Series]:
    """By the optimizer's name, where each has a curve of its own."""
    pattern = next(iter(tokens(curve)), None)
    title = curve.data.replace("_", " ") + (f" of {pattern}" if pattern else "")
    if curve.data not in _NORMS:
        found = series.of_steps(source, span, curve.data, COLUMNS)
        chosen = {name: one for name, one in found.items() if pattern is None or pattern in name}
        if pattern and found and not chosen:
            hint = f"The optimizers are {listed(list(found), 'and')}."
            raise Mistake.at(pattern, f"no optimizer is named `{pattern}`", hint)
        return chosen or {"": Series(title, [])}
    where = conditions.under("name", pattern) if pattern else "true"
    parts = series.of_parameters(source, span, _NORMS[curve.data], COLUMNS, where)
    return {"": Series(title, series.combined(list(parts.values()), span, COLUMNS))}


def _of_a_site(source: Source, span: Span, sites: set[int]) -> tuple[Series, list[str | None]]:
    read = series.of_sites(source, span, sites, _POINTS, COLUMNS)
    if not read:
        return Series("value", []), []
    curves = {key: series.thinned(points, span, _POINTS) for key, points in read.items()}
    key = max(curves, key=lambda one: _interest(curves[one]))
    site = evidence.sites(source, {key[0]})[key[0]]
    title = f"{site_words({**site, 'output': key[1]})}, at {innermost_line(site)}"
    shown = Series(title, series.thinned(read[key], span, COLUMNS))
    others = f"Of {plural(len(curves), 'output')} there, this moved most. {_NARROW}"
    return shown, [_when_it_left(curves[key]), paragraph(others) if len(sites) > 1 else None]


def _sites_in(source: Source, sentence: Clause) -> set[int]:
    """If it gives no line or name, that is the site that `why` found drifting."""
    if not tokens(sentence):
        if (site := (diagnose(source).trend or {}).get("site")) is None:
            raise NandbgError(
                f"`why` names no drifting value, so say which: `{sentence.data} of FILE:LINE`."
            )
        return {site}
    where = where_clause(lookups.site_filters(sentence))
    return {site for [site] in source.sql(f"SELECT site FROM sites{where} AND op IS NOT NULL").rows}


def _nothing_at(source: Source, sentence: Clause) -> Answer:
    filters = lookups.site_filters(sentence)
    near = next(filter(None, (unknown_name(source, one) for one in filters)), None)
    return empty(
        Rows([], []), f"nothing was recorded {' '.join(one.words for one in filters)}", near, None
    )


def _interest(points: list[Point]) -> float:
    """The powers of ten by which it left its range. Having been non-finite counts as a half."""
    left = series.departure(points)
    was_bad = any(point.bad_step is not None for point in points)
    return (left.decades if left else 0) + (0.5 if was_bad else 0)


def _when_it_left(points: list[Point]) -> str | None:
    if left := series.departure(points):
        return paragraph(f"It left its range at step {left.step}: since then its {left.words}.")
    sizes = {max(-(point.low or 0), point.high or 0): point.step for point in points}
    usual = median(max(-(point.low or 0), point.high or 0) for point in points) if points else 0
    if 0 < _SPIKE * usual < (peak := max(sizes, default=0)):
        spike = f"{number(peak, 3)} by step {sizes[peak]}"
        return f"It spiked to {spike}, from a usual {number(usual, 3)}."
    return None
