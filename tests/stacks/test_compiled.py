"""torch.compile keeps compiling, and gives the same results."""

import pytest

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
