"""Compiled regions in a replay. Each runs as compiled, and beside that op by op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nandbg._base.notices import swallowing
from nandbg._replay.heap import bytes_of, elements_in
from nandbg._replay.kernels import drawing_from, random_state
from nandbg._replay.machine import run_kernel
from nandbg._replay.step import Entry, Step
from nandbg.tracer._capture.expansion import Expansion, as_constants
from nandbg.tracer._capture.graphs import Graph, Graphs
from nandbg.tracer._capture.lines import Lines
from nandbg.tracer._capture.refining import Refiner
from nandbg.tracer._capture.unwinding import GRAPH
from nandbg.tracer._compat import private
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._journal.sites import Site


class Regions:
    """Runs a step's entries for a `Machine`, and collects the ops that each graph stands for."""

    def __init__(
        self,
        step: Step,
        graphs: Graphs,
        lines: Lines,
        refiner: Refiner,
        site_numbered: Callable[[int], Site],
        deadline: float,
    ) -> None:
        self._step, self._graphs, self._lines, self._refiner = step, graphs, lines, refiner
        self._site_numbered, self._deadline = site_numbered, deadline
        self._expanded: dict[Entry, list[Entry]] = {}
        self.are_all_expanded = True

    def run(self, entry: Entry, args: list[Any]) -> Sequence[Any]:
        if entry.op != GRAPH:
            return run_kernel(entry, args)
        number, tensors, mutated, numbers = args
        graph, results = self._graphs.numbered(number), None
        # Another call would overwrite the outputs that a CUDA graph has given the program.
        is_repeatable = not private.is_cuda_graph(graph.compiled)
        with swallowing("running a compiled graph op by op"):
            results = self._op_by_op(entry, graph, _copies(tensors) if is_repeatable else tensors)
        check(self._deadline)
        if is_repeatable:
            # It reuses the memory of inputs that it takes to be dead, and does not say which.
            given = graph.inputs(_copies(tensors), numbers)
            changed = [given[at] for at in private.written_inputs(graph.compiled)]
            results = graph.compiled(given)
            for tensor, after in zip(mutated, changed, strict=True):
                tensor.copy_(after)
        if results is None:
            raise ValueError("a CUDA graph could not be run op by op")
        if entry not in self._expanded:
            self._expanded[entry] = as_constants(self._step, entry, results, mutated)
            self.are_all_expanded = False
        return (list(results),)

    def expanded(self) -> Step:
        """The step with only ordinary ops."""
        entries = [
            one for entry in self._step.entries for one in self._expanded.get(entry, [entry])
        ]
        return self._step.with_entries([entry for entry in entries if entry.op != GRAPH])

    def _op_by_op(self, entry: Entry, graph: Graph, tensors: list[Tensor]) -> list[Any]:
        region, device = self._site_numbered(entry.site), torch.device((entry.random or ["cpu"])[0])
        with (
            self._refiner.following(entry, tensors, region) as follower,
            drawing_from(random_state(device), device),
        ):
            observe = follower.observe if follower else None
            expansion = Expansion(self._step, entry, observe, self._deadline)
            results = expansion.run(graph, tensors, self._lines, region)
            if follower:
                follower.gave(results)
        self._expanded[entry] = expansion.entries
        return results


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """They lie in their storages as the originals do, and share them in the same way."""
    storages = {one.untyped_storage() for one in tensors}
    copies = {storage: bytes_of(storage).clone() for storage in storages}
    return [
        elements_in(copies[one.untyped_storage()], one.dtype).as_strided(
            one.shape, one.stride(), one.storage_offset()
        )
        for one in tensors
    ]
