"""What Slurm and torchrun say of a launch: its name, its rank, and whose run it shares."""

import itertools
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from nandbg._base import platform
from nandbg._store.layout import Store, started_at

# torchrun's settings are alike at each attempt, so a node that missed one would stay out of step.
_GATHERING = timedelta(minutes=10)


def rank() -> int | None:
    return _number("RANK" if "RANK" in os.environ or not _has_tasks() else "SLURM_PROCID")


def world_size() -> int | None:
    is_slurms = "RANK" not in os.environ and _has_tasks()
    return _number("SLURM_STEP_NUM_TASKS" if is_slurms else "WORLD_SIZE")


def name() -> str | None:
    """The job's name and its id, as `squeue` shows them."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = "_".join(_values("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
    return f"{os.environ.get('SLURM_JOB_NAME') or 'slurm'}-{job}"


def key(store: Store, proposed: str) -> str | None:
    """Equal for the launches that are one run. `proposed` is this launch's own id for it."""
    launcher = _torchrun()
    if given := os.environ.get("NANDBG_JOB"):
        return given
    if _has_tasks():
        step = _values("SLURM_RESTART_COUNT", "SLURM_STEP_ID")
        return _attempt(store, [*_slurm_job(), *step], "SLURM_PROCID", launcher, proposed)
    if spans_hosts() and not store.remote:  # without one folder, the hosts would count apart
        meeting = _values("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "WORLD_SIZE")
        return _attempt(store, meeting, "GROUP_RANK", launcher, proposed, _GATHERING)
    return launcher


def spans_hosts() -> bool:
    """Whether this is a rank of a torchrun with several nodes."""
    return _torchrun() is not None and (_number("GROUP_WORLD_SIZE") or 1) > 1


def earlier_part(store: Store, run: str, program: str) -> str | None:
    """The run that the same program made before Slurm requeued the job. This one is noted too."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    restarts = _number("SLURM_RESTART_COUNT") or 0
    *earlier, now = (" ".join([*_slurm_job(), program, f"part {n}"]) for n in range(restarts + 1))
    store.claim(now, run)
    return next(filter(None, map(store.claimed, reversed(earlier))), None)


def _attempt(
    store: Store,
    job: list[str],
    member: str,
    launcher: str | None,
    proposed: str,
    patience: timedelta = timedelta.max,
) -> str:
    """A member may launch several programs in turn, and each member's nth is the same one."""
    for number in itertools.count():
        attempt = " ".join([*job, f"attempt {number}"])
        run = store.run_of_job(attempt, proposed)
        seat = f"{run} {launcher or f'{proposed} {os.getpid()}'}"
        is_ours = store.claim(f"{attempt} {os.environ.get(member)}", seat) == seat
        if is_ours and datetime.now(UTC) - started_at(run) < patience:
            break
    return attempt


def _torchrun() -> str | None:
    """Each launch of torchrun has a folder of its own for its ranks' error files."""
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return f"{platform.host_name()}:{parents[2]}" if len(parents) > 3 else None


def _slurm_job() -> list[str]:
    return _values("SLURM_CLUSTER_NAME", "SLURM_JOB_ID")


def _has_tasks() -> bool:
    """A batch script has SLURM_NTASKS and SLURM_PROCID too, but only `srun` sets this."""
    return (_number("SLURM_STEP_NUM_TASKS") or 1) > 1


def _values(*variables: str) -> list[str]:
    return [os.environ.get(variable, "") for variable in variables]


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 9 else None  # it must fit 32 bits
