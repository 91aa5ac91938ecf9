"""A diagnosis as one screen of text."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from nandbg._base.places import innermost_line, library_of
from nandbg._base.text import location, number, printable, short_path
from nandbg._diagnosis.fields import DiagnosisFields
from nandbg._format.evidence import COMPILED_REGION, ENVIRONMENT, TROUBLES
from nandbg._format.sql import Row

_WIDTH = 80  # columns: the narrowest usual terminal
_MARGIN = 7  # the longest label, and a space
# Worst first. What lasts beyond the step is worse than what the next step replaces.
_SEVERITY = (
    "parameters",
    "optimizer-state",
    "running-statistic",
    "gradients",
    "skipped-updates",
    "loss",
    "choice",
)
_BORN = {"input": "came in as an input", "optimizer": "was born in the optimizer"}
_INPUT_OPS = ("lift_fresh", "lift_fresh_copy", "set_")  # names that mean nothing to a user
_TRAINERS = ("main", "rank", "learner")
_MAX_STAGES = 10  # about two lines of path
_MAX_LINKS = 4  # and of chain
_INDEX = re.compile(r"\[[\d, ]+\]")
_NO_BREAK = "\N{NO-BREAK SPACE}"
_ROLES = {
    "main": "the main process",
    "loader": "a DataLoader worker",
    "learner": "the learner",
    "env runner": "an env runner",
    "trial": "the trial's own process",
    "ray worker": "a Ray worker",
}


def report(diagnosis: DiagnosisFields) -> str:
    sections = [line for label, texts in _sections(diagnosis) for line in section(label, texts)]
    start = _with_the_cause(diagnosis) if _lies_upstream(diagnosis) else in_brief(diagnosis)
    if (trouble := leading_trouble(diagnosis)) and trouble["cause"]:
        start += "\n\n" + "\n".join(cause_block(trouble["cause"]))
    return printable("\n\n".join(filter(None, [start, "\n".join(sections)])))


def in_brief(diagnosis: DiagnosisFields) -> str:
    origin = diagnosis.origin
    blocks = [_wrapped(headline(diagnosis))]
    if origin:
        blocks.append("\n".join([snippet(origin), *in_library(origin)]))
    return printable("\n\n".join(blocks))


def leading_trouble(diagnosis: DiagnosisFields) -> Row | None:
    """The first that ruined a run in which nothing was harmed by NaN."""
    troubles = (one for one in diagnosis.warnings if one["code"] in TROUBLES)
    return None if diagnosis.harm else next(troubles, None)


def _lies_upstream(diagnosis: DiagnosisFields) -> bool:
    """Whether the cause is on another line than the origin."""
    cause, origin = diagnosis.cause, diagnosis.origin
    return bool(
        cause and origin and cause["file"] and innermost_line(cause) != innermost_line(origin)
    )


def _with_the_cause(diagnosis: DiagnosisFields) -> str:
    cause, origin = diagnosis.cause or {}, diagnosis.origin or {}
    blocks = [
        [_wrapped(headline(diagnosis))],
        cause_block(cause),
        [*section("origin", [diagnosis.explanation]), snippet(origin), *in_library(origin)],
    ]
    return "\n\n".join(map("\n".join, blocks))


def cause_block(cause: Row) -> list[str]:
    lines = section("cause", [cause["message"]])
    if not cause["file"]:
        return lines
    place, code, _ = underlined(cause["file"], cause["line"], cause["source"] or "", 0, 0)
    return [*lines, place, *([code] if cause["source"] else []), *in_library(cause)]


def worst_of(diagnosis: DiagnosisFields) -> Row:
    by_kind = {incident["kind"]: incident for incident in diagnosis.incidents}
    return next((by_kind[kind] for kind in _SEVERITY if kind in by_kind), diagnosis.harm or {})


def headline(diagnosis: DiagnosisFields) -> str:
    if diagnosis.harm is None:
        ending = _ending(diagnosis.ending, with_message=True)
        sentences = [_trouble(leading_trouble(diagnosis)), ending, diagnosis.explanation]
    else:  # a report of harm quotes the error elsewhere, if it belongs to that
        is_told = any(one["kind"] in ("exception", "exit") for one in diagnosis.incidents)
        sentences = [_harm(diagnosis), _ending(diagnosis.ending, with_message=not is_told)]
    return f"{diagnosis.verdict}: {' '.join(filter(None, sentences))}"


def _trouble(warning: Row | None) -> str:
    if warning is None:
        return ""
    why = f" That is because of {warning['cause']['subject']}." if warning["cause"] else ""
    return f"but in trouble. {_warning(warning)}{why}"


def _warning(warning: Row) -> str:
    trial = f" of trial {warning['trial']}" if warning.get("trial") else ""
    return f"At step {warning['step']}{trial}, {warning['message']} [{warning['code']}]."


def _ending(ending: Row | None, with_message: bool) -> str:
    if ending is None:
        return ""
    subject = f"Rank {ending['rank']}" if ending["rank"] else "The run"
    if ending["how"] == "killed":
        when = "" if ending["step"] is None else f" at step {ending['step']}"
        return f"{subject} was killed{when}, or crashed outside Python."
    inside = f", in {ending['op']}" if ending["op"] else ""
    place = f" ({location(ending['file'], ending['line'])})" if ending["file"] else ""
    why = f": {ending['message'].rstrip('.:')}" if with_message else ""
    return f"{subject} died at step {ending['step']}{inside}{place}{why}."


def _harm(diagnosis: DiagnosisFields) -> str:
    worst = worst_of(diagnosis)
    damage, origin = worst["message"].rstrip(".:"), diagnosis.origin
    # A process that takes no optimizer steps, such as a loader worker, is always at step 0.
    is_elsewhere = origin and origin.get("process") != worst.get("process")
    is_stepless = origin and is_elsewhere and not origin["step"] and origin["role"] not in _TRAINERS
    if origin is None or is_stepless or origin["step"] != worst["step"]:
        damage += f"{',' if worst['kind'] == 'skipped-updates' else ''} at {_step(worst)}"
    trial = f"in trial {worst['trial']}, " if worst.get("trial") else ""
    if origin is None:
        return f"{trial}{damage}."
    born = _BORN.get(origin["phase"], f"was born in {origin['phase']}")
    when, where = "" if is_stepless else f" at {_step(origin)}", ""
    if origin.get("role") == "rank" or (
        origin.get("rank") and origin.get("role") in ("main", None)
    ):
        where = f", on rank {origin['rank']}"
    elif origin.get("role") not in ("main", "trial", None):
        where = f", in {who(origin)}"
    if not _has_a_cause_of_its_own(diagnosis):
        return f"{trial}{damage}. The cause {born}{when}{where}."
    subject, value = (diagnosis.cause or {})["subject"], "NaN" if origin["kind"] == "nan" else "Inf"
    if worst["kind"] in ("exception", "exit"):  # its message is a sentence of its own
        return f"{trial}{damage}. That is because of {subject}. The {value} {born}{when}{where}."
    return f"{trial}{damage}, because of {subject}. The {value} {born}{when}{where}."


def _has_a_cause_of_its_own(diagnosis: DiagnosisFields) -> bool:
    """Whether there is more to say of the cause than the origin's explanation does."""
    cause, origin = diagnosis.cause, diagnosis.origin or {}
    if cause is None or cause["kind"] in ("origin", "compiler"):
        return False
    is_the_origin = cause["kind"] in ("input", "environment") and origin.get("phase") == "input"
    return not is_the_origin


def who(row: Mapping[str, Any]) -> str:
    """The process of a hop or a finding, in words."""
    role, rank = row.get("role"), row.get("rank")
    if role == "rank" or (role == "main" and rank):
        return f"rank {rank}"
    name = _ROLES.get(str(role), f"process {row.get('pid')}")
    return f"{name} of rank {rank}" if rank else name


def _step(row: Row) -> str:
    counters = ", ".join(f"{name} {value}" for name, value in row.get("counters", {}).items())
    return f"step {row['step']} ({counters})" if counters else f"step {row['step']}"


def snippet(origin: Row) -> str:
    """The source line, with carets under its `columns`, and the op beside them."""
    if not origin.get("file"):
        return f"  --> {_op_of(origin)}, at an unknown line"
    source, op = origin.get("source") or "", _op_of(origin)
    start, end = origin.get("columns") or (len(source) - len(source.lstrip()), len(source))
    source = source.replace("\t", " ")
    before, marked = len(printable(source[:start])), len(printable(source[start:end]))
    place, code, carets = underlined(origin["file"], origin["line"], source, before, max(marked, 1))
    if not source:
        return f"{place}, {op}"
    if len(f"{carets} {op}") <= _WIDTH:
        return f"{place}\n{code}\n{carets} {op}"
    return f"{place}\n{code}\n{carets}\n{' ' * len(str(origin['line']))} | {op}"


def underlined(file: str, line: int, source: str, start: int, width: int) -> list[str]:
    """Three lines: the place, its source, and carets under a part of that."""
    gutter, carets = " " * len(str(line)), " " * start + "^" * width
    return [f"{gutter}--> {short_path(file)}:{line}", f"{line} | {source}", f"{gutter} | {carets}"]


def in_library(origin: Row) -> list[str]:
    """The library's own line, since one such as `model.learn()` says little by itself."""
    if not (frame := library_of(origin)):
        return []
    gutter, place = " " * len(str(origin["line"])), f"{short_path(frame['file'])}:{frame['line']}"
    source = (frame["source"] or "").strip()
    return [
        f"{gutter} = in {frame['function']}, {place}",
        *([f"{gutter}   {source}"] if source else []),
    ]


def _op_of(origin: Row) -> str:
    op = f"{origin['op']} in {origin['node']}" if origin.get("node") else origin["op"]
    if origin["phase"] == "input":
        named = {"watch": f"watched as {origin.get('name')}", ENVIRONMENT: origin.get("name")}
        op = named.get(op, "input" if op in _INPUT_OPS else op)
    if origin.get("region"):
        return f"{op}, in compiled {origin['region']}".removeprefix(f"{COMPILED_REGION}, ")
    module = ".".join(dict.fromkeys(filter(None, (origin.get("model"), origin.get("module")))))
    via = origin.get("via") if origin.get("via") not in (op, module) else None
    inside = f"{module} ({via})" if module and via else module or via
    return f"{op}, in {inside}" if inside else op


def _sections(diagnosis: DiagnosisFields) -> Iterator[tuple[str, list[str]]]:
    if diagnosis.harm is not None:
        is_explained = _has_a_cause_of_its_own(diagnosis)
        if not _lies_upstream(diagnosis):
            yield "cause", [(diagnosis.cause or {})["message"]] if is_explained else []
            yield "what", [diagnosis.explanation]
        trend = diagnosis.trend
        # The chain of a sudden value has its figures already.
        is_told = trend and trend["kind"] == "sudden" and len(diagnosis.chain) > 2
        yield "trend", _trend(trend) if trend and not is_told else []
        yield "chain", [chain_in_words(diagnosis.chain)] if len(diagnosis.chain) > 2 else []
        yield "path", [_path(diagnosis)] if diagnosis.path else []
    yield "note", diagnosis.notes
    if diagnosis.unwatched:
        yield "unseen", [f"Not watched: {'; '.join(diagnosis.unwatched)}."]
    trouble = leading_trouble(diagnosis)
    for warning in diagnosis.warnings:
        yield "warn", [] if warning is trouble else [_warning(warning)]
    if trouble:
        yield from _on_the_trouble(trouble, diagnosis.capture)
    yield "tested", [diagnosis.tested or ""]
    yield "help", [" ".join(diagnosis.fixes)]
    if diagnosis.harm is not None:
        yield "next", [_next(diagnosis)]


def _on_the_trouble(trouble: Row, capture: str | None) -> Iterator[tuple[str, list[str]]]:
    proved = [one for one in trouble["samples"] if one["proved"]]
    yield (
        "chain",
        [chain_in_words([*trouble["chain"], trouble])] if len(trouble["chain"]) > 1 else [],
    )
    yield "tested", ["Replayed without it, that step's loss is ordinary."] if proved else []
    yield "help", trouble["fixes"]
    if len(proved) == 1 and capture:
        yield "next", [_without(proved[0])]
    else:
        yield "next", [f"nandbg repl, then: why at step {trouble['step']}"]


def _without(sample: Row) -> str:
    return f"nandbg replay --without-sample {sample['row' if sample['index'] is None else 'index']}"


def section(label: str, texts: list[str]) -> list[str]:
    """A text that starts with a space is a table's row, and is not wrapped."""
    lines = [
        line
        for text in filter(None, texts)
        for line in ([text] if text.startswith(" ") else _wrapped(text, _MARGIN).split("\n"))
    ]
    return [f"{label if n == 0 else '':<{_MARGIN}}{line}" for n, line in enumerate(lines)]


def _wrapped(text: str, margin: int = 0) -> str:
    text = _INDEX.sub(lambda index: index[0].replace(" ", _NO_BREAK), text)
    lines = textwrap.fill(text, _WIDTH - margin, break_long_words=False, break_on_hyphens=False)
    return lines.replace(_NO_BREAK, " ")


def _trend(trend: Row) -> list[str]:
    if trend["quantity"] is None:
        return ["Sudden. At every earlier step, this was finite."]
    quantity, step = trend["quantity"][0].upper() + trend["quantity"][1:], trend["since"]
    sentence = f"Sudden, not a drift. {quantity}:"
    if trend["kind"] == "drift":
        sentence = f"A drift since step {step}, not one bad batch. {quantity}:"
    cells = [(str(point["step"]), number(point["value"], 3)) for point in trend["history"]]
    width = max(len(text) for cell in cells for text in cell) + 2
    while len(cells) > 3 and _MARGIN + len("  value") + width * len(cells) > _WIDTH:
        del cells[1]
    steps, values = ("".join(text.rjust(width) for text in row) for row in zip(*cells, strict=True))
    return [sentence, f"  step {steps}", f"  value{values}"]


def chain_in_words(chain: list[Row]) -> str:
    """The lines between the cause and the origin, each with what it made of the value."""
    home, between = chain[-1]["file"], chain[1:-1]
    stages = [f"{_line(one, home)}: {one['message']}".replace(" ", _NO_BREAK) for one in between]
    if len(stages) > _MAX_LINKS:
        stages[_MAX_LINKS // 2 : -_MAX_LINKS // 2] = ["..."]
    return f" ->{_NO_BREAK}".join(stages)


def _path(diagnosis: DiagnosisFields) -> str:
    home = diagnosis.path[0]["file"]
    stages = [stage for stage, _ in groupby(_stages(diagnosis.path, home))]
    if len(stages) > _MAX_STAGES:
        stages[_MAX_STAGES // 2 : -_MAX_STAGES // 2 + 1] = ["..."]
    kinds = {incident["kind"]: incident for incident in diagnosis.incidents}
    if "loss" in kinds and not kinds.keys() & {"gradients", "parameters"}:
        stages.append("the loss")
    elif "running-statistic" in kinds and "parameters" not in kinds:
        stages.append("running statistics")
    elif "skipped-updates" in kinds and "parameters" not in kinds:
        stages.append("skipped updates")
    stages = [stage.replace(" ", _NO_BREAK) for stage in stages]
    if ending := kinds.get("exception") or kinds.get("exit"):
        name = ending["message"].partition(":")[0] if ending["kind"] == "exception" else "exit"
        inside = f" in {ending['via']}" if ending["via"] else ""
        stages.append(f"{name}{inside} ({_line(ending, home)}), which is only the symptom")
    return f" ->{_NO_BREAK}".join(stages)


def _stages(path: list[Row], home: str | None) -> Iterator[str]:
    step = path[0]["step"]
    for index, hop in enumerate(path):
        if hop["process"] != path[max(index - 1, 0)]["process"]:
            yield f"{who(hop)} (inferred)" if hop["inferred"] else who(hop)
        elif hop["inferred"]:
            yield "outside torch (inferred)"
        if hop["step"] != step:
            step = hop["step"]
            yield f"step {step}"
        if index and not hop["file"] and hop["phase"] != "backward":
            continue  # as on a collective's own thread
        if hop["phase"] == "optimizer":
            yield f"{hop['via'] or hop['op']} ({_line(hop, home)})"
        elif hop["phase"] != "backward":
            yield _line(hop, home)
        elif index == 0:
            yield f"{_line(hop, home)} backward"
        else:
            yield "gradients"


def _line(row: Row, home: str | None) -> str:
    file, line = innermost_line(row)
    return (
        f"line {line}" if line and file == home and not row.get("library") else location(file, line)
    )


def _next(diagnosis: DiagnosisFields) -> str:
    origin, trend = diagnosis.origin, diagnosis.trend
    if not (origin and "id" in origin):
        return "run `nandbg why`" if not diagnosis.explanation else "nandbg repl"
    is_a_sample = (diagnosis.cause or {}).get("kind") == "sample" and len(diagnosis.samples) == 1
    if is_a_sample and diagnosis.capture and _was_left_out(diagnosis):
        return _without(diagnosis.samples[0])
    if trend and trend["quantity"] and trend["file"]:
        place = str(innermost_line(trend))
        return f"nandbg repl, then: history of {place if ' ' not in place else repr(place)}"
    return f"nandbg repl, then: show {origin['id']}"


def _was_left_out(diagnosis: DiagnosisFields) -> bool:
    """In the step that is saved. The sample of an earlier step is not in that."""
    return any(str(one["change"]).startswith("without") for one in diagnosis.replays)
