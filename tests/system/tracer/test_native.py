"""The native probe: its scan, its likeness to the Python probe, and its build."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from programs import NANDBG, clean_environment, nandbg, program

from nandbg._base.errors import NandbgError
from nandbg.tracer._probes.native import build

pytestmark = pytest.mark.slow

SCANS = """
import itertools
from nandbg.tracer._probes.native import build
native = build.load(insist=True)
def expected(tensor):
    values = tensor.double().flatten()
    finite = values[values.isfinite()].tolist()
    counts = [int(values.isnan().sum()), int(values.isinf().sum())]
    if not finite:
        return counts + [math.nan] * 4
    mean = math.fsum(value / len(finite) for value in finite)
    return [*counts, min(finite), max(finite), mean, math.hypot(*finite)]
def samples(dtype):
    info = torch.finfo(dtype)
    counts, scales = [1, 7, 64, 131, 4097, 9000], [1, info.max / 8, info.tiny]
    for count, scale in itertools.product(counts, scales):
        tensor = (torch.randn(count, dtype=torch.float64).clamp(-4, 4) * scale).to(dtype)
        yield tensor
        for at, value in itertools.product([0, count // 2, -1], [math.nan, -math.inf]):
            yield tensor.index_fill(0, torch.tensor([at % count]), value)
    grid = torch.randn(700, 600).to(dtype)
    grid[::3, 5::7], grid[699, 599] = -math.inf, math.nan
    yield from (grid, grid.t(), grid[::2, 1::3], grid[:, :1].expand(-1, 9), grid[0, 5::7])
    yield torch.cat([torch.zeros(5000), torch.full((5000,), 1e-7), torch.full((9,), 6e4)]).to(dtype)
torch.set_num_threads(3)
checked = 0
for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    for tensor in samples(dtype):
        want = expected(tensor)
        for width in {native.limit_vector_width(bytes) for bytes in (16, 32, 64)}:
            native.limit_vector_width(width)
            got, checked = native.scan(tensor), checked + 1
            np.testing.assert_equal(got[:4], want[:4], f"{dtype} {tensor.shape} {width}")
            slack = 1e-5 * max(-want[2], want[3]) + 1e-320
            np.testing.assert_allclose(got[4], want[4], rtol=1e-5, atol=np.nan_to_num(slack))
            np.testing.assert_allclose(got[5], want[5], rtol=1e-5)
print(checked)
"""
MIXED = """
model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten())
model.append(nn.Linear(12, 3))
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
memory = torch.zeros(16, 2, 5)
for step in range(6):
    memory[torch.tensor([step, 9])] = torch.from_numpy(np.float32([[[step, 1, 2, 3, 5]]]))
    with torch.autocast("cpu", enabled=step == 1):
        logits = model(memory[torch.randint(10, (6,))] + torch.randn(6, 2, 5))
    masked = logits.float().masked_fill(torch.arange(3) == 2, -math.inf)
    optimizer.zero_grad()
    nn.functional.cross_entropy(masked, torch.tensor([0, 1] * 3)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
"""
RECORDS = {
    "ops": """SELECT step, phase, op, node, module, line, shape, dtype, output, is_birth, nan_count,
        inf_count, min, max FROM ops WHERE phase <> 'input' ORDER BY id""",
    "edges": """SELECT c.op, c.line, position, p.op, p.line, p.step FROM edges
        JOIN ops c ON c.id = consumer JOIN ops p ON p.id = producer ORDER BY c.id, position""",
    "nodes": "SELECT step, name, forward_op, parameter, module, line FROM nodes ORDER BY id",
    "links": """SELECT a.name, position, b.name FROM node_edges JOIN nodes a ON a.id = node
        JOIN nodes b ON b.id = next_node ORDER BY a.id, position""",
}


@pytest.fixture
def probe():
    return "native"


def test_the_scan_is_right_at_every_vector_width(train):
    assert int(train(SCANS).stdout) > 500


def test_both_probes_write_the_same_records(python, tmp_path):
    ours, theirs = (
        python.run(tmp_path / probe, program(MIXED), NANDBG_PROBE=probe)
        for probe in ("native", "python")
    )
    for query in RECORDS.values():
        assert len(ours.sql(query)) > 30
        assert ours.sql(query) == theirs.sql(query)
    norms = "SELECT grad_norm, clipped_norm, weight_norm FROM gradients ORDER BY id"
    assert ours.sql(norms) == [pytest.approx(row, rel=1e-4) for row in theirs.sql(norms)]


def test_a_finite_op_at_a_known_site_runs_no_python(train):
    result = train("""
        import sys
        model, calls = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
        for step in range(2):
            sys.setprofile(lambda frame, *_: calls.append((step, frame.f_code.co_filename)))
            rows = torch.empty(4, 3).copy_(torch.from_numpy(np.ones((4, 3), np.float32)))
            torch._foreach_mul_([model(rows).detach().div_(2)[torch.tensor([0])].half()], 2.0)
            sys.setprofile(None)
        print(sorted({step for step, file in calls if "_probes" in file}))
    """)
    assert result.stdout == "[0]\n"


def test_threads_that_python_did_not_start_are_traced(train):
    result = train("""
        import _thread, threading
        done = threading.Semaphore(0)
        def work():
            weight = torch.ones(3, requires_grad=True)
            for _ in range(200):
                weight.cos().sum().backward()
            done.release()
        for _ in range(4):
            _thread.start_new_thread(work, ())
        for _ in range(4):
            done.acquire()
    """)
    lines = "SELECT op, line, count(*) FROM ops WHERE op IN ('cos', 'sin') GROUP BY ALL ORDER BY op"
    assert result.sql(lines) == [[op, result.line(".cos()"), 800] for op in ("cos", "sin")]


def test_dead_storages_are_forgotten(train):
    result = train("""
        from nandbg.tracer._probes.native import build
        for _ in range(50):
            batch = [torch.ones(2) for _ in range(1000)]
        print(build.load(insist=True).storage_count())
    """)
    assert int(result.stdout) < 4000


def test_a_profiler_still_sees_inner_ops(train):
    body = """
        for _ in range(2):
            with torch.profiler.profile() as profile:
                torch.ones(2, 2).t().mul(0.5).mean()
        print(sorted(event.name for event in profile.events()))
    """
    assert train(body).stdout == train(body, traced=False).stdout


@pytest.fixture
def compiler(tmp_path):
    """Stands in for a compiler: it counts its runs, waits for a go, and copies the real library."""
    build.load(insist=True)
    script = tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\ncd "{tmp_path}"; echo $$ >> runs\nfor target; do :; done\n'
        f'head -c 5000 "{build.library_path()}" > "$target"\n'
        f'until [ -e go ]; do sleep 0.05; done\ncp "{build.library_path()}" "$target"\n'
    )
    script.chmod(0o700)
    return clean_environment(CXX=str(script), XDG_CACHE_HOME=str(tmp_path), NANDBG_PROBE="native")


def doctor(folder, environment):
    command = [NANDBG, "doctor", "--format", "json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes)


def probe_of(process):
    [row] = [row for row in json.loads(process.communicate()[0]) if row["check"] == "probe"]
    return row["status"], row["detail"].partition(",")[0]


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.long
def test_ranks_that_start_at_once_build_once(tmp_path, compiler):
    ranks = [doctor(tmp_path, compiler) for _ in range(3)]
    notices = sorted(rank.stderr.readline().split()[1] for rank in ranks)
    (tmp_path / "go").touch()
    assert notices == ["building", "waiting", "waiting"]
    assert [probe_of(rank) for rank in ranks] == [("ok", "native")] * 3
    assert len((tmp_path / "runs").read_text().split()) == 1


@pytest.mark.long
def test_a_killed_build_or_a_damaged_library_is_built_again(tmp_path, compiler):
    killed = doctor(tmp_path, compiler)
    wait_for(tmp_path / "runs")
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    (tmp_path / "go").touch()
    assert probe_of(doctor(tmp_path, compiler)) == ("ok", "native")
    [library] = tmp_path.glob("nandbg/*/nandbg_native.so")
    os.truncate(library, 5000)
    assert probe_of(doctor(tmp_path, compiler)) == ("ok", "native")
    assert len((tmp_path / "runs").read_text().split()) == 3


def test_a_build_that_takes_too_long_leaves_no_process(tmp_path, monkeypatch):
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\nexec 9> "{tmp_path}/lock"; flock 9; sleep 60 & wait\n')
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_BUILD_SECONDS", 1.0)
    with pytest.raises(NandbgError, match="did not compile"):
        build.built(insist=True)
    assert "timed out" in build.library_path().with_name("failed.log").read_text()
    assert subprocess.call(["flock", "--timeout", "10", tmp_path / "lock", "true"]) == 0


@pytest.mark.parametrize(
    ("command", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "did not compile")]
)
@pytest.mark.long
def test_without_it_auto_says_why_and_native_fails(folder, command, cause):
    (folder / "train.py").write_text("import torch; print(torch.ones(1).sum())")
    broken = {"CXX": command, "XDG_CACHE_HOME": str(folder / "cache")}
    auto = nandbg(folder, "run", "train.py", **broken)
    assert (auto.returncode, auto.stdout) == (0, "tensor(1.)\n")
    [notice] = [line for line in auto.stderr.splitlines() if "building" not in line]
    assert "slower Python probe" in notice
    assert cause in notice
    assert json.loads(nandbg(folder, "runs", "--format", "json").stdout)[0]["probe"] == "python"

    native = nandbg(folder, "run", "--probe", "native", "train.py", **broken)
    assert (native.returncode, native.stdout) == (1, "")
    assert cause in native.stderr
    code = "import tracer; tracer.install(probe='native')"
    environment = clean_environment(**broken)
    direct = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True
    )
    assert direct.returncode == 1
    assert cause in direct.stderr.decode()


def test_the_stub_declares_what_the_module_has():
    stub = ast.parse(Path(build.__file__).with_name("nandbg_native.pyi").read_text())
    declared = {f.name: len(f.args.posonlyargs) for f in stub.body if type(f) is ast.FunctionDef}
    offered = {name: f for name, f in vars(build.load(insist=True)).items() if callable(f)}
    assert declared == {name: len(re.findall(r"arg\d", f.__doc__)) for name, f in offered.items()}


@pytest.mark.long
def test_it_loads_nothing_of_the_python_probe_nor_of_the_readers(folder):
    (folder / "train.py").write_text("import sys, torch; torch.ones(1); print(*sys.modules)")
    loaded = nandbg(folder, "run", "--probe", "native", "train.py").stdout
    assert "nandbg_native" in loaded
    assert re.findall(r"host_scan|_probes\.python|duckdb|_reading|matplotlib|lark", loaded) == []


def test_a_handler_has_autograd_even_while_a_factory_s_op_is_being_named(train):
    result = train("""
        import signal, sys
        def handler(number, frame):
            print((torch.ones(1, requires_grad=True) * 2).requires_grad)
        def interrupt(frame, event, _):
            if frame.f_code.co_name == "op_site":
                sys.settrace(None)
                signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler)
        sys.settrace(interrupt)
        torch.randn(2)
    """)
    assert result.stdout == "True\n"
