"""Incidents, warnings and the births behind them, read from a trace as typed rows."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, cast

from nandbg._format.evidence import (
    BirthDetails,
    BirthKind,
    Fate,
    HarmKind,
    IncidentDetails,
    Phase,
    Provenance,
    ReplayDetails,
    WarningCode,
)
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source, id_list

_Typed = TypeVar("_Typed")

_FINDINGS = f"""
    SELECT f.*, s.file, s.line, s.via, p.process, p.rank, p.role, p.trial, p.host, p.pid
    FROM {{table}} f LEFT JOIN sites s ON s.site = f.site_id
    JOIN processes p ON p.process = f.id // {PROCESS_SPAN} ORDER BY {{order}}"""
_INCIDENTS = """(
    FROM (FROM raw.incidents UNION ALL FROM raw.suspicions)
    WHERE id IN (SELECT id FROM incidents))"""
_SITES = """
    SELECT s.*, f.first_column, f.end_column, p.role, p.host, p.pid,
        (SELECT {{'file': file, 'line': line, 'function': function, 'source': source}}
         FROM raw.frames WHERE id = r.library_frame_id) AS library
    FROM sites s JOIN raw.sites r ON r.id = s.site LEFT JOIN raw.frames f ON f.id = r.frame_id
    JOIN processes p USING (process)
    WHERE s.site IN ({ids})"""
_CAUSES = f"""
    SELECT b.*, c.op_ids, c.site_ids, c.steps, c.inferred, c.finding_id
    FROM raw.causes c JOIN raw.births b ON b.id = c.birth_id
    WHERE c.finding_id IN ({{ids}})
    QUALIFY coalesce(c.edition, 0) = max(coalesce(c.edition, 0)) OVER (PARTITION BY c.finding_id)
    ORDER BY b.provenance = '{Provenance.DELIBERATE}', b.created_id, b.id"""
_FATES = """
    SELECT f.birth_site_id, f.fate, s.site, s.op, s.phase, s.file, s.line,
        EXISTS (FROM sites b WHERE (b.forward_op, b.file, b.line) = (s.op, s.file, s.line))
            AS is_differentiated
    FROM raw.fates f JOIN sites s ON s.site = f.site_id
    WHERE f.birth_site_id IN ({ids}) ORDER BY f.rowid"""


class Who(TypedDict):
    """What tells a process from the run's others, in a person's terms."""

    rank: int | None
    role: str | None
    trial: str | None
    host: str | None
    pid: int | None


class LibraryFrame(TypedDict):
    """The library's line that called torch, under a line of the user's."""

    file: str
    line: int
    function: str
    source: str


class Place(Who):
    """Where an op ran: in which process and phase, and on which line."""

    process: int | None
    phase: Phase | None
    op: str | None
    node: str | None
    forward_op: str | None
    module: str | None
    file: str | None
    line: int | None
    via: str | None
    region: str | None
    library: LibraryFrame | None


class Site(Place):
    """An op at one stack. Every field is None if the site's definition was lost."""

    site: int | None
    model: str | None
    name: str | None
    function: str | None
    source: str | None
    first_column: int | None
    end_column: int | None


class Hop(Place):
    """One op on a value's path from its birth to a finding."""

    id: int | None  # None where no op was recorded, as at a handoff
    step: int
    inferred: bool  # the link from the hop before it is a guess


class Birth(TypedDict):
    """An op that made a value non-finite, or an input that already was."""

    id: int
    step: int
    site_id: int
    kind: BirthKind
    provenance: Provenance
    input_ids: list[int | None]
    details: BirthDetails


class Finding(Who):
    """What an incident and a warning have in common."""

    id: int
    process: int
    step: int
    site_id: int | None
    message: str
    file: str | None
    line: int | None
    via: str | None
    details: IncidentDetails


class Incident(Finding):
    """A harm that a process found."""

    kind: HarmKind
    time: str


class TracerWarning(Finding):
    """Trouble that a process found, and that had done no harm yet."""

    code: WarningCode


class SiteFate(TypedDict):
    """What became of the values born at one site, and at which op."""

    birth_site_id: int
    fate: Fate
    site: int
    op: str | None
    phase: Phase
    file: str | None
    line: int | None
    is_differentiated: bool  # a backward pass has gone through that op


@dataclass(frozen=True)
class Cause:
    """A birth that reached a finding, with its site and the path that it took."""

    birth: Birth
    site: Site
    hops: list[Hop]


def as_typed(kind: type[_Typed], row: Mapping[str, Any]) -> _Typed:
    """The fields that a TypedDict declares. A query that lacks one fails here, and not later."""
    return cast(_Typed, {name: row[name] for name in kind.__annotations__})


LOST_SITE = as_typed(Site, dict.fromkeys(Site.__annotations__))


def incidents(source: Source) -> list[Incident]:
    rows = source.sql(_FINDINGS.format(table=_INCIDENTS, order="time, id")).dicts()
    return [as_typed(Incident, _parsed(row)) for row in rows]


def replay_of(source: Source, incident_id: int) -> ReplayDetails | None:
    row = source.sql("SELECT details FROM raw.replays WHERE incident_id = ?", [incident_id]).first()
    return cast(ReplayDetails, _parsed(row)["details"]) if row else None


def warnings(source: Source) -> list[TracerWarning]:
    rows = source.sql(_FINDINGS.format(table="raw.warnings", order="step, id")).dicts()
    return [as_typed(TracerWarning, _parsed(row)) for row in rows]


def sites(source: Source, ids: set[int]) -> dict[int, Site]:
    rows = source.sql(_SITES.format(ids=id_list(ids))).dicts()
    return {row["site"]: as_typed(Site, row) for row in rows}


def causes(source: Source, finding_ids: Iterable[int]) -> dict[int, list[Cause]]:
    """For each incident, warning or handoff, the births that reached it. The origin comes first."""
    found: dict[int, list[Cause]] = {id: [] for id in finding_ids}
    if not found:
        return found
    rows = source.sql(_CAUSES.format(ids=id_list(set(found)))).dicts()
    known = sites(source, {site for row in rows for site in (row["site_id"], *row["site_ids"])})
    for row in rows:
        birth = as_typed(Birth, {**_parsed(row), "provenance": Provenance(row["provenance"])})
        hops = zip(row["op_ids"], row["site_ids"], row["steps"], row["inferred"], strict=True)
        path = [
            as_typed(Hop, {**known.get(site, LOST_SITE), "id": op, "step": step, "inferred": guess})
            for op, site, step, guess in hops
        ]
        found[row["finding_id"]].append(Cause(birth, known.get(row["site_id"], LOST_SITE), path))
    return found


def fates(source: Source, birth_sites: set[int]) -> list[SiteFate]:
    rows = source.sql(_FATES.format(ids=id_list(birth_sites))).dicts()
    return [as_typed(SiteFate, row) for row in rows]


def _parsed(row: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**row, "details": json.loads(row["details"] or "{}")}
