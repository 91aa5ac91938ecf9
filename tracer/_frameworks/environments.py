"""Gymnasium: noticing the method that first returns a non-finite or outlying value."""

import functools
import inspect
import math
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nandbg._base.notices import swallowing
from nandbg._format.evidence import BirthDetails
from nandbg.tracer._compat.dynamo import hidden_from_compiler
from nandbg.tracer._harm.counters import CounterSource
from nandbg.tracer._journal.names import owners_on_the_stack
from nandbg.tracer._lineage.outside.environment import EnvironmentBirths, Returned
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.cache import Cache
from nandbg.tracer._torch.patches import Patches

# What each method returns, in order. The last four return it bare.
_RETURNS = {
    "step": ("observation", "reward"),
    "reset": ("observation",),
    **dict.fromkeys(("observation", "observations"), ("observation",)),
    **dict.fromkeys(("reward", "rewards"), ("reward",)),
}
_UNPICKLED = "<dynamic-code>"  # the file that cloudpickle gives code, from version 3.1.3 on
_MAX_DEPTH = 8  # of nested observations, which may hold themselves
# An outlier is this many times the largest that its method has returned, or 1, or is simply huge.
_OUTLYING, _HUGE = 100.0, 1e6
_FIRST_CALLS, _MAX_OUTLIERS = 10, 16  # of one method: those that set its range, and those stored


@dataclass(slots=True)
class _Call:
    """A call of an environment's method that has not returned yet."""

    env: object
    method: str
    inner: dict[str, Returned] = field(default_factory=dict)  # what calls inside this one returned
    outlier: float = 0  # the size of one that was noted inside this one


@dataclass(slots=True)
class _Range:
    """The largest size that one method has returned in one part, less its outliers."""

    largest: float = 0
    calls: int = 0
    outliers: int = 0


class _Running(threading.local):
    """The innermost such call on this thread."""

    call: _Call | None = None


class Environments:
    """Wraps the methods of every Gymnasium class, and checks what they return."""

    def __init__(
        self, switch: Switch, births: EnvironmentBirths, counters: CounterSource, patches: Patches
    ) -> None:
        self._switch, self._births, self._counters, self._patches = (
            switch,
            births,
            counters,
            patches,
        )
        self._running = _Running()
        self._clocks: dict[int, list[int]] = {}  # by an env's id(): its episode and time step
        self._ranges: Cache[tuple[object, str], _Range] = Cache()
        self._bases: tuple[Any, ...] = ()

    def install(self) -> None:
        self._patches.after_import("gymnasium", self._follow)

    def _follow(self, gymnasium: Any) -> None:
        self._bases = (gymnasium.Env, gymnasium.vector.VectorEnv)
        self._patches.on_undo(self._unwrap_all)
        for base in self._bases:
            self._on_subclassing(base)
        self.look_again()
        self._look_again_at_next_use()

    def _on_subclassing(self, base: Any) -> None:
        if "__init_subclass__" in vars(base):
            return

        def subclassed(kind: Any, /, **kwargs: Any) -> None:
            super(base, kind).__init_subclass__(**kwargs)
            self._wrap_methods(kind)
            self._look_again_at_next_use()

        base.__init_subclass__ = classmethod(subclassed)
        self._patches.on_undo(lambda: delattr(base, "__init_subclass__"))

    def _classes(self) -> Iterator[type]:
        waiting = list(self._bases)
        while waiting:
            subclasses: list[type] = type.__subclasses__(waiting.pop())
            waiting += subclasses
            yield from (mixed_in for kind in subclasses for mixed_in in kind.__mro__)

    def _wrap_methods(self, kind: type) -> None:
        for name in _RETURNS:
            if type(function := vars(kind).get(name)) is types.FunctionType:
                setattr(kind, name, _Method(function, functools.partial(self._call, name)))

    def _unwrap_all(self) -> None:
        self._stop_waiting()
        for kind in self._classes():
            for name in _RETURNS:
                if isinstance(method := vars(kind).get(name), _Method):
                    setattr(kind, name, method.function)

    def look_again(self) -> None:
        self._stop_waiting()
        for kind in self._classes():
            self._wrap_methods(kind)

    def _look_again_at_next_use(self) -> None:
        """cloudpickle, which Ray uses, makes a class first and gives it its methods afterwards.

        Nothing tells when it is done, so the next read of any environment's attribute has to.
        """
        for base in self._bases:
            base.__getattribute__ = _FirstRead(base, lambda: self._switch.guarded(self.look_again))

    def _stop_waiting(self) -> None:
        for base in self._bases:
            with swallowing("ending the wait for an environment", AttributeError):
                if "__getattribute__" in vars(base):  # another thread may still be first
                    del base.__getattribute__

    def _call(self, name: str, function: Any, env: object, /, *args: Any, **kwargs: Any) -> Any:
        if not self._switch.is_on:
            return function(env, *args, **kwargs)
        outer = self._running.call
        if outer is None or outer.env is not env:  # else it is super()'s, or part of a step
            self._tick(name, env)
        call = self._running.call = _Call(env, name)
        try:
            result = function(env, *args, **kwargs)
        finally:
            self._running.call = outer
        values = result if name in ("step", "reset") else (result,)
        for part, value in zip(
            _RETURNS[name], values if type(values) is tuple else (), strict=False
        ):
            size, key = _size_of(value), (function, part)
            known = self._ranges.get(key) or self._ranges.put(key, _Range())
            known.calls += 1
            if size <= known.largest:
                continue
            if not math.isfinite(size):
                self._switch.guarded(self._returned, function, args, call, outer, part, value)
            elif size > max(known.largest, 1) * _OUTLYING and (
                known.calls > _FIRST_CALLS or size > _HUGE
            ):
                self._switch.guarded(self._outlying, function, call, outer, part, value)
            else:
                known.largest = size
        return result

    def _outlying(
        self, function: Any, call: _Call, outer: _Call | None, part: str, value: object
    ) -> None:
        known, size = self._ranges[function, part], _size_of(value)
        known.outliers += 1
        if size > _OUTLYING * max(call.outlier, outer.outlier if outer else 0):  # else passed on
            details, array = self._described(call, part, value)
            extreme = np.ravel(array)[np.argmax(np.abs(array))]
            details |= {"usual": known.largest, "results": [float(extreme)]}
            if known.outliers <= _MAX_OUTLIERS:
                self._births.outlier(_code_of(function), details)
        if known.outliers > _MAX_OUTLIERS:
            known.largest = size
        if outer:
            outer.outlier = max(outer.outlier, size)

    def _described(self, call: _Call, part: str, value: object) -> tuple[BirthDetails, Any]:
        """With the number or array in it that is the worst."""
        episode, time_step = self._clocks.get(id(call.env), (0, 0))
        details: BirthDetails = {"part": part, "episode": max(episode, 0)}
        details |= {"time_step": time_step, "counters": self._counters.now()}
        keys: list[object] = []
        while isinstance(value, dict | list | tuple) and len(keys) < _MAX_DEPTH:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            key, value = max(items, key=lambda item: _size_of(item[1], len(keys) + 1))
            keys.append(key)
        if any(isinstance(key, str) for key in keys):
            details["key"] = ".".join(map(str, keys))[:200]
        if (index := _index_among_envs(call.env)) is not None:
            details["environment"] = index
        return details, value

    def _tick(self, name: str, env: object) -> None:
        if (clock := self._clocks.get(id(env))) is None:
            clock = self._clocks[id(env)] = [-1, 0]
            with swallowing("following an environment's lifetime", TypeError):
                weakref.finalize(env, self._clocks.pop, id(env), None).atexit = False
        if name == "reset":
            clock[:] = clock[0] + 1, 0
        elif name == "step":
            clock[:] = max(clock[0], 0), clock[1] + 1

    def _returned(
        self,
        function: Any,
        args: tuple[Any, ...],
        call: _Call,
        outer: _Call | None,
        part: str,
        value: object,
    ) -> None:
        was_given_one = bool(args) and not math.isfinite(_size_of(args[0]))
        is_passed_on = was_given_one and call.method not in ("step", "reset")
        known = outer.inner if outer and is_passed_on else call.inner
        returned = known.get(part) or next(iter(known.values()), None)
        if returned is None:
            details, value = self._described(call, part, value)
            returned = self._births.returned(_code_of(function), value, details, was_given_one)
            call.inner[part] = returned
        if outer is None:
            self._births.given_to_the_program(returned)
        else:
            outer.inner.setdefault(part, returned)


class _Method:
    """Stands in a class for a function, and pickles as that function: checkpoints hold classes."""

    def __init__(self, function: Any, around: Callable[..., Any]) -> None:
        self.function = function
        self.__isabstractmethod__ = getattr(function, "__isabstractmethod__", False)

        @functools.wraps(function)
        @hidden_from_compiler
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(function, *args, **kwargs) if args else function(**kwargs)

        hook, self._wrapper = _Hook(around), wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._wrapper.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.function,), 0)


class _FirstRead:
    """Stands in for `__getattribute__`. It is no function, which Ray would copy and pickle."""

    def __init__(self, base: Any, before: Callable[[], object]) -> None:
        self._base, self._before = base, before

    @hidden_from_compiler
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            self._before()
        reader: Any = owner if instance is None else instance
        return super(self._base, reader).__getattribute__


class _Hook:
    """What a wrapper calls. It pickles as a plain call, since Ray copies an actor's methods."""

    def __init__(self, around: Callable[..., Any]) -> None:
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((operator.call,), 0)


def _code_of(method: Any) -> types.CodeType:
    """Under any decorators, such as the one that Ray puts on an actor's methods."""
    inner = inspect.unwrap(method)
    function = inner if isinstance(inner, types.FunctionType) else method
    code: types.CodeType = function.__code__
    if code.co_filename == _UNPICKLED:
        return code.replace(co_filename=function.__globals__.get("__file__", _UNPICKLED))
    return code


def _size_of(value: Any, depth: int = 0) -> float:
    """Of the largest number in it, with Inf for NaN too. Tensors have a lineage already."""
    size = 0.0
    if isinstance(value, float | np.floating):
        size = abs(float(value))
    elif type(value) is np.ndarray:
        size = float(np.abs(value).max()) if value.dtype.kind == "f" and value.size else 0
    elif isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        size = max((_size_of(item, depth + 1) for item in items), default=0)
    return math.inf if math.isnan(size) else size


def _index_among_envs(returning: object) -> int | None:
    """Vector environments keep theirs in `envs`, and are further up the stack than those are."""
    owners = owners_on_the_stack()
    running = {id(returning), *(id(owner) for owner, _ in owners)}
    for _, attributes in owners:
        envs = attributes.get("envs")
        for index, env in enumerate(envs if type(envs) is list and len(envs) > 1 else ()):
            if id(env) in running:
                return index
    return None
