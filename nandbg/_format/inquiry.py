"""What the replays of a troubled step found out. They are facts: the diagnosis judges them.

Sites and records are numbered as their own process numbers them.
"""

from typing import Literal, NotRequired, TypedDict

from nandbg._format.evidence import Number

# What is the matter with a finite value. An exact one is fatal only for being just that number.
Trouble = Literal["large", "small", "negative", "exact"]
# How a value came about, where that is not plain arithmetic.
Making = Literal["outside", "constant", "random", "cast", "wrap", "epsilon", "solver", "test"]
Outcome = Literal["fails", "finite", "differs"]


class Setting(TypedDict):
    """The last time that something other than an optimizer's update gave a tensor its values."""

    record: int
    step: int
    load_site: int  # 0 unless it was a load_state_dict


class Link(TypedDict):
    """One element of one tensor that the trouble depends on."""

    parent: int  # the link that was computed from it, or -1
    site: int  # 0 if it came from outside the step
    record: int
    step: int
    output: int
    trouble: Trouble
    value: Number
    dtype: str
    usual: Number | None  # the size of its peers in the tensor, if it has enough of them
    share: float  # of the tensor's elements that have the same trouble
    is_learnt: bool  # it depends on a weight
    making: NotRequired[Making]
    # The number that such a making started from, or a solver's info. Or else a large factor.
    given: NotRequired[Number]
    name: NotRequired[str]  # of a parameter, a buffer or an optimizer's state
    parameter: NotRequired[int]
    setting: NotRequired[Setting]


class Sample(TypedDict):
    """One row of a batch."""

    row: int
    index: int | None  # in the Dataset or the table. For an iterable one, the count of items
    proved: bool  # the step is finite without it, and without the others that are listed


class Batch(TypedDict):
    """The batch of a step, and what leaving samples out of it showed."""

    size: int
    samples: list[Sample]
    is_shared: NotRequired[bool]  # each half of it fails without the other
    source: NotRequired[str]  # the Dataset's class, or the variable that holds the table
    is_iterable: NotRequired[bool]
    worker: NotRequired[int]
    site: NotRequired[int]  # where that Dataset returns an item


class Attempt(TypedDict):
    """A replay with one change to the op that failed."""

    change: str
    outcome: Outcome


class Inquiry(TypedDict, total=False):
    """Each part is missing if it did not apply, or there was no time for it."""

    of_the_loss_at: int  # the step, if it is into a loss that leapt and not into a birth
    links: list[Link]
    batch: Batch
    attempts: list[Attempt]
    holders: list[str]  # the parameters and buffers that hold an input's value as it came in
