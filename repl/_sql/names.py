"""Where a trace keeps each kind of name that a sentence may hold."""

from nandbg._reading.library import PRINTED_LINES

# By the kind's plural: the view, and the name in each of its rows.
_HOMES = {
    "modules": ("sites", "module"),
    "ops": ("sites", "coalesce(name, op)"),
    "nodes": ("sites", "node"),
    "files": (PRINTED_LINES, "parse_filename(file)"),
    "lines": (PRINTED_LINES, "parse_filename(file) || ':' || line"),
    "watched names": ("sites", "CASE WHEN op = 'watch' THEN name END"),
    "parameters": ("gradients", "name"),
    "views": ("information_schema.columns", "CASE WHEN table_schema = 'main' THEN table_name END"),
    "columns": (
        "information_schema.columns",
        "CASE WHEN table_schema = 'main' THEN column_name END",
    ),
}


def view_with(kind: str) -> str:
    return _HOMES[kind][0]


def names_sql(kind: str) -> str:
    view, name = _HOMES[kind]
    return f"SELECT DISTINCT {name} AS it FROM {view} WHERE it IS NOT NULL ORDER BY it"
