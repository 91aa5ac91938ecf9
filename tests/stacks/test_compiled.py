"""torch.compile keeps compiling and gives the same results, and a replay finds the line inside."""

import pytest
import torch

import nandbg
from nandbg.tracer._capture import philox

pytestmark = pytest.mark.slow

GRAPHS = """
    from torch._dynamo.utils import counters
    from torch.nn.attention.flex_attention import flex_attention
    def branchy(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2
    def attend(x):
        return flex_attention(x, x, x, lambda score, batch, head, i, j: score + (i - j))
    weight = torch.randn(4, 4, requires_grad=True)
    torch.compile(lambda x: (x @ x).tanh().sum(), fullgraph=True)(weight).backward()
    compiled = [torch.compile(f, fullgraph=True, backend="aot_eager") for f in (branchy, attend)]
    results = [weight.grad, *(f(torch.randn(1, 1, 8, 16)) for f in compiled)]
    print([result.tolist() for result in results])
    print(counters["stats"]["unique_graphs"])
"""


def test_fullgraph_cond_and_flex_attention(train):
    plain, traced = train(GRAPHS, traced=False), train(GRAPHS)
    assert traced.stdout == plain.stdout
    assert plain.stdout.splitlines()[-1] == "3"
    traced.assert_healthy()
    regions = "SELECT DISTINCT phase, line FROM ops WHERE op = 'compiled_region' ORDER BY 1"
    assert traced.sql(regions) == [
        [phase, traced.line("x @ x")] for phase in ("backward", "forward")
    ]


def test_eager_switches_compilation_off_until_uninstall(train):
    result = train(
        GRAPHS
        + """
    tracer.uninstall()
    torch.compile(branchy, backend="eager")(torch.randn(2))
    print(counters["stats"]["unique_graphs"])
    """,
        NANDBG_COMPILED="eager",
    )
    before, after = map(int, result.stdout.split()[-2:])
    assert after == before + 1
    assert result.sql("SELECT count(*) FROM ops WHERE op = 'compiled_region'") == [[0]]
    assert result.sql("SELECT count(*) FROM ops WHERE op = 'tanh'") == [[1]]


def test_a_nan_that_only_passes_through_a_region_keeps_its_origin(train):
    result = train("""
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    bad = weight.log()  # ORIGIN
    torch.compile(lambda x: (x @ x).tanh().sum(), fullgraph=True)(bad).backward()
    optimizer.step()
    """)
    result.assert_origin(op="log")
    assert [hop["op"] for hop in result.why.path].count("compiled_region") == 2


DROPPED = """
    torch.manual_seed(0)
    class Fusion(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.norm = nn.Linear(3, 2), nn.BatchNorm1d(2)
        def forward(self, x):
            scores = self.norm(self.score(x)).masked_fill(x[:, :2] > 9, -math.inf)
            weights = nn.functional.dropout(scores.sigmoid(), 0.15)
            return weights / weights.sum(1, keepdim=True)  # ORIGIN
    model = torch.compile(nn.Sequential(Fusion(), nn.Linear(2, 2)), dynamic=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(3 + step % 4, 3))[:, 0].sum().backward()
        optimizer.step()
    print(model.state_dict(), torch.rand(2))
"""


def test_a_birth_inside_gets_its_line_with_dropout_and_when_the_cache_has_older_lines(train):
    plain = train(DROPPED, traced=False)
    moved = "\n\n\n" + DROPPED.replace("weights", "shares").replace("    model =", "\n    model =")
    for result in map(train, (DROPPED, moved)):
        assert result.stdout == plain.stdout
        result.assert_origin(op="div", phase="forward")
        assert [one["outcome"] for one in result.why.replays] == ["fails", "fails"]
        assert "At [" in result.why.explanation
        assert "weights are NaN" in str(result.why).partition("\n")[0]
        assert "div, in compiled model\n" in str(result.why)
        assert result.why.unwatched == ["single ops inside what torch.compile made of model"]
        assert "_orig_mod" not in str(result.why)
        assert nandbg.open(result.path).capture().replay().outcome == "fails"


def test_a_birth_in_a_compiled_backward_gets_its_forward_line(train):
    result = train("""
    def distance(x):
        squares = (x * (x > 0)).square()
        roots = squares.sqrt()  # ORIGIN
        return roots.sum()
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    torch.compile(lambda x: distance(x @ x))(weight).backward()
    optimizer.step()
    """)
    result.assert_origin(phase="backward", node="SqrtBackward0")
    assert result.why.reason == "infinite-slope"


def test_a_graph_that_fails_only_when_compiled_blames_the_compiler(train):
    result = train("""
    torch.manual_seed(0)
    weights = [(torch.randn(2, 2) / 2).bfloat16().requires_grad_() for _ in range(3)]
    @torch.compile
    def block(x, a, b, c):
        x = x @ a
        x = x + x @ b
        return x + x.amax(1, keepdim=True).expand_as(x) @ c  # ORIGIN
    optimizer = torch.optim.SGD(weights, 1e-3)
    for step in range(9):
        optimizer.zero_grad()
        block(torch.randn(1, 10, 2).bfloat16(), *weights).float().square().mean().backward()
        optimizer.step()
    """)
    result.assert_origin()
    assert (result.why.reason, result.why.replays[1]["outcome"]) == ("compiler", "finite")
    replay = nandbg.open(result.path).capture().replay()
    assert (replay.outcome, "only as compiled" in replay.notes[0]) == ("finite", True)


def test_the_numbers_that_inductor_draws_are_drawn_again():
    draw = torch.compile(lambda: (torch.rand(5, 70), torch.randn(9), torch.randint(3, 99, (40,))))
    torch.manual_seed(0)
    uniform, normal, integers = draw()
    torch.manual_seed(0)
    seeds = torch.randint(-(2**63), 2**63 - 1, [3])
    assert torch.equal(philox.drawn([5, 70], seeds[0], "rand"), uniform)
    torch.testing.assert_close(philox.drawn([9], seeds[1], "randn"), normal)
    assert torch.equal(philox.drawn_integers(3, 99, [40], seeds[2]), integers)
