"""The dispatch mode through which the Python probe sees ops, on every Python thread."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from nandbg.tracer._ops import Call, Role, describe
from nandbg.tracer._patches import Patches, hidden_from_compiler
from nandbg.tracer._stats import has_own_dispatch

if TYPE_CHECKING:
    from nandbg.tracer._python_probe import PythonProbe

_modes_on_stack = torch._C._len_torch_dispatch_stack
_set_excluded = torch._C._SetExcludeDispatchKeyGuard
_KEYS = torch._C.DispatchKey
_no_overrides = torch._C.DisableTorchFunction


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True  # or torch.cond and flex_attention raise

    def __init__(self, probe: "PythonProbe") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._probe = probe
        self._patches = Patches()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile silently stops compiling

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports dynamo and costs time on every op

    def start(self) -> None:
        self._restack(add=True)
        self._patches.wrap(threading.Thread, "_bootstrap_inner", self._in_new_thread)

    def stop(self) -> None:
        self._patches.undo()
        self._restack(add=False)

    def _restack(self, add: bool) -> None:
        """Go to the bottom of this thread's stack, so that a `with` block pops its own mode."""
        modes = []
        while (count := _modes_on_stack()) and not _mode_at(count - 1).is_infra_mode():
            modes.append(_pop_mode())
        for mode in [self] * add + [mode for mode in reversed(modes) if mode is not self]:
            _push_mode(mode)

    def _in_new_thread(self, run: Callable[..., None], thread: threading.Thread) -> None:
        if thread.name.startswith("nandbg"):
            return run(thread)
        self._restack(add=True)
        try:
            return run(thread)
        finally:  # a mode that is left would be freed without the GIL
            self._restack(add=False)

    @hidden_from_compiler
    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        probe, kwargs = self._probe, kwargs or {}
        # A mode below this one is the compiler's or the exporter's, and its tensors are fake.
        if not probe.recording or not isinstance(func, OpOverload) or _modes_on_stack():
            return _run(func, args, kwargs)
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass runs, and its ops on plain tensors come here
        begun = None
        try:
            op = describe(func)
            if op.role is not Role.IGNORE:
                call = Call(op, _all_arguments(func, args, kwargs))
                with _no_overrides():
                    begun = probe.begin(call, sys._getframe().f_back)
        except Exception as error:
            probe.fail(error)
        if begun is None:
            return _run(func, args, kwargs)
        try:
            result = _run(func, args, kwargs)
        except Exception:
            self._guarded(probe.lineage.op_failed, call, begun[0])
            raise
        call.results = result if type(result) is tuple else (result,)
        self._guarded(probe.end, call, *begun)
        return result

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        try:
            with _no_overrides():
                function(*args)
        except Exception as error:
            self._probe.fail(error)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Inside a mode these keys are off, so a kernel that takes `x.conj()` would get plain x."""
    with _set_excluded(_KEYS.Conjugate, False), _set_excluded(_KEYS.Negative, False):
        return func(*args, **kwargs)


def _mode_at(index: int) -> Any:
    return torch._C._get_dispatch_stack_at(index)


def _all_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    defaults = _defaults(func)
    if len(args) == len(defaults):
        return args
    return (*args, *[kwargs.get(name, default) for name, default in defaults[len(args) :]])


@functools.cache
def _defaults(func: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in func._schema.arguments]
