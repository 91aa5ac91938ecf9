"""Names for modules and parameters, as the user's own variables and `named_modules()` give them.

Nothing is hooked: an object that is not yet known is looked for among the variables on the stack.
"""

import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from nandbg._format.events import ParameterEvent
from nandbg._format.evidence import COMPILED_MODULE
from nandbg.tracer._compat import functions
from nandbg.tracer._compat.private import is_initialised
from nandbg.tracer._journal.frames import Owner, owner_of
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._torch.cache import Cache
from nandbg.tracer._torch.freed import when_freed
from nandbg.tracer._torch.notes import note_on, set_note
from nandbg.tracer._torch.tensors import dense_part, dtype_name

T = TypeVar("T")


class ModuleName(NamedTuple):
    """A module's place: the variable that holds its model, and its path in that model."""

    model: str | None
    path: str | None


NO_MODULE = ModuleName(None, None)


class Names:
    """Finds and remembers what the program calls each module and parameter."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._modules: dict[int, tuple[ModuleName, weakref.ref[nn.Module]]] = {}
        self._anonymous: Cache[tuple[object, ...], ModuleName] = Cache()
        self._models: dict[tuple[str, int], weakref.ref[nn.Module]] = {}
        # By a parameter's id(), the model to try first. A program may have thousands.
        self._homes: Cache[int, tuple[str, int]] = Cache()
        self._parameter_ids: Cache[tuple[object, ...], int] = Cache()
        self._next_parameter = itertools.count(1)
        self._owner = object()  # tells these tags from those of an earlier install()

    def of_module(self, module: nn.Module) -> ModuleName:
        if known := self._modules.get(id(module)):
            return known[0]
        # A module that is made anew for each call, as in nn.MSELoss()(x, y), is searched once.
        caller = _user_call()
        if anonymous := self._anonymous.get((type(module), caller)):
            return anonymous
        models = [
            (name, model)
            for name, model in _variables()
            if _is_module(model) and any(part is module for part in model.modules())
        ]
        name, model = max(models, key=_size, default=(type(module).__name__, module))
        if not models and next(module.children(), None) is None:
            self._anonymous.put((type(module), caller), ModuleName(name, name))
        self._learn(name, model)
        return self._modules[id(module)][0]

    def _learn(self, name: str, model: nn.Module) -> None:
        entry = (name, id(model))
        self._models[entry] = when_freed(model, self._models.pop, entry, None)
        for key in map(id, model.parameters()):
            if self._homes.get(key) not in self._models:
                self._homes.put(key, entry)
        for path, module in model.named_modules():
            if (key := id(module)) not in self._modules:
                alive = when_freed(module, self._modules.pop, key, None)
                self._modules[key] = (ModuleName(name, path or name), alive)

    def of_leaf(self, tensor: Tensor) -> int:
        """The parameter id of a leaf of the autograd graph; 0 for a mere input."""
        is_parameter = isinstance(tensor, nn.Parameter)
        return self.of_parameter(tensor) if is_parameter else self._tags(tensor).get(id(tensor), 0)

    def of_parameter(self, tensor: Tensor) -> int:
        if known := self._tags(tensor).get(id(tensor)):
            return known
        for model_name, model in itertools.chain(self._home_of(tensor), self._candidate_models()):
            named = list(model.named_parameters())
            if any(parameter is tensor for _, parameter in named):
                ids = {id(p): self._tag(p, model_name, name) for name, p in named}
                return ids[id(tensor)]
        names = (name for name, value in _variables() if value is tensor)
        return self._tag(tensor, None, next(names, None))

    def models(self, search: bool = False) -> list[nn.Module]:
        """Those that are known. `search` adds those that the stack can name, which is slow."""
        return [model for _, model in (self._candidate_models if search else self._known_models)()]

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Those of the models that are known."""
        for model_name, model in self._known_models():
            for name, buffer in model.named_buffers():
                yield f"{model_name}.{name}".replace(f".{COMPILED_MODULE}", ""), buffer

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter and buffer in sight, once."""
        seen = set()
        named = [
            (f"{model_name}.{name}", tensor)
            for model_name, model in self._candidate_models()
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ]
        named += [
            (name, value)
            for name, value in _variables()
            if type(value) in (Tensor, nn.Parameter) and value.requires_grad and value.is_leaf
        ]
        for name, tensor in named:
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield name.replace(f".{COMPILED_MODULE}", ""), tensor

    def _home_of(self, tensor: Tensor) -> Iterator[tuple[str, nn.Module]]:
        entry = self._homes.get(id(tensor))
        known = self._models.get(entry) if entry else None
        if entry and known and (model := known()) is not None:
            yield entry[0], model

    def _known_models(self) -> Iterator[tuple[str, nn.Module]]:
        for (name, _), known in self._models.copy().items():
            if (model := known()) is not None:
                yield name, model

    def _candidate_models(self) -> Iterator[tuple[str, nn.Module]]:
        yield from self._known_models()
        visible = [(name, value) for name, value in _variables() if _is_module(value)]
        yield from sorted(visible, key=_size, reverse=True)

    def _tag(self, tensor: Tensor, model: str | None, name: str | None) -> int:
        key = (model, name or id(tensor), tensor.shape, tensor.dtype)
        if (parameter := self._parameter_ids.get(key)) is None:
            parameter = self._parameter_ids.put(key, next(self._next_parameter))
            event = ParameterEvent(
                id=parameter,
                model=model,
                name=name or f"parameter{parameter}",
                shape=list(tensor.shape),
                dtype=dtype_name(tensor.dtype),
                elements=tensor.numel(),
            )
            self._journal.emit(Priority.DEFINITION, event)
        return self._tags(tensor).setdefault(id(tensor), parameter)

    def _tags(self, tensor: Tensor) -> dict[int, int]:
        # Kept on the storage. A weak reference to the tensor would break swap_tensors, and an
        # attribute on it would be saved in the user's checkpoints.
        dense = dense_part(tensor)
        if dense is None:
            return {}
        owner, tags = note_on(dense, "_nandbg_parameters") or (None, {})
        if owner is not self._owner:
            set_note(dense, "_nandbg_parameters", (self._owner, tags := {}))
        return tags


def in_sight(kind: type[T]) -> list[T]:
    """Those that variables on the stack hold."""
    return [value for _, value in _variables() if issubclass(type(value), kind)]


def named_in_sight(*kinds: type) -> list[tuple[str, Any]]:
    """Those of exactly these types, with their variables' names."""
    return [(name, value) for name, value in _variables() if type(value) in kinds]


def held_by_the_program(*kinds: type) -> Iterator[tuple[str, Any]]:
    """The same, and then those in its objects and in its generators, which takes far longer."""
    variables = _variables()
    yield from ((name, value) for name, value in variables if type(value) in kinds)
    for name, value in variables:
        is_plain = not issubclass(type(value), type | ModuleType)
        parts = value if type(value) is dict else attributes_of(value) if is_plain else {}
        yield from ((f"{name}.{key}", one) for key, one in parts.items() if type(one) in kinds)
    for value in gc.get_objects():
        frame = value.gi_frame if type(value) is GeneratorType else None
        if frame and owner_of(frame.f_code.co_filename) is Owner.USER:
            yield from ((name, one) for name, one in locals_of(frame).items() if type(one) in kinds)


def owners_on_the_stack() -> list[tuple[object, dict[str, Any]]]:
    """The objects whose methods are running, innermost first, each with its attributes."""
    frames = [frame for frame in _stack() if frame.f_code.co_varnames[:1] == ("self",)]
    owners = [locals_of(frame).get("self") for frame in frames]
    return [(owner, attributes_of(owner)) for owner in owners]


def given_to_the_function() -> list[Tensor]:
    """The tensors that the innermost autograd.Function was called with, forward or backward."""
    for frame in _stack():
        if functions.is_call(frame.f_code):
            given = functions.arguments_of(frame.f_code, locals_of(frame))
            return [one for one in given if isinstance(one, Tensor)]
    return []


def _is_module(value: object) -> bool:
    # isinstance would wake lazy proxies, and a module may still be in its __init__.
    return issubclass(type(value), nn.Module) and is_initialised(value)


def _size(named: tuple[str, nn.Module]) -> int:
    return sum(1 for _ in named[1].modules())


def _stack() -> Iterator[FrameType]:
    """Without our own frames: one that held itself would keep its callers' tensors alive."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is not Owner.NANDBG:
            yield frame
        frame = frame.f_back


def _user_call() -> tuple[object, int] | None:
    for frame in _stack():
        if owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY):
            return frame.f_code, frame.f_lasti
    return None


def _variables() -> list[tuple[str, Any]]:
    """What the stack can name, best names first: the user's, then outer frames'."""
    named: list[tuple[str, Any]] = []
    unnamed: list[tuple[str, Any]] = []
    for frame in reversed(list(_stack())):
        owner, code = owner_of(frame.f_code.co_filename), frame.f_code
        is_method = code.co_varnames[:1] == ("self",)
        if not (is_method or owner is Owner.USER):
            continue
        variables = locals_of(frame)
        this = variables.pop("self", None)
        if owner is Owner.USER:
            named += [*frame.f_globals.items(), *variables.items()]
        if _is_module(this):
            unnamed.append((type(this).__name__, this))
        elif this is not None and owner is not Owner.TORCH:
            named += attributes_of(this).items()
    return [(name, value) for name, value in named if isinstance(name, str)] + unnamed


def attributes_of(value: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")  # wakes no proxy
    except AttributeError:  # it has slots
        return {}
    return attributes


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 this goes through a snapshot that the frame keeps, and shares."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # A debugger's edits are in the snapshot until it goes on, and reading it would undo them.
    if isinstance(frame.f_trace, MethodType | FunctionType):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # It would keep the user's tensors alive, so empty it. But the program may hold it too, through
    # locals(), and Python writes it back into the frame when a tracer or a profiler returns.
    if sys.getrefcount(snapshot) <= 3 and not (frame.f_trace or sys.getprofile()):
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            snapshot.pop(name, None)
    return variables
