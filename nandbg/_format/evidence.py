"""The words and the JSON details in which the tracer hands its evidence to the diagnosis.

Details are stored as JSON, which has no NaN or infinity. `json_ready` spells those as strings, so
pass every `Number` that is read back through `float()`.
"""

from enum import StrEnum
from typing import Literal, NotRequired, TypedDict, get_args

Number = float | str
Counters = dict[str, int]  # a framework's own step numbers, by the names in schema.COUNTERS
Phase = Literal["input", "forward", "backward", "optimizer"]
BirthKind = Literal["nan", "inf"]
HarmKind = Literal[
    "loss",
    "gradients",
    "parameters",
    "optimizer-state",
    "running-statistic",
    "skipped-updates",
    "choice",
    "exception",
    "exit",
]
SkippedBy = Literal["guard", "gradient guard", "scaler"]
# Each ruins a run without any NaN.
TroubleCode = Literal[
    "loss-spike", "diverged", "dead-gradients", "updates-stalled", "state-poisoned"
]
TROUBLES: tuple[TroubleCode, ...] = get_args(TroubleCode)
WarningCode = (
    Literal["approaching-limit", "gradients-scrubbed", "loss-scale-collapse", "steps-skipped"]
    | TroubleCode
)
Fate = Literal["absorbed", "tested", "overwritten", "left torch", "sent", "scrubbed", "skipped"]
Route = Literal["numpy", "pickle", "collective", "environment"]  # to another process

# The ops of sites that are not torch's own.
ENVIRONMENT, COMPILED_REGION = "environment", "compiled_region"
COMPILED_MODULE = "_orig_mod"  # in a name, the step from torch.compile's wrapper to the module
REPLAYED = "replayed"  # the name of a site inside a compiled region, whose ops only a replay ran

# A driver notes it as unwatched, and it stands until a process on another machine has joined.
OTHER_MACHINES = "any Ray workers on other machines, none of which joined this run"


class Provenance(StrEnum):
    """How a birth's value came to be non-finite."""

    COMPUTED = "computed"
    INPUT = "input"
    UNINITIALISED = "uninitialised"
    RECEIVED = "received"  # through a collective
    ENVIRONMENT = "environment"  # an observation or a reward
    SCALAR = "scalar"  # a Python number that was already non-finite
    DELIBERATE = "deliberate"  # an infinity that the program wrote on purpose
    KERNEL = "kernel"  # an autograd.Function wrote it by other means than torch's ops


class TensorFacts(TypedDict, total=False):
    """A tensor's form, its non-finite elements, and the range of the others."""

    shape: list[int]
    dtype: str
    nan: int
    inf: int
    min: Number
    max: Number


class Argument(TensorFacts, total=False):
    """An argument of the op that gave birth: a tensor, or else a plain `value`."""

    name: str
    value: bool | int | Number | list[int]
    record: int  # of the tensor's last write, as its own process numbers them
    at: list[Number]  # the tensor's values at the birth's `indices`
    overwritten: bool  # the op wrote over it, so its values are not known


class SoftmaxRow(TypedDict):
    """The row of scores behind a softmax's first bad element."""

    length: int
    masked: int  # elements that are -inf
    infinite: int  # and +inf


class Receipt(TypedDict):
    """What both the sender and the receiver can tell about a tensor, by which they are matched."""

    time: float
    digest: NotRequired[str]
    dtype: NotRequired[str]


class NumPyError(TypedDict):
    """A warning of NumPy's that one of its functions has made NaN or Inf."""

    site: int  # as its own process numbers them
    step: int
    message: str
    inside: list[str]  # a library's functions, innermost first


class BirthDetails(TensorFacts, total=False):
    """What was known at a birth. The tensor's facts are those of the op's output."""

    indices: list[list[int]]  # the first bad elements
    results: list[Number]  # their values
    rows: list[int]  # the first rows that hold a bad element
    row_count: int
    arguments: list[Argument]
    row: SoftmaxRow
    reproduced: bool  # the kept operands gave a non-finite value again
    float64_avoids: bool
    one_of_many: bool  # it stands for other births at its site, which shared a tensor with it
    # Of an input.
    arrival: Receipt
    # Of what an environment returned.
    part: str  # "observation" or "reward"
    usual: Number  # the largest size before an outlier, which is then the one of its `results`
    episode: int
    time_step: int
    environment: int  # among those of a vector environment
    key: str  # in a dict of observations
    counters: Counters
    after_error: NumPyError  # which may have made the value
    # Of a birth on a device.
    deferred: bool
    after_unmeasured: str  # the place of the first in-place op before it whose output was not seen
    unsure: bool  # the op may only have passed the value on
    partial: bool  # it read part of a storage, and the ranges are of the whole


class Shard(TypedDict):
    """One rank's part of an `Extent`. The shares of all the ranks add up to the whole."""

    elements: int  # that it holds
    share: float  # the same, with an element that n ranks hold counted as 1/n
    nan_share: float
    inf_share: float


class Extent(TypedDict, total=False):
    """How much of the weights or gradients is non-finite."""

    nan: int | None  # None where elements were not counted
    inf: int | None
    elements: int
    shard: Shard  # if this rank holds only a part of the elements
    parameters: int  # how many are hit
    of_parameters: int
    first_hit: list[int]  # their ids, in the order in which backward reached them


class Hyperparameters(TypedDict, total=False):
    """Those that a group has. Adam's first beta counts as its momentum."""

    lr: float
    momentum: float
    beta2: float
    eps: float
    weight_decay: float


class ReplayDetails(TypedDict):
    """How the step of a harm ran again in its own process."""

    outcome: Literal["fails", "differs"] | None  # none if it did not run to its end
    obstacle: NotRequired[str]  # why not, or how it differed
    has_origin: NotRequired[bool]  # the op that gave birth is among those that ran
    op_by_op: NotRequired[Literal["fails", "finite"]]  # with its compiled graphs taken apart
    capture: NotRequired[str]  # the saved step's path
    on_the_capture: NotRequired[str]  # why that is not all of it, or is missing


class IncidentDetails(Extent, total=False):
    """What was known at a harm. Which fields it has depends on its kind."""

    counters: Counters
    loss: Number | None
    learning_rate: Number | None
    before_clipping: Extent
    hit: list[tuple[int, str]]  # of optimizer state: a parameter's id, and the state's name
    type: str  # of an exception
    skipped_by: SkippedBy
    is_uncleared: bool  # the same value stayed in the gradients from one skipped update to the next
    # Of a trouble without NaN. Records, sites and parameters are as their own process numbers them.
    until: int  # the step at which it was certain
    position: int  # among the records, at its onset
    parameter: int  # one that it concerns
    record: int  # that wrote a poisoned state
    outlier: Number  # that an environment gave, and that poisoned one
    guard: int  # the site of the test that keeps the updates from being made
    setting: str  # the hyperparameter that makes them nothing
    capture: str  # the path of the step at its onset
