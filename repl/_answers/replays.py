"""The saved step: `replay` and `values`. Torch is imported only when one of them is asked for."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from nandbg._base.places import innermost_line
from nandbg._base.text import plural
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Rows, Source
from nandbg._reading import evidence, numbering
from nandbg._store.layout import uid_of
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.parser import Clause, branches, tokens
from nandbg.repl._sql import conditions

if TYPE_CHECKING:
    from nandbg._replay.step import Step

_MOST_ROWS = 10_000  # elements: more are for Python


def replay(context: Context, sentence: Clause) -> Answer:
    from nandbg._replay import outcome

    dtype, device, without = (_named(sentence, rule) for rule in ("dtype", "device", "without"))
    result = outcome.replay(
        _step(context)[1], dtype, device, None if without is None else int(without)
    )
    return Answer(outcome.as_row(result), str(result))


def values(context: Context, sentence: Clause) -> Answer:
    from nandbg._replay.inside import values_in

    ops = [_id_in(one) if one.type == "INTEGER" else str(one) for one in tokens(sentence)]
    (path, step), wanted = _step(context), next(iter(ops), None)
    with context.open() as source:
        process = _saver_of(source, path)
        sites = _sites_at(source, process, wanted) if isinstance(wanted, str) else []
        place, tensor, site = values_in(step, wanted, _named(sentence, "dtype"), sites)
        site += process * PROCESS_SPAN
        line = innermost_line(evidence.sites(source, {site}).get(site, place))
    indices = map(list, itertools.product(*map(range, tensor.shape)))
    numbers = tensor.flatten()[:_MOST_ROWS].tolist()
    rows = [
        [at, str(one) if type(one) is complex else one]
        for at, one in zip(indices, numbers, strict=False)
    ]
    op = f"{place['op']} in {place['node'] or place['phase']}"
    form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    text = f"{op} at {line}, in step {step.number}: {form}\n{tensor}"
    cut = f"The rows are the first {_MOST_ROWS:,} of {plural(tensor.numel(), 'element')}."
    is_cut = context.format != "table" and tensor.numel() > _MOST_ROWS
    return Answer(Rows(["index", "value"], rows), text, notices=[cut] if is_cut else [])


def _step(context: Context) -> tuple[Path, "Step"]:
    from nandbg._replay.finding import step_of

    with context.open() as source:
        return step_of(source)


def sites_at(context: Context, step_file: Path, line: str) -> list[int]:
    """Those of the saved step's process. There are none for a text that is not FILE:LINE."""
    if not line.rpartition(":")[2].isdecimal():
        return []
    with context.open() as source:
        return _sites_at(source, _saver_of(source, step_file), line)


def _saver_of(source: Source, step_file: Path) -> int:
    """A step is saved at a warning too, where there is no harm to tell whose it is."""
    uid = uid_of(step_file).partition("-")[0]  # such a file's name goes on with the step
    return numbering.process_in(numbering.id_of(source, uid, 0))


def _sites_at(source: Source, process: int, line: str) -> list[int]:
    where = f"process = {process} AND {conditions.at_location(line)}"
    return [site for [site] in source.sql(f"SELECT site FROM sites WHERE {where}").rows]


def _id_in(text: str) -> int:
    return int(text.replace(",", ""))


def _named(sentence: Clause, rule: str) -> str | None:
    return next((str(tokens(one)[0]) for one in branches(sentence) if one.data == rule), None)
