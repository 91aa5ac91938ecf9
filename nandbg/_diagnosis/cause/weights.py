"""Why training moved a parameter to where it fails: a setting, a batch, or a term of the loss."""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import median

from nandbg._base import drift
from nandbg._base.places import innermost_line
from nandbg._base.text import number
from nandbg._diagnosis.cause.ends import shown
from nandbg._diagnosis.cause.values import Value
from nandbg._diagnosis.cause.verdict import Blame
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source
from nandbg._reading import evidence, training
from nandbg._reading.evidence import LOST_SITE, Site
from nandbg._reading.numbering import parameter_names
from nandbg._reading.terms import Term, terms_at
from nandbg._reading.training import GroupSettings, Point

_RAISED = 3.0  # times, in one change: a schedule moves by less
_SOON = 50  # steps after a change, within which trouble is put down to it
_QUICK = 100  # steps: a weight that leaves its range in fewer was thrown, and did not drift
_EXPLODED = 100.0  # times the loss from before

# Given a step, what made its loss jump, unless that was the weights.
OfTheBatch = Callable[[int], Blame | None]


def blame_for_weight(
    source: Source,
    process: int,
    parameter: int | None,
    step: int,
    of_the_batch: OfTheBatch,
    is_thrown: bool,
    value: Value | None = None,
) -> Blame | None:
    """By default it is about the one that grew most. `is_thrown`: if early, it was no drift."""
    parameter = parameter or training.grown_most(source, process, step, None)
    if parameter is None:
        return None
    names = parameter_names(source, process, [parameter % PROCESS_SPAN])
    name = (value and value.name) or next(iter(names), "a parameter")
    history = training.hyperparameters(source, parameter, step)
    norms = training.weight_norms(source, parameter, step - 1)
    losses = training.losses(source, history[-1].optimizer_id, step) if history else []
    since = drift.start_of_growth([one.value for one in norms])
    start = step if since is None else norms[since].step
    moved = _moved(name, value, norms)
    if found := _senseless(source, history, moved):
        return found
    jump = _jump_before(losses, start)
    if jump is not None and (found := of_the_batch(jump)):
        return found
    if not history:
        site = value.site if value else LOST_SITE
        return Blame("parameter", site, start, f"a drift of {name}", moved, _hold(name), name)
    site, settings = _site_of(source, history[-1]), history[-1]
    rate = f"{settings.kind}'s learning rate"
    if raised := _raise_before(history, min(start, jump or start)):
        before, after = (number(one.values["lr"], 3) for one in raised)
        message = f"{rate} rose from {before} to {after} at step {raised[1].step}. {moved}"
        fix = "Check what sets the learning rate there, and keep it nearer to what it was."
        return Blame(
            "hyperparameter", site, raised[1].step, "the learning rate", message, fix, "lr"
        )
    now = number(settings.values.get("lr", math.nan), 3)
    if idle := _idle_before(source, parameter, step, settings):
        message = (
            f"{name} had no gradient for {idle:,} steps, so {settings.kind}'s second moment for it "
            "decayed to nothing, and its next steps were far too large."
        )
        fix = "Use amsgrad=True or a larger eps, or a beta2 nearer to 1."
        return Blame("state", site, step, f"{settings.kind}'s second moment", message, fix, name)
    if value is None and since is None and not _has_exploded(losses):
        return None
    if _has_exploded(losses) or (is_thrown and norms and step - norms[0].step < _QUICK):
        momentum = settings.values.get("momentum", 0) if settings.kind == "SGD" else 0
        also = f", with momentum {number(momentum)}," if momentum else ""
        message = f"{rate} of {now}{also} is too large for this model and data. {moved}"
        fix = "Lower the learning rate, or scale the inputs and targets to about 1."
        return Blame("hyperparameter", site, start, "the learning rate", message, fix, "lr")
    when = "" if since is None else f" since step {start}"
    message = f"{moved} It has drifted{when}, at a learning rate of {now}."
    if term := _pushing(source, process, parameter, norms[0].step if norms else 0, step - 1):
        place = innermost_line(term._asdict())
        message += (
            f" Of the loss's terms that reach it, `{term.text}` ({place}) moved most meanwhile."
        )
    fix = _hold(name) + (" Or give that term less weight." if term else "")
    return Blame("parameter", site, start, f"a drift of {name}", message, fix, name)


def _hold(name: str) -> str:
    return f"Hold {name} in range: clamp it after each update, or give it weight decay."


def _moved(name: str, value: Value | None, norms: list[Point]) -> str:
    if value is not None:
        first = value.peers if value.trouble == "large" else value.given
        start = f" from {shown(first, 2)}" if value.setting and first is not None else ""
        return f"Training took {name}{start} to {shown(value.number)}."
    if not norms:
        return ""
    before, after = (number(one.value, 2) for one in (norms[0], norms[-1]))
    return f"Training took the norm of {name} from {before} to {after}."


def _site_of(source: Source, settings: GroupSettings) -> Site:
    return evidence.sites(source, {settings.site_id}).get(settings.site_id, LOST_SITE)


def _senseless(source: Source, history: list[GroupSettings], moved: str) -> Blame | None:
    """A setting under which the optimizer climbs or runs away, whatever the problem is."""
    for settings in history:
        values, kind = settings.values, settings.kind
        rate, decay = values.get("lr", 0), values.get("weight_decay", 0)
        name = None
        if rate < 0:
            name, fault = "lr", "learning rate turned negative"
            fix = "Give the scheduler the real number of steps, or stop the rate at 0."
        elif values.get("momentum", 0) >= 1 or values.get("beta2", 0) > 1:
            name = "momentum" if values.get("momentum", 0) >= 1 else "beta2"
            fault, fix = f"{name} reached 1", f"Keep the {name} below 1."
        elif decay < 0 or (rate * decay > 2 and kind in ("SGD", "AdamW")):
            name, fault = "weight_decay", "weight decay began to grow the weights"
            fix = "Keep the weight decay between 0 and 1 over the learning rate."
        if name and _lasts(history, settings, name):
            last = number(history[-1].values[name], 3)
            message = f"{kind}'s {fault} at step {settings.step}, and is now {last}. {moved}"
            subject = "the learning rate" if name == "lr" else f"the {name.replace('_', ' ')}"
            site = _site_of(source, settings)
            return Blame("hyperparameter", site, settings.step, subject, message, fix, name)
    return None


def _lasts(history: list[GroupSettings], settings: GroupSettings, name: str) -> bool:
    edge = 1 if name in ("momentum", "beta2") else 0
    return (history[-1].values.get(name, edge) >= edge) == (settings.values[name] >= edge)


def _raise_before(
    history: list[GroupSettings], start: int
) -> tuple[GroupSettings, GroupSettings] | None:
    for before, after in reversed(list(pairwise(history))):
        rates = before.values.get("lr", 0), after.values.get("lr", 0)
        if 0 < _RAISED * rates[0] <= rates[1] and start - _SOON <= after.step <= start:
            return before, after
    return None


def _idle_before(source: Source, parameter: int, step: int, settings: GroupSettings) -> int | None:
    """For how long it had no gradient until just now, if that outlasted the optimizer's memory."""
    if not 0 < (beta2 := settings.values.get("beta2", 0)) < 1:
        return None
    norms = training.gradient_norms(source, parameter, step)
    woke = max((one.step for one in norms if not one.value), default=-math.inf)
    slept = max((one.step for one in norms if one.value and one.step < woke), default=None)
    if slept is None or step - woke > _SOON or (woke - slept) * (1 - beta2) < 3:
        return None
    return int(woke - slept)


def _jump_before(losses: list[Point], start: int) -> int | None:
    """The step, at or just before that one, at which the loss first leapt from its level."""
    values = [abs(one.value) for one in losses]
    near = [at for at, one in enumerate(losses) if start - _SOON <= one.step <= start and at > 1]
    leaps = (at for at in near if values[at] > _EXPLODED * median(values[max(at - _SOON, 0) : at]))
    return next((losses[at].step for at in leaps), None)


def _has_exploded(losses: list[Point]) -> bool:
    early = [abs(one.value) for one in losses[: drift.MIN_EARLY]]
    return len(losses) > 1 and losses[-1].value > _EXPLODED * min(early) > 0


def _pushing(source: Source, process: int, parameter: int, first: int, last: int) -> Term | None:
    """A drift is downhill for the term that drives it, so that term's value goes with it."""
    ends = [training.leaf_of(source, parameter, first, last, is_last) for is_last in (False, True)]
    if not all(ends):
        return None
    before, after = (terms_at(source, process, step, node) for node, step in ends)
    then = {(term.text, term.line): term.value or 0 for term in before}
    moves = [
        (abs(term.value - then[term.text, term.line]), term)
        for term in after
        if term.feeds and term.value is not None and term.is_finite
        if (term.text, term.line) in then
    ]
    return max(moves, key=lambda move: move[0])[1] if len(after) > 1 and moves else None
