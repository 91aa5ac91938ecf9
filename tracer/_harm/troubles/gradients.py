"""One optimizer's gradients that have died, and its updates that change nothing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from nandbg._base.op_facts import family_of, names
from nandbg._base.text import number, plural
from nandbg._format.records import Kind
from nandbg.tracer._harm.troubles.trouble import Trouble, records_since
from nandbg.tracer._journal.names import Names
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._probes.writer import RecordWriter

_LASTING, _LASTING_AT_THE_END = 96, 40  # steps. PPO clips every sample of an epoch, but no longer
_DEAD_SHARE = 1 / 4  # of the parameters: fewer may be a small branch that the model does without
# Of their early sizes. Below these a run has converged, and rightly stands still.
_CONVERGED_LOSS, _CONVERGED_GRADIENT = 1e-3, 1e-2
_SQUASHING = names("tanh_backward sigmoid_backward softmax_backward_data log_softmax_backward_data")
_GATING = names("threshold_backward hardtanh_backward")


class Look(NamedTuple):
    """One step of one optimizer, in full."""

    site: Site
    optimizer: Optimizer
    parameters: Sequence[Tensor]
    gradients: Sequence[float | None]  # norms
    weights: Sequence[float]
    loss: float | None
    is_reached: bool  # the step's last backward pass gave one of the parameters a gradient


class When(NamedTuple):
    """Where a look falls."""

    step: int
    steps: int  # of this optimizer
    position: int  # of the step's first record


class _Spell:
    """A condition that has held at each look since some step."""

    def __init__(self) -> None:
        self.trouble: Trouble | None = None
        self._since = self._steps = 0
        self._is_told = False

    def end(self) -> None:
        self.trouble, self._is_told = None, False

    def go_on(self, trouble: Trouble, steps: int) -> Iterator[Trouble]:
        """The message is the latest, and the step the first."""
        if self.trouble is None:
            self._since = steps
        else:
            trouble.step, trouble.details = self.trouble.step, self.trouble.details
        self.trouble, self._steps = trouble, steps - self._since
        yield from self.lasting(_LASTING)

    def lasting(self, steps: int) -> Iterator[Trouble]:
        if self.trouble and self._steps >= steps and not self._is_told:
            self._is_told = True
            self.trouble.message += f" for {plural(self._steps, 'update')}"
            yield self.trouble


class GradientCourse:
    """Looks at one optimizer every few steps."""

    def __init__(self, sites: Sites, names: Names, writer: RecordWriter) -> None:
        self._sites, self._names, self._writer = sites, names, writer
        self._dead, self._still = _Spell(), _Spell()
        self._gradients: Sequence[float | None] = ()
        self._weights: Sequence[float] = ()
        self._early = 0.0  # the largest gradient at the first look that had one
        self._step = 0
        self.all_zero_since: int | None = None  # a step, which is known to the step

    def look(self, look: Look, when: When, start: float) -> Iterator[Trouble]:
        """`start` is the size that the loss had at first."""
        present = [norm for norm in look.gradients if norm is not None]
        self._early = self._early or max(present, default=0)
        has_converged = look.loss is not None and abs(look.loss) <= _CONVERGED_LOSS * start
        dead = None if has_converged else self._dead_gradients(look, when, present)
        still = None if has_converged else self._still_weights(look, present)
        for spell, found in ((self._dead, dead), (self._still, still)):
            if found:
                found.details["position"] = when.position
                yield from spell.go_on(found, when.steps)
            else:
                spell.end()
        self._gradients, self._weights, self._step = look.gradients, look.weights, when.step

    def at_end(self) -> Iterator[Trouble]:
        yield from self._dead.lasting(_LASTING_AT_THE_END)
        yield from self._still.lasting(_LASTING_AT_THE_END)

    def _dead_gradients(self, look: Look, when: When, present: list[float]) -> Trouble | None:
        pairs = zip(look.parameters, look.gradients, strict=True)
        dead = [parameter for parameter, norm in pairs if norm == 0]
        if not dead or len(dead) < _DEAD_SHARE * len(present):
            return None
        is_all = len(dead) == len(present) and look.loss is not None
        if (site := self._saturated(when.position)) is None and not is_all:
            return None  # an expert with no tokens, or a weight whose input is 0, only idles
        which = "every gradient has" if is_all else f"{len(dead)} of {len(present)} gradients have"
        since = self.all_zero_since if is_all and self.all_zero_since is not None else when.step
        trouble = Trouble("dead-gradients", since, site or look.site, f"{which} been exactly 0")
        if site:
            trouble.message = (
                f"{site.forward_op} at {site.where} is saturated, and {trouble.message}"
            )
        trouble.details["parameter"] = self._names.of_parameter(dead[0])
        return trouble

    def _saturated(self, position: int) -> Site | None:
        """The first op in backward that made zeros of a gradient by its own forward values."""
        first, records = records_since(self._writer, position)
        norms = np.append(records["norm"], np.nan)
        for at in np.flatnonzero((records["kind"] == Kind.VALUE) & (records["norm"] == 0)).tolist():
            site = self._sites.by_id(int(records["site"][at]))
            inputs = records["inputs"][at, :2].astype(np.int64) - first
            gradient, other = norms[np.where((inputs >= 0) & (inputs < at), inputs, -1)]
            op = family_of(site.op)
            # The two terms of a softmax that is written out cancel.
            cancels = op == "add" and other > 0 and site.forward_op in ("logsumexp", "exp")
            is_lost = op in _SQUASHING or (op in _GATING and other == 0) or cancels
            if site.phase == "backward" and gradient > 0 and is_lost:
                return site
        return None

    def _still_weights(self, look: Look, present: list[float]) -> Trouble | None:
        kind = type(look.optimizer).__name__
        trouble = Trouble("updates-stalled", self._step, look.site)
        # A program may set the gradients by hand, but then they change.
        is_stale = not present or list(look.gradients) == list(self._gradients)
        if is_stale and not look.is_reached and look.loss is not None:
            trouble.message = f"none of {kind}'s parameters has had a new gradient"
            return trouble
        is_driven = max(present, default=0) > _CONVERGED_GRADIENT * self._early
        if not is_driven or list(look.weights) != list(self._weights):
            return None
        rates = [group.get("lr") for group in look.optimizer.param_groups]
        rate = max((one for one in rates if isinstance(one, int | float)), default=None)
        at = "" if rate is None else f", at a learning rate of {number(rate, 2)},"
        trouble.message = f"{kind}{at} has changed no weight"
        trouble.details |= {
            "setting": "lr",
            "parameter": self._names.of_parameter(look.parameters[0]),
        }
        return trouble
