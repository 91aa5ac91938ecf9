"""What a client may ask about a run: the rows of one statement, or a whole diagnosis."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nandbg._base.errors import NandbgError
from nandbg._diagnosis.diagnose import diagnose
from nandbg._format import wire
from nandbg._format.sql import Query, Rows, Source, Unstored
from nandbg._reading.database import TIME_LIMIT
from nandbg._reading.unheard import unheard_findings
from nandbg.daemon._queries import Question, RunQuery

log = logging.getLogger("nandbg.daemon")


def question_in(message: wire.Message) -> Question:
    """Checks the message at once. The work is left to the question's own thread."""
    trial = wire.optional_field(message, "trial", str)
    if message["type"] == "query":
        statement = wire.field(message, "statement", str)
        return _for_rows(Query(statement, wire.field(message, "parameters", list), trial))
    seconds = min(wire.field(message, "seconds", float), TIME_LIMIT)
    if message["type"] == "unheard":
        stderr = wire.optional_field(message, "stderr", str)
        return _for_diagnosis(lambda source: _unheard(source, stderr), trial, seconds)
    uid = wire.optional_field(message, "uid", str)
    incident = None if uid is None else (uid, wire.field(message, "incident", int))
    return _for_diagnosis(lambda source: _diagnosis(source, incident), trial, seconds)


def _for_rows(query: Query) -> Question:
    return lambda run_query: vars(run_query(query))


def _for_diagnosis(
    answer: Callable[[Source], wire.Message], trial: str | None, seconds: float
) -> Question:
    deadline = time.monotonic() + seconds

    def question(run_query: RunQuery) -> wire.Message:
        try:
            return answer(_LiveSource(run_query, trial, deadline))
        except Exception as error:  # the tracer does without, so only this log can tell why
            log.exception("a diagnosis failed")
            raise NandbgError(f"the diagnosis failed: {error!r:.200}") from None

    return question


def _diagnosis(source: Source, incident: tuple[str, int] | None) -> wire.Message:
    return {"diagnosis": asdict(diagnose(source, incident))}


def _unheard(source: Source, stderr: str | None) -> wire.Message:
    which = unheard_findings(source, stderr)
    return {"which": which, **(_diagnosis(source, None) if which else {})}


@dataclass(frozen=True)
class _LiveSource:
    """An open run as the diagnosis reads it, for as long as the client waits."""

    run_query: RunQuery
    trial: str | None
    deadline: float

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Rows:
        if time.monotonic() > self.deadline:
            raise NandbgError("it took too long.")
        return self.run_query(Query(statement, parameters, self.trial))

    def unstored(self) -> list[Unstored]:
        """A tracer asks only about findings that are stored."""
        return []
