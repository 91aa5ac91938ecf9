"""The dispatch mode through which the Python probe sees ops, on every Python thread."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from nandbg.tracer._ops import Call, Op, Role, describe
from nandbg.tracer._patches import Patches, hidden_from_compiler
from nandbg.tracer._stats import has_own_dispatch

if TYPE_CHECKING:
    from nandbg.tracer._python_probe import PythonProbe

_modes_on_stack = torch._C._len_torch_dispatch_stack
_set_excluded = torch._C._SetExcludeDispatchKeyGuard
_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative
_NEVER_CONJUGATE = frozenset(("mm", "addmm", "sum", "mean"))  # common enough to matter
_IGNORE, _VIEW = Role.IGNORE, Role.VIEW  # looking them up costs as much as a call
_ITEM = torch.ops.aten._local_scalar_dense.default
_has_function_mode = torch._C._is_torch_function_mode_enabled
_ops: dict[int, Op] = {}  # by id(), since an overload hashes itself in Python
T = TypeVar("T")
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
        op = _ops.get(id(func))
        if not (probe.recording and (op or isinstance(func, OpOverload))) or _modes_on_stack():
            return _run(func, args, kwargs)
        if probe.hidden_threads and threading.get_ident() in probe.hidden_threads:
            return _run(func, args, kwargs)
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass runs, and its ops on plain tensors come here
        writers = None
        try:
            op = op or _ops.setdefault(id(func), describe(func))
            if (op.is_simple or func is _ITEM) and not (probe.defers_cpu or _has_function_mode()):
                writers = probe.begin_ordinary(op, args)
        except Exception as error:
            probe.fail(error)
        if op is None or op.role is _IGNORE:
            return _run(func, args, kwargs)
        caller = sys._getframe().f_back
        if op.role is _VIEW and not op.may_copy:
            if probe.graph.has_new_nodes():
                self._guarded(probe.view, op, caller)
            return func._op(*args, **kwargs)
        if writers is None:
            return self._in_full(op, args, kwargs, caller)
        if func is _ITEM:  # it writes nothing, so a finite number leaves no record
            number = func._op(*args)
            return number if number - number == 0 else self._in_full(op, args, kwargs, caller)
        is_real = op.elementwise or op.name in _NEVER_CONJUGATE
        try:
            result = func._op(*args, **kwargs) if is_real else _run(func, args, kwargs)
        except Exception:
            call = Call(op, _all_arguments(func, args, kwargs))
            self._guarded(lambda: probe.lineage.op_failed(call, probe.begin(call, caller)[0]))
            raise
        try:
            site = probe.end_ordinary(op, result, writers, caller)
        except Exception as error:
            probe.fail(error)
            return result
        if site is not None:
            self._guarded(
                probe.end, Call(op, _all_arguments(func, args, kwargs), [result]), site, {}
            )
        return result

    def _in_full(self, op: Op, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        probe, call = self._probe, Call(op, _all_arguments(op.overload, args, kwargs))
        begun = self._guarded(probe.begin, call, caller)
        try:
            result = _run(op.overload, args, kwargs)
        except Exception:
            if begun:
                self._guarded(probe.lineage.op_failed, call, begun[0])
            raise
        if begun:
            call.results = result if type(result) is tuple else (result,)
            self._guarded(probe.end, call, *begun)
        return result

    def _guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        try:
            with _no_overrides():
                return function(*args)
        except Exception as error:
            self._probe.fail(error)
            return None


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Inside a mode these keys are off, so a kernel that takes `x.conj()` would get plain x."""
    with _set_excluded(_CONJUGATE, False), _set_excluded(_NEGATIVE, False):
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
