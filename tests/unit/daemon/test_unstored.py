"""A run is never called healthy while some of it is not stored."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest
from programs import wait_until

import nandbg
from nandbg._cli import harm_check
from nandbg._cli.main import main
from nandbg._format import records, wire
from nandbg._format.ring import ENDED, Ring
from nandbg._reading.listing import list_runs
from nandbg._reading.runs import OpenRun
from nandbg._reading.verdict import status_of, trials_of
from nandbg._store.client import Client
from nandbg._store.launch import Launch
from nandbg._store.removal import remove
from nandbg._store.settings import launch_for
from nandbg.daemon import _open_runs
from nandbg.daemon._queries import Queries

HARM = {"id": 1, "kind": "loss", "step": 7, "message": "the loss is NaN"}
HOLD = """if True:
    import duckdb, sys
    held = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "reading")
    print(flush=True)
    sys.stdin.read()"""


def launch_in(folder):
    launch = launch_for(None, "test", dir=folder)
    launch.store.create()
    return Launch(**vars(launch) | {"launched_as": launch.run})


def ring_of(launch, **changes):
    identity = launch.identity("main", ["python"]) | changes
    ring = Ring.create(launch.store.ring(launch.run, identity["uid"]), identity, 8, 256)
    ring.append_event(wire.pack(["sites", {"id": 1, "op": "add"}]), 1)
    record(ring)
    return ring


def record(ring, harm=False):
    ring.append_records(records.pack_value(records.Kind.VALUE, 0, 0, 1, *[0] * 13))
    if harm:
        assert ring.append_event(wire.pack(["incidents", HARM]), 1)


@pytest.fixture
def launch(store):
    """A healthy run that has ended, which more processes may join."""
    launch = launch_in(store.folder)
    with contextlib.closing(ring_of(launch)) as ring, Client.started(store) as client:
        ring.header[ENDED] = 1
        client.request("batch", **ring.batch(1, 0))
    return launch


def explanation(launch, tmp_path, verdict):
    """Every way of asking must give that verdict."""
    trace, page = launch.store.trace(launch.run), tmp_path / "report.html"
    why = nandbg.open(launch.run, dir=launch.dir).why()
    assert (why.verdict, list_runs([trace]).first()["verdict"]) == (verdict, verdict)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANDBG_DIR", launch.dir)
        assert main(["report", "--force", "-o", str(page)]) == 0
    assert f": {verdict}</title>" in page.read_text()
    status = {"harmed": 3, "unknown": 1, "healthy": None}[verdict]
    assert harm_check.failure_of(launch, [trace], 0, harm_check.Checks(True, False)) == status
    return why.explanation


@pytest.mark.parametrize("how", ["reading", "writing"])
def test_records_that_wait_for_a_file_held_open(launch, tmp_path, monkeypatch, how):
    monkeypatch.setattr("nandbg._reading.runs._HANDOVER_SECONDS", 0)
    command = [sys.executable, "-c", HOLD, launch.store.trace(launch.run), how]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with contextlib.closing(ring_of(launch)) as ring:
            assert "held open" in explanation(launch, tmp_path, "unknown")
            record(ring, harm=True)
        assert "At step 7, the loss is NaN." in explanation(launch, tmp_path, "harmed")


def test_a_live_run_that_keeps_up_is_healthy_so_far(launch, tmp_path):
    with contextlib.closing(ring_of(launch)) as ring:
        assert "so far" in explanation(launch, tmp_path, "healthy")
        with OpenRun(launch.store.trace(launch.run)) as run:
            status_of(run)
            record(ring)
            assert status_of(run).verdict == "healthy"


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_damaged_ring(launch, tmp_path, is_alone):
    launch = launch_in(launch.dir) if is_alone else launch
    ring = ring_of(launch)
    ring.close()
    ring.path.write_bytes(ring.path.read_bytes()[:-1])
    with Client(launch.store) as client:
        client.request("sweep")
    assert "damaged" in explanation(launch, tmp_path, "unknown")


def test_a_ring_of_another_version(launch, tmp_path):
    with contextlib.closing(ring_of(launch)) as ring:
        ring.memory[7] += 1
    assert "another version" in explanation(launch, tmp_path, "unknown")


def test_a_refused_batch_puts_only_its_own_trial_in_doubt(launch):
    with (
        contextlib.closing(ring_of(launch, trial="a")),
        contextlib.closing(ring_of(launch, trial="b")) as ring,
        OpenRun(launch.store.trace(launch.run)) as run,
    ):
        assert [row[1] for row in trials_of(run).rows] == ["healthy", "healthy"]
        ring.append_event(wire.pack(["sites", {"id": "not a number"}]), 1)
        with Client(launch.store) as client, pytest.raises(nandbg.Error):
            client.request("batch", **ring.batch(1, 0))
        assert [row[1] for row in trials_of(run).rows] == ["healthy", "unknown"]


def test_harm_is_read_from_the_ring_while_the_daemon_is_frozen(store, monkeypatch):
    monkeypatch.setattr(harm_check, "_LAST_CHANCE_SECONDS", 0.2)
    launch, checks = launch_in(store.folder), harm_check.Checks(harm=True, warning=False)
    with Client.started(store) as client:
        pid = client.request("status")["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        with contextlib.closing(ring_of(launch)) as ring:
            assert harm_check.failure_of(launch, None, 0, checks) == harm_check.UNKNOWN
            record(ring, harm=True)
        assert harm_check.failure_of(launch, None, 0, checks) == harm_check.HARMED
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_process_that_vanishes_until_its_ring_turns_up(tmp_path, monkeypatch):
    """Its ring is in another store, as it is for a process on another machine."""
    launch = launch_in(tmp_path / "there")
    store = launch_in(tmp_path / "here").store
    runs = _open_runs.OpenRuns(store, Queries())

    def status(trace=store.trace(launch.run)):  # noqa: B008
        with OpenRun(trace) as run:
            return status_of(run)

    with contextlib.closing(ring_of(launch)) as ring:
        runs.ingest(ring.batch(1, 0))
        assert runs.unstored(launch.run) == []
        runs.close_all()
        copy = shutil.copy(store.trace(launch.run), tmp_path / "copy.duckdb")
        assert (status(copy).verdict, "stops before" in status(copy).doubt) == ("unknown", True)

        runs.for_query(launch.run, reopen=True)
        assert "stops before" in runs.unstored(launch.run)[0].reason
        monkeypatch.setattr(_open_runs, "SILENCE_SECONDS", 0)
        runs.sweep()
        runs.close_all()
        assert (status().verdict, "stopped sending" in status().doubt) == ("unknown", True)

        runs.ingest(ring.batch(1, 0) | {"killed": True})
        runs.close_all()
        assert status().verdict == "healthy"


def test_a_finished_run_is_listed_without_being_opened_until_its_file_changes(launch, monkeypatch):
    trace = launch.store.trace(launch.run)
    wait_until(lambda: launch.store.listing(trace).exists())
    with monkeypatch.context() as patch:
        patch.delattr(OpenRun, "sql")
        kept = list_runs([trace])
    launch.store.listing(trace).write_text('["cut sh')
    assert list_runs([trace]) == kept
    assert kept.first()["verdict"] == "healthy"
    trace.write_bytes(b"something else")
    assert list_runs([trace]).first()["state"] == "unreadable"
    remove(launch.store, trace)
    assert not launch.store.listing(trace).exists()
