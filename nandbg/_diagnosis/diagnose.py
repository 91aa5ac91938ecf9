"""Putting a diagnosis together."""

from nandbg._diagnosis import evidence
from nandbg._diagnosis.evidence import PROCESS_SPAN, Cause, Row
from nandbg._diagnosis.explanation import first_nan, is_masked_too_late, notes_on, what_happened
from nandbg._diagnosis.facts import Facts
from nandbg._diagnosis.model import Diagnosis
from nandbg._diagnosis.reasons import reason_for
from nandbg._diagnosis.trend import trend_behind
from nandbg._diagnosis.verdict import status_of
from nandbg._output import location, plural
from nandbg._sql import Source

_HARM_FIELDS = ("kind", "step", "message", "file", "line", "rank", "via")
_ENDINGS = ("exception", "exit")
_SELECTING = ("where", "index", "masked_select", "masked_fill", "masked_fill_", "nan_to_num")
_SUMMARY = """
    SELECT (SELECT state FROM run), (SELECT count(DISTINCT step) FROM steps),
        count(*), count(DISTINCT site_id) FROM raw.ops WHERE born_nan OR born_inf"""
_LOST = """
    SELECT sum(records), min(first_step), max(last_step) FROM gaps WHERE reason = 'lost'"""
_RECEIVED = """
    SELECT finding_id FROM raw.causes JOIN raw.births ON id = birth_id
    GROUP BY finding_id HAVING arg_min(provenance, created_id) = 'received'"""
_FORWARD_SITE = """
    SELECT site_id FROM raw.ops WHERE (has_nan OR has_inf) AND id = (
        SELECT forward_id FROM raw.nodes
        WHERE id = (SELECT node_id FROM raw.ops WHERE id = {id}))"""


def diagnose(source: Source, incident: tuple[str, int] | None = None) -> Diagnosis:
    """Of the run's first harm, or of one incident, given by its process's uid and its number."""
    status, warnings = status_of(source), _warnings(source)
    incidents = _from(source, evidence.incidents(source), incident)
    if not incidents:
        explanation = status.doubt or _summary(source)
        return Diagnosis(status.verdict, explanation=explanation, warnings=warnings)
    causes = evidence.causes(source, incidents)
    first = incidents[0]
    if not causes[first["id"]]:
        explanation = status.doubt or "The trace does not show where the value came from."
        return Diagnosis("harmed", None, _harm(first), explanation=explanation, warnings=warnings)
    origin, *others = causes[first["id"]]
    later_damage = _by_another_birth(incidents, causes, origin)
    incidents, path = _consequences(incidents, causes, origin)
    facts = Facts(origin, others, _dropped_by(source, origin, first))
    reason = reason_for(facts)
    fixes = [reason.fix]
    if (later := first_nan(facts)) and (then := reason_for(later)).code == "fully-masked-row":
        fixes.append(then.fix)
    if is_masked_too_late(facts, path):
        fixes.append("Mask before the arithmetic, not after it: backward visits every element.")
    trend = trend_behind(source, origin)
    if trend and trend["kind"] == "drift":
        fixes.append("Look for what drives the drift, too.")
    return Diagnosis(
        "harmed",
        origin=origin.as_origin(),
        harm=_harm(first),
        path=path,
        explanation=what_happened(facts, reason, first),
        fixes=fixes,
        warnings=warnings,
        reason=reason.code,
        trend=trend,
        notes=[
            *notes_on(source, facts, incidents, path),
            *filter(None, [later_damage, status.doubt]),
        ],
        incidents=[_harm(one) for one in incidents],
    )


def _from(source: Source, incidents: list[Row], chosen: tuple[str, int] | None) -> list[Row]:
    """The first incident of each kind in one process, starting at the chosen one."""
    if not incidents:
        return []
    if chosen is None:  # a rank that was only sent the value knows the least
        received = {finding for [finding] in source.sql(_RECEIVED).rows}
        start = min(incidents, key=lambda incident: incident["id"] in received)["id"]
    else:
        [[process]] = source.sql("SELECT process FROM raw.processes WHERE uid = ?", chosen[:1]).rows
        start = process * PROCESS_SPAN + chosen[1]
    end = (start // PROCESS_SPAN + 1) * PROCESS_SPAN
    incidents = [incident for incident in incidents if start <= incident["id"] < end]
    firsts: dict[str, Row] = {}
    for incident in incidents:
        firsts.setdefault(incident["kind"], incident)
    return list(firsts.values())


def _consequences(
    incidents: list[Row], causes: dict[int, list[Cause]], origin: Cause
) -> tuple[list[Row], list[Row]]:
    """The incidents that this origin reached, and its path to the weights if it got that far."""
    reached = {
        incident["kind"]: (incident, cause)
        for incident in incidents
        for cause in causes[incident["id"]]
        if cause.birth["id"] == origin.birth["id"]
    }
    _, furthest = reached.get("parameters") or reached.get("gradients") or (None, origin)
    unexplained = [i for i in incidents if i["kind"] in _ENDINGS and not causes[i["id"]]]
    return [*(incident for incident, _ in reached.values()), *unexplained], furthest.hops


def _by_another_birth(
    incidents: list[Row], causes: dict[int, list[Cause]], origin: Cause
) -> str | None:
    """One fault is often born twice, in forward and again in backward."""
    weights = next((incident for incident in incidents if incident["kind"] == "parameters"), None)
    behind = causes[weights["id"]] if weights else []
    if not (weights and behind) or origin.birth["id"] in (one.birth["id"] for one in behind):
        return None
    site = behind[0].site
    return (
        f"After step {weights['step']}, {weights['message']}, from a birth in "
        f"{site['phase']} at {location(site['file'], site['line'])}."
    )


def _harm(incident: Row) -> Row:
    return {name: incident[name] for name in _HARM_FIELDS}


def _dropped_by(source: Source, origin: Cause, incident: Row) -> Row | None:
    """Only when the loss stayed finite, since otherwise nothing was hidden from it."""
    if incident["kind"] != "gradients":
        return None
    sites = {origin.birth["site_id"]}
    if origin.site.get("phase") == "backward":
        sites = {site for [site] in source.sql(_FORWARD_SITE.format(id=origin.birth["id"])).rows}
    fates = evidence.fates(source, sites)
    dropping = (f for f in fates if f["fate"] == "absorbed" and f["phase"] == "forward")
    return next((fate for fate in dropping if fate["op"] in _SELECTING), None)


def _warnings(source: Source) -> list[Row]:
    stored = evidence.warnings(source)
    causes = evidence.causes(source, stored)
    warnings = [
        {
            **{name: warning[name] for name in ("code", "step", "message", "file", "line", "rank")},
            "origin": next((cause.as_origin() for cause in causes[warning["id"]]), None),
        }
        for warning in stored
    ]
    [[lost, first_step, last_step]] = source.sql(_LOST).rows
    if lost:
        message = (
            f"the daemon fell behind, and {plural(int(lost), 'record')} from steps {first_step} "
            f"to {last_step} never reached it. Harm is found without them; queries may miss ops"
        )
        unplaced = dict.fromkeys(("file", "line", "rank", "origin"))
        warnings.append(
            {"code": "records-lost", "step": first_step, "message": message, **unplaced}
        )
    return warnings


def _summary(source: Source) -> str:
    [[state, steps, births, sites]] = source.sql(_SUMMARY).rows
    span = f"in {plural(steps, 'step')}" if steps else "and no optimizer step"
    ending = {"running": " so far", "killed": ", up to the moment that the process was killed"}
    sentence = f"No harm {span}{ending.get(state, '')}."
    if not births:
        return f"{sentence} No op made NaN or Inf."
    made = f"{plural(births, 'op')} at {plural(sites, 'site')} made NaN or Inf"
    return f"{sentence} {made} that did no damage: `nandbg query dismissed` says why."
