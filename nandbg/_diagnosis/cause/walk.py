"""Choosing, in the tree of values behind a trouble, the chain that leads to its first cause.

A large value is followed for as long as an operand is far above its own like. A zero, a negative
or an exact value is passed on by arithmetic alone, so it is followed to its ends, and the most
telling end counts.
"""

from nandbg._base.op_facts import SATURATING, family_of, names
from nandbg._diagnosis.cause.values import Value, Values

_NOTABLE = 0.5  # decades: batches differ by less
_LEAST_SHARE = 1 / 4  # of an op's excess, that its operand must show: two squarings make the rest
_MAX_RECORDS = 24  # hops outside the replayed step, each of which takes a few queries
_DRAWING_MASKS = names("bernoulli native_dropout")
_FAULTS = ("solver", "wrap", "cast", "epsilon")  # faults in themselves, however often they happen


class Walk:
    """One walk back. `floor` is the size under which a value is never too large."""

    def __init__(self, values: Values, floor: float) -> None:
        self._values, self._floor = values, floor
        self._hops = 0

    def chain(self, root: Value) -> list[Value]:
        """From the root to the cause. It is the root alone if nothing behind that is unusual."""
        best: tuple[int, list[Value]] = (0, [root])
        waiting = [([root], 0.0)]
        while waiting:
            chain, excess = waiting.pop()
            value = chain[-1]
            operands = self._operands(chain)
            onward = [(one, 0.0) for one in operands if one.trouble != "large"]
            onward += self._largest(
                value, excess, [one for one in operands if one.trouble == "large"]
            )
            waiting += [([*chain, one], theirs) for one, theirs in onward]
            # A large value stands out in itself, even if its other operands lead nowhere.
            is_an_end = all(one.trouble != "large" for one, _ in onward) if excess else not onward
            rank = _rank(value, is_large=excess > 0) if is_an_end and value is not root else 0
            if rank > best[0] or (rank == best[0] > 0 and len(chain) > len(best[1])):
                best = (rank, chain)
        return best[1]

    def _operands(self, chain: list[Value]) -> list[Value]:
        value = chain[-1]
        if value.operands is None:
            self._hops += 1
            if self._hops > _MAX_RECORDS or feeds_itself(chain):
                return []
        return self._values.operands_of(value)

    def _largest(
        self, value: Value, excess: float, operands: list[Value]
    ) -> list[tuple[Value, float]]:
        is_exponent = family_of(value.site["op"]) in SATURATING
        least = _NOTABLE if is_exponent else max(_NOTABLE, excess * _LEAST_SHARE)
        found = []
        for one in operands:
            # A constant that it has always read is no more unusual now than it was.
            decades = one.decades(self._floor, value.past is None or one.step == value.step)
            if (
                one.past is None and one.number == value.number
            ):  # a copy, with nothing else to go by
                decades, one.peers = excess, value.usual if one.peers is None else one.peers
            if decades >= least or one.making in _FAULTS:
                found.append((one, decades))
        best = max(found, key=lambda pair: (_is_fresh(pair[0], value), pair[1]), default=None)
        return [(best[0], max(best[1], _NOTABLE))] if best else []


def _is_fresh(operand: Value, reader: Value) -> bool:
    is_old = operand.stored is not None and operand.step < reader.step - 1
    return operand.is_trained or operand.past is not None or not is_old


def data_behind(root: Value) -> Value | None:
    """The nearest that came into the step as data, whether or not it is out of the ordinary."""
    return next((one for one in _all_behind(root) if one.is_data), None)


def is_saturated(root: Value) -> bool:
    """Whether it is at an edge because the model has grown sure, as it may of any sample."""
    return any(
        one.is_learnt and one.trouble != "large" and family_of(one.site["op"]) in SATURATING
        for one in _all_behind(root)
        if any(operand.trouble == "large" for operand in one.operands or ())
    )


def _all_behind(root: Value) -> list[Value]:
    found = [root]
    for value in found:
        found += value.operands or ()
    return found[1:]


def feeds_itself(chain: list[Value]) -> bool:
    """Whether the last value's site is on the chain at a later step too, as a carried state is."""
    last = chain[-1]
    return any(one.site["site"] == last.site["site"] and one.step > last.step for one in chain[:-1])


def _rank(end: Value, is_large: bool) -> int:
    """How much it says. 0 if it is ordinary."""
    if end.making in _FAULTS:
        return 5
    if end.is_trained:
        has_crossed = end.trouble == "negative" and end.given is not None and end.given >= 0
        return 4 if is_large or has_crossed or end.trouble == "small" else 0
    is_unusual = is_large or end.is_unusual
    if end.name:
        return 4 if is_unusual or end.is_loaded else 0
    if end.is_input:
        return 3 if is_unusual else 0
    if end.making == "random":
        return 2 if is_large or end.trouble == "small" else 0
    if end.making in ("constant", "test") and end.trouble != "exact":
        return 2 if is_unusual else 0
    # Rounding gives an exact value anywhere, and a ReLU gives zeros by design.
    is_telling = is_large or (end.past is not None and end.trouble != "exact" and is_unusual)
    return 1 if is_telling else 0


def is_dropout(value: Value) -> bool:
    """A mask that is drawn at random, by whichever ops."""
    is_a_mask = value.dtype == "bool" or family_of(value.site["op"]) in _DRAWING_MASKS
    return value.making == "random" and value.trouble == "small" and is_a_mask
