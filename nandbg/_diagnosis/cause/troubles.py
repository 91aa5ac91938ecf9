"""The cause of a warning of a run that is ruined without a NaN."""

from nandbg._base.text import location
from nandbg._diagnosis.cause import arrivals
from nandbg._diagnosis.cause.search import cause_of_growth, cause_of_loss, cause_of_record
from nandbg._diagnosis.cause.verdict import Blame
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source
from nandbg._reading import evidence, inquiries
from nandbg._reading.evidence import LOST_SITE, Site, TracerWarning

_JUST_BEFORE = 20  # steps: gradients are looked at only now and then


def cause_of_trouble(source: Source, warning: TracerWarning) -> Blame | None:
    details, process, step = warning["details"], warning["process"], warning["step"]
    base, code = process * PROCESS_SPAN, warning["code"]
    if code == "updates-stalled":
        return _of_a_stall(source, warning)
    if "outlier" in details:
        return arrivals.blame_for_outlier(source, float(details["outlier"]), step)
    if "record" in details:
        return cause_of_record(source, process, base + details["record"])
    leaps = [one for one in inquiries.leaps(source, process) if step - _JUST_BEFORE <= one <= step]
    leap = step if code in ("loss-spike", "state-poisoned") else max(leaps, default=None)
    found = None if leap is None else cause_of_loss(source, process, leap, may_be_weights=False)
    if found is not None and found.kind != "computed":
        return found

    parameter = base + details["parameter"] if "parameter" in details else None
    until = details.get("until", step) if code == "diverged" else step
    if code == "loss-spike" and parameter is None:  # nothing shows that an update did it
        return cause_of_loss(source, process, step, may_be_weights=True)
    return cause_of_growth(source, process, parameter, until, is_thrown=True) or found


def _of_a_stall(source: Source, warning: TracerWarning) -> Blame:
    details, step = warning["details"], warning["step"]
    site = _site(source, warning["site_id"])
    if "guard" in details:
        guard = _site(source, warning["process"] * PROCESS_SPAN + details["guard"])
        message = f"This test stands before the update at {location(site['file'], site['line'])}."
        fix = "Check why it always goes one way. A threshold must adapt on skipped steps too."
        return Blame("state", guard, step, "a test that skips every update", message, fix)
    if "setting" in details:
        message = "The gradients are not 0, and the steps are too small to change any weight."
        fix = "Check the schedule's length. Keep the weights in float32, so that small steps count."
        return Blame("hyperparameter", site, step, "the learning rate", message, fix, "lr")
    message = "Backward goes on, and this update does not get its gradients."
    fix = "Check that it is reached, and that the optimizer has the parameters of the model in use."
    return Blame("state", site, step, "an update that does nothing", message, fix)


def _site(source: Source, id: int | None) -> Site:
    return evidence.sites(source, {id or 0}).get(id or 0, LOST_SITE)
