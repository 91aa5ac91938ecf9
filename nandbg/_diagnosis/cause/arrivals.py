"""The cause of a value that was not finite when torch first had it, met a mask, or had no eps."""

import math

from nandbg._base.op_facts import DIVISORS, family_of
from nandbg._base.text import location, number
from nandbg._diagnosis.cause.ends import shown
from nandbg._diagnosis.cause.verdict import Blame
from nandbg._diagnosis.facts import Facts, moment_of
from nandbg._format.evidence import BirthDetails, NumPyError, Provenance
from nandbg._format.inquiry import Inquiry
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Row, Source
from nandbg._reading import evidence, inquiries, training
from nandbg._reading.evidence import LOST_SITE, Cause, Site
from nandbg._reading.numbering import process_in

_ALIKE = 3.0  # decades: returns, advantages and scaling leave a value about that near its source


def blame_for_arrival(source: Source, facts: Facts, inquiry: Inquiry) -> Blame | None:
    origin, name = facts.cause, next(iter(inquiry.get("holders", [])), None)
    site, step = origin.site, origin.birth["step"]
    if facts.provenance is Provenance.ENVIRONMENT:
        sample = [_of_environment(facts.details)]
        message = f"{_gave(site, facts.details, facts.kind)}."
        if (error := _error_in(source, origin)) and error[0]["step"] == step:
            return _of_numpy(*error, f"{message} ", sample)
        return Blame(
            "environment", site, step, _subject(facts.details), message, None, None, True, sample
        )
    if facts.provenance is Provenance.UNINITIALISED:
        message = f"{name or 'This tensor'} was allocated here, and never given values."
        fix = f"Compute {name} again after this line: a state dict does not fill what it lacks."
        subject = f"the uninitialised {name or 'memory'}"
        return Blame("uninitialised", site, step, subject, message, fix if name else None, name)
    if facts.provenance is Provenance.SCALAR and facts.phase == "optimizer":
        message = f"The optimizer was given a setting that is not finite ({facts.bad_scalar})."
        return Blame("hyperparameter", site, step, "a setting of the optimizer", message)
    if facts.phase == "optimizer" and facts.is_nan and _has_no_eps(source, origin):
        message = "This optimizer has an eps of 0, so an element that has had no gradient gets 0/0."
        fix = "Give it an eps above 0, such as 1e-8."
        return Blame("hyperparameter", site, step, "an eps of 0", message, fix, "eps")
    if error := _error_in(source, origin):
        return _of_numpy(*error, "", [])
    if name and facts.provenance is Provenance.INPUT:
        message = f"The values that came in here have {facts.kind} in {name}."
        fix = f"Check {name} in the saved state, and go back to an earlier one if it is ruined."
        return Blame("loaded-state", site, step, f"the loaded {name}", message, fix, name)
    return _of_a_mask(facts)


def _has_no_eps(source: Source, origin: Cause) -> bool:
    is_a_division = family_of(origin.site["op"]) in DIVISORS or "fused" in str(origin.site["op"])
    process, step = process_in(origin.birth["id"]), origin.birth["step"]
    return is_a_division and training.least_eps(source, process, step) == 0


def _of_a_mask(facts: Facts) -> Blame | None:
    masks = [one for one in facts.others if one.birth["provenance"] is Provenance.DELIBERATE]
    if not (masks and facts.provenance is Provenance.COMPUTED and facts.is_nan):
        return None
    if facts.were_finite:  # the mask reached the harm, and not this op
        return None
    site, origin = masks[0].site, facts.cause.site
    message = (
        "This line writes an infinity on purpose, and it reached "
        f"{location(origin['file'], origin['line'])}, which cannot take one."
    )
    return Blame("constant", site, masks[0].birth["step"], "a mask", message, None, None, False)


def _error_in(source: Source, cause: Cause) -> tuple[NumPyError, Site] | None:
    if (error := cause.birth["details"].get("after_error")) is None:
        return None
    id = cause.birth["id"] // PROCESS_SPAN * PROCESS_SPAN + error["site"]
    return error, evidence.sites(source, {id}).get(id, LOST_SITE)


def _of_numpy(error: NumPyError, site: Site, after: str, samples: list[Row]) -> Blame:
    message = (
        f'NumPy warned here{_inside(error)}: "{error["message"]}". {after}That this made the '
        "value is inferred."
    )
    fix = 'Guard that NumPy operation. np.seterr(all="raise") makes the run stop at it.'
    return Blame(
        "numpy", site, error["step"], "an error in NumPy", message, fix, None, True, samples
    )


def on_numpy_on_the_way(facts: Facts) -> str | None:
    """A normaliser's running statistics, for one, keep a value for good."""
    errors = [one.birth["details"].get("after_error") for one in facts.others]
    error = next((one for one in errors if one and one["inside"]), None)
    if error is None or facts.provenance is not Provenance.ENVIRONMENT:
        return None
    return f'On its way, NumPy warned{_inside(error)}: "{error["message"]}".'


def _inside(error: NumPyError) -> str:
    return f" in {', under '.join(error['inside'][:2])}" if error["inside"] else ""


def blame_for_outlier(source: Source, value: float, step: int) -> Blame | None:
    """The environment's outlier that a large input was most likely made of."""

    def distance(outlier: inquiries.Outlier) -> float:
        return round(abs(math.log10(abs(float(outlier.details["results"][0]) / value))), 1)

    near = [
        one for one in inquiries.outliers(source) if one.step <= step and distance(one) < _ALIKE
    ]
    if not near:
        return None
    site_id, step, details = min(near, key=distance)
    site = evidence.sites(source, {site_id}).get(site_id, LOST_SITE)
    message = (
        f"{_gave(site, details, shown(float(details['results'][0])))}. No earlier one passed "
        f"{number(float(details['usual']), 2)}. That the tensor's value came of it is inferred."
    )
    fix = f"Find out why the environment gave that {details['part']}, or bound it in a wrapper."
    subject, samples = _subject(details), [_of_environment(details)]
    return Blame(
        "environment", site, step, subject, message, fix, details.get("key"), True, samples
    )


def _subject(details: BirthDetails) -> str:
    return f"the environment's {details.get('part', 'output')}"


def _gave(site: Site, details: BirthDetails, what: str) -> str:
    return f"{site['via']} returned {what} in its {site['name']}{moment_of(details)}"


def _of_environment(details: BirthDetails) -> Row:
    known = {key: details.get(key) for key in ("episode", "time_step", "key")}
    return {"index": details.get("environment"), "row": None, "proved": False, **known}
