"""The line of the user's that made an autograd node."""

from nandbg._base.errors import NandbgError
from nandbg._base.places import innermost_line, library_columns
from nandbg._diagnosis.text import in_library, underlined
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading import evidence
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._context.defaults import origin_of
from nandbg.repl._context.nearby import unknown_name
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._sql import conditions
from nandbg.repl._sql.filters import Filter


def source_of(context: Context, sentence: Clause) -> Answer:
    given = tokens(sentence)
    with context.open() as source:
        if given and given[0].type == "NAME":
            ids = _sites_of_name(source, str(given[0]))
        else:
            id = int(given[0] if given else origin_of(source, "source of NODE")["id"])
            ids = _sites_of_id(source, id)
        sites = evidence.sites(source, ids).values()
    lines = {
        (
            s["file"] or "",
            s["line"] or 0,
            s["first_column"] or 0,
            s["node"] or "",
            str(innermost_line(s)),
        ): s
        for s in sites
    }
    found: list[Row] = [{**lines[key], **library_columns(lines[key])} for key in sorted(lines)]
    rows = Rows.of("node forward_op module via file line source library_file library_line", found)
    return Answer(rows, "\n\n".join(map(_made_by, found)))


def _sites_of_name(source: Source, node: str) -> set[int]:
    wanted = Filter("node", conditions.matches("node", node), "", (node,))
    if found := source.sql(f"SELECT site FROM sites WHERE {wanted.sql} AND op IS NULL").rows:
        return {site for [site] in found}
    raise NandbgError(f"there is no node {node}; {unknown_name(source, wanted)}.")


def _sites_of_id(source: Source, id: int) -> set[int]:
    both = " UNION ".join(f"SELECT site FROM {view} WHERE id = {id}" for view in ("ops", "nodes"))
    if found := source.sql(both).rows:
        return {site for [site] in found}
    raise extent.unknown_id(source, id)


def _made_by(site: Row) -> str:
    inside = f", in {site['via']}" if site["via"] else ""
    made = (
        f"{site['node']} was made by {site['forward_op'] or 'no op'}"
        if site["node"]
        else site["op"]
    )
    if not site["file"]:
        return f"{made}."
    text = (site["source"] or "").replace("\t", " ")
    indent = len(text) - len(text.lstrip())
    start, end = site["first_column"] or indent, site["end_column"] or len(text)
    lines = underlined(site["file"], site["line"], text.lstrip(), start - indent, end - start)
    return "\n".join([f"{made}{inside}:", *lines, *in_library(site)])
