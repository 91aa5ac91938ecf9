"""How much of a run the trace holds, and what the tracer could not watch or lost."""

from typing import NamedTuple

from nandbg._format.evidence import COMPILED_REGION, OTHER_MACHINES
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source

_NOTED = f"""
    SELECT what FROM raw.unwatched u JOIN processes p ON p.process = u.id // {PROCESS_SPAN}
        AND (what != '{OTHER_MACHINES}' OR (SELECT count(DISTINCT host) FROM raw.processes) = 1)
    GROUP BY what ORDER BY min(id)"""
# If no step was seen, the training may be in whatever was not watched.
_HIDING = _NOTED.replace("GROUP BY", "WHERE hides_harm OR (SELECT steps FROM run) = 0 GROUP BY")
# A device's statistics are read once in a step, and those of the last step die with the process.
_KILLED_ON_A_DEVICE = f"""
    SELECT EXISTS (
        FROM raw.layouts l JOIN processes p ON p.process = l.id // {PROCESS_SPAN}
        WHERE p.state = 'killed' AND p.role != 'loader' AND l.device NOT IN ('cpu', 'meta'))"""
_RANKS = """
    SELECT max(world_size), count(DISTINCT rank) FROM raw.processes
    WHERE world_size > 1 AND raw.is_shown(trial) GROUP BY trial
    HAVING count(DISTINCT rank) < max(world_size) LIMIT 1"""
_FUSED = f"""
    SELECT DISTINCT region FROM sites WHERE op = '{COMPILED_REGION}' AND region IS NOT NULL
    ORDER BY 1"""
_LOST = "SELECT sum(records), min(first_step), max(last_step) FROM gaps WHERE reason = 'lost'"
# Twice may be a helper that is called twice. More than that is a loop.
_UNNUMBERED = """
    SELECT count(*) > 2 AND NOT EXISTS (FROM raw.steps)
    FROM raw.ops WHERE site_id = {site_id} AND output = 0"""


class Progress(NamedTuple):
    """How far a run has come."""

    state: str
    steps: int


class Attendance(NamedTuple):
    """How many ranks a job has, and how many of them joined the run."""

    ranks: int
    joined: int

    @property
    def absent(self) -> str:
        return f"{self.ranks - self.joined} of the {self.ranks} ranks, which did not join this run"


class LostRecords(NamedTuple):
    """The records that never reached the daemon."""

    records: int
    first_step: int
    last_step: int


def progress(source: Source) -> Progress:
    return Progress(*source.sql("SELECT (SELECT state FROM run), (SELECT steps FROM run)").rows[0])


def earlier_part(source: Source) -> str | None:
    run: str | None = source.sql("SELECT continues FROM run").rows[0][0]
    return run


def noted_as_unwatched(source: Source) -> list[str]:
    return [what for [what] in source.sql(_NOTED).rows]


def blind_spots(source: Source) -> list[str]:
    """The parts of a run in which harm would have gone unseen."""
    found = [what for [what] in source.sql(_HIDING).rows]
    if job := short_of_ranks(source):
        found.append(job.absent)
    if source.sql(_KILLED_ON_A_DEVICE).rows[0][0]:
        found.append("the last steps, which were still on a device when the process was killed")
    return found


def short_of_ranks(source: Source) -> Attendance | None:
    """The attendance of a job some of whose ranks did not join, if there is one."""
    return next((Attendance(*row) for row in source.sql(_RANKS).rows), None)


def fused_regions(source: Source) -> list[str]:
    """The functions that torch.compile made into kernels."""
    return [region for [region] in source.sql(_FUSED).rows]


def lost_records(source: Source) -> LostRecords | None:
    [[records, first_step, last_step]] = source.sql(_LOST).rows
    return LostRecords(int(records), first_step, last_step) if records else None


def loops_without_steps(source: Source, site_id: int) -> bool:
    """Whether this site ran again and again in a run that never took a step."""
    return bool(source.sql(_UNNUMBERED.format(site_id=site_id)).rows[0][0])
