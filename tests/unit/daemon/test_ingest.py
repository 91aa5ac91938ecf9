"""From a ring, over a real socket, into DuckDB."""

import pytest
import zmq

from nandbg._base import platform
from nandbg._diagnosis.diagnose import diagnose
from nandbg._format import records, wire
from nandbg._format.ring import LOST_EVENTS, Ring
from nandbg._reading.runs import OpenRun
from nandbg._store.client import Client
from nandbg._store.settings import launch_for


@pytest.fixture
def ring(store):
    launch = launch_for(None, "test", dir=store.folder)
    identity = launch.identity("main", ["python"])
    ring = Ring.create(store.ring(launch.run, identity["uid"]), identity, 8, 256)
    yield ring
    ring.close()


def write(ring, steps):
    for step in steps:
        head = (records.Kind.VALUE, 0, 0, 0, 0, 0, step)
        ring.append_records(records.pack_value(*head, 0, 0, 1, 2, 3, 4, 0, 0, 0, 0))


def stored(store, statement):
    with OpenRun(store.traces()[0]) as run:  # the latest, which is this test's
        return run.sql(statement).rows


def test_a_batch_that_is_sent_again_is_stored_once(store, ring):
    write(ring, range(3))
    with Client.started(store) as client:
        assert client.request("batch", **ring.batch(1, 0))["next_record"] == 4
        write(ring, range(3, 5))
        assert client.request("batch", **ring.batch(1, 0))["next_record"] == 6
    assert stored(store, "SELECT id, step FROM ops") == [[n + 1, n] for n in range(5)]


def test_overwritten_records_are_counted_and_reported(store, ring):
    write(ring, range(20))
    assert stored(store, "SELECT step FROM ops") == [[step] for step in range(12, 20)]
    assert stored(store, "SELECT reason, records, last_step FROM gaps") == [["lost", 12, 12]]
    with OpenRun(store.traces()[0]) as run:
        assert [warning["code"] for warning in diagnose(run).warnings] == ["records-lost"]


def test_lost_evidence_makes_the_verdict_unknown(store, ring):
    write(ring, [0])
    assert not ring.append_event(bytes(300), share=1)
    ring.header[LOST_EVENTS] += 1
    with OpenRun(store.traces()[0]) as run:
        assert diagnose(run).verdict == "unknown"


def test_a_dead_process_s_ring_is_recovered_and_removed(store, ring):
    write(ring, range(3))
    ring.release()
    assert stored(store, "SELECT count(*), (SELECT state FROM run) FROM ops") == [[3, "killed"]]
    assert not ring.path.exists()


@pytest.mark.parametrize(
    "message",
    [
        b"\xc1",
        wire.pack([1, 2]),
        wire.pack({"version": 99, "type": "status"}),
        wire.encode("dance", request=1),
        wire.encode("batch", request=1, process={"run": "../elsewhere"}),
    ],
)
def test_a_bad_message_is_refused_and_the_daemon_serves_on(store, message):
    with Client.started(store) as client, zmq.Context() as context:
        pid = client.request("status")["pid"]
        with context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo, socket.linger = 20_000, 0
            platform.connect(socket, store.socket())
            socket.send(message)
            assert wire.decode(socket.recv())["type"] == "error"
        assert client.request("status")["pid"] == pid
