"""A running statistic or an optimizer's state that one finite value has ruined."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from nandbg._base.text import number
from nandbg._format.records import Kind
from nandbg.tracer._harm.optimizers import parameters_of
from nandbg.tracer._harm.readings import Gauge
from nandbg.tracer._harm.troubles.trouble import Trouble, records_since
from nandbg.tracer._journal.names import Names, attributes_of, owners_on_the_stack
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.cache import Cache
from nandbg.tracer._torch.tensors import dense_part

_JUMP, _STILL = 1e4, 100.0  # times what a statistic was: to be noticed, and to count as ruined
_BUFFER_STEPS = 200  # for which it may stay so. BatchNorm forgets a factor of 1e9 in as many
_MAX_BUFFER = 2**16  # elements: a larger one is a cache or a table
_NEW_GRADIENT = 100.0  # times any before
_SMOTHERED = 30.0  # times smaller than they were: the steps of an adaptive optimizer
_MOMENT_STEPS, _LEAST_STEPS = 48, 5
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")  # what torch's optimizers call them


class Moments:
    """One optimizer's second moments, after a gradient far above any other."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self.largest = 0.0  # of the gradient norms so far
        self._open: tuple[Trouble, int, float] | None = None  # with a count of steps, and the norm

    def rose(self, norm: float, trouble: Trouble, steps: int) -> None:
        """For a norm above `largest`. The first steps only set the scale."""
        if steps > _LEAST_STEPS and 0 < _NEW_GRADIENT * self.largest < norm < math.inf:
            self._open = self._open or (trouble, steps, norm)
        self.largest = norm

    def look(
        self, optimizer: Optimizer, steps: int, gradient: float, is_last: bool
    ) -> Iterator[Trouble]:
        """`gradient` is the size of the latest ones, which it would have had with no outlier."""
        if not self._open or steps - self._open[1] < (_LEAST_STEPS if is_last else _MOMENT_STEPS):
            return
        (trouble, _, norm), self._open = self._open, None
        found = [
            (self._root_of(value), key, parameter)
            for parameter in parameters_of(optimizer)
            for key in _SECOND_MOMENTS
            if isinstance(value := optimizer.state.get(parameter, {}).get(key), Tensor)
        ]
        if found and (worst := max(found, key=lambda one: one[0]))[0] > _SMOTHERED * gradient > 0:
            trouble.details["parameter"] = self._names.of_parameter(worst[2])
            trouble.message = (
                f"one gradient of {number(norm, 2)} has swollen {type(optimizer).__name__}'s "
                f"{worst[1]}, and its steps are now about {number(worst[0] / gradient, 1)} times "
                "too small"
            )
            yield trouble

    def _root_of(self, squares: Tensor) -> float:
        dense = dense_part(squares)
        return 0 if dense is None else math.sqrt(max(float(dense.float().sum()), 0))


@dataclass(slots=True)
class _Buffer:
    """What one buffer held at the last look."""

    size: float
    largest: float
    has_moved: bool = False  # so it is a statistic, and no mask or table
    trouble: Trouble | None = None


class Buffers:
    """The models' running statistics on the CPU. Reading those on a device would wait for it."""

    def __init__(self, sites: Sites, names: Names, writer: RecordWriter, gauge: Gauge) -> None:
        self._sites, self._names, self._writer, self._gauge = sites, names, writer, gauge
        self._known: Cache[str, _Buffer] = Cache()
        self._position = 0
        self._is_told = False  # one value ruins those of every later layer too

    def look(self, step: int, site: Site, is_last: bool) -> Iterator[Trouble]:
        for name, dense in () if self._is_told else self._buffers():
            stats = self._gauge.scanner.scan(dense)
            if stats.flags or not math.isfinite(size := max(stats.max, -stats.min)):
                continue
            known = self._known.get(name) or self._known.put(name, _Buffer(size, size))
            if known.trouble is None and known.has_moved and size > _JUMP * max(known.largest, 1):
                known.trouble = self._onset(
                    dense, known.largest, Trouble("state-poisoned", step, site)
                )
            if known.trouble and size < _STILL * known.largest:
                known.trouble = None
            if known.trouble is None:
                known.largest = max(known.largest, size)
            else:
                before, now = number(known.largest, 2), number(size, 2)
                known.trouble.message = f"{name} leapt from {before}, and is {now} at step {step}"
            known.size, known.has_moved = size, known.has_moved or size != known.size
        self._position = self._writer.position()
        # By the last look, a model that a function held is gone.
        ruined = [
            (one.size, one.trouble)
            for one in self._known.values()
            if one.trouble and (is_last or step - one.trouble.step >= _BUFFER_STEPS)
        ]
        if ruined and not self._is_told:
            self._is_told = True
            yield max(ruined, key=lambda one: one[0])[1]

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._names.buffers():
            dense = dense_part(buffer) if buffer.is_floating_point() else None
            if dense is not None and dense.numel() <= _MAX_BUFFER:
                yield from () if self._gauge.scanner.is_deferred(dense) else [(name, dense)]

    def _onset(self, dense: Tensor, before: float, trouble: Trouble) -> Trouble:
        """The first record since the last look in which the site that writes it gave so much."""
        first, records = records_since(self._writer, self._position)
        if not 0 <= (at := self._gauge.storages.writer(dense) - first) < len(records):
            return trouble
        is_alike = (records["site"] == records["site"][at]) & (records["kind"] == Kind.VALUE)
        is_alike &= records["output"] == records["output"][at]
        is_large = np.fmax(records["max"], -records["min"]) > _STILL * max(before, 1)
        at = next(iter(np.flatnonzero(is_alike & is_large).tolist()), at)
        trouble.step, trouble.site = (
            int(records["step"][at]),
            self._sites.by_id(int(records["site"][at])),
        )
        trouble.details |= {"record": first + at, "position": first + at}
        return trouble


class Normalisers:
    """The running variances of environments' wrappers, which count every value for good."""

    def __init__(self) -> None:
        self._open: list[tuple[Trouble, str, object, float]] = []

    def outlier(self, trouble: Trouble) -> None:
        """Call it while the wrappers that the value will pass through are on the stack."""
        for owner, attributes in owners_on_the_stack():
            for name, held in attributes.items() if {"env", "venv"} & attributes.keys() else ():
                for one in held.values() if type(held) is dict else [held]:
                    if (size := _variance_of(one)) is not None and len(self._open) < 64:
                        self._open.append((trouble, f"{type(owner).__name__}.{name}", one, size))

    def look(self) -> Iterator[Trouble]:
        waiting, self._open = self._open, []
        for trouble, name, statistic, before in waiting:
            if not (now := _variance_of(statistic) or 0) < _JUMP * max(before, 1):
                trouble.message = (
                    f"the variance in {name} leapt from {number(before, 2)} to {number(now, 2)}, "
                    "so what it scales is about 0 from then on"
                )
                yield trouble
                return


def _variance_of(statistic: object) -> float | None:
    """Gymnasium, Stable-Baselines3 and their like all keep `mean` and `var`."""
    attributes = attributes_of(statistic)
    variance = attributes.get("var") if "mean" in attributes else None
    is_numeric = isinstance(variance, np.ndarray | np.floating) and variance.dtype.kind == "f"
    return (
        float(np.max(variance)) if is_numeric and variance is not None and variance.size else None
    )
