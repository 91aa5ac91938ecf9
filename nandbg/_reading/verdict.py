"""Whether a run was harmed, and what keeps the trace from telling."""

from dataclasses import dataclass
from typing import Literal

from nandbg._base.text import plural
from nandbg._format.evidence import TROUBLES
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Rows, Source, Unstored
from nandbg._reading.watched import blind_spots

Verdict = Literal["harmed", "healthy", "unknown"]

_SILENT = "(state = 'killed' AND ended IS NULL)"  # the daemon never got its last records
_STATUS = f"""
    SELECT EXISTS (FROM incidents), EXISTS (FROM sites),
        (SELECT coalesce(sum(records), 0) FROM gaps WHERE reason = 'lost evidence'),
        (SELECT min(failure) FROM processes),
        (SELECT min(concat(pid, ' on ', host)) FROM processes WHERE {_SILENT})"""
_OF_LAUNCH = f"""
    SELECT count(*) > 0, coalesce(bool_or(process IN (SELECT process FROM incidents)), false),
        coalesce(bool_or(process IN (
            SELECT id // {PROCESS_SPAN} FROM raw.warnings WHERE code IN {TROUBLES})), false)
    FROM raw.processes WHERE launched_as = ?"""
_TRIALS = f"""
    SELECT trial,
        CASE WHEN trial IN (SELECT trial FROM incidents) THEN 'harmed'
             WHEN bool_or(failure IS NOT NULL OR lost_events > 0 OR {_SILENT}) THEN 'unknown'
             ELSE 'healthy' END AS verdict,
        (SELECT min(step) FROM incidents WHERE incidents.trial = p.trial) AS harm_step,
        max(last_step) AS last_step, count(*) AS processes
    FROM raw.processes p WHERE trial IS NOT NULL AND raw.is_shown(trial)
    GROUP BY trial ORDER BY trial"""


@dataclass(frozen=True)
class Status:
    """A run's verdict, and how far to trust it."""

    verdict: Verdict
    doubt: str | None  # why harm may have gone unseen, or what is known of harm that is not stored
    is_troubled: bool = False  # it has been warned of a trouble without NaN


def status_of(source: Source) -> Status:
    """Lost op records hide no harm: incidents travel in a ring of their own."""
    unstored = source.unstored()  # first, so that harm which is being stored is seen in one of them
    [[is_harmed, has_ops, lost_events, failure, silent]] = source.sql(_STATUS).rows
    if not is_harmed and (harmed := next((one for one in unstored if one.harm), None)):
        return Status("harmed", f"{harmed.harm} The cause is not known yet. {harmed.reason}")
    doubt = None
    if unstored:
        doubt = unstored[0].reason
    elif failure:
        doubt = f"The tracer switched itself off: {failure.strip().splitlines()[-1]}"
    elif lost_events:
        doubt = f"The daemon fell behind, and {plural(lost_events, 'piece')} of evidence was lost."
    elif silent:
        doubt = f"Process {silent} stopped sending before it ended, so its last steps are missing."
    elif not is_harmed and (unseen := blind_spots(source)):
        doubt = f"No harm was seen, but there may have been some in {', or in '.join(unseen)}."
    elif not (has_ops or is_harmed):
        doubt = "Nothing was recorded: the program ran no torch op while it was traced."
    return Status("harmed" if is_harmed else "unknown" if doubt else "healthy", doubt)


def status_of_launch(source: Source, launch: str) -> Status | None:
    """For the processes that descend from one `nandbg run`. None if this run has none of them."""
    unstored = [one for one in source.unstored() if one.launched_as == launch]
    [[has_any, is_harmed, is_troubled]] = source.sql(_OF_LAUNCH, [launch]).rows
    if is_harmed or any(one.harm for one in unstored):
        return Status("harmed", None, is_troubled)
    whole = status_of(source)
    if not (has_any or unstored) and source.sql("FROM raw.processes LIMIT 1").rows:
        return None
    return Status("unknown" if whole.doubt else "healthy", whole.doubt, is_troubled)


def trials_of(source: Source) -> Rows:
    trials = source.sql(_TRIALS)
    if not (trials.rows and (unstored := source.unstored())):
        return trials
    rows = [[trial, _doubted(trial, said, unstored), *rest] for trial, said, *rest in trials.rows]
    return Rows(trials.columns, rows)


def _doubted(trial: str, stored: Verdict, unstored: list[Unstored]) -> Verdict:
    if stored == "harmed" or any(one.harm and one.trial == trial for one in unstored):
        return "harmed"
    return "unknown" if any(one.trial in (trial, None) for one in unstored) else stored


def verdict_of(source: Source) -> Verdict:
    return status_of(source).verdict
