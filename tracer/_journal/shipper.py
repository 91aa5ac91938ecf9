"""This process's side of shipping. It holds no descriptor, and sees only the ring's header."""

import _thread
import os
import threading
import time
from collections.abc import Callable

from nandbg._base.errors import reason_of
from nandbg._base.notices import notice
from nandbg._format import ring as words
from nandbg._format.ring import Ring
from nandbg._store.layout import Store
from nandbg._store.shipping import has_shipper, start_shipper

_POLL_SECONDS = 0.005  # while the program waits
_LOOK_SECONDS = 0.25
_LOOKS_AHEAD = 4  # of records, whose pages are prepared: a program may speed up
_SILENT_LOOKS = 8  # a shipper that is alive has a pulse far more often
_MAX_RESTARTS = 3  # in a row, each after twice the wait, before it is worth a warning
_SECOND_CHANCE_SECONDS = 0.2  # enough for a daemon that has recovered, and hardly felt


class Shipper:
    """Keeps a shipper running for this process's ring, waits for it, and passes on its warning."""

    def __init__(self, store: Store, ring: Ring) -> None:
        self.ring, self._store = ring, store
        self._stopped = False
        self._stuck_at: tuple[int, int] | None = None
        self._warning = threading.Lock()  # taken for good by the one warning
        if not has_shipper(store):
            self._start()
        # Unknown to `threading`, so that a program which joins or counts its threads does not wait.
        _thread.start_new_thread(self._watch, ())

    @property
    def run(self) -> str:
        return self.ring.told(words.RUN) or str(self.ring.identity["run"])

    def flush(self, timeout: float) -> bool:
        header = self.ring.header
        record, event = header[words.HEAD], header[words.EVENT_HEAD]
        return self._wait(
            lambda: header[words.STORED] >= record and header[words.EVENT_TAIL] >= event, timeout
        )

    def finish(self, timeout: float) -> None:
        """Ship the rest of a ring that has ended. What is left stays for the next daemon."""
        if timeout:
            self._wait(lambda: bool(self.ring.header[words.DELIVERED]), timeout)
        self._look()
        self._stopped = True

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> bool:
        """A daemon that has let the program wait in vain does not get to do that again."""
        is_stuck = self._stuck_at == self._progress()
        deadline = time.monotonic() + (
            min(timeout, _SECOND_CHANCE_SECONDS) if is_stuck else timeout
        )
        self.ring.header[words.ASKED] += 1
        while not (is_done() or self._stopped) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._look()
        if timeout and not is_done():
            self._stuck_at = self._progress()
        return is_done()

    def _progress(self) -> tuple[int, int]:
        return self.ring.header[words.STORED], self.ring.header[words.EVENT_TAIL]

    def _watch(self) -> None:
        pulse = silent = restarts = head = pace = 0
        while not self._stopped:
            # Each time that the system has written a page back, the next record there would fault.
            if written := self.ring.header[words.HEAD] - head:
                head, pace = head + written, max(written, pace // 2)
                self.ring.prefault(_LOOKS_AHEAD * pace)
            before, pulse = pulse, self.ring.header[words.PULSE]
            silent, restarts = (silent + 1, restarts) if pulse == before else (0, 0)
            if silent > _SILENT_LOOKS << restarts:
                if restarts == _MAX_RESTARTS:
                    self._warn(f"the shipper does not run. Its log is {self._store.log}.")
                silent, restarts = 0, min(restarts + 1, _MAX_RESTARTS)
                self._start()
            time.sleep(_LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        if self._stopped:
            return
        if not os.path.exists(self.ring.path):
            has_ended = self.ring.header[words.ENDED]
            if not (has_ended and os.path.exists(self._store.ring_folder)):  # else it was stored
                # Later records mean nothing without the sites that the deleted file held.
                self._warn(f"the store {self._store.folder} was deleted")
                self._stopped = True
            elif not self._store.remote:  # a shipper still has others' rings to send to one
                self._stopped = True
        elif trouble := self.ring.told(words.TROUBLE):
            self._warn(trouble)

    def _start(self) -> None:
        try:
            start_shipper(self._store)
        except OSError as error:
            self._warn(f"cannot start the shipper: {reason_of(error)}.")

    def _warn(self, cause: str) -> None:
        if self._warning.acquire(blocking=False):
            notice(f"records are not being stored, and training goes on: {cause}")
