"""Where two runs first stop computing the same values."""

import math
from typing import Any, NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source
from nandbg._reading.evidence import LibraryFrame
from nandbg._reading.library import with_libraries
from nandbg._reading.series import process_of

_TOLERANCE = 1e-4  # of a norm: kernels that add with atomics round differently each time
_STEPS = """
    SELECT step, coalesce(any_value(loss), 0), coalesce(any_value(norm), 0) FROM steps
    LEFT JOIN (SELECT step, sum(weight_norm) AS norm FROM raw.gradients
               WHERE id // {span} = {process} GROUP BY 1) USING (step)
    WHERE process = {process} GROUP BY 1 ORDER BY 1"""
_OUTPUTS = """
    SELECT id, phase, op, concat_ws('.', nullif(model, module), module), node, output, file, line,
        trim(source), norm
    FROM ops WHERE step = {step} AND id BETWEEN {first} AND {last} AND norm IS NOT NULL
    ORDER BY id"""


class Parting(NamedTuple):
    """The first output that differs. It has no op if that step's records are not kept."""

    step: int
    phase: str | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    library: LibraryFrame | None = None


def parting(new: Source, old: Source) -> tuple[Parting | None, int]:
    """With the number of steps that both have."""
    ours, theirs = _by_step(new), _by_step(old)
    shared = [step for step in ours if step in theirs]
    step = next((one for one in shared if not all(map(_are_alike, ours[one], theirs[one]))), None)
    if step is None:
        return None, len(shared)
    # The update before it may have changed the weights by too little to show in their norms.
    found = (_in_step(new, old, one) for one in (step - 1, step) if one in shared)
    return next(filter(None, found), Parting(step)), len(shared)


def _by_step(source: Source) -> dict[int, list[float]]:
    rows = source.sql(_STEPS.format(span=PROCESS_SPAN, process=process_of(source))).rows
    return {step: figures for step, *figures in rows}


def _in_step(new: Source, old: Source, step: int) -> Parting | None:
    """Outputs are paired by their line's text, since it may have moved. Edited lines are as one."""
    before, after = _outputs(old, step), _outputs(new, step)
    unedited = {text for *_, text, _ in before} & {text for *_, text, _ in after}
    theirs: dict[tuple[object, ...], list[float]] = {}
    for _, *key, _, _, text, norm in before:
        theirs.setdefault((*key, text in unedited and text), []).append(norm)
    for id, phase, op, module, node, output, file, line, text, norm in after:
        twins = theirs.get((phase, op, module, node, output, text in unedited and text))
        if twins and not _are_alike(norm, twins.pop(0)):
            [row] = with_libraries(new, [{"id": id}])
            return Parting(step, phase, node or op, module or None, file, line, row["library"])
    return None


def _outputs(source: Source, step: int) -> list[list[Any]]:
    first = process_of(source) * PROCESS_SPAN
    return source.sql(_OUTPUTS.format(step=step, first=first, last=first + PROCESS_SPAN - 1)).rows


def _are_alike(ours: float, theirs: float) -> bool:
    return math.isclose(ours, theirs, rel_tol=_TOLERANCE) or (
        math.isnan(ours) and math.isnan(theirs)
    )
