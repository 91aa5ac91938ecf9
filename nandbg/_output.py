"""Rows as a table, JSON or CSV, and text from a trace made safe for a terminal."""

import csv
import importlib
import io
import json
import math
import os
import re
import textwrap
from typing import Any

from nandbg._errors import NandbgError
from nandbg._sql import Rows

FORMATS = ("table", "json", "csv")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a trace cannot drive the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return re.sub(r"e\+?(-?)0*(\d)", r"e\1\2", f"{value:.{digits}g}")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_path(file: str) -> str:
    """Relative to the working directory or the installed package, where it lies under one."""
    for marker in ("/site-packages/", "/dist-packages/"):
        if marker in file:
            return file.rpartition(marker)[2]
    try:
        return file.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return file


def location(file: str | None, line: int | None) -> str:
    """`file:line` with the bare file name, for tables and running text."""
    return f"{os.path.basename(file)}:{line}" if file else "an unknown line"


def json_ready(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return value


def as_json(value: Any) -> str:
    return json.dumps(json_ready(value), indent=2, allow_nan=False)


def as_csv(rows: Rows) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict | bool):
            return json.dumps(json_ready(value), ensure_ascii=False)
        if isinstance(value, str):  # a spreadsheet would run such text as a formula
            return "'" * value.startswith(("=", "+", "-", "@", "\t")) + printable(value)
        return json_ready(value)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, rows.columns))
    writer.writerows([cell(value) for value in row] for row in rows.rows)
    return text.getvalue().removesuffix("\n")


def data_frame(rows: list[Any], columns: list[str] | None = None) -> Any:
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise NandbgError("a DataFrame needs pandas: `pip install pandas`.") from None
    return pandas.DataFrame(rows, columns=columns)


def paragraph(*sentences: str | None, indent: str = "") -> str:
    """Those that are given, wrapped for 80 columns."""
    text = " ".join(filter(None, sentences))
    return textwrap.fill(
        text,
        79,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return number(value, 5)
    if isinstance(value, list):
        return "[" + ", ".join(map(cell_text, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {cell_text(item)}" for key, item in value.items()) + "}"
    return printable(str(value)).replace("\t", " ")


def as_table(rows: Rows) -> str:
    """Aligned columns that never wrap or cut a value, so that the output can be searched."""
    from rich.cells import cell_len

    def pad(text: str, column: int) -> str:
        space = " " * (widths[column] - cell_len(text))
        return space + text if numeric[column] else text + space

    header = [printable(name) for name in rows.columns]
    body = [line for row in rows.rows for line in _lines_of(row)]
    widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)]
    numeric = [any(type(row[i]) in (int, float) for row in rows.rows) for i in range(len(header))]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join("  ".join(map(pad, line, range(len(line)))).rstrip() for line in lines)


def _lines_of(row: list[Any]) -> list[list[str]]:
    cells = [cell_text(value).split("\n") for value in row]
    height = max(map(len, cells), default=0)
    return [[cell[i] if i < len(cell) else "" for cell in cells] for i in range(height)]


def render(rows: Rows, format: str) -> str:
    if format == "json":
        return as_json(_with_unique_columns(rows).dicts())
    return as_csv(rows) if format == "csv" else as_table(rows)


def _with_unique_columns(rows: Rows) -> Rows:
    """A join can repeat a column name, which would drop a value from a JSON object."""
    names: list[str] = []
    for name in rows.columns:
        unique, repeat = name, 0
        while unique in names:
            repeat += 1
            unique = f"{name}_{repeat}"
        names.append(unique)
    return Rows(names, rows.rows)
