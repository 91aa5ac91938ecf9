"""How a run passes to child processes: through the environment and a `sitecustomize`."""

import json
import os
import platform
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from nandbg._store import Store, new_run_id

VARIABLE = "_NANDBG_RUN"
BOOT_FOLDER = str(Path(__file__).parent / "_boot")
PROBES = ("auto", "native", "python")
STATISTICS = ("auto", "deferred")
HARM_ACTIONS = ("report", "raise")


@dataclass(frozen=True)
class Launch:
    run: str
    name: str
    dir: str
    probe: str
    on_harm: str
    parent: int | None = None  # the `nandbg run` process, whose own child is the root

    @classmethod
    def new(cls, store: Store, name: str | None, script: str, probe: str, on_harm: str) -> Self:
        run = new_run_id(name or Path(script).stem)
        # A default name stops at the second: the rest only keeps file names apart.
        return cls(run, name or run.rpartition("-")[0], str(store.folder), probe, on_harm)

    @classmethod
    def inherited(cls) -> Self | None:
        try:
            return cls(**json.loads(os.environ[VARIABLE]))
        except (KeyError, TypeError, ValueError):
            return None

    @property
    def store(self) -> Store:
        return Store(Path(self.dir))

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to an environment, so that Python processes started in it join the run."""
        path = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = [BOOT_FOLDER, *(entry for entry in path if entry != BOOT_FOLDER)]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(path)}

    def identity(self, role: str, command: list[str]) -> dict[str, Any]:
        """This process, as its ring and the `processes` view describe it."""
        rank = os.environ.get("RANK", "")
        return {
            "run": self.run,
            "name": self.name[:1000],
            "uid": os.urandom(8).hex(),
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "rank": int(rank) if rank.isdecimal() and len(rank) < 9 else 0,
            "role": role,
            "command": shlex.join(command)[:1000],
            "python": platform.python_version(),
            "started": time.time(),
        }


def choice(variable: str, given: str | None, allowed: tuple[str, ...]) -> str | None:
    """The argument, else the environment variable; ValueError if it is not an allowed word."""
    value = given if given is not None else os.environ.get(variable) or None
    if value is not None and value not in allowed:
        name = variable if given is None else variable.removeprefix("NANDBG_").lower()
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def refuse_address(given: str | None) -> None:
    if given or os.environ.get("NANDBG_ADDRESS"):
        raise ValueError(
            "this release records to a local daemon only: leave address and NANDBG_ADDRESS unset"
        )


def notice(text: str) -> None:
    try:
        print(f"nandbg: {text}", file=sys.stderr or sys.__stderr__, flush=True)
    except (OSError, ValueError):  # a closed stream must not become the program's problem
        return
