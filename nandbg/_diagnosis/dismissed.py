"""The births that reached no harm, by site, with what became of them."""

from nandbg._diagnosis import evidence
from nandbg._diagnosis.crossings import Crossings
from nandbg._diagnosis.evidence import Row
from nandbg._output import location
from nandbg._sql import Rows, Source, id_list

_COLUMNS = ["file", "line", "phase", "op", "node", "kind", "births", "first_step", "last_step"]
# An incident cites a limited number of births, so a cited one stands for its site in that step.
_BIRTHS = """
    WITH cited AS (SELECT site_id, step FROM raw.births WHERE id IN ({cited})),
    harm AS (
        SELECT id // 1000000000000 AS process, min(next_record_id) AS first_id
        FROM raw.incidents GROUP BY 1)
    SELECT o.site, o.file, o.line, o.phase, o.op, o.node, o.rank,
        CASE WHEN bool_or(o.born_nan) THEN 'nan' ELSE 'inf' END AS kind, count(*) AS births,
        min(o.step) AS first_step, max(o.step) AS last_step,
        coalesce(o.id >= harm.first_id, false) AS is_after_harm,
        (SELECT min(provenance) FROM raw.births WHERE site_id = o.site) AS provenance
    FROM ops o LEFT JOIN harm USING (process)
    WHERE o.is_birth AND NOT EXISTS (FROM cited WHERE site_id = o.site AND step = o.step)
    GROUP BY o.site, o.file, o.line, o.phase, o.op, o.node, o.rank, is_after_harm
    ORDER BY min(o.id)"""
_WHAT_IT_IS = {"deliberate": "a deliberate infinity", "uninitialised": "uninitialised memory"}
# The most telling first.
_FATES = {
    "skipped": "GradScaler skipped the step",
    "scrubbed": "the gradients were replaced or dropped before the optimizer applied them",
    "absorbed": "{op} at {place} gave finite values",
    "overwritten": "{op} at {place} overwrote it",
    "sent": "it was pickled or sent to another process, and did no harm there",
    "left torch": "it left torch at {place}",
    "tested": "it was only tested, at {place}",
}


def dismissed(source: Source) -> Rows:
    incidents = evidence.incidents(source)
    causes = [
        *evidence.causes(source, incidents).values(),
        *Crossings(source).causes(incidents).values(),
    ]
    cited = {cause.birth["id"] for some in causes for cause in some}
    births = source.sql(_BIRTHS.format(cited=id_list(cited))).dicts()
    fates = evidence.fates(source, {birth["site"] for birth in births})
    rows = [
        [*(birth[column] for column in _COLUMNS), birth["rank"], _reason(birth, fates)]
        for birth in births
    ]
    return Rows([*_COLUMNS, "rank", "reason"], rows)


def _reason(birth: Row, fates: list[Row]) -> str:
    if birth["is_after_harm"]:
        return "born after the first harm"
    own = [fate for fate in fates if fate["birth_site_id"] == birth["site"]]
    ending = "it reached no loss, gradient or weight"
    for name, wording in reversed(_FATES.items()):
        if fate := next((fate for fate in own if fate["fate"] == name), None):
            ending = wording.format(op=fate["op"], place=location(fate["file"], fate["line"]))
    return "; ".join(filter(None, [_WHAT_IT_IS.get(birth["provenance"]), ending]))
