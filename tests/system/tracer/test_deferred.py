"""The way that an accelerator's tensors take, selected for CPU tensors."""

import functools

import pytest
from programs import exhaustive

pytestmark = pytest.mark.slow


@pytest.fixture
def deferred(train):
    return functools.partial(train, NANDBG_STATISTICS="deferred")


def test_what_comes_back_matches_an_immediate_scan(train, deferred):
    body = """
        weight = nn.Parameter(torch.randn(4))
        optimizer = torch.optim.SGD([weight], 0.5)
        for dtype in (torch.float64, torch.float16, torch.bfloat16):
            torch.tensor([2.0, -3.0]).to(dtype) / torch.tensor([1, 0]) * 0
            optimizer.zero_grad(); weight.square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 0.1); optimizer.step()
    """
    now, later = train(body), deferred(body)
    flags = "SELECT step, op, dtype, has_nan, has_inf, is_birth FROM ops ORDER BY id"
    for query in (flags, "SELECT step, loss, learning_rate FROM steps ORDER BY step"):
        assert later.sql(query) == now.sql(query)
    ends = """SELECT min, max, norm FROM ops
        WHERE dtype LIKE '%float%' AND NOT (has_nan OR has_inf) ORDER BY id"""
    pairs = [pair for pair in zip(later.sql(ends), now.sql(ends), strict=True) if any(pair[0])]
    assert len(pairs) > len(now.sql(ends)) / 2  # the rest were overwritten first
    for (low, high, norm), expected in pairs:
        assert norm == pytest.approx(expected[2], rel=1e-5)
        assert low is None or [low, high] == expected[:2]
    norms = "SELECT step, grad_norm, clipped_norm, weight_norm FROM gradients ORDER BY step"
    assert later.sql(norms) == [pytest.approx(row, rel=1e-5) for row in now.sql(norms)]


def test_raise_still_stops_before_the_update(deferred):
    result = deferred(
        """
        weight = nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([weight], 0.5)
        weight.sqrt().sum().backward()  # ORIGIN
        try:
            optimizer.step()
        except tracer.HarmError as error:
            print(weight.tolist(), error.diagnosis.reason)
        """,
        NANDBG_ON_HARM="raise",
    )
    assert result.stdout == "[0.0, 0.0] infinite-slope\n"
    result.assert_origin(phase="backward")


def test_births_that_only_a_replay_can_tell_apart_are_both_named_without_one(deferred):
    body = """
        table = torch.tensor([0.0, 1.0]) / torch.tensor([0.0, 1.0])
        loss = (torch.zeros(1) / table[1:].zero_()).sum()  # ORIGIN
        loss.requires_grad_().backward()
    """
    deferred(body).assert_origin(op="div")
    result = deferred(body.replace("table[1:].zero_()", "table.mul(0)[1:]"), NANDBG_CAPTURE="off")
    assert result.why.verdict == "harmed"
    [note] = [note for note in result.why.notes if "may instead be" in note]
    assert f"div at train.py:{result.line('table.mul')}" in note


@pytest.mark.parametrize("probe", ["native", exhaustive("python")])
def test_a_program_with_no_steps_outlasts_the_slots(deferred):
    result = deferred("""
        values = [torch.zeros(1) for _ in range(500)]
        for _ in range(560):
            torch._foreach_add_(values, 1.0)
    """)
    wrong = """SELECT count(*), count(*) FILTER (max <> (n - 1) // 500 + 1) FROM (
        SELECT max, row_number() OVER (ORDER BY id) AS n FROM ops WHERE op = '_foreach_add_')"""
    assert result.sql(wrong) == [[280_000, 0]]


@pytest.mark.parametrize("check", ["math.isnan(loss.item())", "loss.isnan()"])
@pytest.mark.parametrize("stop", ["sys.exit(1)", "raise SystemExit(1)"])
def test_a_program_that_stops_on_a_nan_loss_is_harmed(deferred, check, stop):
    body = f"""
        import sys
        loss = torch.tensor(-1.0).log()  # ORIGIN
        if {check}:
            {stop}
    """
    deferred(body, status=1).assert_origin(op="log")


def test_an_output_in_any_memory_order_is_measured_without_a_copy(deferred):
    result = deferred("""
        images = torch.arange(120.0).view(2, 3, 4, 5).to(memory_format=torch.channels_last)
        with torch.profiler.profile() as profile:
            images.neg(), images[0, 0].t().abs()
        print(sum(event.name == "aten::clone" for event in profile.events()))
    """)
    assert result.stdout == "0\n"
    ends = "SELECT min, max FROM ops WHERE op IN ('neg', 'abs') ORDER BY id"
    assert result.sql(ends) == [[-119, 0], [0, 19]]


@pytest.mark.parametrize(
    ("capture", "between"), [("on", ""), ("off", ""), ("off", "model.bias.sum().backward()")]
)
def test_an_operand_is_not_described_by_the_last_write_to_a_part_of_it(deferred, capture, between):
    body = f"""
        model = nn.Linear(128, 1)
        x = torch.randn(256, 128)
        x[7] = 0
        {between}
        model(x / x.norm(dim=-1, keepdim=True)).mean().backward()  # ORIGIN
    """
    result = deferred(body, **({"NANDBG_CAPTURE": "off"} if capture == "off" else {}))
    result.assert_origin(op="div")
    assert "of shape [128]" not in result.why.explanation
    assert ("At [7, 0]: 0 / 0" in result.why.explanation) == (capture == "on")


@pytest.mark.parametrize("capture", ["on", "off"])
def test_a_skipped_steps_nan_does_not_stay_on_a_gradient_bucket(deferred, capture):
    body = """
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.Adam(model.parameters())
        model = nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, noop_hook)
        for step in range(8):
            y = model(torch.randn(8, 4))
            loss = (y * (step != 2)).abs().sqrt().mean()
            loss = loss + (y * (step != 6)).abs().pow(0.3).mean()  # ORIGIN
            optimizer.zero_grad()
            loss.backward()
            if step != 2:
                optimizer.step()
    """
    result = deferred(body, **({"NANDBG_CAPTURE": "off"} if capture == "off" else {}))
    result.assert_origin(node="PowBackward0")
