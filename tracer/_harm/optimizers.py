"""Each optimizer's name, its own count of steps, and its settings as they change."""

import itertools
import math
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from nandbg._format.events import HyperparametersEvent, OptimizerEvent
from nandbg._format.evidence import Hyperparameters
from nandbg.tracer._inquiry.settings import Settings
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._journal.names import Names, named_in_sight
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._torch.cache import Cache

_KEYS = ("lr", "momentum", "betas", "eps", "weight_decay")
_NOTABLE = 0.05  # of a setting's distance from where it stops making sense
# Changes of one optimizer. Then only those across that edge are stored, and as many again.
_MAX_CHANGES = 5000
_NEAR_ONE = ("momentum", "beta2")


@dataclass(slots=True, eq=False)
class Known:
    """An optimizer, and those that a program makes anew for the same parameters."""

    id: int
    name: str
    generation: int = 0  # another for each new set of parameters, as in the next fold
    steps: int = 0
    rate_raised_at: float = -math.inf  # a step
    changes: int = 0
    given: list[Any] = field(default_factory=list)  # the settings, as the program's own objects
    stored: dict[int, dict[str, float]] = field(default_factory=dict)  # by group


class Optimizers:
    """Knows each optimizer that has stepped."""

    def __init__(self, journal: Journal, names: Names, clock: Clock, settings: Settings) -> None:
        self._journal, self._names, self._clock, self._settings = journal, names, clock, settings
        self._numbers = itertools.count(1)
        self._generations: Cache[tuple[object, ...], int] = Cache()  # by the parameters' ids
        self._live: Cache[int, tuple[weakref.ref[Optimizer], Known]] = Cache()  # by id()
        self._alike: Cache[tuple[object, ...], Known] = Cache()

    def of(self, optimizer: Optimizer) -> Known:
        live = self._live.get(id(optimizer))
        if live is not None and live[0]() is optimizer:
            return live[1]
        parameters = parameters_of(optimizer)
        are_new = self._settings.before_training(parameters)
        key = (type(optimizer), *map(self._names.of_parameter, parameters))
        known = self._alike.get(key) or self._alike.put(key, self._define(optimizer, parameters))
        if are_new or key[1:] not in self._generations:
            self._generations.put(key[1:], next(self._numbers))
        known.generation = self._generations[key[1:]]
        return self._live.put(id(optimizer), (weakref.ref(optimizer), known))[1]

    def _define(self, optimizer: Optimizer, parameters: list[Tensor]) -> Known:
        """It goes by its variable if that says which it is, and else by what it trains."""
        kind, ids = type(optimizer).__name__, set(map(id, parameters))
        paths = [name.split(".")[:-1] for name, one in self._names.tensors() if id(one) in ids]
        variables = [name for name, one in named_in_sight(type(optimizer)) if one is optimizer]
        name = next(iter(variables), None) or _shared_start(paths) or kind
        taken = {one.name for one in self._alike.values()}
        names = (name if n == 1 else f"{name}#{n}" for n in itertools.count(1))
        known = Known(next(self._numbers), next(one for one in names if one not in taken))
        self._journal.emit(Priority.DEFINITION, OptimizerEvent(known.id, kind, known.name))
        return known

    def note_settings(
        self, optimizer: Optimizer, known: Known, site_of: Callable[[Optimizer], Site]
    ) -> None:
        """A setting that has not been assigned to is the same object, which is quick to tell."""
        given: list[Any] = []
        for group in optimizer.param_groups:
            given += map(group.get, _KEYS)
        if len(given) == len(known.given) and all(map(operator.is_, given, known.given)):
            return
        known.given = given
        for number, group in enumerate(optimizer.param_groups):
            now, before = _settings_in(group), known.stored.get(number)
            if before is not None and not _has_moved(before, now, known.changes):
                continue
            if before is not None and now.get("lr", 0) > 2 * before.get("lr", 0):
                known.rate_raised_at = self._clock.step
            known.stored[number], known.changes = now, known.changes + 1
            ids = [] if before is not None else list(map(self._names.of_parameter, group["params"]))
            step, site = self._clock.step, site_of(optimizer)
            values = cast(Hyperparameters, now)
            event = HyperparametersEvent(known.id, number, step, site.id, ids, values)
            self._journal.emit(Priority.DEFINITION, event)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    if len(groups) == 1 and type(only := groups[0]["params"]) is list:
        return only
    return [parameter for group in groups for parameter in group["params"]]


def _shared_start(paths: list[list[str]]) -> str:
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)


def _settings_in(group: dict[str, Any]) -> dict[str, float]:
    """One that is a tensor on a device is left out, since reading it would wait."""
    given = {key: group.get(key) for key in _KEYS}
    if isinstance(betas := given.pop("betas"), tuple | list):
        given |= dict(zip(_NEAR_ONE, betas, strict=False))
    return {
        key: float(value)
        for key, value in given.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and _is_at_hand(value))
    }


def _is_at_hand(value: Tensor) -> bool:
    return value.is_cpu and value.numel() == 1


def _has_moved(before: dict[str, float], now: dict[str, float], changes: int) -> bool:
    for key, value in now.items():
        edge = 1 if key in _NEAR_ONE else 0
        old, new = before.get(key, value) - edge, value - edge
        has_crossed = (old > 0, old < 0) != (new > 0, new < 0)
        if has_crossed and changes < 2 * _MAX_CHANGES:
            return True
        if abs(new - old) > _NOTABLE * abs(old) and changes < _MAX_CHANGES:
            return True
    return False
