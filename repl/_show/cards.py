"""One op or autograd node, in full."""

import math

from nandbg._base.text import cell_text, number, plural, short_path
from nandbg._diagnosis.text import in_library, underlined
from nandbg._format.sql import Row
from nandbg.repl._show.wording import non_finite_words, on_rank


def op_card(op: Row) -> str:
    name = f"watch {op['name']}" if op["op"] == "watch" else op["op"] or "an unknown op"
    node = f", in {op['node']}" if op["node"] else ""
    figures = [(key, op[key]) for key in ("min", "max", "mean", "norm") if op[key] is not None]
    return _card(
        f"op {op['id']}: {name} in {op['phase'] or 'an unknown phase'}{_when(op)}{node}",
        op,
        {
            "holds": _held(op),
            "finite": ", ".join(f"{key} {number(value)}" for key, value in figures),
            "tensor": op["dtype"] and f"{op['dtype']} {op['shape']} on {op['device']}",
            "module": op["module"],
            "node": op.get("node_id") and f"{op['node']} (id {op['node_id']})",
        },
    )


def node_card(node: Row) -> str:
    made_by = node["forward_id"] and f" (op {node['forward_id']})"
    return _card(
        f"node {node['id']}: {node['node']}{_when(node)}",
        node,
        {
            "forward": node["forward_op"] and f"{node['forward_op']}{made_by or ''}",
            "fills": node["parameter"] and f"the gradient of {node['parameter']}",
            "module": node["module"],
        },
    )


def _when(row: Row) -> str:
    return f" at step {row['step']}{on_rank(row['rank'])}"


def _held(op: Row) -> str:
    held = non_finite_words(op["nan_count"], op["inf_count"], op["has_nan"], op["has_inf"])
    if held is None:
        return "no NaN or Inf"
    size = "" if op["shape"] is None else f" in {plural(math.prod(op['shape']), 'element')}"
    return f"{held}{size}, {'born here' if op['is_birth'] else 'passed on from an input'}"


def _card(headline: str, row: Row, facts: dict[str, str | None]) -> str:
    lines = [(label, text) for label, text in facts.items() if text]
    stack = row.get("stack") or []
    for depth, frame in enumerate(stack if len(stack) > 1 else []):  # one frame is the location
        place = f"{short_path(frame['file'])}:{frame['line']} in {frame['function']}"
        lines.append(("" if depth else "stack", place))
        if frame["source"]:
            lines.append(("", f"    {frame['source'].strip()}"))
    blocks = [[headline], _excerpt(row), [f"{label:<8} {text}" for label, text in lines]]
    return "\n\n".join("\n".join(map(_one_line, block)) for block in blocks if block)


def _excerpt(row: Row) -> list[str]:
    if not row["file"]:
        return []
    place, code, _ = underlined(row["file"], row["line"], (row["source"] or "").strip(), 0, 0)
    return [place, *([code] if row["source"] else []), *in_library(row)]


def _one_line(text: str) -> str:
    return cell_text(text).replace("\n", "\\n")
