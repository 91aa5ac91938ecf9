"""Answers as narrow tables. JSON and CSV get every column; a table gets those that fit."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence

from rich.cells import cell_len

from nandbg._base.places import innermost_line, line_in_columns
from nandbg._base.text import location, paragraph, short_path
from nandbg._format.sql import Row, Rows
from nandbg._render.rows import as_table
from nandbg.repl._show.trees import tree
from nandbg.repl._show.wording import non_finite_words, on_rank, site_words

_SAMPLE = 500  # rows that decide which columns fit; laying out all of them for each is slow


def ops_table(rows: Rows, named: Sequence[str] = ()) -> str:
    def cells(op: Row) -> Row:
        held = non_finite_words(op["nan_count"], op["inf_count"], op["has_nan"], op["has_inf"])
        name = f"watch {op['name']}" if op["op"] == "watch" else op["op"]
        return {**op, "op": name, "location": _location(op), "holds": held}

    order = "position id step rank phase op node module location holds shape min max"
    shown = ["position", "id", "step", "phase", "op", "location", "holds", *_rank(rows)]
    shown += [name for name in named if name not in ("file", "line")]
    optional = ["node", "max", "min", "shape"]
    return by_module(list(map(cells, rows.dicts())), order.split(), shown, optional)


def gradients_table(rows: Rows, named: Sequence[str] = ()) -> str:
    models = {row["model"] for row in rows.dicts()}

    def cells(row: Row) -> Row:
        held = {
            f"{stage} holds": non_finite_words(row[f"{stage}_nan_count"], row[f"{stage}_inf_count"])
            for stage in ("grad", "clipped", "weight")
        }
        name = f"{row['model']}.{row['name']}" if row["model"] and len(models) > 1 else row["name"]
        return {**row, **held, "name": name}

    order = ["step", "rank", "name", "grad_norm", "grad holds", "clipped_norm", "clipped holds"]
    shown = ["step", "name", "grad_norm", "grad holds", "clipped_norm", *_rank(rows), *named]
    optional = ["clipped holds", "weight_norm", "weight holds", "shape"]
    return fitted(list(map(cells, rows.dicts())), order, shown, optional)


def counts_table(rows: Rows) -> str:
    if "line" not in rows.columns:
        return as_table(rows)
    lines = [[location(row["file"], row["line"]), row["count"]] for row in rows.dicts()]
    return as_table(Rows(["location", "count"], lines))


def graph_tree(rows: Rows) -> str:
    nodes = {node["id"]: node for node in rows.dicts()}
    fed = {one for node in nodes.values() for one in node["next_nodes"]}

    def label(id: int) -> str:
        node = nodes[id]
        fills = node["parameter"] and ".".join(filter(None, [node["model"], node["parameter"]]))
        return f"{id} {node['node']}  {fills or _location(node) or ''}".rstrip()

    def children(id: int) -> list[int]:
        return [one for one in nodes[id]["next_nodes"] if one in nodes]

    drawn = tree([id for id in nodes if id not in fed], children, label)
    return f"The autograd graph at step {rows.dicts()[0]['step']}, from the loss down:\n{drawn}"


def path_table(rows: Rows) -> str:
    def cells(hop: Row) -> Row:
        library = hop["library_file"] and location(hop["library_file"], hop["library_line"])
        # `why` names an update by its call. Elsewhere the line says more.
        call = hop["via"] if hop["phase"] == "optimizer" else None
        link = "inferred" if hop["inferred"] else None
        return {
            **hop,
            "location": library or _location(hop),
            "in": hop["node"] or call,
            "link": link,
        }

    order = ["id", "step", "rank", "phase", "op", "in", "location", "link"]
    shown = ["id", "step", "phase", "op", "in", "location", "link", *_rank(rows)]
    return fitted(list(map(cells, rows.dicts())), order, shown, ["module"])


def dismissed_list(rows: Rows) -> str:
    def entry(row: Row) -> str:
        op = f"{row['op']} in {row['node'] or row['phase']}{on_rank(row['rank'])}"
        first, last = row["first_step"], row["last_step"]
        when = f"at step {first}" if first == last else f"in steps {first} to {last}"
        kind = "NaN" if row["kind"] == "nan" else "Inf"
        times = "once" if row["births"] == 1 else f"{row['births']:,} times"
        made = f"{line_in_columns(row)}: {op} made {kind} {times}, {when}"
        return f"{paragraph(made)}\n{paragraph(row['reason'], indent='    ')}"

    return "\n".join(map(entry, rows.dicts()))


def runs_table(rows: Rows) -> str:
    def cells(run: Row) -> Row:
        minute = run["started"] and run["started"][: len("2030-01-01 00:00")]
        lost = run["lost_records"] or None
        share = None if run["tracer_share"] is None else f"{run['tracer_share']:.0%}"
        path = short_path(run["path"])
        return {**run, "started": minute, "lost_records": lost, "path": path, "tracer_share": share}

    order = "name state verdict probe steps lost_records tracer_share started path"
    shown = ["name", "state", "verdict", "steps", "lost_records", "tracer_share"]
    return fitted(
        list(map(cells, rows.dicts())), order.split(), shown, ["started", "probe", "path"]
    )


def history_table(ranges: list[Row]) -> str:
    """The ranges are all of one output of one site."""

    def cells(row: Row) -> Row:
        first, last = row["first_step"], row["last_step"]
        steps = str(first) if first == last else f"{first}-{last}"
        return {
            **row,
            "steps": steps,
            "holds": non_finite_words(row["nan_count"], row["inf_count"]),
        }

    table = plain_table(list(map(cells, ranges)), "steps min max mean norm holds")
    return f"{site_words(ranges[0])}:\n{table}"


def _location(row: Row) -> str | None:
    return str(innermost_line(row)) if row["file"] else None


def _rank(rows: Rows) -> list[str]:
    return ["rank"] if any(row["rank"] for row in rows.dicts()) else []


def plain_table(rows: list[Row], columns: str) -> str:
    """Those columns, separated by spaces, however wide they are. An empty one is left out."""
    return fitted(rows, columns.split(), columns.split(), [])


def by_module(rows: list[Row], order: list[str], shown: list[str], optional: list[str]) -> str:
    """As `fitted`, with the `module` of each row that its `location` does not tell apart.

    Where there is no room for both, the module takes the place of the line.
    """
    modules: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        modules[row["location"]].update(filter(None, [row["module"]]))

    def needs_it(row: Row) -> bool:
        return bool(row["module"] and (row.get("library") or len(modules[row["location"]]) > 1))

    if not any(map(needs_it, rows)):
        return fitted(rows, order, shown, [*optional, "module"])
    both = [*shown, "module"]
    if "module" in shown or _fits(fitted(_sample(rows), order, both, [])):
        return fitted(rows, order, both, optional)
    rows = [{**row, "location": row["module"]} if needs_it(row) else row for row in rows]
    return fitted(rows, order, shown, optional)


def fitted(rows: list[Row], order: list[str], shown: list[str], optional: list[str]) -> str:
    """The columns in `shown`, and as many optional ones as fit. An empty one is left out."""
    order = list(dict.fromkeys([*order, *shown, *optional]))
    used = [name for name in order if any(row.get(name) is not None for row in rows)]
    for name in optional:
        if _fits(_table(_sample(rows), used, [*shown, name])):
            shown = [*shown, name]
    return _table(rows, used, shown)


def _sample(rows: list[Row]) -> list[Row]:
    return rows[:: 1 + len(rows) // _SAMPLE]


def _table(rows: list[Row], order: list[str], names: list[str]) -> str:
    columns = [name for name in order if name in names]
    return as_table(Rows(columns, [[row.get(name) for name in columns] for row in rows]))


def _fits(table: str) -> bool:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 80
    return max(map(cell_len, table.split("\n"))) <= width
