"""Talking to a store's daemon, and starting it when none runs."""

import contextlib
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal, Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from nandbg._base import platform
from nandbg._base.errors import NandbgError, reason_of
from nandbg._format import wire
from nandbg._format.sql import Query, Rows
from nandbg._store.layout import Store
from nandbg._store.remote import Remote

START_SECONDS = 20.0  # a cold import of DuckDB from a network disk, on a busy machine
QUERY_SECONDS = 75.0  # the daemon's own time limit comes first
_POLL_MS = 200  # how soon a dead daemon is noticed
_CONNECT_SECONDS = 10.0  # a firewall that drops packets gives no event at all
_WRONG_DAEMON = "broke off the handshake: {key} may have been made for another daemon."
_CONNECTION_TROUBLE: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused the key {key}. Make one there with `nandbg keys`.",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _WRONG_DAEMON,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: _WRONG_DAEMON,
    zmq.EVENT_CONNECT_RETRIED: "cannot be reached. Start it there with `nandbg daemon start "
    "--listen`, and check the network.",
}
# DuckDB frees its blocks after each batch, and needs them again for the next.
_DAEMON_TUNING = {**platform.STEADY_HEAP, "OPENBLAS_NUM_THREADS": "1"}


class DaemonUnavailable(NandbgError):
    """The daemon cannot be started or reached, or does not answer in time."""


def is_listening(store: Store) -> bool:
    try:
        return platform.is_listening(store.socket())
    except OSError:  # the socket's folder cannot be made
        return False


def own_python(code: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run code in this same nandbg, untraced, wherever it is."""
    code = f"import sys; sys.path.append(sys.argv.pop(1)); {code}"
    command = [sys.executable, "-P", "-c", code, str(Path(__file__).parents[2])]
    return command, {k: value for k, value in os.environ.items() if not k.startswith("_NANDBG")}


def start_daemon(store: Store, *, stay: bool = False) -> None:
    """Return once a daemon listens. Of several that start at once, all but one exit."""
    if store.remote or is_listening(store):
        return
    store.create()
    command, env = own_python("import nandbg.daemon.__main__")
    command += [str(store.folder), *(["--stay"] if stay else [])]
    try:
        with open(store.log, "ab", opener=platform.open_private) as log:
            platform.run_detached(command, env | _DAEMON_TUNING, log, START_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonUnavailable(f"cannot start the daemon: {reason_of(error)}.") from None
    if not is_listening(store):
        raise DaemonUnavailable(f"the daemon did not start. Its log is {store.log}.")


class Client:
    """A connection for requests to a daemon and their replies, used by one thread at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 0  # or closing hangs when the daemon is gone
        self._socket.sndhwm = 2  # a frozen daemon must not make batches pile up here
        self._socket.reconnect_ivl = 20
        self._last_request = 0
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._connecting_until = math.inf
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        if (remote := self._store.remote) is None:
            platform.connect(self._socket, self._store.socket())
            return
        remote.secure(self._socket)
        # A refused client's sends still succeed, so only the socket's events tell.
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | sum(_CONNECTION_TROUBLE)
        self._monitor = self._socket.get_monitor_socket(events)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._connecting_until = time.monotonic() + _CONNECT_SECONDS
        try:
            self._socket.connect(remote.address)
        except zmq.ZMQError as error:
            raise NandbgError(f"cannot connect to {remote.address}: {error.strerror}.") from None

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
        self._context.destroy(linger=0)

    def request(self, type: str, timeout: float = 10.0, **fields: Any) -> wire.Message:
        self._send(type, **fields)
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            ready = dict(self._poller.poll(min(_POLL_MS, int(left * 1000) + 1)))
            if self._socket in ready:
                reply = wire.decode(self._socket.recv())
                if reply.get("request") in (self._last_request, None):
                    return _checked(reply)
            elif self._store.remote:
                self._check_connection(self._store.remote, has_event=bool(ready))
            elif not is_listening(self._store):
                raise DaemonUnavailable("the daemon went away before it answered.")
        silence = f"did not answer within {timeout:.0f} s."
        if self._store.remote:
            raise DaemonUnavailable(f"the daemon at {self._store.remote.address} {silence}")
        raise DaemonUnavailable(f"the daemon {silence} Its log is {self._store.log}.")

    def _check_connection(self, remote: Remote, has_event: bool) -> None:
        event = recv_monitor_message(self._monitor)["event"] if has_event else None
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._connecting_until = math.inf
        elif event or time.monotonic() > self._connecting_until:
            event = event or zmq.EVENT_CONNECT_RETRIED
            kind = DaemonUnavailable if event == zmq.EVENT_CONNECT_RETRIED else NandbgError
            trouble = _CONNECTION_TROUBLE[event].format(key=remote.key_file)
            raise kind(f"the daemon at {remote.address} {trouble}")

    def sql(self, run: str, query: Query, timeout: float = QUERY_SECONDS) -> Rows:
        reply = self._ask("query", timeout, run=run, **query._asdict())
        return Rows(reply["columns"], reply["rows"])

    def diagnose(
        self, run: str, *, trial: str | None, incident: tuple[str, int] | None, timeout: float
    ) -> dict[str, Any]:
        """The fields of a `Diagnosis` of the run, or of an incident: a uid and a number."""
        uid, number = incident or (None, None)
        asked = {"run": run, "trial": trial, "uid": uid, "incident": number}
        reply = self._ask("diagnose", timeout, seconds=float(timeout), **asked)
        return dict(reply["diagnosis"])

    def unheard(
        self, run: str, *, stderr: str | None, timeout: float
    ) -> tuple[Literal["incidents", "warnings"], dict[str, Any]] | None:
        """Which findings were printed only to other standard errors, and a `Diagnosis`'s fields."""
        reply = self._ask("unheard", timeout, seconds=float(timeout), run=run, stderr=stderr)
        return (reply["which"], reply["diagnosis"]) if reply["which"] else None

    def _ask(self, type: str, timeout: float, **fields: Any) -> wire.Message:
        """A request that reads a run. It raises `RunClosed` if the daemon does not hold the run."""
        try:
            return self.request(type, timeout, **fields)
        except KeyboardInterrupt:
            self._send("cancel")
            raise

    def _send(self, type: str, **fields: Any) -> None:
        self._last_request += 1
        if type in ("stop", "status"):
            fields["any_version"] = True
        message = wire.check_size(wire.encode(type, request=self._last_request, **fields))
        with contextlib.suppress(zmq.Again):  # shows as a reply that never comes
            self._socket.send(message, zmq.NOBLOCK)  # pyzmq cannot do copy=False at exit


def _checked(reply: wire.Message) -> wire.Message:
    if reply["type"] == "error":
        raise (wire.RunClosed if reply.get("closed") else NandbgError)(reply.get("message"))
    return reply
