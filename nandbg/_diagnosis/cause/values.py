"""The finite values behind a trouble, as a tree, and how far each is out of the ordinary.

Inside a replayed step a value is one element. Before it, only the extremes of records are known.
"""

import math
from dataclasses import dataclass, field

from nandbg._base.op_facts import CASTS, FILLS, LIMITS, family_of, names
from nandbg._format.inquiry import Link, Making, Setting, Trouble
from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source
from nandbg._reading import evidence, pasts
from nandbg._reading.evidence import LOST_SITE, Site
from nandbg._reading.pasts import Past, Stored

_COPYING = CASTS | names("clone cat stack index index_select gather embedding index_put flip")
_RARE = 0.3  # of a tensor: a trouble that more of its elements have is the tensor's nature
_USUAL_SIZE = 10.0  # where there is neither a past nor a peer to go by
_AS_SET = 3.0  # a weight within this factor of what it was set to has not been trained there


@dataclass(eq=False)
class Value:
    """One finite value, with the op that wrote it."""

    trouble: Trouble
    number: float
    step: int
    dtype: str | None
    site: Site = field(default_factory=LOST_SITE.copy)
    output: int = 0
    peers: float | None = None  # their usual size
    share: float | None = None  # of its tensor's elements that have the same trouble
    is_learnt: bool = False
    making: Making | None = None
    given: float | None = None
    name: str | None = None
    parameter: int | None = None
    setting: Setting | None = None
    is_trained: bool = False  # an optimizer's updates have made it what it is
    stored: Stored | None = None  # set outside the step, where the walk goes on by records
    operands: "list[Value] | None" = None
    past: Past | None = None

    @property
    def is_input(self) -> bool:
        return self.site["phase"] == "input" or (self.making == "outside" and not self.stored)

    @property
    def is_data(self) -> bool:
        is_from_outside = self.stored is not None or self.making == "outside"
        return is_from_outside and not (self.name or self.is_learnt or self.is_trained)

    @property
    def usual(self) -> float | None:
        return self.past.early if self.past else self.peers

    def decades(self, floor: float, is_new: bool) -> float:
        """How far a large value is above its like. `is_new`: it has not long been read so."""
        size = math.log10(max(abs(self.number), 1e-300))
        found = size - math.log10(max(self.usual, floor)) if self.usual is not None else 0
        has_no_like = self.past is None and (is_new or self.is_loaded)
        return max(found, size - math.log10(_USUAL_SIZE)) if has_no_like else found

    @property
    def is_loaded(self) -> bool:
        return bool(self.setting and self.setting["load_site"]) and not self.is_trained

    @property
    def is_one_of_many(self) -> bool:
        """Of values that are all about as large, one had to be the first to fail."""
        is_large = self.trouble == "large" and abs(self.number) > _USUAL_SIZE
        return is_large and (self.share or 0) > 1 / 2

    @property
    def is_unusual(self) -> bool:
        """Of a value that is small, negative or exact."""
        past, is_rare = self.past, self.share is not None and self.share < _RARE
        if past is None or self.trouble == "exact":
            return is_rare or (self.trouble == "small" and (self.share == 1 or bool(self.name)))
        if self.trouble == "negative":
            return past.lowest >= 0
        is_all_new = self.share == 1 and past.least > 10 * abs(self.number)
        return past.lowest > 10 * abs(self.number) or is_all_new or (past.lowest < 0 and is_rare)


class Values:
    """Builds one process's values from an inquiry's links, and from records when asked."""

    def __init__(self, source: Source, process: int) -> None:
        self._source, self.base = source, process * PROCESS_SPAN

    def of_links(self, links: list[Link]) -> Value:
        """Returns the root. A link that the tracer gave up on has no site, and is left out."""
        sites = evidence.sites(self._source, {self.base + link["site"] for link in links})
        outside = [link for link in links if link.get("making") == "outside"]
        settings = [link["setting"] for link in outside if "setting" in link]
        ids = [*(one["record"] for one in outside), *(one["record"] for one in settings)]
        stored = pasts.records(self._source, (self.base + id for id in ids if id))
        values: list[Value] = []
        for link in links:
            values.append(value := self._of_link(link))
            value.site = sites.get(self.base + link["site"], value.site)
            if value.making == "outside":
                self._from_outside(value, stored, self.base + link["record"])
            if link["parent"] >= 0 and (link["site"] or value.making):
                parent = values[link["parent"]]
                parent.operands = [*(parent.operands or ()), value]
        self._complete(values)
        return values[0]

    def _of_link(self, link: Link) -> Value:
        usual, given = link["usual"], link.get("given")
        return Value(
            link["trouble"],
            float(link["value"]),
            link["step"],
            link["dtype"],
            output=link["output"],
            peers=None if usual is None else float(usual),
            share=link["share"],
            is_learnt=link["is_learnt"],
            making=link.get("making"),
            given=None if given is None else float(given),
            name=link.get("name"),
            parameter=self.base + link["parameter"] if "parameter" in link else None,
            setting=link.get("setting"),
            operands=[],
        )

    def _from_outside(self, value: Value, stored: dict[int, Stored], writer: int) -> None:
        value.stored, value.operands = stored.get(writer), None
        if value.setting is None:
            return
        first = stored.get(self.base + value.setting["record"])
        is_untouched = writer == self.base + value.setting["record"]
        if is_untouched or (first and _was_so_from_the_start(value, first)):
            value.stored = first
        elif value.parameter:
            value.is_trained = True
            value.peers = abs(first.extreme or 0) if first else value.peers
            value.given = first.min if first else None
        else:
            value.setting = None

    def of_records(self, wanted: dict[int, tuple[Trouble, float | None]]) -> list[Value]:
        """By a record's id: the trouble, and the number if more is known than its extremes."""
        values = []
        for stored in pasts.records(self._source, wanted).values():
            trouble, number = wanted[stored.id]
            number = _extreme(stored, trouble) if number is None else number
            if number is not None:
                values.append(Value(trouble, number, stored.step, stored.dtype, stored=stored))
        self._complete(values)
        return values

    def operands_of(self, value: Value) -> list[Value]:
        if value.is_loaded:
            return []
        if value.operands is None:
            is_an_end = value.is_trained or value.is_input or not value.stored
            value.operands = [] if is_an_end else self._by_records(value)
            for operand in value.operands if family_of(value.site["op"]) in _COPYING else ():
                operand.name = operand.name or value.name
                operand.peers, operand.share = value.peers, value.share
        return value.operands

    def _by_records(self, value: Value) -> list[Value]:
        stored, op = value.stored, family_of(value.site["op"])
        assert stored is not None
        if value.trouble == "large" and abs(value.number) > 2 * abs(stored.extreme or 0):
            # The last write to a buffer is seldom the one that put this element there.
            first = pasts.first_holding(self._source, value.number, stored.id)
            return self.of_records({first: ("large", value.number)}) if first else []
        if not stored.inputs and op in FILLS | {"zeros", "zero"}:
            value.making, value.given = "constant", value.number
        if value.trouble != "large" and op not in _COPYING:
            return []
        ids = pasts.all_inputs(self._source, stored)
        if op in CASTS and (lost := self._lost_in_a_cast(value, ids)) is not None:
            value.making, value.given = "cast", lost
            return []
        return self.of_records(dict.fromkeys(ids, (value.trouble, None)))

    def _lost_in_a_cast(self, value: Value, ids: list[int]) -> float | None:
        before = next(iter(pasts.records(self._source, ids[-1:]).values()), None)
        limits = LIMITS.get(str(value.dtype))
        if before is None or before.dtype == value.dtype or value.number != 0 or not limits:
            return None
        return before.min if before.min and 0 < before.min < limits.smallest else None

    def _complete(self, values: list[Value]) -> None:
        """With the sites of those that are records, and each site's past."""
        stored = [value for value in values if value.stored]
        sites = evidence.sites(self._source, {one.stored.site_id for one in stored if one.stored})
        for value in stored:
            assert value.stored is not None
            value.site = sites.get(value.stored.site_id, value.site)
            value.output, value.step = value.stored.output, value.stored.step
            is_a_state = value.name and not value.parameter and value.trouble != "large"
            is_updated = value.site["phase"] == "optimizer" and not value.is_loaded
            value.is_trained |= is_updated and not is_a_state
            value.making = None
        # In the optimizer one site serves every parameter, so its past says little of any one.
        known = [one for one in values if one.site["site"] and not (one.is_trained and one.setting)]
        for step in sorted({value.step for value in known})[-4:]:
            then = [value for value in known if value.step == step]
            found = pasts.pasts(self._source, {value.site["site"] or 0 for value in then}, step)
            for value in then:
                value.past = found.get((value.site["site"] or 0, value.output))


def _extreme(stored: Stored, trouble: Trouble) -> float | None:
    """None unless the record shows that it has an element with this trouble."""
    if trouble == "large" or stored.min is None:
        return stored.extreme
    has_it = {"small": 0 <= stored.min < 1e-3, "negative": stored.min < 0}.get(trouble)
    return stored.min if has_it else None


def _was_so_from_the_start(value: Value, first: Stored) -> bool:
    if first.min is None or first.max is None:
        return False
    if value.trouble == "large":
        return abs(first.extreme or 0) * _AS_SET >= abs(value.number)
    return first.min < 0 if value.trouble == "negative" else first.min <= value.number <= first.max
