"""The notes of a diagnosis: why masks and clipping did not help, and what is only inferred."""

from itertools import pairwise

from nandbg._base.text import location, plural
from nandbg._diagnosis.facts import Facts
from nandbg._diagnosis.reasons import reason_for
from nandbg._diagnosis.text import who
from nandbg._format.evidence import ENVIRONMENT, Extent, Provenance
from nandbg._format.sql import Source
from nandbg._reading.evidence import Cause, Hop, Incident, Place
from nandbg._reading.numbering import parameter_names
from nandbg._reading.watched import loops_without_steps

_NAMED = 4  # parameters or births: a note has room for no more


def notes_on(source: Source, facts: Facts, incidents: list[Incident], path: list[Hop]) -> list[str]:
    # Once the weights are bad, so are the gradients, and that is no news.
    hit = next((i for i in incidents if i["kind"] in ("gradients", "parameters")), None)
    notes = [
        *(_on_the_skips(facts, one) for one in incidents if one["kind"] == "skipped-updates"),
        _survived_masking(facts, path),
        _on_gradients(source, hit, path) if hit and hit["kind"] == "gradients" else None,
        _on_the_link(path),
        _on_the_rivals(facts),
        _on_the_unmeasured(facts),
        _on_the_other_times(facts),
        _on_the_first_nan(facts),
        _on_the_numbering(source, facts.cause),
    ]
    if any(incident["kind"] == "running-statistic" for incident in incidents[:1]):
        notes.append("Running statistics are written in forward, so skipping the step is too late.")
    return list(dict.fromkeys(filter(None, notes)))


def on_another_birth(
    story: list[Incident], causes: dict[int, list[Cause]], origin: Cause
) -> str | None:
    """What hit the weights, if the origin did not. One fault is often born again in backward."""
    weights = next((incident for incident in story if incident["kind"] == "parameters"), None)
    behind = causes[weights["id"]] if weights else []
    if not (weights and behind) or origin.birth["id"] in (one.birth["id"] for one in behind):
        return None
    site = behind[0].site
    return (
        f"After step {weights['step']}, {weights['message']}, from a birth in "
        f"{site['phase']} at {_place(site)}."
    )


def _on_the_skips(facts: Facts, incident: Incident) -> str:
    details, site = incident["details"], facts.cause.site
    if details["is_uncleared"]:
        return (
            f"The program tested the gradients at {_place(incident)}, and they were never cleared: "
            "the same value was still in them at the next update."
        )
    if details["skipped_by"] != "scaler":
        return f"The program saw the value at {_place(incident)}, and no update followed."
    module = ".".join(dict.fromkeys(filter(None, (site["model"], site["module"]))))
    inside = f", in {module}" if module else ""
    if facts.phase == "backward":
        return "GradScaler skipped them, and lowering its scale did not help."
    return f"GradScaler skipped them, but no scale can cure a value born in forward{inside}."


def _survived_masking(facts: Facts, path: list[Hop]) -> str | None:
    if not facts.is_masked_too_late(path):
        return None
    return (
        f"{facts.dropper} kept it out of the loss, but backward used the saved value, and a zero "
        "gradient does not cancel it."
    )


def _on_gradients(source: Source, incident: Incident, path: list[Hop]) -> str:
    after, before = incident["details"], incident["details"]["before_clipping"]
    first = before if before["parameters"] else after
    names = parameter_names(source, incident["process"], first["first_hit"][:_NAMED])
    more = first["parameters"] - len(names)
    listed = ", ".join(names) + (f" and {more:,} more" if more else "")
    hit = f"{first['parameters']:,} of {plural(first['of_parameters'], 'gradient')}"
    sentence = f"{'Backward hit' if first is before else 'It hit'} {hit}: {listed}."
    if not any("clip_grad" in (hop["via"] or "") for hop in path):
        return sentence
    spread = None
    if before["nan"] is None and after["parameters"] > before["parameters"]:
        spread = f"to {after['parameters']:,}"
    elif before["nan"] is not None and _count(after) > _count(before):
        spread = f"from {_count(before):,} elements to {_count(after):,}"
    if spread:
        return f"{sentence} Clipping spread it {spread}: the norm itself was not finite."
    return f"{sentence} Clipping cannot repair that."


def _count(extent: Extent) -> int:
    return (extent["nan"] or 0) + (extent["inf"] or 0)


def _on_the_link(path: list[Hop]) -> str | None:
    for left, back in pairwise(path):
        if back["process"] != left["process"]:
            link = " That these are the same value is inferred." if back["inferred"] else ""
            return (
                f"It went from {who(left)} to {who(back)}, which first had it at step "
                f"{back['step']}, at {_place(back)}.{link}"
            )
        if back["inferred"] and left["op"] == ENVIRONMENT:
            return (
                f"A tensor first held such a value at step {back['step']}, at {_place(back)}. That "
                "it came from the environment is inferred."
            )
        if back["inferred"]:
            return (
                f"It left torch at {_place(left)}, and a non-finite value came back at "
                f"{_place(back)}. That these are the same is inferred."
            )
    return None


def _on_the_rivals(facts: Facts) -> str | None:
    """The other births that may be the cause, where only whole tensors were followed."""
    rivals = [
        f"{cause.site['op']} at {_place(cause.site)}, step {cause.birth['step']}"
        for cause in facts.others
        if cause.birth["details"].get("deferred")
        if cause.birth["provenance"] is not Provenance.DELIBERATE
        if cause.birth["details"]["unsure"] or cause.birth["kind"] == facts.cause.birth["kind"]
        if _place(cause.site) != _place(facts.cause.site)
    ]
    if not rivals:
        return None
    return (
        "These values were on a device, and no replay told their elements apart. The cause may "
        f"instead be {', or '.join(list(dict.fromkeys(rivals))[:_NAMED])}."
    )


def _on_the_unmeasured(facts: Facts) -> str | None:
    if (place := facts.cause.birth["details"].get("after_unmeasured")) is None:
        return None
    return (
        "Its operand was on a device, and was overwritten before it could be measured. The birth "
        f"may instead be in any op on that tensor from {place} on."
    )


def _on_the_other_times(facts: Facts) -> str | None:
    if not facts.cause.birth["details"].get("one_of_many"):
        return None
    return (
        "That line makes such values routinely, and several shared a tensor. The step and the "
        "elements shown may be those of another of them."
    )


def _on_the_first_nan(facts: Facts) -> str | None:
    if (later := facts.first_nan()) is None:
        return None
    site, step = later.cause.site, later.cause.birth["step"]
    when = "" if step == facts.cause.birth["step"] else f", at step {step}"
    op = f"{site['op']} in {site['node']}" if site["node"] else site["op"]
    if site["phase"] == "input":
        return f"The Inf became NaN outside torch, and came in at {_place(site)}{when}."
    reason = reason_for(later)
    how = reason.what if reason.code == "fully-masked-row" else later.expression(0)
    return f"The Inf became NaN in {op}, at {_place(site)}{when}." + (f" {how}." if how else "")


def _on_the_numbering(source: Source, origin: Cause) -> str | None:
    if origin.birth["step"] or not loops_without_steps(source, origin.birth["site_id"]):
        return None
    return "No optimizer step was seen, so all of it is step 0. tracer.step(n) numbers your loop."


def _place(row: Place | Incident) -> str:
    return location(row["file"], row["line"])
