"""The self-check for an untested torch. It runs from a copy, so that its lines count as a user's.

As the check of each part ends, a line of JSON with the part and its fault, if any, is added to the
file that is given. `tracer/_compat/fitness.py` runs it.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import nandbg
from nandbg import tracer
from nandbg._diagnosis.model import Diagnosis
from nandbg.tracer._compat import fitness, survey

Function = Callable[[Tensor], Tensor]
_PROBE = os.environ["NANDBG_PROBE"]
_BAD_SAMPLE, _BAD_STEP = 9, 2


class Steep(torch.autograd.Function):
    """Its gradient is infinite at 0."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient / context.saved_tensors[0]


def in_forward(x: Tensor) -> Tensor:
    return x.log()  # planted


def in_backward(x: Tensor) -> Tensor:
    return x.sqrt()  # planted


def in_a_function(x: Tensor) -> Any:
    return Steep.apply(x)  # type: ignore[no-untyped-call]  # planted


class Network(nn.Module):
    """Gives the function a 0 for the one sample that is all zeros."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.layer, self.function = nn.Linear(3, 2, bias=False), function

    def forward(self, batch: Tensor) -> Tensor:
        return self.function(self.layer(batch).square().sum(1)).mean()


def train(function: Function, rate: float = 0.01) -> list[Any]:
    torch.manual_seed(0)
    samples = torch.rand(16, 3) + 1
    samples[_BAD_SAMPLE] = 0
    model = nn.Sequential(Network(function))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for [batch] in DataLoader(TensorDataset(samples), 4):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()  # planted
    return [parameter.tolist() for parameter in model.parameters()]


def traced(program: Callable[[], object], *parts: str) -> Diagnosis:
    """The other parts that can be switched off are, so that their faults are not in the way."""
    os.environ[fitness.OFF_IN_THE_CHECK] = " ".join({"compile", "replay", "samples"} - {*parts})
    tracer.install()
    try:
        program()
    finally:
        tracer.uninstall()
    return nandbg.open().why()


def missed(what: str, program: Callable[[], object], **expected: object) -> Iterator[str]:
    origin = traced(program).origin or {}
    is_at_its_line = "# planted" in (origin.get("source") or "")
    if not is_at_its_line or any(origin[name] != value for name, value in expected.items()):
        yield f"a fault in {what} was not found where it was planted"


def moved(names: Iterator[str]) -> Iterator[str]:
    return (f"{name} has moved" for name in names)


def probe() -> Iterator[str]:
    if _PROBE == "python":
        yield from moved(survey.moved_for_the_mode())
    results = [train(torch.tanh)]
    if traced(lambda: results.append(train(torch.tanh))).verdict != "healthy":
        yield "a healthy run was not called healthy"
    if results[0] != results[1]:
        yield "the results differ when traced"
    where = {"step": _BAD_STEP, "module": "0"}
    yield from missed("forward", lambda: train(in_forward), phase="forward", op="log", **where)
    yield from missed("backward", lambda: train(in_backward), node="SqrtBackward0", **where)


def lines() -> Iterator[str]:
    yield from moved(survey.moved_for_lines())
    yield from missed("a Function", lambda: train(in_a_function), forward_op="Steep")
    yield from missed("an update", lambda: train(torch.tanh, torch.inf), phase="optimizer")


def compiling() -> Iterator[str]:
    """Inductor itself would take too long, and needs a compiler."""
    yield from moved(survey.moved_for_compiling(_PROBE))
    graphs = []

    def backend(graph: Any, _: object) -> Any:
        graphs.append(graph)
        return graph

    compiled = torch.compile(in_forward, backend=backend, fullgraph=True)
    why = traced(lambda: train(compiled), "compile")
    if len(graphs) != 1 or why.verdict != "harmed":
        yield "a compiled function was not compiled once and traced"


def replay() -> Iterator[str]:
    why = traced(lambda: train(in_backward), "replay")
    if why.capture is None or nandbg.open().capture().replay().origin != why.origin:
        yield "a failing step did not fail again"


def samples() -> Iterator[str]:
    yield from moved(survey.moved_for_samples())
    why = traced(lambda: train(in_forward), "replay", "samples")
    if [sample["index"] for sample in why.samples] != [_BAD_SAMPLE]:
        yield "a bad sample was not found"


def main(findings: str) -> None:
    torch.set_num_threads(1)
    checks = (probe, lines, compiling, replay, samples)
    for part, check in zip(fitness.PARTS, checks, strict=True):
        try:
            fault = next(check(), None)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        with open(findings, "a") as file:
            print(json.dumps([part, fault]), file=file)


if __name__ == "__main__":
    main(sys.argv[1])
