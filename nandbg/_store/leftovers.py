"""The rings that dead processes left: telling them from live ones, and being done with them."""

import contextlib
import os
from pathlib import Path

from nandbg._base import platform
from nandbg._format.ring import BadRing, OtherVersion, Ring, is_abandoned
from nandbg._store.client import Client
from nandbg._store.layout import STORED_SUFFIX, Store, foreign_host_of


def is_left_over(store: Store, ring: Path) -> bool:
    """Another host's lock may not show here, so its ring is live for as long as that host is."""
    host = foreign_host_of(ring)
    return not (host and store.hosts.is_alive(host)) and is_abandoned(ring)


def retire(ring: Path, has_ended: bool) -> None:
    """For one that is stored. A silent host may only be suspended, so its ring stays."""
    if has_ended or foreign_host_of(ring) is None:
        platform.discard(ring)
        ring.with_suffix(STORED_SUFFIX).unlink(missing_ok=True)
    else:
        ring.with_suffix(STORED_SUFFIX).touch(0o600)


def hand_over(ring: Path) -> None:
    """Let another host's daemon store it. Until it is synced, its pages may be only here."""
    if "@" in ring.name and foreign_host_of(ring) is None:
        with open(ring, "r+b", opener=platform.open_private) as file:
            os.fsync(file.fileno())
        ring.rename(ring.with_stem(ring.stem.partition("@")[0]))


def send_leftovers(store: Store, client: Client, timeout: float) -> None:
    """To a remote daemon. `timeout` is for each batch, so that a slow link gets there."""
    for path in store.rings():
        with contextlib.suppress(FileNotFoundError):  # another process has just sent it
            if is_left_over(store, path):
                _send(path, client, timeout)


def _send(path: Path, client: Client, timeout: float) -> None:
    try:
        ring = Ring.open(path)
    except OtherVersion:
        return
    except BadRing:
        path.rename(path.with_suffix(".damaged"))
        return
    with contextlib.closing(ring):
        # An empty batch, to learn what the daemon already has.
        batch = ring.batch(0, 0) | {"records": b"", "events": b"", "first_event": 0}
        batch |= {"complete": False, "ended": False}
        while True:
            reply = client.request("batch", timeout, **batch, killed=batch["complete"])
            if batch["complete"]:
                break
            batch = ring.batch(reply["next_record"], reply["next_event"])
    retire(path, bool(batch["ended"]))
