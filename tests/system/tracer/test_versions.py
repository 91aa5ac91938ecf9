"""What differs from one tested release of torch to another. `make test-matrix` runs it on each."""

import pytest

from nandbg.tracer._compat.versions import COMPILE_FLOORS, INSTALLED, as_text

pytestmark = pytest.mark.slow

COMPILED = """
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph)
        return graph
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    square = torch.compile(lambda x: (x @ x).tanh().sum(), backend=backend, fullgraph=True)
    for step in range(4):
        optimizer.zero_grad()
        loss = square(weight)
        scale = (torch.ones(()) * (2 - step)).sqrt()  # ORIGIN
        (loss * scale).backward()
        optimizer.step()
        print(len(graphs), loss.item())
"""


def test_a_compiled_program_is_followed_or_else_left_alone(train, python, tmp_path, probe):
    plain = train(COMPILED, traced=False)
    if COMPILE_FLOORS[probe] <= INSTALLED:
        result = train(COMPILED)
        result.assert_origin(op="sqrt", step=3)
    else:
        result = train(f"\n    tracer.install(){COMPILED}", traced=False)
        [notice] = result.stderr.splitlines()
        assert f"the {probe} probe needs torch {as_text(COMPILE_FLOORS[probe])}" in notice
        assert "--compiled eager" in notice
        assert result.why.verdict != "healthy"
    assert result.stdout == plain.stdout


def test_with_compiling_switched_off_every_release_finds_the_origin(train):
    train(COMPILED, NANDBG_COMPILED="eager").assert_origin(op="sqrt", step=3)


def test_a_function_s_backward_gets_the_line_of_its_call(train):
    result = train("""
        class Steep(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cpu")
            def forward(context, x):
                return x * 2
            @staticmethod
            def backward(context, gradient):
                return gradient / 0
        steep = Steep.apply
        weight = torch.ones(2, requires_grad=True)
        doubled = steep(weight)  # ORIGIN
        doubled.sum().backward()
        torch.optim.SGD([weight], 0.1).step()
    """)
    result.assert_origin(op="div", node="SteepBackward", forward_op="Steep")
