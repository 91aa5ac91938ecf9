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

from nandbg._base.errors import NandbgError
from nandbg._base.notices import swallowing
from nandbg._format.evidence import COMPILED_REGION
from nandbg.tracer._capture.captures import Compiled
from nandbg.tracer._compat import landmarks, private
from nandbg.tracer._compat.dynamo import DYNAMO
from nandbg.tracer._journal.sites import Sites
from nandbg.tracer._lineage.intake import Intake
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.switch import Gate, Switch
from nandbg.tracer._probes.tape import Tape
from nandbg.tracer._torch.calls import tensors_in
from nandbg.tracer._torch.patches import Patches
from nandbg.tracer._torch.tensors import dense_part, dense_parts


class CompiledRegions:
    """Wraps the call of each compiled graph, and switches compiling off if that is asked for."""

    def __init__(
        self,
        switch: Switch,
        gate: Gate,
        sites: Sites,
        scanner: Scanner,
        intake: Intake,
        tape: Tape,
        known: Compiled,
        patches: Patches,
    ) -> None:
        self._switch, self._gate, self._sites, self._scanner = switch, gate, sites, scanner
        self._intake, self._tape, self._known, self._patches = intake, tape, known, patches
        self._is_eager = False

    def install(self) -> None:
        self._patches.wrap(getattr(torch, landmarks.INDUCTOR_BACKEND), "__call__", self._compile)
        self._patches.after_import(
            landmarks.INDUCTOR_MODULE,
            lambda module: self._patches.wrap(
                getattr(module, landmarks.INDUCTOR_GRAPH), "__call__", self._run
            ),
        )

    def refuse(self, fault: str, stop_probe: Callable[[], None]) -> None:
        """In place of `install`. Going on would give wrong answers, or hinder the compiler."""

        def give_way(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self._switch.has_failed:
                remedy = "`nandbg run --compiled eager` traces the program without compiling"
                self._switch.fail(NandbgError(f"torch.compile is not followed ({fault}); {remedy}"))
                stop_probe()
            return convert(*args, **kwargs)

        self._patches.after_import(
            landmarks.DYNAMO_MODULE,
            lambda module: self._patches.wrap(
                getattr(module, landmarks.DYNAMO_ENTRY), "__call__", give_way
            ),
        )

    def set_eager(self, is_eager: bool) -> None:
        if is_eager and not self._is_eager:
            self._patches.after_import(DYNAMO, lambda _: self._set_stance(self._is_eager))
            self._patches.on_undo(lambda: self.set_eager(False))
        if is_eager != self._is_eager:
            self._is_eager = is_eager
            self._set_stance(is_eager)

    def _set_stance(self, is_eager: bool) -> None:
        if DYNAMO in sys.modules:
            torch.compiler.set_stance("force_eager" if is_eager else "default")

    def _compile(self, compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with swallowing("noting the lines of a graph"):
            self._known.lines.note(args[1])
        return compile(*args, **kwargs)

    def _run(self, run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
        is_seen = self._switch.is_on and not self._is_hidden()
        begun = self._switch.guarded(self._begin, graph, inputs) if is_seen else None
        if not begun:
            return run(graph, inputs)
        stand_ins, mutated, kept, draft = begun
        was_hidden = self._gate.hide_thread(True)
        try:
            outputs = run(graph, inputs)
        finally:
            self._gate.hide_thread(was_hidden)
        try:
            results = [_if_new(output, kept) for output in outputs]
            fresh = [dense for dense in results if dense is not None]
            with private.no_function_overrides(), private.below_autograd():
                _marker()(stand_ins, out=[*fresh, *mutated])
                self._tape.end_graph(draft, results, mutated)
        except Exception as error:
            self._switch.fail(error)
        return outputs

    def _is_hidden(self) -> bool:
        """As it is in a replay."""
        self._gate.hide_thread(was_hidden := self._gate.hide_thread(True))
        return was_hidden

    def _begin(
        self, graph: Any, inputs: Any
    ) -> tuple[list[Tensor], list[Tensor], dict[int, object], object]:
        """A backward graph frees and reuses its inputs as it goes, so none of them may be held."""
        site, read = self._sites.here("input"), dense_parts(tensors_in(inputs))
        stand_ins = [one for dense in read for one in self._intake.stand_ins(dense, site)]
        self._scanner.measure_held()
        mutated = dense_parts(tensors_in([inputs[i] for i in private.written_inputs(graph)]))
        # A forward graph also returns the inputs that it saves for backward.
        storages = [] if private.is_backward_graph(graph) else [t.untyped_storage() for t in read]
        numbers = [one for one in inputs if type(one) is int]
        number = self._known.graphs.number_of(graph, inputs)
        draft = self._tape.begin_graph(number, read, mutated, numbers)
        return stand_ins or [torch.zeros(1)], mutated, {id(one): one for one in storages}, draft


def _if_new(output: object, given: dict[int, object]) -> Tensor | None:
    dense = dense_part(output) if isinstance(output, Tensor) else None
    return None if dense is None or id(dense.untyped_storage()) in given else dense


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("nandbg", "DEF")
    library.define(f"{COMPILED_REGION}(Tensor[] inputs, *, Tensor(a!)[] out) -> ()")
    library.impl(COMPILED_REGION, lambda inputs, *, out: None, "CompositeExplicitAutograd")
    return library


def _marker() -> Any:
    _library()
    return getattr(torch.ops.nandbg, COMPILED_REGION).default
