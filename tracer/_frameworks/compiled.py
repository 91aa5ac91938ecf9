"""torch.compile: a graph that Inductor has fused is recorded as one op.

Its kernels write to buffers unseen, so the few ops that it still dispatches would mislead. They
are hidden, and an op that does nothing is then called with the graph's inputs and outputs. That
gives it a site, a module and an autograd node in the usual way, under either probe.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nandbg.tracer._lineage.operands import dense_parts
from nandbg.tracer._ops import tensors_in
from nandbg.tracer._patches import Patches
from nandbg.tracer._probe import Probe
from nandbg.tracer._sites import COMPILED_REGION


class CompiledRegions:
    def __init__(self, probe: Probe, patches: Patches) -> None:
        self._probe, self._patches = probe, patches
        self._is_eager = False
        patches.after_import(
            "torch._inductor.output_code",
            lambda module: patches.wrap(module.CompiledFxGraph, "__call__", self._run),
        )

    def set_eager(self, is_eager: bool) -> None:
        if is_eager and not self._is_eager:
            self._patches.after_import("torch._dynamo", lambda _: self._set_stance(self._is_eager))
            self._patches.on_undo(lambda: self.set_eager(False))
        if is_eager != self._is_eager:
            self._is_eager = is_eager
            self._set_stance(is_eager)

    def _set_stance(self, is_eager: bool) -> None:
        if "torch._dynamo" in sys.modules:  # importing it takes seconds
            torch.compiler.set_stance("force_eager" if is_eager else "default")

    def _run(self, run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
        probe = self._probe
        begun = probe.guarded(self._begin, graph, inputs) if probe.recording else None
        if not begun:
            return run(graph, inputs)
        stand_ins, mutated, kept = begun
        was_hidden = probe.hide_thread(True)
        try:
            outputs = run(graph, inputs)
        finally:
            probe.hide_thread(was_hidden)
        try:
            fresh = [
                t for t in dense_parts(tensors_in(outputs)) if id(t.untyped_storage()) not in kept
            ]
            with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
                _marker()(stand_ins, out=[*fresh, *mutated])
        except Exception as error:
            probe.fail(error)
        return outputs

    def _begin(
        self, graph: Any, inputs: Any
    ) -> tuple[list[Tensor], list[Tensor], dict[int, object]]:
        """A backward graph frees and reuses its inputs as it goes, so none of them may be held."""
        site, read = self._probe.sites.here(COMPILED_REGION), dense_parts(tensors_in(inputs))
        stand_ins = [one for dense in read for one in self._probe.lineage.stand_ins(dense, site)]
        mutated = dense_parts(tensors_in([inputs[i] for i in graph.mutated_input_idxs]))
        # A forward graph also returns the inputs that it saves for backward.
        storages = [] if graph.fx_kwargs.get("is_backward") else [t.untyped_storage() for t in read]
        return stand_ins or [torch.zeros(1)], mutated, {id(one): one for one in storages}


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("nandbg", "DEF")
    library.define(f"{COMPILED_REGION}(Tensor[] inputs, *, Tensor(a!)[] out) -> ()")
    library.impl(COMPILED_REGION, lambda inputs, *, out: None, "CompositeExplicitAutograd")
    return library


def _marker() -> Any:
    _library()
    return getattr(torch.ops.nandbg, COMPILED_REGION).default
