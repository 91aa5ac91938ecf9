"""Capturing a step, replaying it at harm, and taking it home."""

import json
import stat
from pathlib import Path

import pytest
import torch
from programs import ROOT, answer, exhaustive, program
from programs import nandbg as command

import nandbg

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]

AUDIT = f"import sys; sys.path += [{str(ROOT / 'tests/support')!r}, {str(ROOT / 'benchmarks')!r}]\n"
MODEL = """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
FAILING = (
    MODEL
    + """
    for step in range(6):
        x, y = torch.from_numpy(np.float32(np.arange(32).reshape(8, 4) + step)), torch.randn(8, 2)
        if step == 4:
            torch.save([model.state_dict(), x, y], "before.pt")
        error = model(x) - y
        loss = (error * (1e3 if step == 4 else 1)).half().square().mean()  # ORIGIN
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
)
# Each is one step, which fails if `bad` is 1. Its line is marked.
WAYS_TO_TRAIN = {
    "accumulation": """
        for micro in range(3):
            y = model(torch.randn(8, 4)).abs() - 9 * bad * (micro == 1)
            y.sqrt().sum().backward()  # ORIGIN
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)""",
    "a closure": """
        def closure():
            optimizer.zero_grad()
            loss = (model(torch.randn(8, 4)).abs() - 9 * bad).sqrt().sum()  # ORIGIN
            loss.backward()
            return loss
        optimizer.step(closure)""",
    "autocast and a checkpoint": """
        with torch.autocast("cpu"):
            x = torch.randn(8, 4, requires_grad=True)
            y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        (y.abs() - 9 * bad).sqrt().sum().backward()  # ORIGIN
        optimizer.step()""",
    "a custom Function and a hook": """
        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: print("user") or gradient * 2)
        y = Scaled.apply(model(torch.randn(8, 4)))
        y.register_hook(lambda gradient: gradient / (1 - bad))  # ORIGIN
        y.sum().backward()
        optimizer.step()""",
    "the update itself": """
        optimizer.param_groups[0]["lr"] = math.inf if bad else 0.01
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()  # ORIGIN""",
    "a generator of its own": """
        noise = torch.rand(8, 2, generator=torch.Generator().manual_seed(step))
        (model(torch.randn(8, 4)) * (noise - 0.5 * bad).sqrt()).sum().backward()  # ORIGIN
        optimizer.step()""",
    "priorities that are rewritten": """
        priorities = globals().setdefault("kept", torch.rand(100_000))
        rows = torch.multinomial(priorities, 8)
        loss = (model(torch.randn(8, 4)).abs()[:, 0] * priorities[rows] - 9 * bad).sqrt()  # ORIGIN
        priorities[rows] = 7.0
        loss.sum().backward()
        optimizer.step()""",
}


def test_the_saved_step_runs_elsewhere_and_shows_its_tensors(train, tmp_path):
    result = train(FAILING)
    assert result.why.tested == "Replayed, the step fails again. `nandbg replay` runs it."
    assert result.why.tested in result.stderr
    saved = Path(result.why.capture)
    assert (saved.parent, stat.S_IMODE(saved.stat().st_mode)) == (result.path.parent, 0o600)
    weights, x, y = torch.load(result.folder / "before.pt")
    capture = nandbg.open(result.path).capture()
    assert capture.step == 4
    assert len(capture.weights) == len(weights)
    for name, value in weights.items():
        assert torch.equal(capture.weights[f"model.{name}"], value), name
    assert [one.tolist() for one in capture.batch] == [x.tolist(), y.tolist()]
    error = capture.values(f"train.py:{result.line('error =')}")
    assert torch.equal(capture.values(result.why.origin["id"]), (error * 1e3).half().square())
    assert capture.values(dtype="float32").isfinite().all()
    assert [capture.replay(one).outcome for one in (None, "float32")] == ["fails", "finite"]


@pytest.mark.parametrize("probe", ["native"])
def test_the_commands(train, folder):
    result = train(FAILING, NANDBG_DIR=str(folder / ".nandbg"))
    home = folder / "home"
    home.mkdir()
    (home / "taken.step").write_bytes(Path(result.why.capture).read_bytes())
    replayed = answer(home, "replay", "taken.step", "--device", "cpu")
    assert (replayed["outcome"], replayed["origin"]["line"]) == ("fails", result.line())
    text = command(folder, "query", "-f", "-", input="replay in fp64\nvalues\nvalues of 1").stdout
    assert text.startswith("finite: Replayed in float64, step 4 is finite.\npow in forward at")
    assert "float16 [8, 2]\ntensor([[" in text
    assert command(folder, "rm", result.path.stem).returncode == 0
    assert list(folder.glob(".nandbg/*.step")) == []


@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
def test_it_fails_again_and_the_program_is_as_it_would_have_been(train, way):
    body = f"""{MODEL}
    for step in range(6):
        bad = int(step == 4){WAYS_TO_TRAIN[way]}
    state = [*model.state_dict().values(), *(one.grad for one in model.parameters())]
    state += [one for kept in optimizer.state.values() for one in kept.values()]
    print([one.tolist() for one in state], torch.rand(3))
    """
    result = train(body)
    assert result.stdout == train(body, traced=False).stdout
    result.assert_origin(step=4)
    assert result.why.replays[0] == {"change": None, "outcome": "fails"}, result.why.tested
    replay = nandbg.open(result.path).capture().replay()
    assert (replay.outcome, replay.notes) == ("fails", [])


def test_of_a_large_buffer_the_rows_that_were_read_are_saved_and_the_origin_stays_old(train):
    result = train(f"""{MODEL}
    buffer = torch.rand(1_000_000, 4)
    for step in range(8):
        buffer[step] = (torch.rand(4) - 2 * (step == 2)).log()  # ORIGIN
        rows = torch.randint(10, len(buffer), (8,))
        rows[0] = 2 if step == 6 else 9
        model(buffer[rows]).sum().backward()
        optimizer.step()
    """)
    result.assert_origin(step=2)
    assert "on the value that came into it" in result.why.tested
    assert Path(result.why.capture).stat().st_size < 100_000
    replay = nandbg.open(result.path).capture().replay()
    assert (replay.outcome, replay.step, replay.origin["step"]) == ("fails", 6, 2)


def test_a_step_that_does_not_repeat_is_said_to_differ_and_is_not_saved(train):
    result = train(f"""{MODEL}
    import ctypes
    for step in range(3):
        x = torch.rand(8, 4)
        ctypes.memset(x.data_ptr(), 0, x.nbytes * (step == 2))  # as an extension's kernel might
        model(x / x.sum()).sum().backward()  # ORIGIN
        optimizer.step()
    """)
    result.assert_origin()
    assert (result.why.replays, result.why.capture) == (
        [{"change": None, "outcome": "differs"}],
        None,
    )
    assert f"sum at train.py:{result.line()} gave other values" in result.why.tested
    with pytest.raises(nandbg.Error, match=r"saved no step.*records alone"):
        nandbg.open(result.path).capture()


@pytest.mark.parametrize(
    ("limit", "kept"),
    [
        ("300kB", "only what led to the origin is saved"),
        ("20kB", "only the origin's op is saved"),
        ("100", "it is not saved"),
    ],
)
def test_past_the_limit_what_explains_most_is_kept(train, limit, kept):
    body = """
        small, large = nn.Linear(100, 100), nn.Linear(100, 2000)
        optimizer = torch.optim.SGD([*small.parameters(), *large.parameters()], 0.01)
        for step in range(4):
            hidden = small(torch.ones(8, 100)).abs().mul(1 - 2 * (step == 3)).sqrt()  # ORIGIN
            large(hidden).sum().backward()
            optimizer.step()
    """
    result = train(body, NANDBG_CAPTURE=limit)
    assert kept in result.why.tested
    if result.why.capture:
        assert Path(result.why.capture).stat().st_size <= int(limit[:-2]) * 1000
        replay = nandbg.open(result.path).capture().replay()
        assert (replay.outcome, kept in replay.notes[0]) == ("fails", True)


def test_with_capture_off_nothing_is_replayed(train):
    why = train(FAILING, NANDBG_CAPTURE="off").why
    assert (why.verdict, why.tested, why.replays, why.capture) == ("harmed", None, [], None)


def test_work_without_an_optimizer_is_kept_in_bounded_stretches(train):
    result = train("""
        from nandbg.tracer import _api
        policy, lengths = nn.Linear(4, 3).requires_grad_(False), []
        for step in range(70):
            scores = policy(torch.rand(300_000, 4)).abs().neg().mul(step == 69).sqrt()  # ORIGIN
            lengths.append(len(_api._session._parts.captures._tape.take().ops))
        print(max(lengths), scores[0].argmax().item())
    """)
    assert 20 < int(result.stdout.split()[0]) < 100
    result.assert_origin()
    assert result.why.replays[0]["outcome"] == "fails"


def test_the_tape_keeps_no_activation_and_no_dropped_model_alive(train):
    result = train("""
        from torch.multiprocessing.reductions import StorageWeakRef as Weak
        model = nn.Linear(300, 300)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(3):
            model(torch.randn(300, 300)).sum().backward()
            optimizer.step()
        hidden = model(torch.randn(300, 300)).tanh()
        hidden.sum().backward()
        weak = [Weak(one.untyped_storage()) for one in (hidden, model.weight)]
        del hidden, model, optimizer
        print([one.expired() for one in weak])
    """)
    assert result.stdout == "[True, True]\n"


def test_both_probes_tape_the_same_step(python, tmp_path):
    def taped(probe):
        result = python.run(tmp_path / probe, program(FAILING), NANDBG_PROBE=probe)
        step = nandbg.open(result.path).capture()._step
        return [(entry.op, [view[1:4] for view in entry.views()]) for entry in step.entries]

    assert taped("native") == taped("python")


@pytest.mark.parametrize(
    "workload",
    ["lstm", "masked", *map(exhaustive, ["ppo", "replay", "cnn", "gpt", "padded", "sparse"])],
)
def test_a_healthy_step_replays_bit_for_bit(train, workload):
    result = train(f"""{AUDIT}import audit, workloads
step = workloads.{workload}()
for _ in range(4):
    step()""")
    assert result.stdout == "identical\nidentical\n"


@pytest.mark.parametrize("probe", ["native"])
def test_a_rank_replays_alone(train, tmp_path):
    result = train(
        f"""
        import os, torch.distributed as dist
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", "file://{tmp_path}/meet", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(5):
            optimizer.zero_grad()
            scores = model(torch.rand(8, 4)).abs() * (1 - rank * (step == 3))
            scores.sqrt().sum().backward()  # ORIGIN
            optimizer.step()
        dist.destroy_process_group()
        rank or os.wait()
    """,
        GLOO_SOCKET_IFNAME="lo",
    )
    result.assert_origin(rank=1, step=3)
    outcomes = result.sql("SELECT details FROM raw.replays")
    assert [json.loads(details)["outcome"] for [details] in outcomes] == ["fails", "fails"]
    assert nandbg.open(result.path).capture().replay().origin["line"] == result.line()
