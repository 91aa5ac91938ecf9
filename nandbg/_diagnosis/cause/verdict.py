"""A cause as a value: what it is, where, and what to do about it."""

from dataclasses import dataclass, field
from typing import Literal

from nandbg._format.sql import Row
from nandbg._reading.evidence import Site

Kind = Literal[
    "origin",
    "sample",
    "input",
    "environment",
    "constant",
    "cast",
    "integer-wrap",
    "solver",
    "numpy",
    "random",
    "loaded-state",
    "uninitialised",
    "state",
    "hyperparameter",
    "parameter",
    "branch",
    "computed",
    "compiler",
]


@dataclass(frozen=True)
class Blame:
    """The cause of one trouble."""

    kind: Kind
    site: Site
    step: int
    subject: str  # what follows "because of"
    message: str
    fix: str | None = None
    name: str | None = None
    is_hidden_by_a_clamp: bool = True  # so a fix at the origin is no fix
    samples: list[Row] = field(default_factory=list)
    is_of_an_earlier_step: bool = False  # than the one whose batch was searched
    links: list[Row] = field(default_factory=list)  # those after it, toward the trouble

    def chain(self) -> list[Row]:
        return [link(self.kind, self.site, self.step, self.name, self.message), *self.links]

    def row(self) -> Row:
        site, columns = self.site, [self.site["first_column"], self.site["end_column"]]
        return {
            **link(self.kind, site, self.step, self.name, self.message),
            "subject": self.subject,
            "source": site["source"],
            "columns": None if None in columns else columns,
        }


def link(kind: Kind, site: Site, step: int, name: str | None, message: str) -> Row:
    place = {"file": site["file"], "line": site["line"], "library": site["library"], "step": step}
    return {"kind": kind, **place, "name": name, "message": message}


def capitalised(text: str) -> str:
    """Only the words that stand for a name are: a name keeps its spelling."""
    return f"T{text[1:]}" if text.startswith("the ") else text
