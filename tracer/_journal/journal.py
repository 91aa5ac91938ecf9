"""This process's ring, made on first use, and the events that go into it."""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol

import torch

from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._format.events import Event, ProcessUpdate
from nandbg._format.ring import AFAR, ENDED, LOST_EVENTS, Ring
from nandbg._store import jobs
from nandbg._store.launch import Launch
from nandbg._store.shipping import shipper_name
from nandbg.tracer._journal.shipper import Shipper

# Record slots and evidence bytes. 48 MiB of records is some seconds of the busiest program.
_TRAINER_RING = (2**19, 8 * 2**20)
_LOADER_RING = (2**15, 2**20)  # there may be dozens of workers, and each runs few ops
LOADER = "loader"  # a DataLoader worker's role
_EXIT_SECONDS = 5.0  # the longest that training is ever promised to wait
_CHILD_EXIT_SECONDS = 2.0  # a DataLoader terminates a worker that takes 5 to end


class Priority(Enum):
    """How full the evidence ring may be. With no daemon, the room that is left is for harm."""

    EXAMPLE = 0.25
    DEFINITION = 0.625
    FINDING = 1.0


class RoleOf(Protocol):
    """Says what this process is there for, given what it was taken for until now."""

    def __call__(self, is_rank: bool, earlier: str | None) -> str: ...


class Journal:
    """Owns this process's ring and its shipper, and writes events into the ring."""

    def __init__(
        self,
        launch: Launch,
        *,
        is_root: bool,
        probe_name: str,
        role_of: RoleOf,
        on_open: Callable[[Ring], None],
        at_child_exit: Callable[[], None],
    ) -> None:
        self.launch, self._is_root, self._probe_name = launch, is_root, probe_name
        self._role_of, self._on_open, self._at_child_exit = role_of, on_open, at_child_exit
        self._shipper: Shipper | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._learnt: dict[str, Any] = {}

    @property
    def is_open(self) -> bool:
        return self._shipper is not None

    def introduce(self) -> None:
        """A spawned rank learns its number from its process group, and an actor its role late."""
        known, found = self.identity, _place_in_group()
        found["role"] = self._role_of(bool(found), known["role"])
        if changed := {name: value for name, value in found.items() if value != known[name]}:
            self.update(ProcessUpdate(**changed))

    def update(self, learnt: ProcessUpdate) -> None:
        self._learnt |= learnt.row()
        self.emit(Priority.FINDING, learnt)

    @property
    def identity(self) -> dict[str, Any]:
        return self.open().identity | self._learnt

    @property
    def run(self) -> str:
        """The daemon's id for the run, which for a job may be another launch's."""
        return self._shipper.run if self._shipper else self.launch.run

    def open(self) -> Ring:
        if self._shipper is None:
            with self._lock:
                if self._closed:
                    raise NandbgError("the tracer has been uninstalled")
                if self._shipper is None:
                    with platform.standard_descriptors_filled():
                        self._shipper = self._create()
        return self._shipper.ring

    def _create(self) -> Shipper:
        role = self._role_of(jobs.rank() is not None or bool(_place_in_group()), None)
        identity = self.launch.identity(role, sys.orig_argv)
        identity |= _place_in_group()  # a forked loader worker still sees its parent's
        identity |= {"probe": self._probe_name, "torch": str(torch.__version__)}
        store = self.launch.store
        identity["shipper"] = shipper_name(store)
        store.create()
        path = store.ring(self.launch.run, identity["uid"])
        try:
            ring = Ring.create(path, identity, *(_LOADER_RING if role == LOADER else _TRAINER_RING))
        except OSError as error:
            raise NandbgError(
                f"cannot write to the store {store.folder}: {reason_of(error)}."
            ) from None
        self._on_open(ring)
        if not self._is_root:  # a forked multiprocessing child skips atexit
            multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=-100)
        return Shipper(store, ring)

    def emit(self, priority: Priority, event: Event) -> bool:
        """Returns False if there was no room for it."""
        ring, packed = self.open(), event.packed()
        with self._lock:
            if ring.append_event(packed, priority.value):
                return True
            if priority is not Priority.EXAMPLE:
                ring.header[LOST_EVENTS] += 1
            return False

    def flush(self, timeout: float) -> bool:
        """Wait until the daemon has stored all that is written so far."""
        return self._shipper is None or self._shipper.flush(timeout)

    def hurry(self) -> None:
        """Ship now, if the daemon is on another machine. A local one reads the ring when asked."""
        if self._shipper is not None and (self.launch.address or self._shipper.ring.header[AFAR]):
            self._shipper.flush(0)

    def close(self) -> None:
        self._closed = True
        if self._shipper is not None:
            self._shipper.ring.header[ENDED] = 1
            self._shipper.finish(self._exit_seconds())
            self._shipper.ring.release()

    def _exit_seconds(self) -> float:
        """In a container the daemon dies with the root, so that waits, or `nandbg run` does."""
        if self._is_root and self.launch.parent != os.getppid():
            return _EXIT_SECONDS
        return _CHILD_EXIT_SECONDS if self.launch.address else 0  # a local daemon reads the ring

    def abandon(self) -> None:
        self._closed = True
        if self._shipper is not None:
            self._shipper.ring.release()


def _place_in_group() -> dict[str, Any]:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return {}
    return {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
