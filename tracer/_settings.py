"""What `install()` was asked for, checked and merged with the environment."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from nandbg._diagnosis.model import Diagnosis
from nandbg._launch import HARM_ACTIONS, PROBES, Launch, choice, refuse_address
from nandbg._store import Store

ProbeName = Literal["auto", "native", "python"]
OnHarm = Literal["report", "raise"] | Callable[[Diagnosis], object]


class HarmError(RuntimeError):
    """Raised at harm under `on_harm="raise"`. `diagnosis` says where it came from."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


class ProbeUnavailable(RuntimeError):
    """The one failure of the tracer that stops a program, since it asked for that probe."""


def launch_for(
    current: Launch | None,
    name: str | None,
    dir: str | os.PathLike[str] | None,
    address: str | None,
    probe: str | None,
    on_harm: OnHarm | None,
) -> Launch:
    """The current run with these settings, or a new run if they name another."""
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a non-empty string, not {name!r}")
    refuse_address(address)
    action: str | None = "report" if callable(on_harm) else on_harm
    if current is not None:  # its settings already took the environment into account
        probe, action, dir = probe or current.probe, action or current.on_harm, dir or current.dir
    probe = choice("NANDBG_PROBE", probe, PROBES) or "auto"
    action = choice("NANDBG_ON_HARM", action, HARM_ACTIONS) or "report"
    store = Store.at(dir)
    if current is not None and store == current.store and name in (None, current.name):
        return replace(current, probe=probe, on_harm=action)
    script = sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else ""
    return Launch.new(store, name, script or "python", probe, action)
