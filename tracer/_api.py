"""The tracer's public functions. Importing this file does not import torch."""

import atexit
import contextlib
import operator
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nandbg._errors import reason_of
from nandbg._launch import Launch, notice
from nandbg.tracer._settings import OnHarm, ProbeName, ProbeUnavailable, launch_for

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
) -> None:
    """Start recording. Call it before or after the model is built; calling it again is harmless.

    name: the run's name. By default, the script's name and the time.
    dir: the store. By default NANDBG_DIR, else ./.nandbg.
    probe: "auto", "native" or "python". By default NANDBG_PROBE, else "auto".
    on_harm: "report" prints the diagnosis. "raise" also raises HarmError, and a callable is
        called with the diagnosis. By default NANDBG_ON_HARM, else "report".
    """
    import torch  # noqa: F401  # first, since in a child process this joins the inherited run

    current = _session.launch if _session else Launch.inherited()
    launch = launch_for(current, name, dir, address, probe, on_harm)
    if _session is None or not _session.continues_as(launch):
        same_run = current is not None and launch.run == current.run
        is_root = not same_run or (_session.is_root if _session else _is_root_of(launch))
        uninstall()
        _start(launch, is_root)
    if _session is not None:
        _session.configure(launch, on_harm)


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
    if _session is None and (launch := Launch.inherited()):
        _start(launch, _is_root_of(launch))


def _is_root_of(launch: Launch) -> bool:
    return launch.parent == os.getppid()


def _start(launch: Launch, is_root: bool) -> None:
    global _session
    from nandbg.tracer._session import Session

    try:
        _session = Session(launch, is_root)
    except ProbeUnavailable:
        raise
    except Exception as error:
        notice(f"tracing is off: {reason_of(error)}")


def _at_exit() -> None:
    if _session is not None:
        _session.before_exit()
    uninstall()


def _after_fork() -> None:
    # The child shares the parent's ring, and its copy of the shipper has no thread.
    global _session
    parent, _session = _session, None
    if parent is not None and parent.abandon():
        _start(parent.launch, is_root=False)


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
