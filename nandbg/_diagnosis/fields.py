"""The fields of a diagnosis. They stand apart so that its text need not import its class."""

from dataclasses import dataclass, field

from nandbg._format.sql import Row


@dataclass(frozen=True)
class DiagnosisFields:
    """What `nandbg why --format json` gives, in its order. They are public, and plain dicts."""

    verdict: str
    origin: Row | None = None
    harm: Row | None = None
    path: list[Row] = field(default_factory=list)
    explanation: str = ""
    fixes: list[str] = field(default_factory=list)
    warnings: list[Row] = field(default_factory=list)
    reason: str | None = None
    trend: Row | None = None
    notes: list[str] = field(default_factory=list)
    incidents: list[Row] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)
    trials: list[Row] = field(default_factory=list)
    ending: Row | None = None
    tested: str | None = None
    replays: list[Row] = field(default_factory=list)
    capture: str | None = None
    cause: Row | None = None
    chain: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
