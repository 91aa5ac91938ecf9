"""Talking to a store's daemon, and starting it when none runs."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import zmq

from nandbg import _wire
from nandbg._errors import NandbgError, reason_of
from nandbg._sql import Rows
from nandbg._store import Store

START_SECONDS = 20.0
_QUERY_SECONDS = 75.0  # the daemon's own time limit comes first
_POLL_MS = 200
# Otherwise glibc returns DuckDB's blocks to the system after each batch, and faults them in again.
_DAEMON_TUNING = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "OPENBLAS_NUM_THREADS": "1",
}


class DaemonUnavailable(NandbgError):
    pass


def is_listening(store: Store) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(os.fsencode(store.socket()))
    except BlockingIOError:  # alive, but too busy to accept
        return True
    except OSError:
        return False
    return True


def start_daemon(store: Store, *, stay: bool = False) -> None:
    """Return once a daemon listens. Of several that start at once, all but one exit."""
    if is_listening(store):
        return
    store.create()
    # The daemon must be this same nandbg, untraced, wherever the caller imported it from.
    code = "import sys; sys.path.append(sys.argv.pop(1)); import nandbg.daemon.__main__"
    command = [sys.executable, "-P", "-c", code, str(Path(__file__).parents[1]), str(store.folder)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("_NANDBG")}
    try:
        with store.log.open("ab") as log:
            subprocess.run(
                command + ["--stay"] * stay,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**env, **_DAEMON_TUNING},
                start_new_session=True,
                timeout=START_SECONDS,
                check=False,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonUnavailable(f"cannot start the daemon: {reason_of(error)}.") from None
    if not is_listening(store):
        raise DaemonUnavailable(f"the daemon did not start. Its log is {store.log}.")


class Client:
    """Requests and their replies, from one thread at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 0  # or closing hangs when the daemon is gone
        self._socket.sndhwm = 2  # a frozen daemon must not make batches pile up here
        self._socket.reconnect_ivl = 20
        self._socket.connect(f"ipc://{store.socket()}")
        self._last_request = 0

    @classmethod
    def started(cls, store: Store) -> Self:
        try:
            start_daemon(store)
        except NandbgError as error:
            raise DaemonUnavailable(str(error)) from None
        return cls(store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._context.destroy()

    def request(self, type: str, timeout: float = 10.0, **fields: Any) -> _wire.Message:
        self._send(type, **fields)
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            if self._socket.poll(min(_POLL_MS, int(left * 1000) + 1)):
                reply = _wire.decode(self._socket.recv())
                if reply.get("request") in (self._last_request, None):
                    return _checked(reply)
            elif not is_listening(self._store):
                raise DaemonUnavailable("the daemon went away before it answered.")
        raise DaemonUnavailable(
            f"the daemon did not answer within {timeout:.0f} s. Its log is {self._store.log}."
        )

    def sql(
        self, run: str, statement: str, parameters: Sequence[Any], timeout: float = _QUERY_SECONDS
    ) -> Rows:
        try:
            reply = self.request(
                "query", timeout, run=run, statement=statement, parameters=list(parameters)
            )
        except KeyboardInterrupt:
            self._send("cancel")
            raise
        return Rows(reply["columns"], reply["rows"])

    def _send(self, type: str, **fields: Any) -> None:
        self._last_request += 1
        message = _wire.encode(type, request=self._last_request, **fields)
        with contextlib.suppress(zmq.Again):  # shows as a reply that never comes
            self._socket.send(message, zmq.NOBLOCK)  # pyzmq cannot do copy=False at exit


def _checked(reply: _wire.Message) -> _wire.Message:
    if reply["type"] == "error":
        raise (_wire.RunClosed if reply.get("closed") else NandbgError)(reply.get("message"))
    return reply
