"""Where the tracer is called from: backward, optimizers, GradScaler, NumPy and exit.

Each hook does its own work inside `probe.guarded`, and calls the user's code and `act` outside it.
"""

import _sitebuiltins
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from nandbg.tracer._exits import Exits
from nandbg.tracer._findings import Findings
from nandbg.tracer._patches import Patches, hidden_from_compiler
from nandbg.tracer._probe import Probe
from nandbg.tracer._stats import has_own_dispatch
from nandbg.tracer._steps import Steps

_Original = Callable[..., Any]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_PICKLERS = ("reduce_tensor", "_reduce_ex_internal")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class Hooks:
    def __init__(
        self,
        probe: Probe,
        steps: Steps,
        exits: Exits,
        findings: Findings,
        pause: Callable[[int], None],
    ) -> None:
        self._pause = pause
        self._probe, self._steps, self._exits, self._findings = probe, steps, exits, findings
        self._guarded = probe.guarded
        self._patches = Patches()
        self._late_hook: RemovableHandle | None = None

    def install(self) -> None:
        patches, scaler = self._patches, torch.amp.grad_scaler.GradScaler
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(torch.autograd, "_engine_run_backward", self._backward)
        patches.wrap(scaler, "scale", self._scale)
        patches.wrap(scaler, "unscale_", self._unscale)
        patches.wrap(scaler, "step", self._scaled_step)
        patches.wrap(Tensor, "numpy", self._leave_torch)
        patches.wrap(Tensor, "tolist", self._leave_torch)
        patches.wrap(Tensor, "_typed_storage", self._storage_of)
        patches.wrap(Tensor, "__new__", _construct)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        patches.wrap(sys, "exit", self._exit)
        patches.wrap(_sitebuiltins.Quitter, "__call__", self._quit)
        patches.wrap(threading, "excepthook", self._thread_died)

    def remove(self) -> None:
        self._patches.undo()
        self._drop_late_hook()

    def _backward(self, run: _Original, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._probe.recording:
            return run(roots, *args, **kwargs)
        accumulates = bool(kwargs.get("accumulate_grad"))
        creates_graph = len(args) > 2 and bool(args[2])  # as for a gradient penalty: not a loss
        is_loss = (accumulates or not creates_graph) and torch._C._current_autograd_node() is None
        begun = self._guarded(self._begin_backward, roots, is_loss)
        has_finished = False
        try:
            if is_loss:
                self._findings.act()
            result = run(roots, *args, **kwargs)
            has_finished = True
        finally:
            if begun:
                self._guarded(self._end_backward, *begun, accumulates and has_finished)
        return result

    def _begin_backward(self, roots: Any, is_loss: bool) -> tuple[object, list[Tensor]]:
        if is_loss:
            self._steps.before_backward(roots)
        return self._probe.begin_backward(roots)

    def _end_backward(self, token: object, leaves: list[Tensor], has_gradients: bool) -> None:
        self._probe.end_backward(token)
        if has_gradients:
            self._steps.after_backward(leaves)

    @hidden_from_compiler
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if _is_nested_step() or not self._probe.recording:
            return None
        self._drop_late_hook()
        if optimizer._optimizer_step_pre_hooks or len(_global_optimizer_pre_hooks) > 1:
            # The program's own hooks run after this one, and may repair the gradients.
            self._late_hook = optimizer.register_step_pre_hook(self._after_their_hooks)
            return None
        return self._check_gradients(optimizer, args, kwargs)

    @hidden_from_compiler
    def _after_their_hooks(self, *arguments: Any) -> _Arguments | None:
        return None if _is_nested_step() else self._check_gradients(*arguments)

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
        self._findings.act()
        return None

    def _checked(self, optimizer: Optimizer, closure: _Original) -> _Original:
        def checked_closure(*args: Any, **kwargs: Any) -> Any:  # sites know it by this name
            loss = closure(*args, **kwargs)
            self._guarded(self._steps.before_update, optimizer)
            self._findings.act()
            return loss

        return checked_closure

    @hidden_from_compiler
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not _is_nested_step():
            self._drop_late_hook()
            self._guarded(self._steps.after_update, optimizer)
            self._findings.act()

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
            self._findings.act()
        return result

    def _leave_torch(self, convert: _Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = convert(tensor, *args, **kwargs)
        probe = self._probe
        if probe.recording and (probe.lineage.non_finite_writes or probe.defers_cpu):
            self._guarded(probe.lineage.leaves_torch, tensor, convert.__name__)
        return result

    def _storage_of(self, storage_of: _Original, tensor: Tensor) -> Any:
        """Both pickle and a DataLoader's queue ask for it. Their own hooks are pickled by name."""
        probe = self._probe
        is_due = probe.recording and probe.lineage.non_finite_writes
        if is_due and sys._getframe(2).f_code.co_name in _PICKLERS:
            self._guarded(probe.lineage.pickled, tensor)
        return storage_of(tensor)

    def _begin_capture(self, begin: _Original, *args: Any, **kwargs: Any) -> Any:
        """The tracer's own kernels must not become part of a CUDA graph, and it cannot wait."""
        self._guarded(self._findings.note_unwatched, "CUDA graphs, when captured or replayed")
        self._pause(+1)
        try:
            return begin(*args, **kwargs)
        except BaseException:
            self._pause(-1)
            raise

    def _end_capture(self, end: _Original, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            self._pause(-1)

    def _exit(self, exit: _Original, status: object = None, /) -> Any:
        if status not in (None, 0) and (error := sys.exception()) is not None:
            self.swallowed(error)  # as torch.multiprocessing does, to hand it to the parent
        self._guarded(self._exits.exit_called, status)
        return exit(status)

    def _quit(self, quit: _Original, quitter: object, code: object = None) -> Any:
        self._guarded(self._exits.exit_called, code)
        return quit(quitter, code)

    def _thread_died(self, report: _Original, args: Any) -> Any:
        result = report(args)
        self.swallowed(args.exc_value)
        return result

    def swallowed(self, error: BaseException | None) -> None:
        """A thread, task or cell has ended, and the process goes on."""
        if self._probe.recording:
            self._guarded(self._probe.deferred.settle)
            if error is not None:
                self._guarded(self._exits.uncaught, error)
            self._findings.act(may_interrupt=False)


def _construct(new: _Original, kind: type[Tensor], *args: Any, **kwargs: Any) -> Any:
    """`Subclass([1.0])` fails if Python has already seen its tensor, so no probe may."""
    if kind is Tensor or any(isinstance(a, Tensor) and has_own_dispatch(type(a)) for a in args):
        return new(kind, *args, **kwargs)
    with torch._C._DisableTorchDispatch():
        return new(kind, *args, **kwargs)


def _is_nested_step() -> bool:
    """A subclass's `super().step()`, or an optimizer that wraps another, is one step."""
    frame, wrappers = sys._getframe(1).f_back, 0
    while frame is not None and frame.f_code.co_name != "checked_closure":
        wrappers += frame.f_code is _STEP_WRAPPER
        frame = frame.f_back
    return wrappers > 1
