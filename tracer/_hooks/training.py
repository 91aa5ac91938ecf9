"""The hooks on backward, optimizers and GradScaler, which tell `Steps` what stage a step is at.

Each hook does its own work inside `guarded`, and calls the user's code and `act` outside it.
"""

import sys
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from nandbg.tracer._compat.dynamo import hidden_from_compiler
from nandbg.tracer._compat.landmarks import ENGINE
from nandbg.tracer._compat.private import STEP_WRAPPER, running_node, step_pre_hook_count
from nandbg.tracer._harm.response import Response
from nandbg.tracer._harm.steps import Steps
from nandbg.tracer._journal.frames import Place, places_from
from nandbg.tracer._journal.stacks import CHECKED_CLOSURE
from nandbg.tracer._probes.probe import GraphRecorder
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.cache import Cache
from nandbg.tracer._torch.patches import Patches

_Original = Callable[..., Any]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class TrainingHooks:
    """Stands around each backward pass and optimizer step, and acts on harm at their edges."""

    def __init__(
        self,
        switch: Switch,
        graph: GraphRecorder,
        steps: Steps,
        response: Response,
        stack_key: Callable[[], object],
    ) -> None:
        self._switch, self._graph, self._steps, self._response = switch, graph, steps, response
        self._guarded, self._stack_key = switch.guarded, stack_key
        self._nestings: Cache[object, tuple[bool, list[Place]]] = Cache()
        self._late_hook: RemovableHandle | None = None

    def install(self, patches: Patches) -> None:
        scaler = torch.amp.grad_scaler.GradScaler
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        patches.on_undo(self._drop_late_hook)
        patches.wrap(torch.autograd, ENGINE, self._backward)
        patches.wrap(scaler, "scale", self._scale)
        patches.wrap(scaler, "unscale_", self._unscale)
        patches.wrap(scaler, "step", self._scaled_step)

    def _backward(self, run: _Original, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._switch.is_on:
            return run(roots, *args, **kwargs)
        accumulates = bool(kwargs.get("accumulate_grad"))
        creates_graph = len(args) > 2 and bool(args[2])  # as for a gradient penalty: not a loss
        is_loss = (accumulates or not creates_graph) and running_node() is None
        begun = self._guarded(self._begin_backward, roots, is_loss)
        has_finished = False
        try:
            if is_loss:
                self._response.act()
            result = run(roots, *args, **kwargs)
            has_finished = True
        finally:
            if begun:
                self._guarded(self._end_backward, *begun, accumulates and has_finished)
        return result

    def _begin_backward(self, roots: Any, is_loss: bool) -> tuple[int, list[Tensor]]:
        if is_loss:
            self._steps.before_backward(roots)
        return self._graph.begin_backward(roots)

    def _end_backward(self, token: int, leaves: list[Tensor], has_gradients: bool) -> None:
        self._graph.end_backward(token)
        if has_gradients:
            self._steps.after_backward(leaves)

    @hidden_from_compiler
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if self._is_nested_step() or not self._switch.is_on:
            return None
        self._drop_late_hook()
        if step_pre_hook_count(optimizer) > 1:
            # The program's own hooks run after this one, and may repair the gradients.
            self._late_hook = optimizer.register_step_pre_hook(self._after_their_hooks)
            return None
        return self._check_gradients(optimizer, args, kwargs)

    @hidden_from_compiler
    def _after_their_hooks(self, *arguments: Any) -> _Arguments | None:
        return None if self._is_nested_step() else self._check_gradients(*arguments)

    def _drop_late_hook(self) -> None:
        hook, self._late_hook = self._late_hook, None
        if hook is not None:
            hook.remove()

    def _check_gradients(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        # With a closure, the gradients do not exist yet.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._checked(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(optimizer, args[1]), *args[2:]), kwargs
        self._guarded(self._steps.before_update, optimizer)
        self._response.act()
        return None

    def _checked(self, optimizer: Optimizer, closure: _Original) -> _Original:
        def checked_closure(*args: Any, **kwargs: Any) -> Any:  # CHECKED_CLOSURE names it
            loss = closure(*args, **kwargs)
            self._guarded(self._steps.before_update, optimizer)
            self._response.act()
            return loss

        return checked_closure

    @hidden_from_compiler
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not self._is_nested_step():
            self._drop_late_hook()
            self._guarded(self._steps.after_update, optimizer)
            self._response.act()

    def _scale(self, scale: _Original, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            self._guarded(self._steps.scaling, outputs)
        return scale(scaler, outputs)

    def _unscale(self, unscale: _Original, scaler: Any, optimizer: Optimizer) -> Any:
        result = unscale(scaler, optimizer)
        if scaler.is_enabled():
            self._guarded(self._steps.unscaled, optimizer)
        return result

    def _scaled_step(
        self, step: _Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        finished = self._steps.finished
        result = step(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled():
            stepped = self._steps.finished != finished  # a skipped step fires no hook
            self._guarded(self._steps.after_scaled_step, scaler, optimizer, stepped)
            self._response.act()
        return result

    def _is_nested_step(self) -> bool:
        """A subclass's `super().step()`, or an optimizer that wraps another, is one step."""
        if (known := self._nestings.get(key := self._stack_key())) is None:
            places = places_from(sys._getframe())  # kept, so that no other code takes their ids
            codes = (code for code, _ in places)
            since_closure = takewhile(lambda code: code.co_name != CHECKED_CLOSURE, codes)
            wrappers = sum(code is STEP_WRAPPER for code in since_closure)
            known = self._nestings.put(key, (wrappers > 1, places))
        return known[0]
