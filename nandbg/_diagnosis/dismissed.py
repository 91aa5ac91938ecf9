"""The births that reached no harm, by site, with what became of them."""

from nandbg._base.places import innermost_line, library_columns
from nandbg._diagnosis.crossings import Crossings
from nandbg._format.evidence import Fate, Provenance
from nandbg._format.sql import Rows, Source
from nandbg._reading import births, evidence
from nandbg._reading.births import SiteBirths
from nandbg._reading.evidence import Site, SiteFate

_COLUMNS = "file line phase op node kind births first_step last_step rank reason"
_LIBRARY_COLUMNS = "library_file library_line"
_WHAT_IT_IS: dict[Provenance | None, str] = {
    Provenance.DELIBERATE: "a deliberate infinity",
    Provenance.UNINITIALISED: "uninitialised memory",
}
# The most telling first.
_FATES: dict[Fate, str] = {
    "skipped": "GradScaler skipped the step",
    "scrubbed": "the gradients were replaced or dropped before the optimizer applied them",
    "absorbed": "{op} at {place} gave finite values",
    "overwritten": "{op} at {place} overwrote it",
    "sent": "it was pickled or sent to another process, and did no harm there",
    "left torch": "it left torch at {place}",
    "tested": "it was only tested, at {place}",
}


def dismissed(source: Source) -> Rows:
    crossings, incident_ids = Crossings(source), (one["id"] for one in evidence.incidents(source))
    cited = {
        cause.birth["id"]
        for causes in evidence.causes(source, incident_ids).values()
        for cause in (*causes, *crossings.joined(causes))
    }
    harmless = births.uncited(source, cited)
    fates = evidence.fates(source, {birth["site"] for birth in harmless})
    sites = evidence.sites(source, {one["site"] for one in harmless} | {f["site"] for f in fates})
    rows = [
        {**birth, "reason": _reason(birth, fates, sites), **library_columns(sites[birth["site"]])}
        for birth in harmless
    ]
    return Rows.of(f"{_COLUMNS} {_LIBRARY_COLUMNS}", rows)


def _reason(birth: SiteBirths, fates: list[SiteFate], sites: dict[int, Site]) -> str:
    if birth["is_after_harm"]:
        return "born after the first harm"
    own = [fate for fate in fates if fate["birth_site_id"] == birth["site"]]
    ending = "it reached no loss, gradient or weight"
    for name, wording in reversed(_FATES.items()):
        if fate := next((fate for fate in own if fate["fate"] == name), None):
            ending = wording.format(op=fate["op"], place=innermost_line(sites[fate["site"]]))
    return "; ".join(filter(None, [_WHAT_IT_IS.get(birth["provenance"]), ending]))
