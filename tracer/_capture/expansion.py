"""Running a compiled graph op by op, which turns its one entry into ordinary ones."""

import ast
import itertools
import math
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nandbg._replay.heap import bytes_of
from nandbg._replay.kernels import kernel_named, random_state
from nandbg._replay.step import Entry, Memory, Output, Sparse, Step, View, with_leaves
from nandbg.tracer._capture import philox
from nandbg.tracer._capture.graphs import Graph
from nandbg.tracer._capture.lines import Lines
from nandbg.tracer._capture.unwinding import place_of
from nandbg.tracer._compat import private
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._torch.calls import Call, all_arguments, all_tensors
from nandbg.tracer._torch.ops import Effect, describe
from nandbg.tracer._torch.tensors import view_of

_NAMES = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan, "math": math}
_NAMES |= {"math_floor": math.floor, "math_ceil": math.ceil, "math_trunc": math.trunc}
# Inductor's own ops for which torch's eager stand-in would give other numbers than the kernel.
_AS_COMPILED: dict[str, Callable[..., Any]] = {
    "inductor_seeds": lambda count, device: torch.randint(
        -(2**63), 2**63 - 1, [count], device=device
    ),
    "inductor_seed": lambda device: torch.randint(-(2**63), 2**63 - 1, [], device=device),
    "inductor_force_stride_order": lambda tensor, _: tensor,
}
_DRAWN: dict[str, Callable[..., Tensor]] = {
    "inductor_random": philox.drawn,
    "inductor_randint": philox.drawn_integers,
}
# Runs a call, whose results it fills in, and returns the record of each tensor that it wrote.
Observe = Callable[[Call, Site, Callable[[], object]], Sequence[int]]


class Expansion(private.TransparentMode):
    """Runs one call of a graph under a dispatch mode, and writes down each op that computes."""

    def __init__(self, step: Step, entry: Entry, observe: Observe | None, deadline: float) -> None:
        super().__init__()
        self._step, self._entry, self._observe, self._deadline = step, entry, observe, deadline
        self._ids: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._new_ids = itertools.count(max(step.memories) + 1)
        self._site_of: Callable[[str], Site]
        self.entries: list[Entry] = []

    def run(self, graph: Graph, tensors: list[Tensor], lines: Lines, region: Site) -> list[Any]:
        """`tensors` are its inputs, which it may change."""
        entry, (names, statements) = self._entry, graph.parsed()
        for view, tensor in zip(entry.args[1], tensors, strict=True):
            self._ids[tensor.untyped_storage()] = view.storage
        constants = types.SimpleNamespace(**graph.compiled.constants or {})
        inputs = zip(names, graph.inputs(tensors, entry.args[3]), strict=True)
        scope: dict[str, Any] = {**_NAMES, "self": constants, **dict(inputs)}
        aligned = lines.aligned(statements, private.is_backward_graph(graph.compiled))
        with private.under_only(self):
            for statement, line in zip(statements[:-1], aligned, strict=False):
                check(self._deadline)
                self._site_of = lambda op: lines.site_of(op, line, statement, region)  # noqa: B023
                exec(compile(ast.Module([statement.node], []), "<graph>", "exec"), scope)
        returned = ast.Expression(statements[-1].node.value)  # type: ignore[attr-defined]
        results = list(eval(compile(returned, "<graph>", "eval"), scope))
        self._hand_over(results)
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, describe(func)
        if op.name in _DRAWN:
            self._step.noise.add(self._operand(drawn := _DRAWN[op.name](*args)).storage)
            return drawn
        if func.namespace == "prims" or private.is_composite(func):
            with self:
                if func.namespace == "aten":
                    return private.decomposed(func, *args, **kwargs)
                return _AS_COMPILED.get(op.name, func.impl_aten)(*args, **kwargs)
        if op.effect is not Effect.COMPUTE or not (op.fresh or op.writes):
            return private.run_from_mode(func, args, kwargs)
        kernel_named(func.name())  # so that the saved step has no op that would be refused
        call, site = Call(op, all_arguments(func, args, kwargs)), self._site_of(op.name)
        given = with_leaves([list(v) if type(v) is tuple else v for v in call.args], self._operand)
        device = call.argument("device") or next(iter(all_tensors(call)), torch.empty(0)).device
        random = (str(device), self._operand(random_state(device))) if op.draws else None

        def run() -> Sequence[int]:
            result = private.run_from_mode(func, args, kwargs)
            call.results = result if type(result) is tuple else (result,)
            return ()

        records = iter(self._observe(call, site, run) if self._observe else run())
        written = [(at, call.results[at]) for at in op.fresh]
        written += [(~at, call.args[at]) for at in op.writes if call.mutated()]
        outputs = [
            Output(position, item, self._result(tensor), next(records, 0))
            for position, value in written
            for item, tensor in (enumerate(value) if type(value) is list else [(-1, value)])
            if isinstance(tensor, Tensor)
        ]
        self._step.places[site.id] = place_of(site)
        made = Entry(func.name(), given, op.tape_reads, outputs, site.id, self._entry.step)
        self.entries.append(replace(made, random=random))
        return tuple(call.results) if len(call.results) != 1 else call.results[0]

    def _hand_over(self, results: list[Any]) -> None:
        """Copy each result to where the rest of the step expects it."""
        for output in self._entry.outputs:
            is_mutated = output.position < 0
            source = output.value if is_mutated else self._operand(results[output.item])
            if source != output.value or output.is_target:
                self.entries.append(_copy_to(output, source, self._entry))

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None if isinstance(value, torch.Generator) else value
        if value.untyped_storage() not in self._ids:  # a constant, or memory from `empty`
            contents = bytes_of(value.untyped_storage()).clone()
            self._step.memories[self._result(value).storage].contents = contents
        return self._result(value)

    def _result(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        if storage not in self._ids:
            self._ids[storage] = id = next(self._new_ids)
            self._step.memories[id] = Memory(storage.nbytes(), str(tensor.device))
        return view_of(tensor, self._ids[storage])


def as_constants(
    step: Step, entry: Entry, results: Sequence[Any], mutated: Sequence[Tensor]
) -> list[Entry]:
    """In place of a graph that cannot be run op by op: entries that copy in what it gave."""
    entries = []
    for output in entry.outputs:
        value = (mutated if output.position < 0 else results)[output.item].clone()
        id = max(step.memories) + 1
        contents = bytes_of(value.untyped_storage())
        step.memories[id] = Memory(len(contents), str(value.device), contents)
        entries.append(_copy_to(output, view_of(value, id), entry))
    return entries


def _copy_to(output: Output, source: View | Sparse, graph: Entry) -> Entry:
    args, copied = [output.value, source, False], replace(output, position=~0, item=-1)
    return Entry("aten::copy_", args, (1,), [copied], graph.site, graph.step)
