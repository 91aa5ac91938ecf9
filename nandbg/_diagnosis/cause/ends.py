"""Saying what the place is at which a chain of finite values ends."""

import math

from nandbg._base.op_facts import epsilon_for, margin_for
from nandbg._base.places import innermost_line
from nandbg._base.text import location, number
from nandbg._diagnosis.cause.values import Value, Values
from nandbg._diagnosis.cause.verdict import Blame, Kind, capitalised
from nandbg._diagnosis.cause.walk import feeds_itself, is_dropout
from nandbg._format.sql import Row, Source
from nandbg._reading import evidence
from nandbg._reading.evidence import LOST_SITE

_MAX_LINKS = 12  # lines in a chain


def blame_for(source: Source, values: Values, chain: list[Value]) -> Blame:
    """For any end but a weight that training has moved."""
    end = chain[-1]
    if end.setting and end.is_loaded:
        site_id = values.base + end.setting["load_site"]
        site = evidence.sites(source, {site_id}).get(site_id, LOST_SITE)
        message = f"The state that was loaded here has {shown(end.number)} in {end.name}."
        fix = (
            "Check that entry of the saved state against what the model expects, before loading it."
        )
        subject = f"the loaded {str(end.name).removeprefix('the ')}"
        return Blame("loaded-state", site, end.setting["step"], subject, message, fix, end.name)
    name = end.name
    kind, subject, message, help = _described(chain, name)
    # A zero, or a value at an edge, may be sound data that the origin has to cope with.
    may_be_sound = kind in ("input", "constant") and end.trouble in ("small", "exact")
    is_hidden = kind not in ("random", "computed") and not may_be_sound
    return Blame(kind, end.site, end.step, subject, message, help, name, is_hidden)


def _described(chain: list[Value], name: str | None) -> tuple[Kind, str, str, str | None]:
    end = chain[-1]
    op, now, given = _op_of(end), shown(end.number), shown(end.given or 0)
    place = location(end.site["file"], end.site["line"])
    if end.making == "solver":
        message = f"{op} failed (info = {given}), and what it returned was used all the same."
        fix = "Check its info, and solve in float64 or with more jitter on the diagonal."
        return "solver", f"a failure of {op}", message, fix
    if end.making == "wrap":
        message = (
            f"{op} wrapped around in {end.dtype}: the true result is {given}, and it gave {now}."
        )
        fix = "Convert to float, or to a wider integer, before this arithmetic."
        return "integer-wrap", f"an overflow of {end.dtype}", message, fix
    if end.making == "cast":
        message = (
            f"The cast to {end.dtype} turned {given} into {now}{f', in {name}' if name else ''}."
        )
        fix = f"Keep {name or 'that tensor'} in its wider dtype."
        return "cast", f"a cast to {end.dtype}", message, fix
    if end.making == "epsilon":
        margin = number(abs((end.given or 0) - end.number), 2)
        what = f"a bound that is {margin} from {now}" if end.number else f"an epsilon of {margin}"
        message = f"This line has {what}, which is exactly {now} in {end.dtype}."
        least = margin_for(end.dtype) if end.number else epsilon_for(end.dtype)
        fix = f"Make it {least} or more, or compute this in a wider dtype and cast the result back."
        kind: Kind = "hyperparameter" if end.site["phase"] == "optimizer" else "constant"
        return kind, f"an epsilon that {end.dtype} cannot hold", message, fix
    if is_dropout(end):
        message = "Dropout, or a random mask like it, zeroed all that went into the failing value."
        return "random", "dropout", message, "Apply the dropout after that op, or guard the op."
    if end.making == "random":
        return (
            "random",
            f"a random draw at {place}",
            f"{op} drew {now}. {beside_its_like(end)}",
            None,
        )
    if name:
        message = f"{capitalised(name)} was set to {now} here. {beside_its_like(end)}"
        return "state", name, message, f"Keep {name} in the range that its readers can take."
    if end.is_input:
        message = f"The data that came in here holds {now}. {beside_its_like(end)}"
        return "input", "a value in the data", message, "Repair, rescale or drop that data."
    if end.making == "test":
        message = f"{op} was false for every element that counted."
        return "computed", f"an empty selection at {place}", message, None
    if end.given is not None:
        message = f"{op} here brings in the constant {given}."
        fix = "Use a constant that leaves room for the arithmetic after it."
        return "constant", f"the constant {given}", message, fix if end.number else None
    if feeds_itself(chain):
        message = f"This value feeds itself from step to step, and has reached {now}."
        fix = "Bound, normalise or reset the state that is carried over."
        return "state", f"a state that is carried over at {place}", message, fix
    if end.past is None and end.trouble == "large" and chain[-2].past is not None:
        message = f"{op} here had not run before, and it passed on {now}."
        fix = "Check that this branch treats its data as the usual one does."
        return "branch", f"a branch that first ran at {place}", message, fix
    message = f"{op} gave {now} here, from ordinary operands. {beside_its_like(end)}"
    return "computed", f"{op} at {place}", message, None


def beside_its_like(value: Value) -> str:
    past = value.past
    if past and value.trouble == "large":
        if past.most * 3 < abs(value.number):
            return f"No earlier value here passed {shown(past.most, 2)}."
        return f"It is usually under {shown(min(past.usual, past.early), 2)}."
    if past and past.lowest > value.number:
        return f"No earlier value here was under {shown(past.lowest, 2)}."
    return f"Its peers are about {shown(value.peers, 2)} in size." if value.peers else ""


def links_of(chain: list[Value]) -> list[Row]:
    """From after the cause to before the trouble: the last value that each line made."""
    between = [one for one in chain[-2:0:-1] if one.site["file"]]
    places = [(innermost_line(one.site), one.site["phase"]) for one in between]
    last = [one for at, one in enumerate(between) if places[at] not in places[at + 1 : at + 2]]
    if len(last) > _MAX_LINKS:
        last[_MAX_LINKS // 2 : -_MAX_LINKS // 2] = []
    return [
        {
            "kind": "computed",
            **{key: one.site[key] for key in ("file", "line", "library")},
            "step": one.step,
            "name": one.name,
            "message": f"{_op_of(one)} gave {shown(one.number)}",
        }
        for one in last
    ]


def _op_of(value: Value) -> str:
    op = str(value.site["op"]).strip("_")
    return f"{op} in {value.site['node']}" if value.site["node"] else op


def shown(value: float, digits: int = 3) -> str:
    """A whole number may be a code, which the user knows by all its digits."""
    is_a_code = math.isfinite(value) and value == int(value) and abs(value) < 1e7
    return str(int(value)) if is_a_code else number(value, digits)
