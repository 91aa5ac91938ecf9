"""Recording incidents and warnings, and acting on harm as `on_harm` asks."""

import contextlib
import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from nandbg._client import Client
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.model import Diagnosis
from nandbg._errors import NandbgError
from nandbg._launch import Launch, notice
from nandbg._output import json_ready, printable
from nandbg._sql import Rows
from nandbg.tracer._journal import Journal, Priority
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._probe import Probe
from nandbg.tracer._settings import HarmError
from nandbg.tracer._sites import Site

DIAGNOSIS_SECONDS = 5.0
_MAX_RAISED = 200  # incidents of one kind that are recorded for a program that catches each


class Findings:
    def __init__(self, probe: Probe, journal: Journal, action: str) -> None:
        self.action: str | Callable[[Diagnosis], object] = action
        self._probe, self._journal = probe, journal
        self._ids = itertools.count(1)
        self._kinds: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._pending: tuple[int | None, Diagnosis] | None = None
        self._has_reported = self._has_called = False
        self._lock = threading.Lock()

    @property
    def is_harmed(self) -> bool:
        return bool(self._kinds)

    def wants(self, kind: str) -> bool:
        """A ruined run is harmed again on every step, which is news only if it stops each time."""
        return kind not in self._kinds or (self.action == "raise" and kind != "running-statistic")

    def harm(
        self, kind: str, label: Label, site: Site, message: str, details: dict[str, Any]
    ) -> None:
        if not self.wants(kind):
            return
        self._kinds[kind] += 1
        incident = None
        if self._kinds[kind] <= _MAX_RAISED:
            position, now = self._probe.position(), f"{datetime.now(UTC):%F %T.%f}"
            row = {"kind": kind, "next_record_id": position, "time": now}
            incident = self._store("incidents", label, site, message, details, row)
            if label and (self._kinds.total() == 1 or self.action == "raise"):
                self._probe.lineage.ledger.keep_operands(label[0].birth)
        if self._pending is None:
            self._pending = (incident, self._unaided(kind, label, message))

    def warn(
        self,
        code: str,
        label: Label,
        site: Site,
        message: str,
        details: dict[str, Any] | None = None,
    ) -> None:
        if code in self._warned or self.is_harmed:
            return
        self._warned.add(code)
        if label:
            birth = label[0].birth
            message += f"; the cause was born at {birth.site.where}, in {birth.site.phase}"
        self._store("warnings", label, site, message, details or {}, {"code": code})
        notice(printable(f"warning at step {self._probe.step} [{code}]: {message}"))

    def end_step(self) -> None:
        if self._probe.step == 0 and self._journal.is_open:
            self._journal.rank()
        if self.is_harmed and self.action != "raise":
            self._probe.lineage.coarsen()

    def act(self, may_interrupt: bool = True) -> None:
        """Call this only where the program's own exception would be expected."""
        if self._pending is None:
            return
        with self._lock:
            pending, self._pending = self._pending, None
            is_first, self._has_reported = not self._has_reported, True
        action = self.action if may_interrupt else "report"
        is_due = action == "raise" or (callable(action) and not self._has_called)
        if pending is None or not (is_first or is_due):
            return
        diagnosis = self._diagnosis(*pending)
        if is_first:
            _show(diagnosis)
        if action == "raise":
            raise HarmError(diagnosis)
        if callable(action) and is_due:
            self._has_called = True
            action(diagnosis)

    def _store(
        self,
        table: str,
        label: Label,
        site: Site,
        message: str,
        details: dict[str, Any],
        row: dict[str, Any],
    ) -> int:
        # The causes go first, so that a reader never finds a finding without them.
        finding = next(self._ids)
        self._probe.lineage.ledger.cite(finding, label)
        row |= {"id": finding, "step": self._probe.step, "site_id": site.id, "message": message}
        self._journal.emit(Priority.FINDING, table, **row, details=json_ready(details))
        return finding

    def _unaided(self, kind: str, label: Label, message: str) -> Diagnosis:
        """What can be said without the daemon."""
        harm = {"kind": kind, "step": self._probe.step, "message": message}
        origin = None
        if label:
            birth = label[0].birth
            site, frame = birth.site, birth.site.frame
            origin = {"step": birth.step, "phase": site.phase, "op": site.op, "node": site.node}
            origin |= {"kind": birth.kind, "module": site.module.path}
            origin |= {"file": frame and frame.code.co_filename, "line": frame and frame.line}
            origin |= {"source": frame and frame.source.strip(), "rank": self._journal.rank()}
        return Diagnosis("harmed", origin, harm)

    def _diagnosis(self, incident: int | None, unaided: Diagnosis) -> Diagnosis:
        deadline = time.monotonic() + DIAGNOSIS_SECONDS
        try:
            if incident is None or not self._journal.flush(DIAGNOSIS_SECONDS):
                return unaided
            launch = self._journal.launch
            with Client(launch.store) as client:
                source = _LiveRun(client, launch, deadline)
                return diagnose(source, (self._journal.open().identity["uid"], incident))
        except Exception:  # whatever went wrong, the harm itself must still be reported
            return unaided


class _LiveRun:
    def __init__(self, client: Client, launch: Launch, deadline: float) -> None:
        self._client, self._run, self._deadline = client, launch.run, deadline

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise NandbgError("the diagnosis took too long")
        return self._client.sql(self._run, statement, parameters, left)


def _show(diagnosis: Diagnosis) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # so that a shared log keeps its order
    notice(f"{diagnosis}\n")
