"""Ops, sites and their values in a few words."""

from nandbg._base.places import innermost_line
from nandbg._base.text import number
from nandbg._format.sql import Row
from nandbg._reading.outputs import Output


def op_words(op: Output) -> str:
    """As in "div in LogBackward0 at train.py:23"."""
    name = f"{op.op} in {op.node}" if op.node else op.op
    return f"{name} at {line_of(op)}"


def line_of(op: Output) -> str:
    return str(innermost_line(op._asdict()))


def range_words(op: Output) -> str:
    """Its non-finite elements, or else its range."""
    held = non_finite_words(op.nan_count, op.inf_count, op.has_nan, op.has_inf)
    ends = (number(end + 0.0, 3) for end in (op.min, op.max) if end is not None)  # -0.0 becomes 0
    return held or " to ".join(dict.fromkeys(ends))


def site_words(row: Row) -> str:
    """As in "addmm in forward, module encoder.0, rank 1"."""
    parts = [f"{row['name'] or row['op']} in {row['phase']}", row["node"]]
    parts += [f"{key} {row[key]}" for key in ("module", "output", "rank") if row[key]]
    return ", ".join(filter(None, parts))


def non_finite_words(
    nans: int | None, infs: int | None, has_nan: bool = False, has_inf: bool = False
) -> str | None:
    """As in "2 NaN, 1 Inf". Off the CPU there may be a flag but no count."""
    kinds = [("NaN", nans, has_nan), ("Inf", infs, has_inf)]
    words = [f"{count:,} {name}" if count else name for name, count, has in kinds if count or has]
    return ", ".join(words) or None


def on_rank(rank: int | None) -> str:
    """Rank 0 goes unsaid, since a run of one process has that rank too."""
    return f" on rank {rank}" if rank else ""
