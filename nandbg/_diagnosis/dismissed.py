"""The births that reached no harm, by site, with what became of them."""

from nandbg._diagnosis import evidence
from nandbg._diagnosis.evidence import Row
from nandbg._output import location
from nandbg._sql import Rows, Source

_COLUMNS = ["file", "line", "phase", "op", "node", "kind", "births", "first_step", "last_step"]
# An incident cites a limited number of births, so a cited one stands for its site in that step.
_BIRTHS = """
    WITH cited AS (
        SELECT b.site_id, b.step FROM raw.causes c
        JOIN raw.incidents i ON i.id = c.finding_id JOIN raw.births b ON b.id = c.birth_id),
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
    "left torch": "it left torch at {place}",
    "tested": "it was only tested, at {place}",
}


def dismissed(source: Source) -> Rows:
    births = source.sql(_BIRTHS).dicts()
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
