"""Another host's files as they look here when the file system's locks are local: never held."""

import contextlib
import os
import time

import pytest
from programs import stop_daemon, wait_until

from nandbg._base import platform
from nandbg._format.ring import ENDED, Ring
from nandbg._reading.runs import OpenRun
from nandbg._store import hosts
from nandbg._store.client import Client, is_listening
from nandbg._store.layout import Store
from nandbg._store.removal import remove, why_in_use
from nandbg._store.settings import launch_for

OTHER = "0000beef"


@pytest.fixture
def store(tmp_path):
    (store := Store.at(tmp_path / "store")).create()
    yield store
    stop_daemon(store)


@pytest.fixture
def launch(store):
    return launch_for(None, "train.py", dir=store.folder)


def pulse(store, seconds_ago=0):
    file, when = store.hosts.file("pulse", OTHER), time.time() - seconds_ago
    file.touch()
    os.utime(file, (when, when))


def ring_of_the_other(launch, has_ended=False):
    identity = launch.identity("main", [])
    path = launch.store.ring_folder / f"{launch.run}.{identity['uid']}@{OTHER}.ring"
    with contextlib.closing(Ring.create(path, identity, 8, 256)) as ring:
        ring.header[ENDED] = has_ended
    return path


def sweep(store):
    with Client.started(store) as client:
        client.request("sweep")


def test_a_live_host_s_ring_is_neither_stored_nor_removed(store, launch):
    pulse(store)
    ring, trace = ring_of_the_other(launch), store.trace(launch.run)
    sweep(store)
    assert (store.rings(), trace.exists()) == ([ring], False)
    assert why_in_use(store, trace) == "it is still recording"


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_silent_host_s_ring_is_stored_and_stays_unless_it_had_ended(store, launch, has_ended):
    pulse(store, 2 * hosts.LEASE_SECONDS)
    ring, trace = ring_of_the_other(launch, has_ended), store.trace(launch.run)
    with OpenRun(trace) as run:
        assert run.sql("SELECT state FROM run").rows == [["finished" if has_ended else "killed"]]
    assert (store.rings(), ring.exists()) == ([], not has_ended)
    pulse(store, -1)  # it was only suspended
    assert store.rings() == ([] if has_ended else [ring])
    remove(store, trace)
    assert list(store.ring_folder.iterdir()) == []


def test_a_dead_keeper_has_one_successor(store, monkeypatch):
    def keeps(host):
        monkeypatch.setattr(hosts, "this_host", lambda: host)
        return store.hosts.keep("run")

    assert [keeps(OTHER), keeps("second"), keeps(OTHER)] == [True, False, True]
    pulse(store, 2 * hosts.LEASE_SECONDS)
    assert [keeps("second"), keeps("third"), keeps(OTHER)] == [True, False, False]


def test_a_daemon_whose_run_was_taken_over_ends_without_touching_the_file(store, launch):
    identity, trace = launch.identity("main", []), store.trace(launch.run)
    ring = Ring.create(store.ring(launch.run, identity["uid"]), identity, 8, 256)
    with contextlib.closing(ring), Client.started(store) as client:
        client.request("batch", **ring.batch(1, 0))
        before = trace.read_bytes()
        pulse(store)
        platform.claim(store.hosts.folder / "keepers" / f"{launch.run}.2", OTHER)
        wait_until(lambda: not is_listening(store))
    assert (trace.read_bytes() == before, trace.with_suffix(".duckdb.wal").exists()) == (True, True)


def test_a_lock_that_the_first_release_holds_on_another_host_stops_nobody(store, launch):
    with platform.try_lock(store.folder / "daemon.lock"):
        sweep(store)
        assert is_listening(store)
