"""Torch's private functions and attributes, each under a name that says what it is used for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from nandbg._replay.private import ABOVE_THE_KERNEL
from nandbg.tracer._compat.versions import INSTALLED

T = TypeVar("T")
_Key = torch._C.DispatchKey

# Tensors

# Tensor's own are patched, to notice values that leave torch.
to_numpy, to_list = torch._C.TensorBase.numpy, torch._C.TensorBase.tolist
is_wrapped_by_functorch = torch._C._functorch.is_functorch_wrapped_tensor
# The collector empties a storage's Python object if a garbage cycle holds it, as after torch.save.
COLLECTOR_CLEARS_STORAGES = INSTALLED < (2, 10)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, as far as autograd knows, or else itself."""
    return tensor if tensor._base is None else tensor._base


def norms_of(
    tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None
) -> Sequence[Tensor]:
    """One kernel launch serves many tensors."""
    return torch._foreach_norm(tuple(tensors), order, dtype)


def has_batched_norms(device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return has_kernel(torch.ops.aten._foreach_norm.Scalar, key)


# Operators

Overload = OpOverload
ITEM = torch.ops.aten._local_scalar_dense.default  # what `item()` and `float()` call
entry_point_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")  # saves a Python call


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, getattr(_Key, key)
    )


def is_composite(overload: Any) -> bool:
    """Whether it is written in terms of other ops, in C++ or in Python."""
    is_dispatched = torch._C._dispatch_has_kernel(overload.name())
    return is_dispatched and bool(
        overload.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)
    )


def decomposed(composite: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own kernel for it."""
    return composite._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def take_over_autograd(composite: Any, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Have this run in place of an op that has no autograd kernel. Returns what undoes that."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(composite, kernel, key)
    return library._destroy


# Dispatch

no_function_overrides = torch._C.DisableTorchFunction
no_dispatch_overrides = torch._C._DisableTorchDispatch
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
no_modes = _disable_current_modes
has_function_mode = torch._C._is_torch_function_mode_enabled
mode_count = torch._C._len_torch_dispatch_stack
push_mode = _push_mode

_excluded, _set_excluded = torch._C._ExcludeDispatchKeyGuard, torch._C._SetExcludeDispatchKeyGuard
_CONJUGATE, _NEGATIVE = _Key.Conjugate, _Key.Negative


def unobserved(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Call it so that no probe, mode, subclass or autograd sees its torch ops."""
    with no_function_overrides(), _excluded(ABOVE_THE_KERNEL):
        return function(*args)


excluded_keys = torch._C._dispatch_tls_local_exclude_set


def is_below_autograd() -> bool:
    """As inside a mode, and in inference mode too."""
    return excluded_keys().has(_Key.AutogradFunctionality)


@contextlib.contextmanager
def dispatching_as(excluded: Any) -> Iterator[None]:
    """Undo `unobserved` for a while, given the `excluded_keys()` from before it."""
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch._C._EnableTorchFunction():
        yield


@contextlib.contextmanager
def dispatching_as_before_the_op() -> Iterator[None]:
    """Inside a mode, bring back autograd, autocast and all else that the op has passed through."""
    with torch.overrides.enable_reentrant_dispatch():
        included = torch._C._dispatch_tls_local_include_set()
        if not mode_count():  # the mode is off its stack while it runs
            included = included.remove(_Key.Python).remove(_Key.PythonTLSSnapshot)
        with (
            torch._C._ForceDispatchKeyGuard(included, excluded_keys()),
            torch._C._EnableTorchFunction(),
        ):
            yield


@contextlib.contextmanager
def under_only(mode: TorchDispatchMode) -> Iterator[None]:
    """In the middle of `unobserved`, have this one mode see ops."""
    with (
        no_modes(),
        _set_excluded(_Key.Python, False),
        _set_excluded(_Key.PythonTLSSnapshot, False),
        mode,
    ):
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """A factory such as `torch.randn` switches it off around its op. So does inference mode."""
    keys = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor)
    with contextlib.ExitStack() as guards:
        for key in () if torch.is_inference_mode_enabled() else (*keys, _Key.ADInplaceOrView):
            guards.enter_context(_set_excluded(key, False))
        yield


def run_from_mode(overload: Any, args: Any, kwargs: Any) -> Any:
    """Inside a mode these keys are off, so a kernel that takes `x.conj()` would get plain x."""
    with _set_excluded(_CONJUGATE, False), _set_excluded(_NEGATIVE, False):
        return overload(*args, **kwargs)


def run_into_mode(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Skip the layers above a mode, so that it gets the op and the tensors as they are."""
    with below_autograd(), _set_excluded(_CONJUGATE, True), _set_excluded(_NEGATIVE, True):
        return overload(*args, **kwargs)


def pop_user_modes() -> list[Any]:
    """Take this thread's modes off its stack, down to torch's own. The innermost comes first."""
    modes = []
    while (count := mode_count()) and not _mode_at(count - 1).is_infra_mode():
        modes.append(_pop_mode())
    return modes


def _mode_at(index: int) -> Any:
    return torch._C._get_dispatch_stack_at(index)


class TransparentMode(TorchDispatchMode):
    """A dispatch mode under which torch.compile and higher-order ops work as they do without."""

    supports_higher_order_operators = True  # or torch.cond and flex_attention raise

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile silently stops compiling

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports dynamo and costs time on every op


# Autograd

running_node = torch._C._current_autograd_node
next_sequence_number = torch._C._autograd._get_sequence_nr


def gradients_of(scalar: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """As `torch.autograd.grad`, which the tracer would take for the program's backward pass."""
    engine: Any = torch.autograd.Variable._execution_engine
    seed = torch.ones_like(scalar)
    found: Sequence[Tensor | None] = engine.run_backward(
        (scalar,), (seed,), False, False, tuple(inputs), True, False
    )
    return found


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def sequence_number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


# Modules and optimizers

MODULE_CALL = torch.nn.Module._call_impl.__code__  # its `self` is the module that is running
STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__  # around every `step`


def is_initialised(module: object) -> bool:
    return "_modules" in vars(module)


def persistent_buffers(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that a state dict has. Asking for one would run its hooks."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), buffer


def step_pre_hook_count(optimizer: Optimizer) -> int:
    """Its own hooks, and the global ones."""
    return len(optimizer._optimizer_step_pre_hooks) + len(_global_optimizer_pre_hooks)


# Loaders


def fetchers() -> tuple[type, type]:
    """They make each batch, from a dataset with indices and from an iterable one."""
    fetch = torch.utils.data._utils.fetch
    return fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher


def worker_loop() -> CodeType:
    """It pickles what a fetcher returns."""
    return torch.utils.data._utils.worker._worker_loop.__code__


# TorchScript

# Each runs the program's function once, and makes a graph of every op that it sees.
JIT_TRACERS: Sequence[tuple[object, str]] = (
    (torch._C, "_create_function_from_trace"),
    (torch._C, "_create_function_from_trace_with_dict"),
    (torch._C, "_create_graph_by_tracing"),
    (torch._C.ScriptModule, "_create_method_from_trace"),
    (torch._C.ScriptModule, "_create_method_from_trace_with_dict"),
)

# Inductor


def written_inputs(compiled_graph: Any) -> Sequence[int]:
    positions: Sequence[int] = compiled_graph.mutated_input_idxs
    return positions


def is_backward_graph(compiled_graph: Any) -> bool:
    return bool(compiled_graph.fx_kwargs.get("is_backward"))


def graph_text(compiled_graph: Any) -> str:
    """The graph that Inductor generated code for, as Python. The cache keeps it too."""
    return getattr(compiled_graph, "inductor_post_grad_graph_str", "")


def is_cuda_graph(compiled_graph: Any) -> bool:
    return getattr(compiled_graph, "cudagraph_info", None) is not None
