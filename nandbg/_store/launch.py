"""How a run passes to child processes: through the environment and a `sitecustomize`."""

import contextlib
import json
import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from platform import python_version
from typing import Any, Self

from nandbg._base import platform
from nandbg._store import jobs
from nandbg._store.layout import Store

VARIABLE = "_NANDBG_RUN"
BOOT_FOLDER = str(Path(__file__).parents[1] / "_boot")


@dataclass(frozen=True)
class Launch:
    """A run's id and settings, which every process in the run inherits."""

    run: str
    name: str
    dir: str
    address: str | None
    key: str | None
    probe: str
    on_harm: str
    compiled: str
    budget: int | None
    capture: int = 0  # bytes
    job: str | None = None
    continues: str | None = None  # the run from before its job was requeued
    trial: str | None = None
    launched_as: str | None = None  # the run that `nandbg run` began, if install() began another
    parent: int | None = None  # the `nandbg run` process, whose own child is the root

    @classmethod
    def inherited(cls) -> Self | None:
        try:
            return cls(**json.loads(os.environ[VARIABLE]))
        except (KeyError, TypeError, ValueError):
            return None

    @property
    def store(self) -> Store:
        store = Store(Path(self.dir))
        return store.through(self.address, self.key) if self.address else store

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to an environment, so that Python processes started in it join the run."""
        path = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = [BOOT_FOLDER, *(entry for entry in path if entry != BOOT_FOLDER)]
        # Ray expands $NAME in the variables that it passes on.
        packed = json.dumps(asdict(self)).replace("$", "\\u0024")
        return {VARIABLE: packed, "PYTHONPATH": os.pathsep.join(path)}

    def identity(self, role: str, command: list[str]) -> dict[str, Any]:
        """This process, as its ring and the `processes` view describe it."""
        # Long texts are cut, so that the whole fits the ring's header.
        return {
            "run": self.run,
            "name": self.name[:1000],
            "job": self.job and self.job[:1000],
            "continues": self.continues,
            "trial": self.trial and self.trial[:200],
            "budget": self.budget,
            "launched_as": self.launched_as,
            "uid": os.urandom(8).hex(),
            "host": platform.host_name(),
            "pid": os.getpid(),
            "rank": jobs.rank() or 0,
            "world_size": jobs.world_size(),
            "role": role,
            "command": shlex.join(command)[:1000],
            "python": python_version(),
            "stderr": stderr_identity(),
            "started": time.time(),
        }


def stderr_identity() -> str | None:
    """Equal for processes whose notices reach the same reader."""
    with contextlib.suppress(OSError):
        stream = os.fstat(2)
        return f"{platform.host_name()}:{stream.st_dev}:{stream.st_ino}"
    return None
