"""The shipper: a process that sends live rings to the daemon, and resends until they are stored.

A program may close or reuse any descriptor, so the sockets cannot be in the training process. The
two talk only through the ring's header. One shipper serves all of a store's rings on one machine.
"""

import contextlib
import hashlib
import itertools
import os
import sys
import threading
import time
from pathlib import Path

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._format import ring as words
from nandbg._format.ring import BadRing, Ring, is_abandoned
from nandbg._store.client import Client, DaemonUnavailable, own_python, start_daemon
from nandbg._store.hosts import PULSE_SECONDS
from nandbg._store.layout import Store, foreign_host_of
from nandbg._store.leftovers import send_leftovers

_LOOK_SECONDS = 0.04  # a program that ends, or has met harm, waits this long to be heard
_IDLE_SECONDS = 30.0  # runs that follow one another need not each start a shipper
_BATCH_SECONDS = 2.0  # a commit has a fixed cost; a live query reads the ring, and need not wait
_HEARTBEAT_SECONDS = 10.0  # so that a remote daemon does not take an idle process for dead
_REPLY_SECONDS = 10.0  # far more than the commit of a full batch takes
_SLOWEST_LINK = 250_000  # bytes a second: a batch gets time in proportion to its size
_MAX_RETRY_SECONDS = 5.0  # a daemon that is back should not wait long for its records
_QUIET_FAILURES = 3  # a daemon that is restarting is not worth a warning
_LEFTOVER_SECONDS = 300.0  # of trying for a process that is gone: longer than a daemon's restart

_starting_daemon, _sending_leftovers = threading.Lock(), threading.Lock()


def shipper_name(store: Store) -> str:
    """Processes share a shipper only if they share a machine, a release and a key."""
    shared = (platform.host_name(), __version__, store.remote)
    return hashlib.sha256(ascii(shared).encode()).hexdigest()[:16]


def has_shipper(store: Store) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return platform.is_lock_held(_lock_of(store))
    return False


def start_shipper(store: Store) -> None:
    """It opens no descriptor here. Of several that start at once, all but one exit."""
    remote = [store.remote.address, str(store.remote.key_file)] if store.remote else []
    command, environment = own_python(f"from {__name__} import main; main()")
    environment.pop("NANDBG_ADDRESS", None)
    environment.pop("NANDBG_KEY", None)
    platform.start_orphan([*command, str(store.folder), *remote], environment, store.log)


def main() -> None:
    store = Store(Path(sys.argv[1])).through(*sys.argv[2:])
    platform.drop_output()  # from here on, trouble is told to the process that it concerns
    while lock := platform.try_lock(_lock_of(store)):
        with lock:
            seen = _serve(store, lock.fileno())
        if seen is None or seen >= _ring_names(store):  # else a newcomer saw the lock held
            return


def _lock_of(store: Store) -> Path:
    return store.ring_folder / f"shipper-{shipper_name(store)}.lock"


def _ring_names(store: Store) -> set[str]:
    """Several times cheaper than `store.rings()`."""
    return {name for name in os.listdir(store.ring_folder) if name.endswith(".ring")}


def _serve(store: Store, lock: int) -> set[str] | None:
    """Returns the rings that it knew of when it fell idle, or None if the store was deleted."""
    seen: set[str] = set()
    shipments: list[_Shipment] = []
    last_busy, last_pulse, had_daemon = time.monotonic(), -PULSE_SECONDS, False
    while os.fstat(lock).st_nlink:
        before, seen = seen, _ring_names(store)
        new = (store.ring_folder / name for name in seen - before)
        for path in itertools.filterfalse(foreign_host_of, new):
            with contextlib.suppress(FileNotFoundError, BadRing):
                ring = Ring.open(path, writable=True)
                if ring.identity.get("shipper") == shipper_name(store):
                    shipments.append(_Shipment(store, ring))
        shipments = [one for one in shipments if one.is_alive()]
        for one in shipments:
            one.look()
            last_busy, had_daemon = time.monotonic(), not store.remote
        if last_busy - last_pulse > PULSE_SECONDS:
            store.hosts.pulse()
            last_pulse = last_busy
        if not shipments:
            was_stopped = had_daemon and not store.socket().exists()
            if was_stopped or time.monotonic() - last_busy > _IDLE_SECONDS:
                return seen
        time.sleep(_LOOK_SECONDS)
    return None


class _Shipment(threading.Thread):
    """Sends one ring, a batch at a time, so a slow daemon gets larger ones and nothing queues."""

    def __init__(self, store: Store, ring: Ring) -> None:
        super().__init__(daemon=True)
        self._store, self._ring = store, ring
        self._client: Client | None = None
        self._due = threading.Event()
        self._answered = self._failures = 0
        self._last_batch, self._retry_at = -_HEARTBEAT_SECONDS, 0.0
        self.start()

    def look(self) -> None:
        self._ring.header[words.PULSE] += 1
        if self._is_due():
            self._due.set()

    def _is_due(self) -> bool:
        ring, header, now = self._ring, self._ring.header, time.monotonic()
        if header[words.DELIVERED] or header[words.ASKED] != self._answered:
            return True
        if self._failures:
            return now > self._retry_at
        records = header[words.HEAD] - header[words.STORED]
        events = header[words.EVENT_HEAD] - header[words.EVENT_TAIL]
        # Early enough that neither ring fills while the batch is being stored.
        if records > ring.slots // 6 or events > ring.event_bytes // 16:
            return True
        return now - self._last_batch > (
            _BATCH_SECONDS if records or events else _HEARTBEAT_SECONDS
        )

    def run(self) -> None:
        while self._is_wanted():
            self._due.wait(_BATCH_SECONDS / 4)
            self._due.clear()
            try:
                if self._is_due():
                    self._ship()
            except Exception as error:
                self._failed(error)
        self._hang_up()
        if self._store.remote:
            self._send_what_is_left()

    def _send_what_is_left(self) -> None:
        """Ray kills its actors, on machines where nobody may ever run a command."""
        deadline = time.monotonic() + _LEFTOVER_SECONDS
        while self._ring.path.exists() and time.monotonic() < deadline:
            with (
                _sending_leftovers,
                contextlib.suppress(NandbgError, OSError),
                Client(self._store) as client,
            ):
                send_leftovers(self._store, client, _REPLY_SECONDS)
            if self._ring.path.exists():
                time.sleep(_MAX_RETRY_SECONDS)

    def _is_wanted(self) -> bool:
        """What a dead process leaves is for a local daemon's sweep."""
        with contextlib.suppress(FileNotFoundError):
            return not (self._ring.header[words.DELIVERED] or is_abandoned(self._ring.path))
        return False

    def _ship(self) -> None:
        store, ring, header = self._store, self._ring, self._ring.header
        with _starting_daemon:
            if self._is_wanted():
                start_daemon(store)
        self._client = client = self._client or Client(store)
        self._answered = header[words.ASKED]
        batch = ring.batch(header[words.STORED], header[words.EVENT_TAIL])
        if not self._is_wanted():  # a late batch would reopen a run that the daemon has closed
            return
        transfer = len(batch["records"]) / _SLOWEST_LINK if store.remote else 0
        reply = client.request("batch", _REPLY_SECONDS + transfer, **batch)
        header[words.AFAR] = bool(store.remote or reply.get("afar"))
        if batch["ended"] and header[words.AFAR]:
            platform.discard(ring.path)
        if batch["ended"] and store.remote:
            with contextlib.suppress(NandbgError):  # the rings of children that were killed
                send_leftovers(store, client, _REPLY_SECONDS)
        ring.tell(words.RUN, reply["run"])
        header[words.STORED], header[words.EVENT_TAIL] = reply["next_record"], reply["next_event"]
        header[words.DELIVERED] = batch["ended"]
        self._failures = 0
        self._last_batch = time.monotonic() if batch["complete"] else -_HEARTBEAT_SECONDS

    def _failed(self, error: Exception) -> None:
        self._hang_up()  # TCP would back off for minutes, and a new daemon may have a new port
        self._failures += 1
        if not (isinstance(error, DaemonUnavailable) and self._failures <= _QUIET_FAILURES):
            self._ring.tell(words.TROUBLE, reason_of(error))
        self._answered = self._ring.header[words.ASKED]
        pause = min(0.05 * 2 ** min(self._failures, 10), _MAX_RETRY_SECONDS)
        self._retry_at = time.monotonic() + pause

    def _hang_up(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None
