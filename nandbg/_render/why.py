"""`why` and `path` in the formats that the command line and the prompt print."""

from nandbg._base.places import library_columns
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.sql import Rows, Source
from nandbg._render.rows import as_csv, as_json

_ORIGIN = ("step", "phase", "op", "node", "kind", "file", "line", "module", "rank")
_HOP = "id step phase op node module file line rank inferred via library_file library_line"


def why(source: Source, format: str) -> str:
    diagnosis = diagnose(source)
    if format == "json":
        return as_json(diagnosis.to_dict())
    return as_csv(as_row(diagnosis)) if format == "csv" else str(diagnosis)


def as_row(diagnosis: Diagnosis) -> Rows:
    origin = [(diagnosis.origin or {}).get(name) for name in _ORIGIN]
    row = [diagnosis.verdict, *origin, diagnosis.reason, diagnosis.explanation]
    return Rows(["verdict", *_ORIGIN, "reason", "explanation"], [row])


def path(source: Source) -> Rows:
    hops = diagnose(source).path
    return Rows.of(_HOP, [hop | library_columns(hop) for hop in hops])
