"""The tracer's public functions. Importing this file does not import torch."""

import atexit
import contextlib
import functools
import operator
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nandbg._base import platform
from nandbg._base.errors import reason_of
from nandbg._base.notices import log_swallowed, notice
from nandbg._store.launch import Launch
from nandbg._store.layout import Store
from nandbg._store.settings import for_a_rank, launch_for
from nandbg.tracer._types import Compiled, OnHarm, OnWarning, ProbeName, ProbeUnavailable

if TYPE_CHECKING:
    from nandbg.tracer._session import Session

_session: "Session | None" = None


def install(
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    address: str | None = None,
    probe: ProbeName | None = None,
    on_harm: OnHarm | None = None,
    compiled: Compiled | None = None,
    budget: int | str | None = None,
    capture: int | str | None = None,
    on_warning: OnWarning | None = None,
) -> None:
    """Start recording. Call it before or after the model is built; calling it again is harmless.

    name: the run's name. By default, the script's name and the time.
    dir: the store. By default NANDBG_DIR, else ./.nandbg.
    address: tcp://HOST:PORT of a daemon on another machine. By default NANDBG_ADDRESS.
    probe: "auto", "native" or "python". By default NANDBG_PROBE, else "auto".
    on_harm: "report" prints the diagnosis. "raise" also raises HarmError, and a callable is
        called with the diagnosis. By default NANDBG_ON_HARM, else "report".
    compiled: "eager" switches torch.compile off, so that each of its ops is recorded. By default
        NANDBG_COMPILED, else "keep".
    budget: the size that the run's file stays within, in bytes or as "2GB". By default
        NANDBG_BUDGET, else 1 GB.
    capture: the largest failing step that is saved, likewise, or "off" to replay nothing. By
        default NANDBG_CAPTURE, else 2 GB.
    on_warning: is called with the diagnosis when the run is ruined without a NaN, as by a loss
        that leaps and stays high. Such a warning never reaches `on_harm`.
    """
    if not (on_warning is None or callable(on_warning)):
        raise ValueError(f"on_warning must be a function, not {on_warning!r}")
    import torch  # noqa: F401  # first, since in a child process this joins the inherited run

    current = _session.launch if _session else _inherited()
    launch = launch_for(
        current,
        _script_name(),
        name=name,
        dir=dir,
        address=address,
        probe=probe,
        on_harm="report" if callable(on_harm) else on_harm,  # a callable cannot reach children
        compiled=compiled,
        budget=budget,
        capture=capture,
        is_new=_session is not None and _session.is_spent,
    )
    if _session is None or not _session.continues_as(launch):
        same_run = current is not None and launch.run == current.run
        is_root = not same_run or (_session.is_root if _session else _is_root_of(launch))
        uninstall()
        _start(launch, is_root)
    if _session is not None:
        _session.configure(launch, on_harm, on_warning)


def uninstall() -> None:
    """Stop recording and finish the run. A later `install()` starts a new one."""
    global _session
    session, _session = _session, None
    if session is not None:
        session.close()


def step(number: int) -> None:
    """Take over the numbering: what follows belongs to this step, until the next call."""
    number = operator.index(number)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"a step must fit in 64 bits, and {number} does not")
    if _session is not None:
        _session.set_step(number)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Record nothing in this process, and look for no harm. Steps are still counted."""
    with _session.paused() if _session else contextlib.nullcontext():
        yield


def watch(name: str, value: object) -> None:
    """Record the statistics of a tensor, array, list or number under a name."""
    if _session is not None:
        _session.watch(str(name), value)


def join_inherited_run() -> None:
    if _session is None and (launch := _inherited()):
        _start(for_a_rank(launch, _script_name()), _is_root_of(launch))


@functools.cache
def follow_ray() -> None:
    """For the life of the process: the run to pass on is looked up at each call."""
    from nandbg.tracer._frameworks.ray import RayFollower

    RayFollower(lambda: _session, _enter_trial)


def _enter_trial(trial: str) -> None:
    """Tune may give an actor another trial, which is then a process of its own in the trace."""
    launch = _session.launch if _session else Launch.inherited()
    if launch is None or launch.trial == trial:
        return
    launch, was_recording = replace(launch, trial=trial), _session is not None
    uninstall()
    if was_recording:
        _start(launch, is_root=False)
    else:
        os.environ.update(launch.variables(os.environ))


def _script_name() -> str:
    if "ipykernel" in sys.modules:
        return "notebook"
    script = next(iter(sys.argv), "")
    if script in ("-c", "-m", "-", ""):  # it is -m while the module's package is being imported
        return "python"
    return Path(script).parent.name if Path(script).stem == "__main__" else script


def _inherited() -> Launch | None:
    """A run may come from a machine whose paths this one lacks. It then uses its own settings."""
    launch = Launch.inherited()
    if launch is None or not launch.address or os.path.isdir(launch.dir):
        return launch
    key = launch.key if launch.key and os.path.exists(launch.key) else None
    return replace(launch, dir=str(Store.at().folder), key=key)


def _is_root_of(launch: Launch) -> bool:
    return launch.parent == os.getppid()


def _start(launch: Launch, is_root: bool) -> None:
    global _session
    try:
        from nandbg.tracer._session import Session  # it fails if torch has moved a name

        _session = Session(launch, is_root)
    except ProbeUnavailable:
        raise
    except Exception as error:
        log_swallowed(error, "starting")
        notice(f"tracing is off: {reason_of(error)}")
    else:
        follow_ray()


def _at_exit() -> None:
    if _session is not None:
        _session.before_exit()
    uninstall()


def _before_fork() -> None:
    if _session is not None:  # a scan may have started threads that the program itself never did
        platform.end_openmp_threads()


def _after_fork() -> None:
    # The child shares the parent's ring, and its copy of the shipper has no thread.
    global _session
    parent, _session = _session, None
    if parent is not None and parent.abandon():
        _start(parent.launch, is_root=False)


atexit.register(_at_exit)
platform.around_forks(_before_fork, _after_fork)
