"""A saved step, as Python code sees it."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from nandbg._replay import inside
from nandbg._replay.outcome import Replay, replay
from nandbg._replay.step import Step


class Capture:
    """The step at which a run was harmed. `Run.capture()` gives it."""

    def __init__(
        self, path: Path, step: Step, sites_at: Callable[[str], Collection[int]] = lambda _: ()
    ) -> None:
        """`sites_at` gives the trace's sites at a line, which may be a library's."""
        self.path, self.step, self._step, self._sites_at = str(path), step.number, step, sites_at

    def __repr__(self) -> str:
        return f"<nandbg capture of step {self.step} at {self.path!r}>"

    def replay(
        self,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        without_sample: int | None = None,
    ) -> Replay:
        return replay(self._step, dtype, device, without_sample)

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        """The parameters and buffers that the step used, by name, as it first read them."""
        return inside.weights_in(self._step)

    @functools.cached_property
    def batch(self) -> list[Tensor]:
        """The tensors that depend on no weight, in the order in which forward met them with one."""
        return inside.batch_in(self._step)

    def values(self, op: int | str | None = None, dtype: torch.dtype | str | None = None) -> Tensor:
        """An op's output, by its id or as "train.py:23". By default it is the origin's."""
        sites = self._sites_at(op) if isinstance(op, str) else ()
        return inside.values_in(self._step, op, dtype, sites).tensor
