"""Storing incidents and warnings, each with the births behind it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from nandbg._base.notices import notice
from nandbg._base.text import printable
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.events import (
    EndingEvent,
    IncidentEvent,
    InquiryEvent,
    ProcessUpdate,
    SuspicionEvent,
    UnwatchedEvent,
    WarningEvent,
)
from nandbg._format.evidence import HarmKind, IncidentDetails, TroubleCode, WarningCode
from nandbg._format.inquiry import Inquiry
from nandbg.tracer._harm.catching import is_caught_at
from nandbg.tracer._harm.counters import CounterSource
from nandbg.tracer._harm.response import Harm, Response
from nandbg.tracer._harm.testing import Testing
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._journal.sites import Site
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._lineage.ledger import Ledger
from nandbg.tracer._lineage.reader import Reader
from nandbg.tracer._probes.clock import Clock, Moment

_MAX_RAISED = 200  # incidents of one kind that are stored for a program that catches each
_MAX_SUSPICIONS = 200  # that are stored: a program that has cleared so many will clear the next
_MAX_TROUBLES = 5  # of one kind: more in one run are no news
# A run may recover from these, so what goes wrong after them is still followed exactly.
_PASSING: tuple[HarmKind, ...] = ("choice",)
# These are found in the middle of an op, and no backward pass or step need follow.
_OUT_OF_STEP: tuple[HarmKind, ...] = ("choice", "skipped-updates")


@dataclass(frozen=True, eq=False)
class Suspicion:
    """What is harm unless the program discards it, as it was when it happened."""

    kind: HarmKind
    label: Label
    site: Site
    message: str
    details: IncidentDetails
    moment: Moment
    time: str


class Findings:
    """Takes each finding from those who judge, and stores it unless it is old news."""

    def __init__(
        self,
        journal: Journal,
        clock: Clock,
        ledger: Ledger,
        reader: Reader,
        counters: CounterSource,
        response: Response,
        ask_to_respond: Callable[[], None],
        testing: Testing,
    ) -> None:
        self._testing = testing
        self._journal, self._clock, self._ledger = journal, clock, ledger
        self._reader, self._counters, self._response = reader, counters, response
        self._ask_to_respond = ask_to_respond
        self._kinds: Counter[HarmKind] = Counter()
        self._open: list[Suspicion] = []
        self._standing: Suspicion | None = None  # if the process is killed
        self._stored_suspicions = 0
        self._warned: set[WarningCode] = set()
        self._troubles: Counter[TroubleCode] = Counter()
        self._unwatched: set[str] = set()
        self._has_stepped = False

    @property
    def is_harmed(self) -> bool:
        return bool(self._kinds)

    @property
    def is_ruined(self) -> bool:
        """Whether it is harmed for good, and is not being stopped each time."""
        return not self._response.raises and any(kind not in _PASSING for kind in self._kinds)

    @property
    def must_stop_updates(self) -> bool:
        return self._response.may_interrupt

    def wants(self, kind: HarmKind) -> bool:
        """A ruined run is harmed again on every step, which is news only if it stops each time."""
        return kind not in self._kinds or (self._response.raises and kind != "running-statistic")

    def is_awaited(self, site: Site) -> bool:
        """Whether the program wants the error here, and so does not deal with the value itself."""
        return self._response.raises and is_caught_at(site.stack)

    def harm(
        self, kind: HarmKind, label: Label, site: Site, message: str, details: IncidentDetails
    ) -> None:
        if self.wants(kind):
            self.confirm(self.suspect(kind, label, site, message, details))

    def suspect(
        self, kind: HarmKind, label: Label, site: Site, message: str, details: IncidentDetails
    ) -> Suspicion:
        """Pass the result to `confirm` or `withdraw`."""
        details = {**details, "counters": self._counters.now()} if self.wants(kind) else details
        self._open.append(Suspicion(kind, label, site, message, details, self._clock.now, _now()))
        return self._open[-1]

    def is_open(self, suspicion: Suspicion) -> bool:
        return suspicion in self._open

    def stand_if_killed(self, suspicion: Suspicion) -> None:
        if self._standing or self.is_harmed or self._stored_suspicions >= _MAX_SUSPICIONS:
            return
        self._standing, self._stored_suspicions = suspicion, self._stored_suspicions + 1
        self._journal.update(ProcessUpdate(open_suspicion=self._store(SuspicionEvent, suspicion)))

    def withdraw(self, suspicion: Suspicion) -> None:
        if self.is_open(suspicion):
            self._open.remove(suspicion)
        if suspicion is self._standing:
            self._standing = None
            self._journal.update(ProcessUpdate(open_suspicion=0))

    def confirm(self, suspicion: Suspicion) -> None:
        if not self.is_open(suspicion):
            return
        kind, label = suspicion.kind, self._testing.refined(suspicion.label)
        if kind not in ("loss", *_OUT_OF_STEP):  # so the loss before it was not discarded
            for loss in [one for one in self._open if one.kind == "loss"]:
                self.confirm(loss)
        if self.wants(kind):
            self._kinds[kind] += 1
            incident = None
            if self._kinds[kind] <= _MAX_RAISED:
                incident = self._store(IncidentEvent, replace(suspicion, label=label))
                self._testing.harmed(incident, label)
                if label and (self._kinds.total() == 1 or self._response.raises):
                    self._ledger.keep_operands(label[0].birth)
            self._response.hold(Harm(incident, self._unaided(suspicion)))
            if kind in _OUT_OF_STEP:
                self._ask_to_respond()
        self.withdraw(suspicion)

    def died(self, site: Site, op: str | None, message: str) -> None:
        event = EndingEvent(site.id, self._clock.step, _now(), op, message)
        self._journal.introduce()
        self._journal.emit(Priority.FINDING, event)

    def _store(self, kind: type[IncidentEvent], suspicion: Suspicion) -> int:
        event = kind(
            id=self._cite(suspicion.label),
            kind=suspicion.kind,
            step=suspicion.moment.step,
            site_id=suspicion.site.id,
            next_record_id=suspicion.moment.position,
            time=suspicion.time,
            message=suspicion.message,
            details=suspicion.details,
        )
        self._journal.emit(Priority.FINDING, event)
        return event.id

    def warn(self, code: WarningCode, label: Label, site: Site, message: str) -> None:
        if code in self._warned or self.is_harmed:
            return
        self._warned.add(code)
        if label:
            birth = label[0].birth
            message += f"; the cause was born at {birth.site.where}, in {birth.site.phase}"
        step = self._clock.step
        event = WarningEvent(self._cite(label), code, step, site.id, message, {})
        self._journal.emit(Priority.FINDING, event)
        notice(printable(f"warning at step {step} [{code}]: {message}"))

    def trouble(
        self, code: TroubleCode, step: int, site: Site, message: str, details: IncidentDetails
    ) -> None:
        """`step` is where it began."""
        self._troubles[code] += 1
        if self._troubles[code] > _MAX_TROUBLES or self.is_harmed:
            return
        details = {**details, "until": self._clock.step}
        event = WarningEvent(self._cite(()), code, step, site.id, message, details)
        self._journal.emit(Priority.FINDING, event)
        self._response.hold_warning()
        notice(printable(f"warning at step {step} [{code}]: {message}. `nandbg why` explains."))

    def inquired(self, inquiry: Inquiry) -> None:
        """Into a loss that leapt. It is kept whatever follows, since that may be harm."""
        self._journal.emit(Priority.FINDING, InquiryEvent(self._cite(()), inquiry))

    def note_unwatched(self, what: str, hides_harm: bool = False) -> None:
        if what not in self._unwatched:
            self._unwatched.add(what)
            event = UnwatchedEvent(len(self._unwatched), what, hides_harm)
            self._journal.emit(Priority.DEFINITION, event)

    def end_step(self) -> None:
        if not self._has_stepped and self._journal.is_open:
            self._has_stepped = True
            self._journal.introduce()
        if self.is_ruined:
            self._reader.coarsen()

    def _cite(self, label: Label) -> int:
        # The causes go first, so that a reader never finds a finding without them.
        self._journal.introduce()
        return self._ledger.cite(label)

    def _unaided(self, found: Suspicion) -> Diagnosis:
        harm = {"kind": found.kind, "step": found.moment.step, "message": found.message}
        origin: dict[str, object] | None = None
        if found.label:
            birth = found.label[0].birth
            site, frame = birth.site, birth.site.frame
            origin = {"step": birth.step, "phase": site.phase, "op": site.op, "node": site.node}
            origin |= {"kind": birth.kind, "module": site.module.path, "file": frame and frame.file}
            origin |= {"line": frame and frame.line, "source": frame and frame.source.strip()}
            origin |= {"rank": self._journal.identity["rank"]}
        return Diagnosis("harmed", origin, harm)


def _now() -> str:
    return f"{datetime.now(UTC):%F %T.%f}"
