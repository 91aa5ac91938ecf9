"""Messages, rings and queries that are malformed, with seeded property tests."""

import contextlib
import os

import pytest
import zmq
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import ROOT, stop_daemon, wait_until

from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._format import records, wire
from nandbg._format.ring import Ring
from nandbg._format.sql import Query, Rows
from nandbg._reading import database
from nandbg._render.rows import as_csv
from nandbg._store.client import Client
from nandbg._store.layout import Store
from nandbg._store.settings import launch_for
from nandbg.repl._language import parser

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    database=None,
    suppress_health_check=list(HealthCheck),
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)
SLOW_SQL = "SELECT sum(hash(range)) FROM range(1000000000000)"


def ring_in(store):
    launch = launch_for(None, "test", dir=store.folder)
    identity = launch.identity("main", ["python"])
    ring = Ring.create(store.ring(launch.run, identity["uid"]), identity, 8, 256)
    add_record(ring)
    ring.append_event(wire.pack(["sites", {"id": 1, "op": "add"}]), 1)
    return ring


def add_record(ring):
    ring.append_records(records.pack_value(records.Kind.VALUE, 0, 0, 1, *[0] * 13))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store.at(tmp_path_factory.mktemp("store"))
    store.create()
    yield store
    stop_daemon(store)


@pytest.fixture
def live(store):
    """A client, and the ring of a run that is still recording."""
    ring = ring_in(store)
    with Client.started(store) as client:
        client.request("batch", **ring.batch(1, 0))
        yield client, ring
    ring.close()


def ask(client, ring, statement):
    return client.sql(ring.identity["run"], Query(statement)).rows


def test_a_truncated_ring_is_set_aside(store, live):
    client, _ = live
    ring = ring_in(store)
    os.truncate(ring.path, ring.path.stat().st_size - 1)  # before any sweep may read it
    ring.close()
    client.request("sweep")
    assert ring.path.with_suffix(".damaged").exists()
    assert "is truncated or damaged" in store.log.read_text()


@settings(seeded, max_examples=150)
@given(st.data())
def test_no_batch_stops_the_daemon_or_touches_what_is_stored(live, data):
    client, ring = live
    batch = ring.batch(1, 0) | {"process": ring.identity | {"uid": "other"}, "first_event": 10**6}
    tables = st.sampled_from(["sites", "births", "incidents", "process", "operands", "x"])
    rows = st.dictionaries(
        st.sampled_from(["id", "step", "rank", "budget", "site_ids", "details"]), VALUES
    )
    events = st.tuples(tables, rows).map(wire.pack)
    record = st.binary(min_size=96, max_size=96).map(lambda raw: bytes([raw[0] % 7]) + raw[1:])
    batch["process"] |= {"uid": data.draw(st.uuids()).hex}
    batch |= data.draw(st.fixed_dictionaries({}, optional={"events": events, "records": record}))
    for part in (batch, batch["process"]):
        keys = st.sampled_from(sorted(part.keys() - {"ended", "job"}))
        part |= data.draw(st.dictionaries(keys, VALUES, max_size=1))
    with contextlib.suppress(NandbgError):
        client.request("batch", **batch)
    assert ask(client, ring, "SELECT id, op FROM ops WHERE process = 0") == [[1, "add"]]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (b"\x91" * 100_000, "not valid msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (bytes(33 * 2**20), "at most 33,554,432 bytes"),
    ],
    ids=["nested", "claims to be long", "long"],
)
def test_a_message_past_a_limit_is_refused_in_words(store, live, message, words):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 20_000, 0
        platform.connect(socket, store.socket())
        socket.send(message)
        assert words in wire.decode(socket.recv())["message"]
    assert ask(*live, "SELECT count(*) FROM ops") == [[1]]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("DROP VIEW ops", "read-only"),
        ("EXPLAIN ANALYZE DELETE FROM raw.ops", "read-only"),
        ("EXPLAIN ANALYZE /* é */ COPY (SELECT 1) TO '{trace}' (FORMAT csv)", "read-only"),
        ("CREATE TABLE t AS PIVOT ops ON op", "read-only"),
        ("SET memory_limit = '1TB'", "read-only"),
        ("SELECT 1; SELECT 2", "one SQL statement"),
        ("FROM read_text('{log}')", "disabled"),
        ("FROM glob('{log}')", "disabled"),
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, "(?i)depth|exhausted|deep"),
        ("SELECT " + "1" * 200_000, "at most 200,000"),
        ("FROM range(1000001)", "more than 1,000,000 rows"),
        ("SELECT repeat('x', 50000) FROM range(3000)", "more than 128 MB"),
        ("SELECT list(range) FROM range(1000000000)", "more memory"),
    ],
    ids=lambda text: text[:24],
)
def test_client_sql_has_limits(store, live, statement, words):
    trace = store.trace(live[1].identity["run"])
    with pytest.raises(NandbgError, match=words):
        ask(*live, statement.format(trace=trace, log=store.log))
    assert ask(*live, "SELECT count(*) FROM ops") == [[1]]


def test_a_slow_query_holds_up_no_batch_and_can_be_cancelled(store, live):
    client, ring = live
    with Client(store) as asker:
        asker._send("query", run=ring.identity["run"], statement=SLOW_SQL, parameters=[])
        asker.request("status")  # messages are taken in order, so it has started
        add_record(ring)
        assert client.request("batch", **ring.batch(1, 0))["next_record"] == 3
        asker._send("cancel")
        wait_until(lambda: asker._socket.poll(100))
        assert "was stopped" in wire.decode(asker._socket.recv())["message"]


def test_a_query_has_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "TIME_LIMIT", 0.2)
    with (
        database.connect_to_write(tmp_path / "any.duckdb") as connection,
        pytest.raises(NandbgError, match="time limit"),
    ):
        database.run_read_only(connection, Query(SLOW_SQL))


WORDS = st.sampled_from(
    [*parser._keywords(), "12", "-1", "a.py:3", "'x''y'", "(", ")", ">=", "max", "*", "1e999", '"']
)


@seeded
@given(st.text() | st.lists(WORDS, max_size=8).map(" ".join))
def test_the_parser_gives_a_sentence_or_a_message(text):
    try:
        assert parser.parse(text).data == "start"
    except NandbgError as error:
        assert str(error)  # noqa: PT017


def test_text_is_not_a_formula_in_csv():
    rows = Rows(["=name", "n"], [["=1+1", -1], ["@x\x1b[2J", float("-inf")]])
    assert as_csv(rows).splitlines() == ["'=name,n", "'=1+1,-1", "'@x\\x1b[2J,-Infinity"]


def test_no_source_file_can_unpickle():
    sources = [
        file
        for part in ("nandbg", "daemon", "repl", "tracer")
        for file in (ROOT / part).rglob("*.py")
    ]
    loaders = (
        "import pickle",
        "pickle.load",
        "torch.load(",
        "allow_pickle",
        "recv_pyobj",
        "marshal",
    )
    assert len(sources) > 100
    assert [file for file in sources if any(loader in file.read_text() for loader in loaders)] == []
