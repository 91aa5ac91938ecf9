"""A Parquet file for each view."""

import glob
import json
from pathlib import Path

import duckdb

from nandbg._base.errors import NandbgError
from nandbg._format.schema import PROCESS_SPAN
from nandbg._reading.database import Locked, open_trace
from nandbg._reading.pages import pages
from nandbg._reading.runs import OpenRun

_VIEWS = (
    *("ops", "edges", "nodes", "node_edges", "gradients", "steps", "history", "watches"),
    *("hyperparameters", "incidents", "sites", "stacks", "processes", "gaps", "run"),
)
# These views have no `trial` and show every trial's rows. An id tells whose each is.
_OWNERS = {"edges": "consumer", "node_edges": "node", "stacks": "site"}


def write_views(source: OpenRun, folder: Path) -> None:
    [[trial]] = source.sql("SELECT getvariable('nandbg_trial')::VARCHAR").rows
    source.close()  # a process cannot have one file open with two sets of settings
    try:
        if not (isinstance(source.path, Path) and _copied_directly(source.path, trial, folder)):
            for view in _VIEWS:
                _copy_through_the_daemon(source, view, trial, folder)
    except duckdb.Error as error:
        raise NandbgError(f"cannot write Parquet: {error}") from None


def _rows_of(view: str, trial: str | None) -> str:
    if trial is None or view not in _OWNERS:
        return f"FROM {view}"
    return f"FROM {view} WHERE {_OWNERS[view]} // {PROCESS_SPAN} IN (SELECT process FROM processes)"


def _copied_directly(trace: Path, trial: str | None, folder: Path) -> bool:
    try:
        connection = open_trace(trace, output=folder)
    except Locked:
        return False
    with connection:
        connection.execute("SET VARIABLE nandbg_trial = ?::VARCHAR", [trial])
        for view in _VIEWS:
            connection.sql(_rows_of(view, trial)).write_parquet(str(folder / f"{view}.parquet"))
    return True


def _copy_through_the_daemon(source: OpenRun, view: str, trial: str | None, folder: Path) -> None:
    """For a live or remote run. It is far slower."""
    types = {name: kind for name, kind, *_ in source.sql(f"DESCRIBE {view}").rows}
    lines = folder / "rows.json"
    with lines.open("w") as file:
        for page in pages(source, _rows_of(view, trial)):
            file.writelines(
                json.dumps(dict(zip(types, row, strict=True))) + "\n" for row in page.rows
            )
    with duckdb.connect() as scratch:
        rows = scratch.read_json(glob.escape(str(lines)), columns=types, format="newline_delimited")
        rows.write_parquet(str(folder / f"{view}.parquet"))
    lines.unlink()
