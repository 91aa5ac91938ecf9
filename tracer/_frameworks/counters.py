"""A framework's own step numbers, read from the variables of its loop. Nothing is patched."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from nandbg._base.notices import swallowing
from nandbg._base.text import slashed
from nandbg._format.evidence import Counters
from nandbg.tracer._journal.names import locals_of
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._torch.cache import Cache

_Reader = Callable[[dict[str, Any]], dict[str, Any]]


def _of_trainer(holder: Any, epoch: str) -> dict[str, Any]:
    return {"global_step": holder.global_step, "epoch": getattr(holder, epoch)}


# A folder in the file's path, the function's name, and how to read its variables.
_LOOPS: tuple[tuple[str, str, _Reader], ...] = (
    ("lightning/", "Trainer._run", lambda v: _of_trainer(v["self"], "current_epoch")),
    ("transformers/", "Trainer.train", lambda v: _of_trainer(v["self"].state, "epoch")),
    ("stable_baselines3/", "Algorithm.learn", lambda v: {"timesteps": v["self"].num_timesteps}),
    # The number that this iteration's result will carry.
    ("ray/", "Trainable.train", lambda v: {"training_iteration": v["self"].iteration + 1}),
    (
        "ray/",
        "Learner.update",
        lambda v: {"timesteps": v["timesteps"]["num_env_steps_sampled_lifetime"]},
    ),
)
_EXACT = 2**53  # a step's record holds them as floats
_readers: Cache[CodeType, _Reader | None] = Cache()


class LoopCounters:
    """The `CounterSource` for the frameworks whose loops are listed above."""

    def __init__(self) -> None:
        self._is_in_a_loop: Cache[int, bool] = Cache()

    def at(self, site: Site) -> Counters:
        if (is_in_a_loop := self._is_in_a_loop.get(site.id)) is None:
            is_in_a_loop = any(_reader_for(frame.code) for frame in site.stack)
            self._is_in_a_loop.put(site.id, is_in_a_loop)
        return self.now() if is_in_a_loop else {}

    def now(self) -> Counters:
        found: Counters = {}
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if read := _reader_for(frame.f_code):
                with swallowing("reading a framework's counters"):  # another version may differ
                    numbers = {name: int(value) for name, value in read(locals_of(frame)).items()}
                    found = {name: n for name, n in numbers.items() if abs(n) < _EXACT} | found
            frame = frame.f_back
        return found


def _reader_for(code: CodeType) -> _Reader | None:
    if code.co_name not in ("_run", "train", "learn", "update"):
        return None
    if code not in _readers:
        name, file = code.co_qualname, slashed(code.co_filename)
        found = (read for folder, end, read in _LOOPS if name.endswith(end) and folder in file)
        _readers.put(code, next(found, None))
    return _readers.get(code)
