"""Runs that outgrow the smallest budget, 50 MB."""

import json
import time

import numpy as np
import pytest
from programs import answer, exhaustive, nandbg, program

from nandbg._format import records, wire
from nandbg._format.records import Kind
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Query
from nandbg._reading.runs import OpenRun
from nandbg._store.settings import launch_for
from nandbg.daemon._open_runs import OpenRuns
from nandbg.daemon._queries import Queries

pytestmark = [pytest.mark.slow, pytest.mark.long]

BUDGET = 50 * 10**6
WORKERS = 500
# Ops this small outrun the daemon, so the programs wait for it. That takes private names.
PACED = """
    import glob, json, os
    from nandbg.tracer import _api
    tracer.install(budget="50MB")
    session, sizes = _api._session, [0]
    def catch_up():
        assert session._journal.flush(60)
        sizes.extend(map(os.path.getsize, glob.glob(".nandbg/*.duckdb")))
"""
REPLAY = """
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1e-6)
    buffer, hidden = torch.ones(2, 4), torch.tensor([True, False, False, False])
    for step in range({steps} + 1):
        row = torch.rand(4) + (1e6 if step == {spike_at} else 1)  # drawn
        is_bad = step == {bad_row_at} or step < 300
        target = (row - 3 * is_bad).sqrt()  # origin, though only one of its births is kept
        if step == {bad_row_at}:
            buffer[1] = target
        if step % 16 == 0:
            row.masked_fill(hidden, -math.inf).softmax(0)  # mask
        extra = torch._foreach_mul([row] * {width}, 1.1)
        optimizer.zero_grad()
        (weight * (row if step < {steps} else buffer[1])).sum().backward()
        optimizer.step()
        if step % {unit} == 0:
            catch_up()

    # The slow path would take minutes over a million, so the last NaN record is repeated.
    from nandbg._format import records
    writer = session._parts.backlog._writer
    end = writer.position()
    last = np.frombuffer(writer.ring.records(end - 20, end)[1], records.VALUE)
    flood = np.repeat(last[(last["kind"] == 1) & (last["flags"] == 1)][-1:], 50_000)
    flood["step"] += 1
    for _ in range(16):
        flood["step"] += 1
        flood["mean"], flood["norm"] = np.random.rand(2, len(flood))
        writer.append(flood.tobytes())
        catch_up()
    print(max(sizes))
"""


def run(python, folder, body):
    store = str(folder / ".nandbg")
    result = python.run(folder, program(PACED + body), traced=False, NANDBG_DIR=store)
    assert result.status == 0, result.stderr
    assert BUDGET / 2 < json.loads(result.stdout) <= BUDGET
    assert result.sql("SELECT DISTINCT reason FROM gaps") == [["summarised"]]
    return result


@pytest.mark.parametrize(("unit", "width"), [(128, 88), exhaustive(1000, 8)])
def test_a_long_run_keeps_its_origin_its_harm_and_its_extremes(python, folder, unit, width):
    """Fewer steps, each of more records, fill the same space in less time."""
    steps, bad_row_at, spike_at = 56 * unit, 3 * unit, 4 * unit
    shape = {"steps": steps, "bad_row_at": bad_row_at, "spike_at": spike_at}
    result = run(python, folder, REPLAY.format(unit=unit, width=width, **shape))
    origin = result.why.origin
    assert (origin["line"], origin["step"]) == (result.line("# origin"), bad_row_at)
    assert result.why.harm["step"] == steps
    assert answer(folder, "query", f"show {origin['id']}")[0]["nan_count"] == 4

    kept = (2, steps - unit + 1)
    whole = f"SELECT step, count(*) FROM ops WHERE step IN {kept} GROUP BY 1 ORDER BY 1"
    [[_, at_the_start], [_, before_harm]] = result.sql(whole)
    assert at_the_start == before_harm > 15
    [first] = answer(folder, "query", "first op producing nan")
    assert (first["step"], first["op"]) == (0, "sqrt")
    assert "only summaries left" in nandbg(folder, "query", f"ops at step {6 * unit + 1}").stdout

    drawn = f"FROM history WHERE line = {result.line('# drawn')} AND op = 'add'"
    assert result.sql(f"SELECT sum(count), min(first_step), max(last_step) {drawn}") == [
        [steps + 1, 0, steps]
    ]
    [[first, last]] = result.sql(f"SELECT first_step, last_step {drawn} AND max > 1e5")
    assert first <= spike_at <= last
    widths = f"SELECT max(last_step - first_step) {drawn} AND first_step BETWEEN {{}} AND {{}}"
    assert result.sql(widths.format(0, 10 * unit)) > result.sql(
        widths.format(steps - 10 * unit, steps)
    )
    for view, figure in (("gradients", "grad_norm"), ("steps", "loss")):
        spikes = f"SELECT step FROM {view} WHERE isfinite({figure}) AND {figure} > 1e5"
        assert result.sql(spikes) == [[spike_at]]
    assert result.sql("SELECT steps FROM run") == [[steps + 1]]
    masks = [row["births"] for row in result.dismissed if row["line"] == result.line("# mask")]
    assert sum(masks) == steps // 16 + 1


@pytest.mark.exhaustive
def test_a_program_that_never_steps_and_keeps_making_new_shapes_stays_bounded(python, folder):
    result = run(
        python,
        folder,
        """
    one = torch.rand(3)
    for index in range(200_000):
        torch.zeros(index, 0)
        torch._foreach_mul([one.uniform_()] * 12, [1.1 + n for n in range(12)])
        if index % 4000 == 0:
            catch_up()
    print(max(sizes))
    """,
    )
    result.assert_healthy()
    assert result.sql("SELECT sum(count) FROM history WHERE op = 'zeros'") == [[200_000]]
    assert result.sql("SELECT count(*) < 200000 FROM raw.layouts") == [[True]]
    assert result.sql("SELECT count(*) FROM ops WHERE shape IS NULL") == [[0]]


def batch_with_new_shapes(identity, number, shapes=4000, each=14):
    """Each new shape is used by the first of `each` records, and the first shape by the rest."""
    ids = np.arange(shapes) + number * shapes + 1
    rows = np.zeros(shapes * each, records.VALUE)
    rows["kind"], rows["site"], rows["layout"] = records.Kind.VALUE, 1, 1
    rows["layout"][::each] = ids
    for figure in ("min", "max", "mean", "norm"):
        rows[figure] = np.random.default_rng([number, *figure.encode()]).random(len(rows), "f4")
    events = b"".join(wire.pack(["layouts", {"id": id, "shape": [id, 0]}]) for id in ids.tolist())
    fields = {"first_record": number * len(rows) + 1, "records": rows.tobytes(), "events": events}
    return {"process": identity, "lost_events": 0, "ended": False, **fields}


def endless(run_query):
    while run_query(Query("SELECT count(*) FROM raw.ops")):
        time.sleep(0.1)


@pytest.mark.parametrize("is_read", [True, exhaustive(False)])
def test_the_largest_batches_of_noise_stay_within_the_budget(tmp_path, is_read):
    launch = launch_for(None, "noise", dir=tmp_path, budget=BUDGET)
    launch.store.create()
    queries, trace = Queries(), launch.store.trace(launch.run)
    runs, random, sizes, logs = OpenRuns(launch.store, queries), np.random.default_rng(0), [], [0]
    batch = {"process": launch.identity("main", []), "lost_events": 0, "ended": False}
    batch |= {"first_event": 0, "events": b""}
    for first in range(0, 14 * 2**17, 2**17):
        rows = np.zeros(2**17, records.VALUE)
        rows["kind"] = random.choice([Kind.VALUE] * 8 + [Kind.NODE, Kind.PARAMETER], len(rows))
        rows["step"] = (first + np.arange(len(rows))) // 200
        rows["site"] = random.integers(1, 200, len(rows))
        rows["inputs"] = random.integers(1, first + 2, rows["inputs"].shape)
        for figure in ("min", "max", "mean", "norm"):
            rows[figure] = random.normal(size=len(rows))
        runs.ingest(batch | {"first_record": first + 1, "records": rows.tobytes()})
        sizes.append(trace.stat().st_size)
        logs += [log.stat().st_size for log in tmp_path.glob("*.wal")]
        if is_read:
            queries.start(None, 1, runs.for_query(launch.run, reopen=False), endless)
    runs.close_all()
    assert BUDGET / 2 < max(sizes) <= BUDGET
    assert max(logs) <= BUDGET


def test_the_daemon_forgets_shapes_that_no_record_uses_any_more(tmp_path):
    launch = launch_for(None, "shapes", dir=tmp_path, budget=BUDGET)
    launch.store.create()
    identity, runs = launch.identity("main", []), OpenRuns(launch.store, Queries())
    next_event, sizes = 0, []
    for number in range(45):
        batch = batch_with_new_shapes(identity, number) | {"first_event": next_event}
        next_event = runs.ingest(batch)["next_event"]
        sizes.append(launch.store.trace(launch.run).stat().st_size)
    runs.close_all()
    assert BUDGET / 2 < max(sizes) <= BUDGET
    with OpenRun(launch.store.trace(launch.run)) as run:
        assert run.sql("SELECT count(*) < 45 * 4000 FROM raw.layouts").rows == [[True]]
        assert run.sql("SELECT count(*) FROM ops WHERE shape IS NULL").rows == [[0]]
        assert run.sql("SELECT sum(count) FROM history").rows == [[45 * 4000 * 14]]


def batch_of_a_worker(identity, number, more_events=()):
    """A worker's whole life. Like every other, it describes the code that it ran."""
    random = np.random.default_rng(number)
    rows = np.zeros(2, records.VALUE)
    rows["kind"], rows["site"] = Kind.VALUE, 1
    lines = random.bytes(40 * 1500).hex(" ", 40).split()
    frames = [["frames", {"id": id, "source": line}] for id, line in enumerate(lines, 1)]
    events = b"".join(map(wire.pack, [*frames, ["sites", {"id": 1, "frame_id": 1}], *more_events]))
    fields = {"first_record": 1, "records": rows.tobytes(), "first_event": 0, "events": events}
    return {"process": identity | {"pid": number}, "lost_events": 0, "ended": True, **fields}


def test_short_lived_workers_are_forgotten_unless_an_answer_needs_them(tmp_path):
    launch = launch_for(None, "workers", dir=tmp_path, budget=BUDGET)
    launch.store.create()
    runs, trace, sizes = OpenRuns(launch.store, Queries()), launch.store.trace(launch.run), []
    main = batch_of_a_worker(launch.identity("main", []), 0) | {"ended": False}
    runs.ingest(main)
    needed = {
        201: [["handoffs", {"id": 1}]],  # a child's value may lie in a replay buffer
        203: [["warnings", {"id": 1, "code": "drift"}]],
        204: [["unwatched", {"id": 1, "what": "what ran under tracer.paused()"}]],
    }
    for number in range(1, WORKERS):
        identity = launch.identity("child" if number % 2 else "loader", [])
        runs.ingest(batch_of_a_worker(identity, number, needed.get(number, ())))
        sizes.append(trace.stat().st_size)
        if number == WORKERS - 10:
            runs.close_all()  # the next daemon must not give a number out twice
            runs.ingest(main)
    runs.close_all()
    with OpenRun(trace) as run:
        kept = [pid for [pid] in run.sql("SELECT pid FROM processes WHERE pid = process").rows]
        assert {0, 1, *needed, WORKERS - 1} <= set(kept)
        assert len(kept) < WORKERS / 2
        for table in ("frames", "sites", "ops"):
            owners = f"SELECT DISTINCT id // {PROCESS_SPAN} FROM raw.{table}"
            assert {process for [process] in run.sql(owners).rows} <= set(kept)
    assert max(sizes) <= BUDGET
