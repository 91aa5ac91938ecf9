"""Numbers, places and sentences as text, and text from a trace made safe for a terminal."""

import importlib
import math
import os
import re
import textwrap
from typing import Any

from nandbg._base.errors import NandbgError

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


def slashed(path: str) -> str:
    """A trace holds paths in this form, so that one from Windows reads the same anywhere."""
    return path.replace(os.sep, "/")


def short_path(file: str) -> str:
    """Relative to the working directory or the installed package, where it lies under one."""
    for marker in ("/site-packages/", "/dist-packages/"):
        if marker in file:
            return file.rpartition(marker)[2]
    try:
        return file.removeprefix(slashed(os.getcwd()) + "/")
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
