"""Messages between the daemons of hosts that share a store, as files in it.

That needs no port, key or route, only what the hosts already share. Listing a folder makes an NFS
client ask its server, so a letter is seen at the next look.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nandbg._base import platform
from nandbg._store.client import QUERY_SECONDS
from nandbg._store.hosts import Hosts, modified_at, this_host

_ASKED, _ANSWERED = ".request", ".reply"
_BUSY_SECONDS = 1.0  # after a letter: one answer takes many queries


class Correspondent(NamedTuple):
    """Another host's daemon, as the peer of one request."""

    reply_file: Path

    def send(self, reply: bytes) -> None:
        with contextlib.suppress(OSError):  # its client will ask again
            _post(self.reply_file, reply)


class Mailbox:
    """This host's folder of letters."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._folder = hosts, hosts.file("mail")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._names = (f"{this_host()}-{os.getpid()}-{number}" for number in itertools.count())
        self._last_letter = -_BUSY_SECONDS

    @property
    def is_busy(self) -> bool:
        return time.monotonic() - self._last_letter < _BUSY_SECONDS

    def ask(self, host: str, request: bytes) -> Path:
        """The reply will have the stem of the file that this returns."""
        letter = self._hosts.file("mail", host) / f"{next(self._names)}{_ASKED}"
        _post(letter, request)
        return letter

    def requests(self) -> Iterator[tuple[Correspondent, bytes]]:
        for name, request in self._take(_ASKED):
            folder = self._hosts.file("mail", name.partition("-")[0])
            yield Correspondent(folder / f"{name}{_ANSWERED}"), request

    def replies(self) -> Iterator[tuple[str, bytes]]:
        return self._take(_ANSWERED)

    def _take(self, suffix: str) -> Iterator[tuple[str, bytes]]:
        for letter in sorted(self._folder.glob(f"*{suffix}")):
            try:
                is_stale = self._hosts.now() - modified_at(letter) > QUERY_SECONDS
                data = letter.read_bytes()
                letter.unlink()
            except OSError:  # it was taken back
                continue
            self._last_letter = time.monotonic()
            if not is_stale:
                yield letter.stem, data


def _post(letter: Path, data: bytes) -> None:
    unfinished = letter.with_suffix(".new")
    try:
        with open(unfinished, "wb", opener=platform.open_private) as file:
            file.write(data)
        unfinished.rename(letter)
    finally:
        unfinished.unlink(missing_ok=True)
