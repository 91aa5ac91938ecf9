"""The command line, as a user runs it."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from programs import NANDBG, ROOT, answer, clean_environment, exhaustive, nandbg, stop_daemon

from nandbg._store.layout import Store

pytestmark = pytest.mark.slow

FAILING = """\
import torch
weight = torch.zeros(2, requires_grad=True)
weight.log().sum().backward()
"""
WAITING = """\
import sys, torch, tracer
for step, _ in enumerate(iter(sys.stdin.readline, "")):
    tracer.step(step)
    torch.ones(3).sum()
    print("done", flush=True)
"""


def assert_refused(result, words, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A folder, with an awkward path, whose store holds one harmed run."""
    folder = tmp_path_factory.mktemp("run") / "mes expériences" / ("x" * 200)
    folder.mkdir(parents=True)
    (folder / "entraîne moi.py").write_text(FAILING)
    assert nandbg(folder, "run", "--name", "première", "entraîne moi.py").returncode == 0
    stop_daemon(Store.at(folder / ".nandbg"))
    return folder


@pytest.fixture
def waiting(folder):
    """A traced program that takes a step for each line that it is sent."""
    (folder / "train.py").write_text(WAITING)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [NANDBG, "run", "train.py"], cwd=folder, env=clean_environment(), **pipes
    ) as run:

        def step():
            print(file=run.stdin, flush=True)
            assert run.stdout.readline() == "done\n"

        run.step = step
        yield run


def test_why_has_the_fields_of_the_contract(failed):
    why = answer(failed, "why", "--run", "première")
    assert why.keys() >= {"verdict", "origin", "harm", "path", "explanation", "fixes", "warnings"}
    place = {"file": str(failed / "entraîne moi.py"), "line": 3, "module": None, "rank": 0}
    birth = {"step": 0, "phase": "forward", "op": "log", "node": None, "kind": "inf"}
    assert why["origin"].items() >= {**place, **birth}.items()
    assert [hop["op"] for hop in answer(failed, "query", "path")] == ["log", "sum"]
    assert nandbg(failed, "why", "--format", "csv").stdout.splitlines()[1].startswith("harmed,0,")


def test_help_names_the_environment_variables(in_process, tmp_path):
    sources = [file for part in ("nandbg", "tracer") for file in (ROOT / part).rglob("*.py")]
    read = {name for file in sources for name in re.findall(r'"(NANDBG_\w+)"', file.read_text())}
    assert "NANDBG_DEBUG" in read
    assert read <= set(in_process(tmp_path, "--help").stdout.split())


def test_runs_lists_each_run(failed):
    [run] = answer(failed, "runs")
    expected = {"name": "première", "state": "finished", "verdict": "harmed", "lost_records": 0}
    assert run.items() >= expected.items()
    assert Path(run["path"]).is_file()


def test_a_finished_file_opens_alone_in_the_oldest_duckdb(failed, tmp_path):
    old = Path(sys.prefix, "duckdb-1.4")
    if not old.exists():
        pytest.skip("`make test` installs DuckDB 1.4 for this")
    copy = shutil.copy(answer(failed, "runs")[0]["path"], tmp_path)
    code = """if True:
        import duckdb, sys
        trace = duckdb.connect(sys.argv[1], read_only=True)
        for [view] in trace.sql("SHOW TABLES").fetchall():
            trace.sql(f"FROM {view}").fetchall()
        births = trace.sql("SELECT min(line) FROM ops WHERE is_birth").fetchall()
        print(duckdb.__version__[:3], births)"""
    environment = clean_environment(PYTHONPATH=str(old))
    assert (
        subprocess.check_output([sys.executable, "-c", code, copy], env=environment)
        == b"1.4 [(3,)]\n"
    )


def test_reading_a_trace_does_not_import_torch(failed):
    code = "import sys, nandbg._cli.main as cli; cli.main(['why']); print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=failed, text=True)
    assert output.startswith("harmed")
    assert output.endswith("False\n")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["-c", "import tracer; tracer.install()"], "python"),
        (["-m", "trainer"], "trainer"),
        exhaustive(["-"], "python"),
        exhaustive(["-i"], "python"),
    ],
)
def test_a_program_that_is_no_script_gives_its_run_a_plain_name(folder, arguments, name):
    source = "import tracer; tracer.install()\n"
    (folder / "trainer").mkdir()
    (folder / "trainer" / "__main__.py").write_text(source)
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=clean_environment(), input=source.encode(), check=True)
    [run] = answer(folder, "runs")
    assert run["name"].partition("-")[0] == name


def test_repro_writes_a_script_and_overwrites_only_when_forced(in_process, failed, tmp_path):
    script = tmp_path / "repro.py"
    assert in_process(failed, "repro", "-o", script).returncode == 0
    assert "torch.ops.aten.log.default" in script.read_text()
    script.write_text("mine")
    assert_refused(in_process(failed, "repro", "-o", script), "--force")
    assert script.read_text() == "mine"
    assert in_process(failed, "repro", "-o", script, "--force").returncode == 0
    assert script.read_text() != "mine"


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        (["query", "frist op producing nan"], "first", 1),
        (["query", "ops at step 99"], "step 99", 1),
        (["query", "SELECT nothing FROM ops"], "nothing", 1),
        (["query", "DELETE FROM raw.ops"], "read-only", 1),
        (["why", "--run", "other"], "no run of that name", 1),
        (["repl", "--run", "other"], "no run of that name", 1),
        (["why", "--run", "entraîne moi.py"], "is not a nandbg trace", 1),
        (["run", "missing.py"], "missing.py: there is no such file", 1),
        (["run", "python", "train.py"], "Leave out `python`", 1),
        (["repro", "-o", "missing/repro.py"], "cannot write missing/repro.py", 1),
        (["run"], "give a script", 2),
        (["why", "--format", "xml"], "invalid choice", 2),
    ],
)
def test_bad_input_names_the_cause_and_damages_nothing(
    in_process, failed, arguments, words, status
):
    [trace] = Store.at(failed / ".nandbg").traces()
    before = trace.read_bytes()
    assert_refused(in_process(failed, *arguments), words, status)
    assert Store.at(failed / ".nandbg").traces() == [trace]
    assert trace.read_bytes() == before


def test_files_that_are_not_traces_are_refused(in_process, failed, tmp_path):
    duckdb.connect(tmp_path / "other.duckdb").close()
    assert_refused(in_process(tmp_path, "why", "--run", "other.duckdb"), "not a nandbg trace")
    [trace] = Store.at(failed / ".nandbg").traces()
    (tmp_path / "cut.duckdb").write_bytes(trace.read_bytes()[:20_000])
    assert_refused(in_process(tmp_path, "why", "--run", "cut.duckdb"), "may be damaged")
    with duckdb.connect(shutil.copy(trace, tmp_path / "newer.duckdb")) as newer:
        newer.execute("UPDATE raw.run SET format_version = 99")
    assert_refused(in_process(tmp_path, "why", "--run", "newer.duckdb"), "trace format 99")
    assert_refused(in_process(tmp_path, "why"), "there are no runs")


def test_bad_settings_stop_run_before_the_program_starts(tmp_path):
    (tmp_path / "train.py").write_text("print('started')")
    assert_refused(nandbg(tmp_path, "run", "train.py", NANDBG_DIR="train.py/x"), "cannot write to")
    assert_refused(nandbg(tmp_path, "run", "train.py", NANDBG_PROBE="quick"), "NANDBG_PROBE")


def test_run_imitates_python(folder):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("import builtins; builtins.theirs = 1")
    code = "import sys; print(sys.argv, __name__, sys.path[:2], theirs, input()); sys.exit(7)"
    (folder / "tool.py").write_text(code)
    environment = {"PYTHONPATH": str(folder / "site")}
    for program in (["tool.py"], ["-m", "tool"]):
        arguments = [*program, "--name", "-m", "a b"]
        traced = nandbg(folder, "run", *arguments, input="in\n", **environment)
        plain = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=clean_environment(**environment),
            input="in\n",
            capture_output=True,
            text=True,
        )
        assert (traced.returncode, traced.stdout) == (7, plain.stdout)
    assert [run["verdict"] for run in answer(folder, "runs")] == ["unknown", "unknown"]


def test_sql_works_while_the_run_trains_and_after(folder, waiting):
    count = "SELECT count(*) AS sums, (SELECT state FROM run) AS state FROM ops WHERE op = 'sum'"
    for sums in (1, 2):
        waiting.step()
        assert answer(folder, "query", count) == [{"sums": sums, "state": "running"}]
    assert_refused(
        nandbg(folder, "query", "WITH d AS (DELETE FROM raw.ops RETURNING 1) FROM d"), "read"
    )
    assert_refused(nandbg(folder, "query", "FROM read_text('train.py')"), "disabled")
    waiting.stdin.close()
    assert waiting.wait() == 0
    with duckdb.connect(answer(folder, "runs")[0]["path"], read_only=True) as file:
        assert file.sql(count).fetchall() == [(2, "finished")]


def test_follow_prints_steps_until_the_run_ends(folder, waiting):
    waiting.step()
    waiting.step()
    pipes = {"stdout": subprocess.PIPE, "text": True, "cwd": folder, "env": clean_environment()}
    with subprocess.Popen([NANDBG, "query", "follow"], **pipes) as follow:
        assert [follow.stdout.readline().split()[0] for _ in range(2)] == ["step", "0"]
        waiting.step()
        assert follow.stdout.readline().split()[0] == "1"
        waiting.stdin.close()
        assert "healthy: No harm in 3 steps" in follow.stdout.read()


def test_a_signal_reaches_the_program_and_its_last_records_are_kept(folder, waiting):
    waiting.step()
    waiting.terminate()
    assert waiting.wait() == -signal.SIGTERM
    assert answer(folder, "runs")[0]["state"] == "killed"
    assert answer(folder, "query", "count ops named sum") == [{"count": 1}]


def test_the_daemon_starts_once_and_stops(folder):
    assert answer(folder, "daemon", "status").items() >= {"running": False, "pid": None}.items()
    pid = answer(folder, "daemon", "start")["pid"]
    assert answer(folder, "daemon", "start").items() >= {"running": True, "pid": pid}.items()
    assert not answer(folder, "daemon", "stop")["running"]
    assert not answer(folder, "daemon", "status")["running"]
    assert not answer(folder, "daemon", "stop")["running"]
