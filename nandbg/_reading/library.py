"""Where inside a library an op ran, since one line of the user's may stand for all of training."""

from collections import Counter
from collections.abc import Sequence

from nandbg._base.places import Line, innermost_line
from nandbg._format.sql import Row, Rows, Source, id_list

# A relation with each site's location, and the library's line under it.
PRINTED_LINES = """(
    SELECT s.site, f.file, f.line
    FROM (SELECT id AS site, unnest([frame_id, library_frame_id]) AS frame_id FROM raw.sites) s
    JOIN raw.frames f ON f.id = s.frame_id)"""
# The library's frame at the site `s.site`, with the keys of an origin's `library`.
LIBRARY = """(
    SELECT {'file': lf.file, 'line': lf.line, 'function': lf.function, 'source': lf.source}
    FROM raw.sites ls JOIN raw.frames lf ON lf.id = ls.library_frame_id WHERE ls.id = s.site)"""

_ANY = "SELECT 1 FROM raw.sites WHERE library_frame_id IS NOT NULL LIMIT 1"
_OF_OPS = """
    SELECT s.id, {library}
    FROM (SELECT id, site_id AS site FROM raw.ops UNION ALL SELECT id, site_id FROM raw.nodes) s
    WHERE s.id BETWEEN {first} AND {last} AND s.id IN (SELECT unnest(?::BIGINT[]))"""
_EXPRESSIONS = """
    SELECT s.id, f.source, f.first_column, f.end_column
    FROM raw.sites s JOIN raw.frames f ON f.id = s.library_frame_id WHERE s.id IN ({ids})"""
_IN_A_LOADER = """
    SELECT 1 FROM raw.births b JOIN stacks s ON s.site = b.site_id
    WHERE b.id = {id} AND s.file LIKE '%/torch/utils/data/%' LIMIT 1"""


def with_libraries(source: Source, rows: Sequence[Row]) -> list[Row]:
    """Rows about ops or nodes, each with the `library` frame of its `id`, or None."""
    ids = [row["id"] for row in rows if row["id"] is not None]
    found = {}
    if ids and source.sql(_ANY).rows:
        statement = _OF_OPS.format(library=LIBRARY, first=min(ids), last=max(ids))
        found = dict(source.sql(statement, [ids]).rows)
    return [{"library": found.get(row["id"]), **row} for row in rows]


def counts_by_innermost_line(source: Source, ops: str) -> Rows:
    """Of the ops in a FROM clause, the largest first."""
    by_site = f"SELECT site, file, line, count(*) AS count {ops} GROUP BY ALL"
    statement = f"SELECT *, {LIBRARY} AS library FROM ({by_site}) s ORDER BY file, line, library"
    counts: Counter[Line] = Counter()
    for site in source.sql(statement).dicts():
        counts[innermost_line(site)] += site["count"]
    return Rows(["file", "line", "count"], [[*line, count] for line, count in counts.most_common()])


def expressions(source: Source, sites: set[int]) -> dict[int, str]:
    """For each of these sites that is in a library, the text there that called torch."""
    rows = source.sql(_EXPRESSIONS.format(ids=id_list(sites))).rows
    return {site: (text or "")[first:end].strip() for site, text, first, end in rows}


def is_born_in_a_loader(source: Source, birth_id: int) -> bool:
    """Whether a DataLoader was fetching when the value was born."""
    return bool(source.sql(_IN_A_LOADER.format(id=birth_id)).rows)
