"""Clients' questions about live runs, on threads of their own so that recording goes on."""

import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import duckdb
import zmq

from nandbg._base.errors import NandbgError
from nandbg._format import wire
from nandbg._format.sql import Query, Rows
from nandbg._reading.database import run_read_only

MAX_RUNNING = 16  # each has a thread, and all share the memory that recording needs

RunQuery = Callable[[Query], Rows]
Question = Callable[[RunQuery], wire.Message]  # returns the reply's fields


class Peer(Protocol):
    """Whoever waits for a reply."""

    def send(self, reply: bytes) -> None: ...


class SocketPeer(NamedTuple):
    """A client, as the socket that it wrote to knows it."""

    socket: zmq.Socket[bytes]
    identity: bytes

    def send(self, reply: bytes) -> None:
        self.socket.send_multipart([self.identity, reply])


@dataclass
class _Job:
    """A question that is being answered, in one statement or in many."""

    peer: Peer
    request: int
    database: duckdb.DuckDBPyConnection
    cursor: duckdb.DuckDBPyConnection
    reply: bytes = b""
    is_stopped: bool = False
    done: threading.Event = field(default_factory=threading.Event)

    def run_query(self, query: Query) -> Rows:
        if self.is_stopped:  # DuckDB forgets an interrupt that comes between two statements
            raise NandbgError("the query was stopped.")
        return run_read_only(self.cursor, query)

    def interrupt(self) -> None:
        self.is_stopped = True
        self.cursor.interrupt()


class Queries:
    """The questions that are being answered now, and the means to stop them."""

    def __init__(self) -> None:
        self._running: list[_Job] = []
        self._woken, self._wake = socket.socketpair()
        self._woken.setblocking(False)
        self.wakeup = self._woken.fileno()  # readable when a job has finished

    def start(
        self, peer: Peer, request: int, database: duckdb.DuckDBPyConnection, question: Question
    ) -> None:
        if len(self._running) >= MAX_RUNNING:
            raise NandbgError(f"the daemon is running {MAX_RUNNING} queries. Try again shortly.")
        job = _Job(peer, request, database, database.cursor())
        self._running.append(job)
        threading.Thread(target=self._answer, args=(job, question), daemon=True).start()

    def _answer(self, job: _Job, question: Question) -> None:
        try:
            job.reply = wire.encode("reply", request=job.request, **question(job.run_query))
        except Exception as error:
            job.reply = wire.encode_error(job.request, error)
        finally:
            job.done.set()
            self._wake.send(b".")

    def finished(self) -> Iterator[tuple[Peer, bytes]]:
        """Each finished job's peer and reply."""
        try:
            self._woken.recv(4096)
        except BlockingIOError:
            return
        for job in [job for job in self._running if job.done.is_set()]:
            self._running.remove(job)
            job.cursor.close()
            yield job.peer, job.reply

    def cancel(self, peer: Peer) -> None:
        for job in self._running:
            if job.peer == peer and not job.done.is_set():
                job.interrupt()

    def is_reading(self, database: duckdb.DuckDBPyConnection) -> bool:
        return any(job.database is database and not job.done.is_set() for job in self._running)

    def stop(self, database: duckdb.DuckDBPyConnection, why: NandbgError) -> None:
        for job in self._running:
            if job.database is database:
                if not job.done.is_set():
                    while not job.done.wait(0.01):
                        job.interrupt()
                    job.reply = wire.encode_error(job.request, why)
                job.cursor.close()
