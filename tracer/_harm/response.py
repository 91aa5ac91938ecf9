"""Acting on harm as `on_harm` asks: printing the diagnosis, raising, or calling back."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from nandbg._base import platform
from nandbg._base.notices import notice, swallowing
from nandbg._base.text import printable
from nandbg._diagnosis.model import Diagnosis
from nandbg._render.unheard import say_unheard
from nandbg._store.client import Client
from nandbg._store.launch import stderr_identity
from nandbg.tracer._harm.error import HarmError
from nandbg.tracer._journal.journal import Journal

_DIAGNOSIS_SECONDS = 5.0  # the longest that training is ever promised to wait
_REPEAT_SECONDS = 3.0  # shorter, since the wait for the last records follows it

Action = str | Callable[[Diagnosis], object]


class Harm(NamedTuple):
    """A harm that has been found, and not yet acted on."""

    incident: int | None  # none if it was not stored
    unaided: Diagnosis  # what can be said without the daemon


class Response:
    """Holds a harm, which may be found in the middle of an op, until it is safe to act on it."""

    def __init__(self, journal: Journal, action: Action) -> None:
        self._journal, self._action = journal, action
        self._pending: Harm | None = None
        self.on_warning: Callable[[Diagnosis], object] | None = None
        self._is_warned = False
        self._has_reported = self._has_called = False
        self._lock = threading.RLock()
        self._first: list[Callable[[], object]] = []

    @property
    def raises(self) -> bool:
        return self._action == "raise"

    @property
    def may_interrupt(self) -> bool:
        """A callback may raise too, or save the weights."""
        return self.raises or (callable(self._action) and not self._has_called)

    def choose(self, action: Action) -> None:
        self._action = action

    def before_reporting(self, action: Callable[[], object]) -> None:
        self._first.append(action)

    def hold(self, harm: Harm) -> None:
        """Of several before the next `act`, the first counts."""
        self._pending = self._pending or harm

    def hold_warning(self) -> None:
        self._is_warned = self.on_warning is not None

    def act(self, may_interrupt: bool = True) -> None:
        """Call this only where the program's own exception would be expected."""
        if self._is_warned and may_interrupt:
            self._is_warned = False
            if self.on_warning is not None and (warned := self._from_daemon(None)):
                self.on_warning(warned)
        if self._pending is None:
            return
        with self._lock:
            harm, self._pending = self._pending, None
            is_first, self._has_reported = not self._has_reported, True
        action = self._action if may_interrupt else "report"
        is_due = action == "raise" or (callable(action) and not self._has_called)
        if harm is None or not (is_first or is_due):
            return
        for prepare in self._first if is_first else ():
            prepare()
        diagnosis = (self._from_daemon(harm.incident) if harm.incident else None) or harm.unaided
        if is_first:
            _show(diagnosis, harm.unaided)
        if action == "raise":
            raise HarmError(diagnosis)
        if callable(action) and is_due:
            self._has_called = True
            action(diagnosis)

    def repeat_what_others_found(self) -> None:
        """At exit. Another process's report may have gone only to a log file of its own."""
        journal = self._journal
        if not journal.flush(_REPEAT_SECONDS / 2):
            return
        with (
            swallowing("asking what other processes found"),
            platform.standard_descriptors_filled(),
            Client(journal.launch.store) as client,
        ):
            found = client.unheard(journal.run, stderr=stderr_identity(), timeout=_REPEAT_SECONDS)
            if found is not None:
                say_unheard(found[0], Diagnosis(**found[1]))

    def _from_daemon(self, incident: int | None) -> Diagnosis | None:
        journal, deadline = self._journal, time.monotonic() + _DIAGNOSIS_SECONDS
        with swallowing("asking for the diagnosis"):  # the harm itself must still be reported
            if not journal.flush(_DIAGNOSIS_SECONDS):
                return None
            with platform.standard_descriptors_filled(), Client(journal.launch.store) as client:
                fields = client.diagnose(
                    journal.run,
                    trial=journal.launch.trial,
                    incident=(journal.identity["uid"], incident) if incident else None,
                    timeout=deadline - time.monotonic(),
                )
            return Diagnosis(**fields)
        return None


def _show(diagnosis: Diagnosis, unaided: Diagnosis) -> None:
    with swallowing("flushing standard output", AttributeError, OSError, ValueError):
        sys.stdout.flush()  # so that a shared log keeps its order
    harm, own = diagnosis.harm or {}, unaided.harm or {}
    here = (platform.host_name(), os.getpid())
    is_anothers = "pid" in harm and (harm["host"], harm["pid"]) != here
    if is_anothers or diagnosis.reason == "from-another-rank":  # one report is enough for a job
        text = f"at step {own['step']}, {own['message']}. It came from another process"
        notice(printable(f"{text}: `nandbg why` has the cause."))
    else:
        notice(f"{diagnosis}\n")
