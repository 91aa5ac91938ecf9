"""Passing on the requests about a run that another host keeps, until that answers or is gone."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nandbg._format import wire
from nandbg._store.client import QUERY_SECONDS
from nandbg._store.layout import Store, foreign_host_of, is_run_id
from nandbg._store.leftovers import is_left_over
from nandbg.daemon._batch import run_named_in
from nandbg.daemon._cluster.mail import Mailbox
from nandbg.daemon._queries import Peer

_QUESTIONS = ("query", "diagnose", "unheard", "unstored")
_NOBODY_YET = ""  # in place of a host


@dataclass
class _Errand:
    """A request that is waiting for another host."""

    peer: Peer
    request: bytes
    run: str
    is_batch: bool
    deadline: float
    host: str = _NOBODY_YET
    letter: Path | None = None


class Relay:
    """So that every client talks only to its own host's daemon."""

    def __init__(self, store: Store, mailbox: Mailbox) -> None:
        self._store, self._mailbox = store, mailbox
        self._errands: list[_Errand] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._errands)

    def takes(self, peer: Peer, message: wire.Message, request: bytes) -> bool:
        """Whether the request is not this daemon's to answer."""
        is_batch = message["type"] == "batch"
        if is_batch:
            run = run_named_in(wire.field(message, "process", dict), self._store)
        elif message["type"] not in _QUESTIONS or not is_run_id(run := message.get("run", "")):
            return False
        errand = _Errand(peer, request, run, is_batch, time.monotonic() + QUERY_SECONDS)
        if (host := self._destination(errand)) is None:
            return False
        if host:
            errand.host, errand.letter = host, self._mailbox.ask(host, request)
        self._errands.append(errand)
        return True

    def deliver_replies(self) -> None:
        for name, reply in self._mailbox.replies():
            for errand in [one for one in self._errands if one.letter and one.letter.stem == name]:
                self._errands.remove(errand)
                if errand.is_batch:
                    reply = wire.pack(wire.decode(reply) | {"afar": True})
                errand.peer.send(reply)

    def misdirected(self) -> Iterator[tuple[Peer, bytes]]:
        """The requests whose run has changed hands, to be handled anew."""
        for errand in list(self._errands):
            is_late = time.monotonic() > errand.deadline
            if is_late or self._destination(errand) != errand.host:
                self._errands.remove(errand)
                if errand.letter is not None:
                    errand.letter.unlink(missing_ok=True)
                if not is_late:
                    yield errand.peer, errand.request

    def _destination(self, errand: _Errand) -> str | None:
        """None for this host. A question does not make it the keeper of what runs elsewhere."""
        store, hosts = self._store, self._store.hosts
        if errand.is_batch and hosts.keep(errand.run):
            return None
        if (keeper := hosts.keeper_elsewhere(errand.run)) or errand.is_batch:
            return keeper or _NOBODY_YET
        try:
            are_elsewhere = [
                bool(foreign_host_of(ring)) and not is_left_over(store, ring)
                for ring in store.rings(errand.run)
            ]
        except FileNotFoundError:  # a ring has just been stored
            return _NOBODY_YET
        is_due = are_elsewhere and all(are_elsewhere) and errand.run not in hosts.kept_here()
        return _NOBODY_YET if is_due else None
