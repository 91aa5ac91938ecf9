"""Sudden or drifting: the finite quantity behind a birth that left its usual range, and when.

The walk starts at the origin's operands, and goes back for as long as an input is also far from
what its site produced early in the run.
"""

import re
from dataclasses import dataclass

from nandbg._base.drift import Excursion, excursions, start_of_drift
from nandbg._base.places import innermost_line
from nandbg._format.evidence import Provenance
from nandbg._format.sql import Row, Source
from nandbg._reading import evidence
from nandbg._reading.evidence import Cause, Site
from nandbg._reading.history import Histories, History, was_always_finite

_MAX_HOPS = 12  # sites: further back, a quantity says little about the origin's line
_SHOWN = 7  # points, which fit on one line of the report
_NOTABLE = 0.25  # decades: batches differ by less. An ancestor must move twice as far
_LEAST_SHARE = 1 / 4  # of an op's move, that its input must show: two squarings make the rest
_EXP = ("exp", "exp_")
_EXP_CALL = re.compile(r"torch\.exp\((.+)\)|\((.+)\)\.exp\(\)|([\w.]+)\.exp\(\)")


@dataclass(frozen=True)
class _Suspect:
    """A record whose site's history may be what led to the birth."""

    history: History
    excursion: Excursion
    exp_site: int | None = None  # set if the excursion's values are the input of this exp


def trend_behind(source: Source, origin: Cause) -> Row | None:
    birth = origin.birth
    if birth["provenance"] is Provenance.COMPUTED and (found := _walk_back(source, origin)):
        return _described(source, found)
    # No operand's statistics moved, as with an empty selection or a bad input.
    if not was_always_finite(source, birth["site_id"], birth["step"]):
        return None
    return {
        "kind": "sudden",
        "quantity": None,
        "site": None,
        "output": None,
        "file": origin.site["file"],
        "line": origin.site["line"],
        "since": birth["step"],
        "history": [],
        "library": origin.site["library"],
    }


def _walk_back(source: Source, origin: Cause) -> _Suspect | None:
    visited = {origin.birth["site_id"]}
    histories = Histories(source)
    operands = histories.of(origin.birth["input_ids"], visited)
    if origin.site["op"] in _EXP and operands:
        highs = [one.max for one in operands[0].ranges]
        rise = Excursion("largest", highs, direction=1, is_logarithmic=False, decades=0)
        return _Suspect(operands[0], rise, exp_site=origin.birth["site_id"])
    # Reversed, so that a divisor wins a tie with its numerator.
    suspects = _suspects(operands[::-1], _NOTABLE)
    found = max(suspects, key=lambda one: one.excursion.decades, default=None)
    while found is not None and len(visited) < _MAX_HOPS:
        record = found.history.record
        if record["op"] in _EXP:
            return _as_exponent(found)
        visited.add(record["site_id"])
        inputs = histories.of(record["inputs"], visited)
        # Weights follow the loss, so going on into the optimizer would go round in a circle.
        inputs = [history for history in inputs if history.record["phase"] != "optimizer"]
        suspects = _suspects(inputs, max(2 * _NOTABLE, found.excursion.decades * _LEAST_SHARE))
        if not suspects:
            break
        # Of several that fell to zero, the one that fell furthest.
        found = max(suspects, key=lambda s: (s.excursion.decades, abs(s.excursion.values[-2])))
    return found


def _suspects(histories: list[History], least_decades: float) -> list[_Suspect]:
    return [
        _Suspect(history, excursion)
        for history in histories
        for excursion in excursions(history.ranges)
        if excursion.decades >= least_decades
    ]


def _as_exponent(found: _Suspect) -> _Suspect:
    """An exp's input is read from its output, since the input may be a view of a larger tensor."""
    if min(found.excursion.values) <= 0:
        return found
    return _Suspect(found.history, found.excursion.as_exponent(), found.history.record["site_id"])


def _described(source: Source, found: _Suspect) -> Row:
    record, values = found.history.record, found.excursion.values
    site_id = found.exp_site or record["site_id"]
    site = evidence.sites(source, {site_id})[site_id]
    start, last = start_of_drift(found.excursion), len(values) - 1
    shown = list(range(last + 1))[-_SHOWN:]
    if start is not None:
        first, gaps = start - 1, _SHOWN - 2
        shown = sorted({0, *(first + n * (last - first) // gaps for n in range(gaps + 1))})
    steps = [one.step for one in found.history.ranges]
    return {
        "kind": "sudden" if start is None else "drift",
        "quantity": _quantity(site, found),
        "site": record["site_id"],
        "output": record["output"],
        "file": site["file"],
        "line": site["line"],
        "since": steps[last if start is None else start],
        "history": [{"step": steps[index], "value": values[index]} for index in shown],
        "library": site["library"],
    }


def _quantity(site: Site, found: _Suspect) -> str:
    place, extreme = innermost_line(site), found.excursion.extreme
    if found.exp_site is not None:
        call = _EXP_CALL.fullmatch(
            (site["source"] or "")[site["first_column"] : site["end_column"]]
        )
        if call:
            return f"the {extreme} `{call[call.lastindex or 0]}`, exp's input at {place}"
        return f"the {extreme} input of exp at {place}"
    which = "largest absolute" if extreme == "largest" else extreme
    if site["phase"] == "input":
        return f"the {which} value of the input at {place}"
    inside = site["node"] or site["via"]
    return f"the {which} output of {site['op']}{f' in {inside}' if inside else ''} at {place}"
