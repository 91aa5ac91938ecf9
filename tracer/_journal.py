"""This process's ring, made on first use, and the events that go into it."""

import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from nandbg import _ring, _wire
from nandbg._errors import NandbgError, reason_of
from nandbg._launch import Launch
from nandbg._ring import Ring
from nandbg.tracer._shipper import Shipper

# Record slots and evidence bytes. 48 MiB of records is some seconds of the busiest program.
_TRAINER_RING = (2**19, 8 * 2**20)
_LOADER_RING = (2**15, 2**20)
EXIT_SECONDS = 5.0


class Priority(Enum):
    """How full the evidence ring may be. With no daemon, the room that is left is for harm."""

    EXAMPLE = 0.25
    DEFINITION = 0.625
    FINDING = 1.0


class Journal:
    def __init__(self, launch: Launch, is_root: bool, at_child_exit: Callable[[], None]) -> None:
        self.launch, self._is_root, self._at_child_exit = launch, is_root, at_child_exit
        self.probe_name = ""
        self.on_open: Callable[[Ring], None] = lambda ring: None
        self._shipper: Shipper | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._rank: int | None = None

    @property
    def is_open(self) -> bool:
        return self._shipper is not None

    def rank(self) -> int:
        """A spawned rank has no RANK variable, and learns its number from its process group."""
        distributed = torch.distributed
        if self._rank is None and distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()
            self.emit(Priority.FINDING, "process", rank=self._rank)
        return int(self.open().identity["rank"]) if self._rank is None else self._rank

    def open(self) -> Ring:
        if self._shipper is None:
            with self._lock:
                if self._closed:
                    raise NandbgError("the tracer has been uninstalled")
                if self._shipper is None:
                    self._shipper = self._create()
        return self._shipper.ring

    def _create(self) -> Shipper:
        in_loader = torch.utils.data.get_worker_info() is not None
        role = "loader" if in_loader else "main" if self._is_root else "child"
        identity = self.launch.identity(role, sys.orig_argv)
        identity |= {"probe": self.probe_name, "torch": str(torch.__version__)}
        store = self.launch.store
        store.create()
        path = store.ring(self.launch.run, identity["uid"])
        try:
            ring = Ring.create(path, identity, *(_LOADER_RING if in_loader else _TRAINER_RING))
        except OSError as error:
            raise NandbgError(
                f"cannot write to the store {store.folder}: {reason_of(error)}."
            ) from None
        if self._is_root:  # a child may record next to nothing
            ring.prefault()
        self.on_open(ring)
        if not self._is_root:  # a forked multiprocessing child skips atexit
            multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=-100)
        return Shipper(store, ring)

    def emit(self, priority: Priority, table: str, **row: Any) -> bool:
        """Write one row for one of the daemon's tables. False if there was no room."""
        ring, event = self.open(), _wire.pack([table, row])
        with self._lock:
            if ring.append_event(event, priority.value):
                return True
            if priority is not Priority.EXAMPLE:
                ring.header[_ring.LOST_EVENTS] += 1
            return False

    def flush(self, timeout: float) -> bool:
        """Wait until the daemon has stored all that is written so far."""
        return self._shipper is None or self._shipper.flush(timeout)

    def close(self) -> None:
        self._closed = True
        if self._shipper is not None:
            self._shipper.ring.header[_ring.ENDED] = 1
            # Only the root waits: in a container, the daemon dies with it. The daemon reads
            # a child's last records from its ring.
            self._shipper.finish(EXIT_SECONDS if self._is_root else 0)
            self._shipper.ring.release()

    def abandon(self) -> None:
        self._closed = True
        if self._shipper is not None:
            self._shipper.ring.release()
