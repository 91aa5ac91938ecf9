"""What a run was asked for: arguments, then the run that it continues, then the environment."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from nandbg._base.errors import NandbgError
from nandbg._store import jobs
from nandbg._store.launch import Launch
from nandbg._store.layout import Store, new_run_id

PROBES = ("auto", "native", "python")
STATISTICS = ("auto", "deferred")
HARM_ACTIONS = ("report", "raise")
COMPILED = ("keep", "eager")
DEFAULT_BUDGET = 10**9  # bytes
DEFAULT_CAPTURE = 2 * 10**9
MIN_BUDGET = 50 * 10**6  # DuckDB needs blocks to spare while it writes a checkpoint
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(i?)b?", re.IGNORECASE | re.ASCII)


def launch_for(
    current: Launch | None,
    script: str,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    address: str | None = None,
    probe: str | None = None,
    on_harm: str | None = None,
    compiled: str | None = None,
    budget: int | str | None = None,
    capture: int | str | None = None,
    is_new: bool = False,
) -> Launch:
    """The current run with these settings, or a new run if they name another.

    A setting that is not allowed raises ValueError.
    """
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a non-empty string, not {name!r}")
    key = None
    if current is not None:  # its settings already took the environment into account
        dir, address, key = dir or current.dir, address or current.address, current.key
        probe, on_harm = probe or current.probe, on_harm or current.on_harm
        compiled = compiled or current.compiled
        budget = current.budget if budget is None else budget
        capture = current.capture if capture is None else capture
    store = _store(dir, address, key)
    run = new_run_id(name or jobs.name() or Path(script).stem)
    launch = Launch(
        run=run,
        name=name or _name_of(run),
        dir=str(store.folder),
        address=store.remote.address if store.remote else None,
        key=str(store.remote.key_file) if store.remote else None,
        probe=choice("NANDBG_PROBE", probe, PROBES) or "auto",
        on_harm=choice("NANDBG_ON_HARM", on_harm, HARM_ACTIONS) or "report",
        compiled=choice("NANDBG_COMPILED", compiled, COMPILED) or "keep",
        budget=_budget(budget),
        capture=_capture(capture),
        launched_as=current.launched_as if current else None,
    )
    if current and not is_new and store == current.store and name in (None, current.name):
        kept = ("run", "name", "job", "continues", "trial", "parent")
        return replace(launch, **{field: getattr(current, field) for field in kept})
    return _in_its_job(launch, name, script)


def for_a_rank(launch: Launch, script: str) -> Launch:
    """`nandbg run` may have started torchrun on several hosts, before any of them knew the job."""
    if launch.job or launch.address or launch.launched_as != launch.run or not jobs.spans_hosts():
        return launch
    joined = _in_its_job(
        launch, None if launch.name == _name_of(launch.run) else launch.name, script
    )
    with contextlib.suppress(NandbgError, OSError):
        launch.store.claim(f"ranks of {launch.run}", joined.run)
    return replace(joined, launched_as=joined.run)


def as_its_ranks_had_it(launch: Launch) -> Launch:
    return replace(launch, run=launch.store.claimed(f"ranks of {launch.run}") or launch.run)


def _in_its_job(launch: Launch, name: str | None, script: str) -> Launch:
    """With the run that its job's other launches have. `name` is one that the user gave."""
    store, run, job, continues = launch.store, launch.run, None, None
    with contextlib.suppress(NandbgError, OSError):  # a bad store is reported later
        if key := jobs.key(store, run):
            run = store.run_of_job(job := f"{key} {name or ''}", run)
        continues = jobs.earlier_part(store, run, name or script)
    return replace(launch, run=run, name=name or _name_of(run), job=job, continues=continues)


def choice(variable: str, given: str | None, allowed: tuple[str, ...]) -> str | None:
    """The argument, else the environment variable; ValueError if it is not an allowed word."""
    value = given if given is not None else os.environ.get(variable) or None
    if value is not None and value not in allowed:
        name = variable if given is None else variable.removeprefix("NANDBG_").lower()
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def size_of(text: str) -> int | None:
    """Bytes, from a text such as 500MB or 1.5 GiB."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return None
    unit = found[2].lower()
    return int(float(found[1]) * (1024 ** list(_UNITS).index(unit) if found[3] else _UNITS[unit]))


def _budget(given: int | str | None) -> int | None:
    value = given if given is not None else os.environ.get("NANDBG_BUDGET") or None
    size = None if value is None else size_of(str(value))
    if value is not None and not MIN_BUDGET <= (size or 0) < 2**62:
        name = "NANDBG_BUDGET" if given is None else "budget"
        raise ValueError(f"{name} must be a size of 50MB or more, such as 2GB, not {value!r}")
    return size


def _capture(given: int | str | None) -> int:
    value = given if given is not None else os.environ.get("NANDBG_CAPTURE") or DEFAULT_CAPTURE
    size = 0 if value is False or str(value).strip().lower() == "off" else size_of(str(value))
    if size is None or size >= 2**62:
        name = "NANDBG_CAPTURE" if given is None else "capture"
        raise ValueError(f"{name} must be a size such as 500MB, or off, not {value!r}")
    return size


def readable_capture_bytes() -> int:
    """The largest saved step that is opened."""
    try:
        return _capture(None) or DEFAULT_CAPTURE
    except ValueError as error:
        raise NandbgError(f"{error}.") from None


def _store(dir: str | os.PathLike[str] | None, address: str | None, key: str | None) -> Store:
    try:
        store = Store.at(dir).through(address, key)
        if store.remote:
            store.remote.key()
    except NandbgError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return store


def _name_of(run: str) -> str:
    """A default name stops at the second: the rest only keeps file names apart."""
    return jobs.name() or run.rpartition("-")[0]
