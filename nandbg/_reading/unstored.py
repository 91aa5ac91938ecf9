"""What a run recorded and its trace lacks: refused batches, waiting rings, processes cut short."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from nandbg._base.errors import reason_of
from nandbg._format.events import IncidentEvent
from nandbg._format.ring import FIRST_ID, BadRing, Ring
from nandbg._format.sql import Unstored
from nandbg._store.layout import Store, uid_of
from nandbg._store.leftovers import is_left_over

PROCESSES = "SELECT uid, pid, host, trial, state, next_record, next_event FROM raw.processes"
_SET_ASIDE = "its ring file was damaged, and is set aside as {ring}"
_NEVER_MADE = "a process went untraced, since it could not make its ring file, as on a full disk"


class Stored(NamedTuple):
    """How much of one process the trace holds."""

    pid: int | None = None
    host: str | None = None
    trial: str | None = None
    state: str | None = None
    next_record: int = FIRST_ID
    next_event: int = 0


def by_uid(processes: Iterable[Sequence[Any]]) -> dict[str, Stored]:
    """From the answer to `PROCESSES`."""
    return {uid: Stored(*rest) for uid, *rest in processes}


def not_stored(cause: str, identity: Mapping[str, Any], events: bytes = b"") -> Unstored:
    """Of the process with that identity, whose evidence may tell of harm."""
    reason = f"Part of this run is not stored: {cause.rstrip('.')}."
    trial, launch = (identity.get(name) for name in ("trial", "launched_as"))
    return Unstored(reason, _first_harm(events), trial and str(trial), launch and str(launch))


def _first_harm(events: bytes) -> str | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, msgpack.UnpackException):
        for table, row in msgpack.Unpacker(io.BytesIO(events)):
            if table == IncidentEvent.table:
                return f"At step {row['step']}, {str(row['message']).rstrip('.:')}."
    return None


def set_aside(store: Store, run: str) -> Iterator[Unstored]:
    for ring in store.damaged_rings(run):
        cause = _SET_ASIDE.format(ring=ring)
        with contextlib.suppress(FileNotFoundError):
            if ring.stat().st_size:
                yield _ahead(ring, Stored(), cause) or not_stored(cause, {})
            else:
                yield not_stored(_NEVER_MADE, {})


def in_rings(
    store: Store, run: str, stored: Mapping[str, Stored], cause: str, *, is_shipping: bool
) -> Iterator[Unstored]:
    """A live ring that ships is always a little ahead of the trace. Then only its harm counts."""
    for ring in store.rings(run):
        with contextlib.suppress(FileNotFoundError):  # it has just been stored
            found = _ahead(ring, stored.get(uid_of(ring), Stored()), cause)
            if found and (found.harm or not is_shipping or is_left_over(store, ring)):
                yield found


def _ahead(path: Path, stored: Stored, cause: str) -> Unstored | None:
    try:
        with contextlib.closing(Ring.open(path)) as ring:
            rest = ring.batch(stored.next_record, stored.next_event)
    except FileNotFoundError:
        raise
    except BadRing as error:
        return not_stored(str(error), {})
    except OSError as error:
        return not_stored(f"cannot read {path}: {reason_of(error)}", {})
    is_ahead = rest["records"] or rest["events"]
    return not_stored(cause, rest["process"], rest["events"]) if is_ahead else None


def cut_short(store: Store, run: str, stored: Mapping[str, Stored]) -> Iterator[Unstored]:
    """Of processes that nobody is hearing from, those that had not ended and have no ring here."""
    here = {uid_of(ring) for ring in store.rings(run)}
    for uid, process in stored.items():
        if process.state == "running" and uid not in here:
            reason = (
                f"The trace stops before process {process.pid} on {process.host} ended: it was "
                "copied while the run was live, or that process lost its daemon."
            )
            yield Unstored(reason, trial=process.trial)


def name_in_rings(store: Store, run: str) -> str:
    for path in store.rings(run):
        with contextlib.suppress(BadRing, OSError), contextlib.closing(Ring.open(path)) as ring:
            return str(ring.identity.get("name", run))
    return run
