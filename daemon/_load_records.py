"""Bulk-loading fixed-width records, a NumPy column at a time.

DuckDB reads a NumPy NaN as NULL. That suits an op's statistics, where NaN means "not measured".
A loss or a gradient norm can really be NaN, so those are restored in the INSERT.
"""

from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from nandbg._format import records
from nandbg._format.records import INLINE_INPUTS, SOME, UNKNOWN_COUNT, Kind
from nandbg._format.schema import COUNTERS

Records = NDArray[np.void]
Ids = NDArray[np.int64]
Columns = dict[str, NDArray[Any]]

_MOMENTS = ("weight", "grad", "clipped")


def load_records(
    connection: duckdb.DuckDBPyConnection, arrived: Records, first: int, base: int, batch: int
) -> None:
    ids = np.arange(first, first + len(arrived), dtype=np.int64)
    kinds = np.ascontiguousarray(arrived["kind"])
    for kind, (table, layout, columns_of, expressions) in _LOADERS.items():
        chosen = np.flatnonzero(kinds == kind)
        if not len(chosen):
            continue
        rows = arrived.view(f"V{records.SIZE}")[chosen].view(layout)
        columns = columns_of(rows, ids[chosen])
        selected = [
            f"nullif({name}, 0)::BIGINT + {base} AS {name}"
            if name == "id" or name.endswith("_id")
            else f"{expressions.get(name, name)} AS {name}"
            for name in columns
            if not name.startswith("_")
        ]
        connection.register("records", {n: np.ascontiguousarray(c) for n, c in columns.items()})
        try:
            connection.execute(
                f"INSERT INTO raw.{table} BY NAME SELECT {', '.join(selected)}, "
                f"{batch} AS batch FROM records"
            )
        finally:
            connection.unregister("records")


def _flag(rows: Records, flag: int) -> NDArray[np.bool_]:
    return np.asarray(rows["flags"] & flag != 0)


def _inputs(rows: Records) -> Columns:
    return {f"input{i}_id": rows["inputs"][:, i] for i in range(INLINE_INPUTS)}


def _ops(rows: Records, ids: Ids) -> Columns:
    copied = ("step", "output", "nan_count", "inf_count", "min", "max", "mean", "norm")
    return {
        "id": ids,
        "site_id": rows["site"],
        "layout_id": rows["layout"],
        "node_id": np.where(rows["link"] > 0, ids - rows["link"], 0),
        "has_nan": _flag(rows, records.HAS_NAN),
        "has_inf": _flag(rows, records.HAS_INF),
        "born_nan": _flag(rows, records.BORN_NAN),
        "born_inf": _flag(rows, records.BORN_INF),
        **{name: rows[name] for name in copied},
        **_inputs(rows),
    }


def _continuations(rows: Records, ids: Ids) -> Columns:
    row, slot = np.nonzero(rows["inputs"])
    return {
        "owner_id": (ids - rows["distance"])[row],
        "position": rows["position"][row] + slot,
        "target_id": rows["inputs"][row, slot],
    }


def _nodes(rows: Records, ids: Ids) -> Columns:
    return {
        "id": ids,
        "step": rows["step"],
        "site_id": rows["site"],
        "forward_id": rows["forward"],
        "parameter_id": rows["parameter"],
        **_inputs(rows),
    }


def _gradients(rows: Records, ids: Ids) -> Columns:
    return {
        "id": ids,
        "step": rows["step"],
        "parameter_id": rows["parameter"],
        **{
            f"{moment}_{measure}": rows[moment][:, index]
            for moment in _MOMENTS
            for index, measure in enumerate(("norm", "nan_count", "inf_count"))
        },
    }


def _steps(rows: Records, ids: Ids) -> Columns:
    return {
        "id": ids,
        "site_id": rows["site"],
        **{name: rows[name] for name in ("step", "loss", "learning_rate", "time", *COUNTERS)},
        "optimizer_id": rows["optimizer"],
        "optimizer_step": rows["optimizer_step"],
        "skipped": _flag(rows, records.SKIPPED),
        "_has_loss": _flag(rows, records.HAS_LOSS),
        "_has_rate": _flag(rows, records.HAS_LEARNING_RATE),
    }


def _or_nan(column: str, measured: str) -> str:
    return f"CASE WHEN {measured} THEN coalesce({column}, 'NaN'::DOUBLE) END"


_COUNTS = {name: f"nullif({name}, {UNKNOWN_COUNT})" for name in ("nan_count", "inf_count")}
_NORMS = {f"{m}_norm": _or_nan(f"{m}_norm", f"records.{m}_nan_count IS NOT NULL") for m in _MOMENTS}
_NORMS |= {f"{m}_{count}": f"nullif({m}_{count}, {SOME})" for m in _MOMENTS for count in _COUNTS}
_STEP = {
    "loss": _or_nan("loss", "_has_loss"),
    "learning_rate": _or_nan("learning_rate", "_has_rate"),
    "optimizer_step": "CASE WHEN records.optimizer_id > 0 THEN optimizer_step END",
    "time": "make_timestamp((time * 1e6)::BIGINT)",
}
# The table, the record's layout, its columns, and SQL for the columns that need some.
_LOADERS = {
    Kind.VALUE: ("ops", records.VALUE, _ops, _COUNTS),
    Kind.MORE_INPUTS: ("more_inputs", records.CONTINUATION, _continuations, {}),
    Kind.NODE: ("nodes", records.NODE, _nodes, {}),
    Kind.MORE_LINKS: ("more_links", records.CONTINUATION, _continuations, {}),
    Kind.PARAMETER: ("gradients", records.PARAMETER, _gradients, _NORMS),
    Kind.STEP: ("steps", records.STEP, _steps, _STEP),
}
