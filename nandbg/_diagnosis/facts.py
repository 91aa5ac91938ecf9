"""What is known about one birth, in the terms that the table of reasons asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nandbg._base.op_facts import CASTS, DIVISORS, LIMITS, epsilon_for, family_of, margin_for
from nandbg._base.text import location, number
from nandbg._format.evidence import Argument, BirthDetails, Phase, Provenance
from nandbg._reading.evidence import Cause, Hop, SiteFate

_INFIX = {"div": "/", "mul": "*", "add": "+", "sub": "-", "pow": "**"}
_MAX_TERMS = 4  # addcdiv has as many; a longer call is no easier to read than its ranges
_DEFAULTS = {"alpha": 1}
_SETTINGS = ("dim", "reduction")  # numbers that are not operands


@dataclass(frozen=True)
class Facts:
    """One birth and its circumstances, as the values and phrases that reasons are written in."""

    cause: Cause
    others: Sequence[Cause]  # the other births that reached the harm
    dropped_by: SiteFate | None  # the forward op that discarded this line's non-finite results
    made_of: Sequence[str | None] = ()  # the op behind each operand
    read_by: Sequence[str] = ()  # the forward ops just after it

    @property
    def details(self) -> BirthDetails:
        return self.cause.birth["details"]

    @property
    def op(self) -> str:
        return family_of(self.cause.site["op"])

    @property
    def forward_op(self) -> str:
        return (self.cause.site["forward_op"] or "").strip("_")

    @property
    def phase(self) -> Phase | None:
        return self.cause.site["phase"]

    @property
    def via(self) -> str:
        return self.cause.site["via"] or ""

    @property
    def region(self) -> str:
        return self.cause.site["region"] or "a function"

    @property
    def moment(self) -> str:
        return moment_of(self.details)

    @property
    def provenance(self) -> Provenance:
        return self.cause.birth["provenance"]

    @property
    def is_nan(self) -> bool:
        return self.cause.birth["kind"] == "nan"

    @property
    def kind(self) -> str:
        return "NaN" if self.is_nan else "Inf"

    @property
    def dtype(self) -> str:
        return self.details.get("dtype", "its dtype")

    @property
    def limit(self) -> str:
        if self.dtype not in LIMITS:
            return self.dtype
        digits = 5 if self.dtype == "float16" else 3  # its limit is known by all five
        return f"{self.dtype} (largest value {number(LIMITS[self.dtype].largest, digits)})"

    @property
    def epsilon(self) -> str:
        return epsilon_for(self.dtype)

    @property
    def margin(self) -> str:
        return margin_for(self.dtype)

    @property
    def exponent(self) -> int:
        """One whose exp its dtype can hold."""
        return 10 if self.dtype == "float16" else 20

    @property
    def allocator(self) -> str:
        return "empty" if "empty" in self.op else self.op

    @property
    def arguments(self) -> list[Argument]:
        return self.details.get("arguments", [])

    @property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if "shape" in argument]

    @property
    def were_finite(self) -> bool:
        """At the first bad element, where that is known."""
        return "arguments" in self.details and all(
            math.isfinite(float(t["at"][0])) if t.get("at") else not (t["nan"] or t["inf"])
            for t in self.tensors
        )

    @property
    def read_inf(self) -> bool:
        return any(tensor["inf"] for tensor in self.tensors)

    @property
    def is_empty(self) -> bool:
        return any(0 in tensor["shape"] for tensor in self.tensors[:1])

    @property
    def x(self) -> float:
        """The first operand at the first bad element. NaN if it was not kept."""
        return self.value(0)

    @property
    def y(self) -> float:
        return self.value(1)

    @property
    def divisor(self) -> float:
        if self.op == "pow" and self.y < 0:
            return self.x
        return self.value(DIVISORS[self.op]) if self.op in DIVISORS else math.nan

    @property
    def bad_scalar(self) -> str:
        values = [(a["name"], _as_float(a.get("value", 0))) for a in self.arguments]
        bad = [f"{name} = {number(v)}" for name, v in values if v and not math.isfinite(v)]
        return bad[0] if bad else self.kind

    @property
    def infinity(self) -> str:
        """Where the infinity that this op read came from."""
        masks = [cause for cause in self.others if cause.birth["kind"] == "inf"]
        if not masks:
            return "an infinity"
        return f"the infinity from {location(masks[0].site['file'], masks[0].site['line'])}"

    @property
    def dropper(self) -> str:
        fate = self.dropped_by
        return f"{fate['op']} at {location(fate['file'], fate['line'])}" if fate else "nothing"

    def is_masked_too_late(self, path: list[Hop]) -> bool:
        """Whether it was kept out of the loss, and backward read it from a saved tensor."""
        phases = [hop["phase"] for hop in path]
        return bool(self.dropped_by) and self.phase != "backward" and "backward" in phases

    def first_nan(self) -> "Facts | None":
        """The later birth that turned this one's Inf into NaN."""
        later = (cause for cause in self.others if cause.birth["kind"] == "nan")
        found = None if self.is_nan else next(later, None)
        return None if found is None else Facts(found, [self.cause], None)

    def argument(self, name: str) -> Argument:
        return next((one for one in self.arguments if one["name"] == name), Argument())

    def value(self, position: int, element: int = 0) -> float:
        argument = self.arguments[position] if position < len(self.arguments) else {}
        if samples := argument.get("at"):
            return float(samples[min(element, len(samples) - 1)])
        value = _number_in(argument)
        return math.nan if value is None else value

    def expression(self, element: int) -> str | None:
        """The sum that went wrong, such as `0 / 0 = NaN`, if every operand is known."""
        results = self.details.get("results", [])
        known = ["at" in tensor or tensor.get("overwritten") for tensor in self.tensors]
        if element >= len(results) or not (known and all(known)):
            return None
        terms = [
            "x" if argument.get("overwritten") else number(self.value(position, element))
            for position, argument in enumerate(self.arguments)
            if "shape" in argument or _is_operand(argument)
        ]
        if len(terms) > _MAX_TERMS:
            return None
        result = number(float(results[element]))
        if self.op in _INFIX and len(terms) == 2:
            left, right = (f"({t})" if t.startswith("-") and self.op == "pow" else t for t in terms)
            return f"{left} {_INFIX[self.op]} {right} = {result}"
        if self.op in ("add", "sub") and len(terms) == 3:
            return f"{terms[0]} {_INFIX[self.op]} {terms[2]} * {terms[1]} = {result}"
        if self.op == "addcdiv" and len(terms) == 4:
            return f"{terms[0]} + {terms[3]} * {terms[1]} / {terms[2]} = {result}"
        name = self.dtype if self.op in CASTS else self.op
        return f"{name}({', '.join(terms)}) = {result}"


def moment_of(details: BirthDetails) -> str:
    """Where and when an environment gave a value, to follow the name of the part."""
    if "episode" not in details:
        return ""
    key = f" {details['key']!r}" if "key" in details else ""
    which = f" of environment {details['environment']}" if "environment" in details else ""
    return f"{key}, at time step {details['time_step']} of episode {details['episode']}{which}"


def _as_float(value: object) -> float | None:
    """Details are JSON, where NaN and the infinities are strings."""
    if isinstance(value, str):
        return float(value) if value in ("NaN", "Infinity", "-Infinity") else None
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _number_in(argument: Argument) -> float | None:
    """A bool is a flag, except as the operand in `x * True`."""
    value = argument.get("value")
    return _as_float(int(value) if type(value) is bool and argument["name"] == "other" else value)


def _is_operand(argument: Argument) -> bool:
    value, name = _number_in(argument), argument["name"]
    return value is not None and _DEFAULTS.get(name) != value and name not in _SETTINGS
