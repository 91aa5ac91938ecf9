"""Finding the cause of a birth, or of a loss that leapt."""

import math
from dataclasses import replace

from nandbg._base.op_facts import DIVISORS, LOGS
from nandbg._diagnosis.cause import arrivals, ends, samples
from nandbg._diagnosis.cause.values import Value, Values
from nandbg._diagnosis.cause.verdict import Blame
from nandbg._diagnosis.cause.walk import Walk, data_behind, is_saturated
from nandbg._diagnosis.cause.weights import blame_for_weight
from nandbg._diagnosis.facts import Facts
from nandbg._format.evidence import Provenance
from nandbg._format.inquiry import Inquiry, Trouble
from nandbg._format.sql import Source
from nandbg._reading import evidence, inquiries, training
from nandbg._reading.evidence import Site
from nandbg._reading.graph import loss_record
from nandbg._reading.numbering import process_in

_OVERFLOWING, _ANY_SIZE = 1.0, 1e-30  # the floors of the two walks
_NOTABLE = 1.0  # decades above its like, for an op that gave a large value from ordinary ones


def cause_of_birth(
    source: Source, facts: Facts, what: str, process: int, inquiry: Inquiry
) -> Blame:
    """`what` is the sentence that says how the origin failed, and `process` made the inquiry."""
    origin, search = facts.cause, _Search(source, process, inquiry)
    own = Blame("origin", origin.site, origin.birth["step"], "this op", what, None, None, False)
    arrived = arrivals.blame_for_arrival(source, facts, inquiry)
    if facts.provenance is not Provenance.COMPUTED:
        is_data = facts.provenance is Provenance.INPUT
        blame = arrived or replace(own, kind="input" if is_data else "origin")
        return search.with_samples(blame, None, f"{facts.kind}." if is_data else None)
    if arrived:
        return search.with_samples(arrived, None, None)
    if links := inquiry.get("links"):
        root = search.values.of_links(links)
    else:
        search = _Search(source, process_in(origin.birth["id"]), inquiry)
        root = _by_records(search.values, facts)
    if root.making == "solver":
        return ends.blame_for(source, search.values, [root])
    return search.behind(root, _OVERFLOWING, own)


def cause_of_growth(
    source: Source, process: int, parameter: int | None, step: int, is_thrown: bool = False
) -> Blame | None:
    """Of a parameter up to that step, or of the one that has grown most. None if it has not."""
    of_the_batch = _Search(source, process, Inquiry()).of_the_batch
    return blame_for_weight(source, process, parameter, step, of_the_batch, is_thrown)


def cause_of_record(source: Source, process: int, record: int) -> Blame | None:
    search = _Search(source, process, Inquiry())
    return search.behind_any(search.values.of_records({record: ("large", None)}), True)


def cause_of_loss(source: Source, process: int, step: int, may_be_weights: bool) -> Blame | None:
    """None if nothing behind that step's loss is out of the ordinary."""
    inquiry = inquiries.inquiry_at(source, process, step)
    search = _Search(source, process, inquiry)
    if links := inquiry.get("links"):
        roots = [search.values.of_links(links)]
    else:
        record = loss_record(source, process, step)
        roots = search.values.of_records({record: ("large", None)} if record else {})
    return search.behind_any(roots, may_be_weights)


class _Search:
    """Walks back from one value in one process, and says what it found."""

    def __init__(self, source: Source, process: int, inquiry: Inquiry) -> None:
        self._source, self._process, self._inquiry = source, process, inquiry
        self.values = Values(source, process)

    def behind_any(self, roots: list[Value], may_be_weights: bool) -> Blame | None:
        """For a value that is finite, and so need not be large in itself."""
        for root in roots:
            own = Blame("origin", root.site, root.step, "the loss", "", None, None, False)
            if (blame := self.behind(root, _ANY_SIZE, own, may_be_weights)).kind != "origin":
                return blame
        return None

    def behind(self, root: Value, floor: float, own: Blame, may_be_weights: bool = True) -> Blame:
        chain = Walk(self.values, floor).chain(root)
        end = chain[-1]
        blame = self._at_the_end(chain, may_be_weights) if len(chain) > 1 else None
        is_on_its_line = all(end.site[key] == own.site[key] for key in ("file", "line"))
        is_slight = end.trouble == "large" and end.decades(floor, False) < _NOTABLE
        if blame is None or (blame.kind == "computed" and (is_on_its_line or is_slight)):
            blame = own
        else:
            blame = replace(blame, links=[*blame.links, *ends.links_of(chain)])
        if blame.kind == "input":
            return self.with_samples(blame, end, samples.held_by(end))
        is_shared = any(one.is_one_of_many for one in root.operands or ()) or is_saturated(root)
        if is_shared and blame.kind in ("origin", "computed", "constant"):
            return blame
        data = end if end.is_data else data_behind(root)
        return self.with_samples(blame, data, None)

    def _at_the_end(self, chain: list[Value], may_be_weights: bool) -> Blame | None:
        end, source, step = chain[-1], self._source, chain[0].step
        if end.is_trained and may_be_weights:
            shape = end.stored.shape if end.stored else None
            parameter = end.parameter or training.grown_most(source, self._process, step, shape)
            is_thrown = end.trouble == "large"
            return blame_for_weight(
                source, self._process, parameter, step, self.of_the_batch, is_thrown, end
            )
        if end.is_trained:
            return None
        weights = [one for one in end.operands or () if one.is_trained and one.parameter]
        if weights and end.trouble == "large" and end.given is None:
            # No one weight is far out, but they may have grown together.
            parameter = max(weights, key=lambda one: one.decades(_ANY_SIZE, False)).parameter
            return (
                cause_of_growth(source, self._process, parameter, step) if may_be_weights else None
            )
        is_large_data = end.is_input and end.trouble == "large" and not end.name
        outlier = arrivals.blame_for_outlier(source, end.number, step) if is_large_data else None
        return outlier or ends.blame_for(source, self.values, chain)

    def of_the_batch(self, step: int) -> Blame | None:
        blame = cause_of_loss(self._source, self._process, step, may_be_weights=False)
        if blame is None or blame.kind == "computed":
            return None
        thrown = f"The update at step {step} then threw the weights out of range."
        return replace(blame, message=f"{blame.message} {thrown}", is_of_an_earlier_step=True)

    def with_samples(self, blame: Blame, data: Value | None, holds: str | None) -> Blame:
        batch = None if blame.is_of_an_earlier_step else self._inquiry.get("batch")
        getter: Site | None = None
        if batch and "site" in batch:
            id = self.values.base + batch["site"]
            getter = evidence.sites(self._source, {id}).get(id)
        return samples.with_samples(blame, batch, data, getter, holds)


def _by_records(values: Values, facts: Facts) -> Value:
    """The origin as a value, where its step was not replayed."""
    birth, wanted = facts.cause.birth, dict[int, tuple[Trouble, float | None]]()
    pole = DIVISORS.get(facts.op, 0 if facts.op in LOGS else None)
    for position, argument in enumerate(facts.arguments):
        if argument.get("record"):
            value, id = facts.value(position), values.base + argument["record"]
            if position == pole and value == 0:
                wanted = {id: ("small", 0.0)}
                break
            is_outside = facts.is_nan and value < 0 and position == 0
            wanted[id] = (
                "negative" if is_outside else "large",
                value if math.isfinite(value) else None,
            )
    root = Value("large", math.inf, birth["step"], facts.dtype, facts.cause.site)
    root.operands = values.of_records(wanted)
    return root
