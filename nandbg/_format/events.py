"""The events in the evidence ring. Each is one row for one of the trace's tables.

A process numbers its own records, sites and frames. Fields typed `Id` hold such numbers, with 0 or
None for "none", and the daemon moves them into that process's range.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from nandbg._base.text import json_ready
from nandbg._format import wire
from nandbg._format.evidence import (
    BirthDetails,
    BirthKind,
    Fate,
    HarmKind,
    Hyperparameters,
    IncidentDetails,
    Phase,
    Provenance,
    ReplayDetails,
    Route,
    WarningCode,
)
from nandbg._format.inquiry import Inquiry

Id = Annotated[int, "id"]


@dataclass(frozen=True)
class Event:
    """A row. Its fields are named as the table's columns."""

    table: ClassVar[str]

    def row(self) -> dict[str, object]:
        row = vars(self)
        return {**row, "details": json_ready(row["details"])} if "details" in row else row

    def packed(self) -> bytes:
        return wire.pack([self.table, self.row()])


# What records refer to


@dataclass(frozen=True)
class FrameEvent(Event):
    """One instruction of one Python function."""

    table = "frames"
    id: Id
    file: str
    line: int
    function: str
    source: str
    first_column: int | None
    end_column: int | None
    is_user: bool


@dataclass(frozen=True)
class SiteEvent(Event):
    """An op at one stack, in one module and autograd node."""

    table = "sites"
    id: Id
    phase: Phase
    op: str | None
    node: str | None
    forward_op: str | None
    model: str | None
    module: str | None
    name: str | None
    frame_id: Id | None
    library_frame_id: Id | None
    via: str | None
    region: str | None
    stack_ids: list[Id]


@dataclass(frozen=True)
class LayoutEvent(Event):
    """A shape, dtype and device that some tensor had."""

    table = "layouts"
    id: Id
    shape: list[int] | None
    dtype: str
    device: str


@dataclass(frozen=True)
class ParameterEvent(Event):
    """A parameter, by the name that the program has for it."""

    table = "parameters"
    id: Id
    model: str | None
    name: str
    shape: list[int]
    dtype: str
    elements: int


@dataclass(frozen=True)
class OptimizerEvent(Event):
    """An optimizer, or a series of them for the same parameters."""

    table = "optimizers"
    id: Id
    kind: str
    name: str


@dataclass(frozen=True)
class HyperparametersEvent(Event):
    """The settings of one of an optimizer's groups, from this step on."""

    table = "hyperparameters"
    optimizer_id: Id
    param_group: int
    step: int
    site_id: Id
    parameter_ids: list[Id]  # only in a group's first row
    details: Hyperparameters


# What the diagnosis is made of


@dataclass(frozen=True)
class IncidentEvent(Event):
    """A harm."""

    table = "incidents"
    id: Id
    kind: HarmKind
    step: int
    site_id: Id
    next_record_id: Id
    time: str  # UTC
    message: str
    details: IncidentDetails


@dataclass(frozen=True)
class ReplayEvent(Event):
    """The replay of a process's first harm."""

    table = "replays"
    incident_id: Id
    details: ReplayDetails


@dataclass(frozen=True)
class InquiryEvent(Event):
    """What lay behind an incident or a warning, as replays of its step showed."""

    table = "inquiries"
    finding_id: Id
    details: Inquiry


@dataclass(frozen=True)
class OutlierEvent(Event):
    """A finite observation or reward that was far larger than any before it."""

    table = "outliers"
    site_id: Id
    step: int
    details: BirthDetails


@dataclass(frozen=True)
class SuspicionEvent(IncidentEvent):
    """What counts as a harm if the process is killed while this is its `open_suspicion`."""

    table = "suspicions"


@dataclass(frozen=True)
class EndingEvent(Event):
    """The exception or failing exit of which a process died."""

    table = "endings"
    site_id: Id
    step: int
    time: str  # UTC
    op: str | None  # if an op raised
    message: str


@dataclass(frozen=True)
class WarningEvent(Event):
    """Trouble that has done no harm yet."""

    table = "warnings"
    id: Id
    code: WarningCode
    step: int
    site_id: Id
    message: str
    details: IncidentDetails


@dataclass(frozen=True)
class HandoffEvent(Event):
    """A non-finite value on its way to another process."""

    table = "handoffs"
    id: Id
    how: Route
    step: int
    site_id: Id
    time: float
    digest: str | None
    dtype: str | None


@dataclass(frozen=True)
class CauseEvent(Event):
    """A birth that reached an incident, a warning or a handoff, with one list item for each hop."""

    table = "causes"
    finding_id: Id
    birth_id: Id
    op_ids: list[Id]
    site_ids: list[Id]
    steps: list[int]
    inferred: list[bool]
    edition: int = 0  # a replay may find better causes, which replace a finding's earlier ones


@dataclass(frozen=True)
class BirthEvent(Event):
    """An op that made a value non-finite, or an input that already was."""

    table = "births"
    id: Id
    step: int
    site_id: Id
    kind: BirthKind
    provenance: Provenance
    created_id: Id
    input_ids: list[Id]
    details: BirthDetails


@dataclass(frozen=True)
class OperandsEvent(Event):
    """The call that gave birth, as msgpack, or why it was not kept."""

    table = "operands"
    birth_id: Id
    packed_call: bytes | None
    not_kept: str | None


@dataclass(frozen=True)
class FateEvent(Event):
    """What became of the non-finite values born at a site."""

    table = "fates"
    birth_site_id: Id
    fate: Fate
    site_id: Id


@dataclass(frozen=True)
class UnwatchedEvent(Event):
    """Work that the tracer could not see."""

    table = "unwatched"
    id: Id
    what: str
    hides_harm: bool  # else its harm would show in the steps that are watched, if there are any


@dataclass(frozen=True)
class ProcessUpdate(Event):
    """Something that a process has learnt about itself. It changes its row, and adds none."""

    table = "process"
    rank: int | None = None
    world_size: int | None = None
    role: str | None = None
    budget: int | None = None
    failure: str | None = None
    open_suspicion: int | None = None  # as the process numbers them, and 0 once it is closed
    seconds: float | None = None  # since tracing began
    tracer_seconds: float | None = None  # of those, by its own estimate

    def row(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}


EVENTS: tuple[type[Event], ...] = (*Event.__subclasses__(), SuspicionEvent)
