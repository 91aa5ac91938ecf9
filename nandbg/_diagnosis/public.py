"""Typed evidence as the plain dicts of a Diagnosis. Their keys, and the keys' order, are public."""

from collections.abc import Mapping

from nandbg._diagnosis.cause.verdict import Blame
from nandbg._format.sql import Row
from nandbg._reading.evidence import Cause, Hop, Incident, TracerWarning

_WHO = ("rank", "process", "role", "trial", "host", "pid")
_PLACE = ("phase", "op", "node", "forward_op", "module", "file", "line", "via", "region", *_WHO)
_WARNING = ("code", "step", "message", "file", "line", "rank", "trial")


def origin(cause: Cause) -> Row:
    details, columns = (
        cause.birth["details"],
        [cause.site["first_column"], cause.site["end_column"]],
    )
    return {
        **_picked(cause.birth, "id", "step", "kind"),
        **_picked(cause.site, *_PLACE, "model", "source", "name", "library"),
        "episode": details.get("episode"),
        "time_step": details.get("time_step"),
        "columns": None if None in columns else columns,
    }


def hop(hop: Hop) -> Row:
    return _picked(hop, "id", "step", *_PLACE, "inferred", "library")


def harm(incident: Incident) -> Row:
    fields = _picked(incident, "kind", "step", "message", "file", "line", "via", *_WHO)
    return {**fields, "counters": incident["details"].get("counters", {})}


def warning(found: TracerWarning, causes: list[Cause], blame: Blame | None) -> Row:
    return {
        **_picked(found, *_WARNING),
        "origin": origin(causes[0]) if causes else None,
        "cause": blame.row() if blame else None,
        "samples": blame.samples if blame else [],
        "chain": blame.chain() if blame else [],
        "fixes": [blame.fix] if blame and blame.fix else [],
        "capture": found["details"].get("capture"),
    }


def warning_of_the_run(code: str, step: int, message: str) -> Row:
    """One that belongs to no line or process."""
    unknown = dict.fromkeys([*_WARNING, "origin", "cause"])
    empty: Row = {"samples": [], "chain": [], "fixes": [], "capture": None}
    return {**unknown, **empty, "code": code, "step": step, "message": message}


def _picked(row: Mapping[str, object], *names: str) -> Row:
    return {name: row[name] for name in names}
