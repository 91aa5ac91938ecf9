"""Putting the report together."""

from collections.abc import Sequence
from importlib.resources import files

import matplotlib

from nandbg import __version__
from nandbg._base.places import innermost_line, line_in_columns
from nandbg._base.text import cell_text, location, plural, short_path
from nandbg._diagnosis.conclusions import conclusions
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.dismissed import dismissed
from nandbg._diagnosis.model import Diagnosis
from nandbg._diagnosis.text import headline, leading_trouble, worst_of
from nandbg._format.sql import Row, Source
from nandbg._reading import evidence, series
from nandbg._reading.series import Series, Span
from nandbg._render.html import figures
from nandbg._render.html.listing import annotated_source
from nandbg._render.html.markup import Html, joined, table, tag

_POINTS = 600  # on a curve: about one for each pixel
_MOST_ROWS = 40  # in a table: about one screen
_HEAD = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_PROCESSES = f"""
    SELECT role, rank, trial, host, state, torch, probe, command FROM processes
    ORDER BY role = 'loader', process LIMIT {_MOST_ROWS}"""


def report(source: Source) -> str:
    diagnosis, run = diagnose(source), source.sql("FROM run").dicts()[0]
    sections, about = {}, run["name"]
    if source.sql("FROM processes LIMIT 1").rows:  # else nothing is stored yet
        sections, started = _sections(source, diagnosis), f"started {str(run['started'])[:16]} UTC"
        about = " · ".join([about, run["state"], plural(run["steps"], "step"), started])
    body = tag(
        "main",
        tag("p", about, kind="about"),
        tag(
            "h1",
            tag("span", diagnosis.verdict, kind=diagnosis.verdict),
            headline(diagnosis).partition(":")[2],
        ),
        _findings(diagnosis),
        *(tag("section", tag("h2", title), part) for title, part in sections.items() if part),
        tag("p", f"Written by nandbg {__version__}.", kind="about"),
    )
    style = Html(files("nandbg._render.html").joinpath("style.css").read_text("utf-8"))
    head = tag(
        "head",
        Html(_HEAD),
        tag("title", f"{run['name']}: {diagnosis.verdict}"),
        tag("style", style),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _sections(source: Source, diagnosis: Diagnosis) -> dict[str, Html | None]:
    harmless, span = dismissed(source).dicts(), series.span_of(source)
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        return {
            "The path to the harm": _path(source, diagnosis),
            "The value behind it": _culprit(source, diagnosis),
            "Source": annotated_source(source, diagnosis, harmless),
            **_training(source, span, diagnosis),
            "Non-finite values that did no harm": _dismissed(harmless),
            "Processes": _processes(source),
        }


def _findings(diagnosis: Diagnosis) -> Html:
    found, tables = leading_trouble(diagnosis) or vars(diagnosis), conclusions(diagnosis)
    cause = found["cause"] if found["cause"] and found["cause"]["kind"] != "origin" else None
    parts: dict[str, Sequence[object]] = {
        "Cause": [cause["message"], *_where(cause)] if cause else [],
        "Chain": [f"{innermost_line(one)}: {one['message']}" for one in found["chain"][1:]],
        "Samples": [_sample(one) for one in tables["samples"].dicts()],
        "Where": _where(diagnosis.origin) if diagnosis.origin else [],
        "What": [diagnosis.explanation] if diagnosis.harm else [],
        "Notes": diagnosis.notes,
        "Warnings": [f"At step {one['step']}, {one['message']}." for one in diagnosis.warnings],
        "Not watched": diagnosis.unwatched,
        "Tested": [diagnosis.tested] if diagnosis.tested else [],
        "Fix": found["fixes"],
    }
    return tag(
        "dl",
        *(
            joined([tag("dt", title), tag("dd", *(tag("p", one) for one in some))])
            for title, some in parts.items()
            if some
        ),
    )


def _sample(sample: Row) -> str:
    known = {name: value for name, value in sample.items() if value is not None}
    del known["finding"]
    return ", ".join(
        f"{name.replace('_', ' ')} {cell_text(value)}" for name, value in known.items()
    )


def _where(origin: Row) -> list[Html]:
    places = [(location(origin["file"], origin["line"]), origin["source"])]
    if frame := origin["library"]:
        place = f"in {frame['function']}, {short_path(frame['file'])}:{frame['line']}"
        places.append((place, frame["source"]))
    return [joined([f"{place}  ", tag("code", (text or "").strip())]) for place, text in places]


def _path(source: Source, diagnosis: Diagnosis) -> Html | None:
    if not diagnosis.path:
        return None
    is_inferred = any(hop["inferred"] for hop in diagnosis.path)
    graph = figures.path_graph(diagnosis.path, worst_of(diagnosis)["message"])
    return _figure(graph, "A dashed arrow is inferred." if is_inferred else None)


def _culprit(source: Source, diagnosis: Diagnosis) -> Html | None:
    trend, origin = diagnosis.trend or {}, diagnosis.origin or {}
    if (id := trend.get("site")) is None:
        return None
    site = evidence.sites(source, {id})[id]
    span = series.span_of(source, last=origin["step"])
    points = series.of_sites(source, span, {id}, _POINTS).get((id, trend["output"]), [])
    marks = {"origin": origin["step"]} | (
        {"drift begins": trend["since"]} if trend["kind"] == "drift" else {}
    )
    how = "It drifted" if trend["kind"] == "drift" else "It changed at once"
    place = innermost_line(site)
    caption = f"The smallest and largest output of {site['op']} at {place}. {how}."
    return _figure(figures.curve(Series("", points), marks), caption) if points else None


def _training(source: Source, span: Span, diagnosis: Diagnosis) -> dict[str, Html | None]:
    marks = {"first harm": diagnosis.harm["step"]} if diagnosis.harm else {}
    for step, codes in series.onsets(source, span).items():
        marks[f"{codes}, again" if codes in marks else codes] = step
    norms = series.of_parameters(source, span, "grad_norm", _POINTS)
    curves = [
        *series.of_steps(source, span, "loss", _POINTS).values(),
        Series(
            "gradient norm, before clipping", series.combined(list(norms.values()), span, _POINTS)
        ),
    ]
    drawn = [
        _figure(figures.curve(one, marks, 4.5), one.title[0].upper() + one.title[1:])
        for one in curves
        if one.points
    ]
    layers = series.by_layer(norms, span, _POINTS)
    caption = "Each layer's gradient norm before clipping, on a log scale. Red is NaN or Inf."
    return {
        "Loss and gradients": tag("div", *drawn, kind="pair") if drawn else None,
        "Gradients by layer": _figure(figures.heat_map(layers, span), caption) if layers else None,
    }


def _dismissed(births: list[Row]) -> Html | None:
    rows = [
        [
            str(line_in_columns(one)),
            one["node"] or one["op"],
            one["births"],
            f"{one['first_step']} to {one['last_step']}",
            one["reason"],
        ]
        for one in births[:_MOST_ROWS]
    ]
    more = tag("p", f"And {len(births) - len(rows):,} more.") if len(births) > len(rows) else None
    return joined([table(["where", "op", "times", "steps", "why"], rows), more]) if rows else None


def _processes(source: Source) -> Html:
    rows = source.sql(_PROCESSES)
    return table(rows.columns, rows.rows)


def _figure(svg: str, caption: str | None) -> Html:
    return tag("figure", Html(svg), caption and tag("figcaption", caption))
