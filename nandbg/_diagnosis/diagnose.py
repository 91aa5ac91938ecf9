"""Putting a diagnosis together."""

from dataclasses import replace

from nandbg._base.op_facts import names
from nandbg._base.places import innermost_line
from nandbg._base.text import plural
from nandbg._diagnosis import public
from nandbg._diagnosis.cause.arrivals import on_numpy_on_the_way
from nandbg._diagnosis.cause.search import cause_of_birth
from nandbg._diagnosis.cause.troubles import cause_of_trouble
from nandbg._diagnosis.cause.verdict import Blame, link
from nandbg._diagnosis.crossings import Crossings
from nandbg._diagnosis.explanation import what_happened
from nandbg._diagnosis.facts import Facts
from nandbg._diagnosis.model import Diagnosis
from nandbg._diagnosis.notes import notes_on, on_another_birth
from nandbg._diagnosis.processes import (
    counters_at,
    on_the_others,
    on_the_trials,
    over_all_ranks,
    unwatched,
)
from nandbg._diagnosis.reasons import FIND_THE_COMPILED_LINE, Reason, reason_for
from nandbg._diagnosis.story import consequences, story_of
from nandbg._diagnosis.tested import with_replay
from nandbg._diagnosis.trend import trend_behind
from nandbg._format.evidence import REPLAYED, TROUBLES, Provenance
from nandbg._format.inquiry import Inquiry
from nandbg._format.sql import Row, Source
from nandbg._reading import births, evidence, inquiries, numbering, pasts, watched
from nandbg._reading.endings import ending_of
from nandbg._reading.evidence import Cause, Hop, Incident, SiteFate
from nandbg._reading.verdict import status_of, trials_of

_SELECTING = names("where index masked_select masked_fill masked_fill_ nan_to_num")
_EXPLAINED = 8  # troubles, the earliest: each rank of a job may have the same
# The code at the origin is unsound in itself, whatever brought it to light.
_IDIOMS = ("softmax-without-maximum", "all-targets-ignored", "impossible-alignment")


def diagnose(source: Source, incident: tuple[str, int] | None = None) -> Diagnosis:
    """Diagnose the run's first harm, or one incident, given by its process's uid and its number."""
    crossings, incidents = Crossings(source), evidence.incidents(source)
    chosen_id = numbering.id_of(source, *incident) if incident and incidents else None
    story = story_of(source, crossings, incidents, chosen_id)
    story = [over_all_ranks(one, incidents) for one in story]
    trial, trials = story[0]["trial"] if story else None, trials_of(source).dicts()
    status, ending = status_of(source), ending_of(source)
    warnings = [
        w for w in _warnings(source, crossings) if trial is None or w["trial"] in (trial, None)
    ]
    if story:
        replay = evidence.replay_of(source, story[0]["id"])
        inquiry = inquiries.inquiry_of(source, story[0]["id"])
        diagnosis = with_replay(_of_harm(source, crossings, story, inquiry), replay, inquiry)
        remarks = [on_the_others(incidents, story[0]), status.doubt]
    else:
        has_trouble = bool(ending) or any(one["code"] in TROUBLES for one in warnings)
        summary = status.doubt or _summary(source, has_trouble)
        diagnosis = Diagnosis(status.verdict, explanation=summary)
        remarks = []
    if earlier := watched.earlier_part(source):
        remarks.append(f"The job was requeued. For its earlier part: nandbg why --run {earlier}")
    saved = None if story else next(filter(None, (one["capture"] for one in warnings)), None)
    return replace(
        diagnosis,
        warnings=warnings,
        capture=diagnosis.capture or saved,
        notes=[*diagnosis.notes, *filter(None, [*remarks, on_the_trials(trials, trial)])],
        unwatched=unwatched(source),
        trials=trials,
        ending=dict(ending) if ending else None,
    )


def _of_harm(
    source: Source, crossings: Crossings, story: list[Incident], inquiry: Inquiry
) -> Diagnosis:
    causes, first = crossings.causes(story), story[0]
    if not causes[first["id"]]:
        explanation = "The trace does not show where the value came from."
        return Diagnosis("harmed", harm=public.harm(first), explanation=explanation)
    origin = causes[first["id"]][0]
    incidents, path = consequences(story, causes, origin)
    facts = facts_of(source, causes[first["id"]], first)
    reason, trend = reason_for(facts), trend_behind(source, origin)
    blame = cause_of_birth(source, facts, f"{reason.what}.", first["process"], inquiry)
    counters = origin.birth["details"].get("counters") or counters_at(
        source, numbering.process_in(origin.birth["id"]), origin.birth["step"], incidents
    )
    notes = [*notes_on(source, facts, incidents, path), on_another_birth(story, causes, origin)]
    notes.append(on_numpy_on_the_way(facts))
    return Diagnosis(
        "harmed",
        origin={**public.origin(origin), "counters": counters},
        harm=public.harm(first),
        path=[public.hop(hop) for hop in path],
        explanation=what_happened(facts, reason, first),
        fixes=_fixes(facts, reason, blame, path, trend, first),
        reason=reason.code,
        trend=trend,
        notes=list(filter(None, notes)),
        incidents=[public.harm(one) for one in incidents],
        cause=blame.row(),
        chain=_chain(blame, origin, reason),
        samples=blame.samples,
    )


def _chain(blame: Blame, origin: Cause, reason: Reason) -> list[Row]:
    last = link("origin", origin.site, origin.birth["step"], None, f"{reason.what}.")
    return [last] if blame.kind == "origin" else [*blame.chain(), last]


def _fixes(
    facts: Facts, reason: Reason, blame: Blame, path: list[Hop], trend: Row | None, first: Incident
) -> list[str]:
    fixes, site = [*filter(None, [blame.fix]), reason.fix], facts.cause.site
    if blame.fix and blame.is_hidden_by_a_clamp and reason.code not in _IDIOMS:
        is_computed = facts.provenance is Provenance.COMPUTED
        fixes[1:] = (
            [f"A guard at {innermost_line(site)} would only hide it."] if is_computed else []
        )
    if first["details"].get("is_uncleared"):
        fixes.insert(0, "Call zero_grad() on the path that skips an update, too.")
    if (later := facts.first_nan()) and (then := reason_for(later)).code == "fully-masked-row":
        fixes.append(then.fix)
    if facts.is_masked_too_late(path):
        fixes.append("Mask before the arithmetic, not after it: backward visits every element.")
    if trend and trend["kind"] == "drift" and blame.kind == "origin":
        fixes.append("Look for what drives the drift, too.")
    if site["region"] and reason.code != "inside-compiled" and site["name"] != REPLAYED:
        fixes.append(FIND_THE_COMPILED_LINE)
    return fixes


def facts_of(source: Source, causes: list[Cause], incident: Incident) -> Facts:
    origin, *others = causes
    made_of = pasts.ops_of(source, origin.birth["input_ids"])
    read_by = pasts.ops_after(source, origin.birth["id"])
    return Facts(origin, others, _dropped_by(source, origin, incident), made_of, read_by)


def _dropped_by(source: Source, origin: Cause, incident: Incident) -> SiteFate | None:
    """The forward op that kept the origin's line out of the loss, if the loss stayed finite."""
    is_in_gradients = incident["details"].get("skipped_by", "guard") != "guard"
    if incident["kind"] != "gradients" and not is_in_gradients:
        return None
    sites = {origin.birth["site_id"]}
    if origin.site["phase"] == "backward":
        sites = births.bad_forward_sites(source, origin.birth["id"])
    fates = evidence.fates(source, sites)
    dropping = (f for f in fates if f["fate"] == "absorbed" and f["is_differentiated"])
    return next((fate for fate in dropping if fate["op"] in _SELECTING), None)


def _warnings(source: Source, crossings: Crossings) -> list[Row]:
    stored = evidence.warnings(source)
    causes = crossings.causes(stored)
    troubles = [one["id"] for one in stored if one["code"] in TROUBLES][:_EXPLAINED]
    warnings = [
        public.warning(
            one, causes[one["id"]], cause_of_trouble(source, one) if one["id"] in troubles else None
        )
        for one in stored
    ]
    if lost := watched.lost_records(source):
        message = (
            f"the daemon fell behind, and {plural(lost.records, 'record')} from steps "
            f"{lost.first_step} to {lost.last_step} never reached it. Harm is found without them; "
            "queries may miss ops"
        )
        warnings.append(public.warning_of_the_run("records-lost", lost.first_step, message))
    return warnings


def _summary(source: Source, has_trouble: bool) -> str:
    (state, steps), born = watched.progress(source), births.count(source)
    span = f"in {plural(steps, 'step')}" if steps else "and no optimizer step"
    harm = "No harm from NaN or Inf" if has_trouble else "No harm"
    sentence = f"{harm} {span}{' so far' if state == 'running' else ''}."
    if not born.births:
        return f"{sentence} No op made NaN or Inf."
    made = f"{plural(born.births, 'op')} at {plural(born.sites, 'site')} made NaN or Inf"
    return f"{sentence} {made} that did no damage: `nandbg query dismissed` says why."
