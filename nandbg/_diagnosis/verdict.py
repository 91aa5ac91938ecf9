"""Whether a run was harmed, and what keeps the trace from telling."""

from dataclasses import dataclass

from nandbg._output import plural
from nandbg._sql import Source

_STATUS = """
    SELECT EXISTS (FROM incidents), EXISTS (FROM raw.ops),
        (SELECT coalesce(sum(lost_events), 0) FROM raw.processes),
        (SELECT min(failure) FROM processes)"""


@dataclass(frozen=True)
class Status:
    verdict: str
    doubt: str | None  # why harm may have gone unseen


def status_of(source: Source) -> Status:
    """Lost op records hide no harm: incidents travel in a ring of their own."""
    [[is_harmed, has_ops, lost_events, failure]] = source.sql(_STATUS).rows
    doubt = None
    if failure:
        doubt = f"The tracer switched itself off: {failure.strip().splitlines()[-1]}"
    elif lost_events:
        doubt = f"The daemon fell behind, and {plural(lost_events, 'piece')} of evidence was lost."
    elif not (has_ops or is_harmed):
        doubt = "Nothing was recorded: the program ran no torch op while it was traced."
    return Status("harmed" if is_harmed else "unknown" if doubt else "healthy", doubt)


def verdict_of(source: Source) -> str:
    return status_of(source).verdict
