"""The types of `install()`'s arguments, and the error that it may raise."""

from collections.abc import Callable
from typing import Literal

from nandbg._diagnosis.model import Diagnosis

ProbeName = Literal["auto", "native", "python"]
Compiled = Literal["keep", "eager"]
OnWarning = Callable[[Diagnosis], object]
OnHarm = Literal["report", "raise"] | Callable[[Diagnosis], object]


class ProbeUnavailable(RuntimeError):
    """The one failure of the tracer that stops a program, since it asked for that probe."""
