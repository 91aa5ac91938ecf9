"""The daemon's socket loop."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import IO

import zmq

from nandbg import __version__
from nandbg._base import platform
from nandbg._base.errors import NandbgError
from nandbg._format import wire
from nandbg._store.client import START_SECONDS, is_listening
from nandbg._store.hosts import PULSE_SECONDS
from nandbg._store.layout import Store, is_run_id
from nandbg.daemon._batch import run_named_in
from nandbg.daemon._cluster.mail import Mailbox
from nandbg.daemon._cluster.relay import Relay
from nandbg.daemon._listener import Listener
from nandbg.daemon._open_runs import OpenRuns
from nandbg.daemon._queries import Peer, Queries, SocketPeer
from nandbg.daemon._questions import question_in

IDLE_SECONDS = 30.0  # runs that follow one another need not each start a daemon
_SWEEP_SECONDS = 0.5  # how soon a dead process's ring is stored, and its run closed
_MAIL_SECONDS = 0.01  # between looks for letters, while some are expected

log = logging.getLogger("nandbg.daemon")


def serve(store: Store, *, stay: bool, on_ready: Callable[[], None]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s [%(process)d] %(message)s")
    platform.keep_new_files_private()
    if (lock := _win(store)) is None:
        return
    path = store.socket()
    with (
        lock,
        zmq.Context() as context,
        _router(context) as socket,
        contextlib.closing(Listener(store, _router(context))) as listener,
        platform.bound(socket, path),
    ):
        server = _Server(store, socket, listener, lock, stay)
        threading.Thread(target=_pulse, args=(store,), daemon=True).start()
        on_ready()
        try:
            server.run()
        finally:
            if server.has_store():  # otherwise the path may be a successor's
                platform.discard(path)


def _pulse(store: Store) -> None:
    while True:
        store.hosts.pulse()
        time.sleep(PULSE_SECONDS)


def _router(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.ROUTER)
    socket.linger = 1000  # time for the reply to "stop"
    socket.maxmsgsize = 2 * wire.MAX_REQUEST_BYTES  # past this, ZeroMQ hangs up without a word
    return socket


def _win(store: Store) -> IO[bytes] | None:
    """Take this host's lock, unless its holder turns out to be starting rather than exiting.

    A second bind would silently take the socket's path from the first.
    """
    deadline = time.monotonic() + START_SECONDS
    with contextlib.suppress(FileNotFoundError):  # the store was deleted
        while time.monotonic() < deadline and not is_listening(store):
            if lock := platform.try_lock(store.lock):
                return lock
            time.sleep(0.02)
    return None


class _Server:
    """The daemon's main thread, which takes each message in turn and sweeps between them."""

    def __init__(
        self,
        store: Store,
        socket: zmq.Socket[bytes],
        listener: Listener,
        lock_file: IO[bytes],
        stay: bool,
    ) -> None:
        self._store, self._lock_file, self._stay = store, lock_file, stay
        self._sockets, self._listener = (socket, listener.socket), listener
        self._queries = Queries()
        self._runs = OpenRuns(store, self._queries)
        self._mailbox = Mailbox(store.hosts)
        self._relay = Relay(store, self._mailbox)
        self._stopping = False
        self._last_active = time.monotonic()

    def run(self) -> None:
        log.info("nandbg %s serves %s", __version__, self._store.folder)
        platform.when_asked_to_stop(self._stop)
        poller = zmq.Poller()
        for readable in (*self._sockets, self._queries.wakeup):
            poller.register(readable, zmq.POLLIN)
        next_sweep = 0.0
        try:
            while not self._stopping and self.has_store():
                expects_mail = self._relay.is_waiting or self._mailbox.is_busy
                wait = _MAIL_SECONDS if expects_mail else _SWEEP_SECONDS
                ready = dict(poller.poll(int(wait * 1000)))
                self._runs.die_if_succeeded()
                for socket in filter(ready.get, self._sockets):
                    identity, *frames = socket.recv_multipart()
                    self._receive(SocketPeer(socket, identity), frames[0])
                for correspondent, request in self._mailbox.requests():
                    self._receive(correspondent, request)
                self._relay.deliver_replies()
                for peer, reply in self._queries.finished():
                    peer.send(reply)
                if time.monotonic() >= next_sweep:
                    self._runs.sweep()
                    for peer, request in self._relay.misdirected():
                        self._receive(peer, request)
                    next_sweep = time.monotonic() + _SWEEP_SECONDS
                    self._stopping |= self._is_idle()
        finally:
            self._runs.close_all()

    def _stop(self) -> None:
        self._stopping = True

    def has_store(self) -> bool:
        """False once the store has been deleted, even if another has taken its place."""
        return os.fstat(self._lock_file.fileno()).st_nlink > 0

    def _is_idle(self) -> bool:
        if self._runs.ids() or self._relay.is_waiting:
            self._last_active = time.monotonic()
        return not self._stay and time.monotonic() - self._last_active > IDLE_SECONDS

    def _receive(self, peer: Peer, data: bytes) -> None:
        self._last_active = time.monotonic()
        request = None
        try:
            message = wire.decode(wire.check_size(data))
            request = wire.field(message, "request", int)
            if self._relay.takes(peer, message, data):
                return
            fields = self._handle(peer, message)
            if fields is None:
                return
            if message.get("any_version"):
                fields["any_version"] = True
            reply = wire.encode("reply", request=request, **fields)
        except Exception as error:  # no message may stop the daemon
            if not isinstance(error, NandbgError):
                log.exception("a message failed")
            reply = wire.encode_error(request, error)
        peer.send(reply)

    def _handle(self, peer: Peer, message: wire.Message) -> wire.Message | None:
        """The reply's fields, or None if the reply comes later or not at all."""
        is_remote = isinstance(peer, SocketPeer) and peer.socket is self._listener.socket
        match message["type"]:
            case "batch":
                return self._runs.ingest(message)
            case "query" | "diagnose" | "unheard":
                question = question_in(message)
                database = self._runs.for_query(wire.field(message, "run", str), reopen=is_remote)
                self._queries.start(peer, message["request"], database, question)
                return None
            case "unstored":
                return {"unstored": self._runs.unstored(wire.field(message, "run", str))}
            case "cancel":
                self._queries.cancel(peer)
                return None
            case "sweep":
                self._runs.sweep()
                return {}
            case "status":
                self._stay |= bool(message.get("stay"))
                listening, runs = self._listener.addresses, self._runs.ids()
                return {"pid": os.getpid(), "runs": runs, "listening": listening}
            case "traces":
                runs = [path.stem for path in self._store.traces() if is_run_id(path.stem)]
                run = message.get("run") and run_named_in(message, self._store)
                return {"runs": runs, "run": run}
            case "listen" if not is_remote:
                self._listener.listen(wire.field(message, "address", str))
                return {}
            case "stop" if not is_remote:
                live = self._runs.ids()
                self._runs.close_all()
                self._stop()
                return {"pid": os.getpid(), "runs": live}
        raise wire.BadMessage(f"unknown message type {message['type']!r:.40}")
