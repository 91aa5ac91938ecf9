"""Finding the calls of an autograd.Function on the stack.

In recent releases its `apply` is in C++ and leaves no frame. The frame of its `forward` then has
to tell, and a stand-in is put where that of `apply` was.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from torch.autograd import function

from nandbg.tracer._compat.landmarks import CUSTOM_APPLY

_APPLY: CodeType | None = getattr(function.Function.apply, "__code__", None)
_STAND_IN = compile("", function.__file__, "exec").replace(
    co_name="apply", co_qualname=CUSTOM_APPLY
)
_CALLED_BY_APPLY = ("forward", "setup_context")
# Each has the Function's gradients as `args`.
_BACKWARDS = [
    method.__code__
    for name, method in vars(function.BackwardCFunction).items()
    if name in ("apply", "apply_boxed")
]


def with_applies(places: Sequence[tuple[CodeType, int]]) -> Sequence[tuple[CodeType, int]]:
    """The stack, innermost first, with a frame for each `apply`."""
    if _APPLY is not None:
        return places
    whole = list(places)
    for at, (code, _) in reversed(list(enumerate(places))):
        if depth := _depth_below_apply(code):
            whole.insert(at + depth, (_STAND_IN, 0))
    return whole


def is_call(code: CodeType) -> bool:
    """Whether `arguments_of` can read a Function's inputs, or its gradients, from such a frame."""
    return code in _BACKWARDS or (code is _APPLY if _APPLY else _depth_below_apply(code) > 0)


def arguments_of(code: CodeType, variables: Mapping[str, Any]) -> list[Any]:
    declared = inspect.getargs(code)
    rest = variables.get(declared.varargs or "")
    return [*map(variables.get, declared.args), *(rest if type(rest) is tuple else ())]


def _depth_below_apply(code: CodeType) -> int:
    """1, and 1 for each decorator, if it is a Function's forward. Else 0."""
    return _depth_of_method(code, code.co_filename) if code.co_name in _CALLED_BY_APPLY else 0


@functools.lru_cache(maxsize=4096)
def _depth_of_method(code: CodeType, _file: str) -> int:
    """Code from two files can be equal, so the file is part of the cache's key."""
    for kind in _subclasses(function.Function):
        method, depth = getattr(kind, code.co_name), 1
        while hasattr(method, "__wrapped__"):
            method, depth = method.__wrapped__, depth + 1
        if getattr(method, "__code__", None) is code:
            return depth
    return 0


def _subclasses(kind: type[object]) -> Iterator[type[object]]:
    for one in kind.__subclasses__():
        yield one
        yield from _subclasses(one)
