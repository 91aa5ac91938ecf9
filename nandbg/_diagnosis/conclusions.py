"""A diagnosis's cause, chain and samples as tables, which SQL can ask for by those names.

They are judged when a trace is read, so no trace holds them.
"""

import json
from collections.abc import Sequence
from typing import Any

from nandbg._base.errors import NandbgError
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.sql import Row, Rows, Source

_WHOSE = {"finding": "VARCHAR"}  # "harm", or a warning's code
_LINK = {"kind": "VARCHAR", "step": "BIGINT", "file": "VARCHAR", "line": "INTEGER"}
_LINK |= {"name": "VARCHAR", "message": "VARCHAR"}
_SAMPLE = {"index": "BIGINT", "row": "BIGINT", "proved": "BOOLEAN", "source": "VARCHAR"}
_SAMPLE |= {"worker": "INTEGER", "episode": "BIGINT", "time_step": "BIGINT", "key": "VARCHAR"}
_TABLES = {
    "cause": _WHOSE | _LINK,
    "chain": _WHOSE | {"position": "INTEGER"} | _LINK,
    "samples": _WHOSE | _SAMPLE,
}


def conclusions(diagnosis: Diagnosis) -> dict[str, Rows]:
    findings = [("harm", vars(diagnosis)), *((one["code"], one) for one in diagnosis.warnings)]
    rows: dict[str, list[Row]] = {name: [] for name in _TABLES}
    for whose, found in findings:
        parts = {**found, "cause": [found["cause"]] if found["cause"] else []}
        for name, table in rows.items():
            table += [{**one, "finding": whose, "position": n} for n, one in enumerate(parts[name])]
    return {name: Rows.of(" ".join(_TABLES[name]), table) for name, table in rows.items()}


def sql_with_conclusions(source: Source, statement: str, parameters: Sequence[Any] = ()) -> Rows:
    """The run is diagnosed only for a statement that names one of them."""
    try:
        return source.sql(statement, parameters)
    except NandbgError as error:
        if not any(f"name {name} does not exist" in str(error).lower() for name in _TABLES):
            raise
    tables = [
        f"{name} AS (SELECT unnest(from_json({_text(rows.dicts())}, {_text([_TABLES[name]])}), "
        "max_depth := 2))"
        for name, rows in conclusions(diagnose(source)).items()
    ]
    return source.sql(f"WITH {', '.join(tables)} FROM ({statement}\n)", parameters)


def _text(value: object) -> str:
    return "'{}'".format(json.dumps(value).replace("'", "''"))
