"""The shell's errors, and which run it holds."""

import json

import duckdb
import pytest
from query_traces import Trace

from nandbg._base.errors import NandbgError
from nandbg._store.layout import Store
from nandbg.repl._shell import Shell

ERRORS = [
    ("ops at step 5000", "no step 5000. This run has steps 0 to 1200."),
    ("count ops at step 7", "the nearest are 2 and 1200"),
    ("gradients after step 1200", "steps 0 to 1200"),
    ("graph at step -1", "no step -1"),
    ("ops at step 1 at step 2", "between steps"),
    ("ops on rank 4", "no rank 4. This run has ranks 0 and 1."),
    ("show 999", "id 999. Ids run from 1 to 309 and 1000000000001 to"),
    ("consumers of 999", "id 999"),
    ("inputs of 206", "is an autograd node"),
    ("first op producing", "ends too early"),
    ("explain why", "not one SQL query"),
    ("compare with nothing", "there is no file 'nothing'"),
    ("use nothing", "no run of that name"),
    ("\\d opz", "The views are"),
    ("select nope from ops", "nope"),
    ("drop view ops", "read-only"),
    ("  -- only a comment", "empty"),
    ("ops " * 600, "at most 2,000"),
    ("ops where " + "(" * 500, "nest at most"),
    ("select " + "[" * 900 + "1" + "]" * 900, "nest too deeply"),
    ("ops named \x1b[2J", "not printable"),
    ("select '\udcff'", "not text"),
]


@pytest.mark.parametrize(("sentence", "cause"), ERRORS, ids=range(len(ERRORS)))
def test_an_error_names_its_cause(ask, sentence, cause):
    with pytest.raises(NandbgError) as raised:
        ask(sentence)
    assert cause in str(raised.value)


def test_help_and_runs_work_in_an_empty_store(tmp_path, capsys):
    shell = Shell(Store.at(tmp_path / "none"), None, "table")
    shell.execute("help")
    assert "first op producing nan" in capsys.readouterr().out
    shell.execute("runs")
    assert "there are no runs" in capsys.readouterr().out
    with pytest.raises(NandbgError, match="no runs"):
        shell.execute("ops")


def test_the_run_changes_only_with_use(tmp_path, capsys):
    store = Store.at(tmp_path)
    shell = Shell(store, None, "csv")

    def record(name, year):
        with Trace(store.trace(f"{name}-{year}0101-000000-000000"), name):
            pass

    def name_after(command):
        shell.execute(command)
        shell.execute("select name from run")
        return capsys.readouterr().out.split()[-1]

    record("old", 2030)
    assert name_after("select 1") == "old"
    record("new", 2031)
    assert name_after("runs") == "old"
    assert name_after("use") == "new"
    assert name_after("use old") == "old"


def test_only_an_interactive_shell_caps_rows(training_store, capsys):
    for is_interactive, rows in ((True, 200), (False, 300)):
        Shell(training_store, None, "json", is_interactive=is_interactive).execute(
            "from range(300)"
        )
        out, err = capsys.readouterr()
        assert (len(json.loads(out)), "Showing 200 of 300 rows" in err) == (rows, is_interactive)


def test_an_interactive_shell_shows_the_part_of_a_large_graph_that_is_nearest_the_loss(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("PAGER", "")
    with Trace(tmp_path / "run.duckdb") as trace:
        trace.site(1, "backward", None, 3, node="AddBackward0")
        for id in range(1, 231):
            trace.add("nodes", id=id, step=0, site_id=1, input0_id=id - 1 or None)
    for is_interactive, shown in ((True, 200), (False, 230)):
        Shell(Store.at(tmp_path), None, "table", is_interactive=is_interactive).execute("graph")
        out, err = capsys.readouterr()
        ids = [int(line.split()[0]) for line in out.splitlines()[1:]]
        assert ids == list(range(230, 230 - shown, -1))
        assert ("Showing the 200 of 230 nodes" in err) == is_interactive


def test_the_file_is_free_between_commands(tmp_path):
    with Trace(tmp_path / "run.duckdb") as trace:
        pass
    shell = Shell(Store.at(tmp_path), None, "table")
    shell.execute("count ops")
    with duckdb.connect(str(trace.path)) as writer:
        assert writer.execute("DELETE FROM raw.ops").fetchall() == [(0,)]
