"""The line to show for a place: the user's, or the library's line under it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nandbg._base.text import location

_STANDARD = re.compile(r"^<frozen |/(python3\.\d+t?|Lib)/(?!(site|dist)-packages/)")


class Line(NamedTuple):
    """A line of source, wherever it is."""

    file: str | None
    line: int | None

    def __str__(self) -> str:
        return location(self.file, self.line)


def innermost_line(place: Mapping[str, Any]) -> Line:
    """The library's line if the place has one, and else its own."""
    frame = library_of(place) or place
    return Line(frame.get("file"), frame.get("line"))


def library_columns(place: Mapping[str, Any]) -> dict[str, Any]:
    """The library's line, flat, for an answer's rows."""
    frame = library_of(place) or {}
    return {"library_file": frame.get("file"), "library_line": frame.get("line")}


def line_in_columns(row: Mapping[str, Any]) -> Line:
    """As `innermost_line`, for a row that has `library_columns`."""
    if row["library_file"]:
        return Line(row["library_file"], row["library_line"])
    return Line(row["file"], row["line"])


def library_of(place: Mapping[str, Any]) -> dict[str, Any] | None:
    """Python's own library computes nothing: it only starts a worker, or unpickles a tensor."""
    frame = place.get("library")
    return frame if frame and not _STANDARD.search(frame["file"]) else None
