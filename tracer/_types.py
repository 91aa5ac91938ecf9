"""The types of `install()`'s arguments, and the errors that the tracer may raise."""

from collections.abc import Callable
from typing import Literal

from nandbg._diagnosis.model import Diagnosis

ProbeName = Literal["auto", "native", "python"]
Compiled = Literal["keep", "eager"]
OnHarm = Literal["report", "raise"] | Callable[[Diagnosis], object]


class HarmError(RuntimeError):
    """Raised at harm under `on_harm="raise"`. `diagnosis` says where it came from."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


class ProbeUnavailable(RuntimeError):
    """The one failure of the tracer that stops a program, since it asked for that probe."""
