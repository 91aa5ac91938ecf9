"""How an op passes a trouble on, as a small divisor gives a large quotient, or makes it itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nandbg._base.op_facts import (
    AT_THE_EDGE,
    CASTS,
    DIVISORS,
    LOGS,
    ROOTS,
    SATURATING,
    SPREADS,
    names,
)
from nandbg._format.inquiry import Making, Trouble
from nandbg._replay.kernels import kernel_named
from nandbg._replay.machine import REFUSALS, at
from nandbg._replay.step import Output, View, with_leaves
from nandbg.tracer._inquiry.dependence import Element, Index, Ran, number_at

TINY = 1e-3  # squared twice, it is lost beside 1 in any dtype
_SUMS = names("add sub rsub")
_TESTS = names("eq ne gt ge lt le")
_WRAPPING = _SUMS | names("mul neg abs pow sum cumsum prod cumprod mm bmm dot lshift")
_EDGED = AT_THE_EDGE | names("log1p logit erfinv")
_LEAST_TERM = 0.1  # of a sum: a smaller term did not make it large
_SETTINGS = names("dim alpha reduction ignore_index correction diagonal")  # not operands

Passed = tuple[Element, Trouble]


class Made(NamedTuple):
    """How an op made a value, if not by plain arithmetic, and from which number."""

    making: Making
    given: float | None = None


def at_a_birth(ran: Ran, value: float, elements: list[Element]) -> list[Passed]:
    """What was the matter with the finite operands of an op that gave NaN or Inf."""
    finite = [one for one in elements if math.isfinite(one.value)]
    for one in finite:
        x, is_first = one.value, one.position == 0
        if x == 0 and (_divides(ran, one) or ran.name in LOGS):
            return [(one, "small")]
        if is_first and ran.name in _EDGED:
            return [(one, "large" if abs(x) > 1 else "exact")]
        has_a_domain = (is_first and ran.name in LOGS | ROOTS | {"pow"}) or ran.name == "xlogy"
        if has_a_domain and x < 0 and math.isnan(value):
            return [(one, "negative")]
    # Beside an infinite operand, the finite ones are bystanders.
    return list(passed_on(ran, "large", value, finite)) if len(finite) == len(elements) else []


def passed_on(
    ran: Ran, trouble: Trouble, value: float, elements: list[Element]
) -> Iterator[Passed]:
    for one in elements:
        if math.isfinite(one.value) and (theirs := _BEHIND[trouble](ran, one, value)):
            yield one, theirs


def _divides(ran: Ran, element: Element) -> bool:
    if ran.name == "pow":
        return element.position == 0 and isinstance(ran.args[1], int | float) and ran.args[1] < 0
    return DIVISORS.get(ran.name) == element.position


def _behind_large(ran: Ran, element: Element, value: float) -> Trouble | None:
    size = abs(element.value)
    if _divides(ran, element) or (ran.name in LOGS and size < 1):
        return "small" if size < 1 else None
    is_minor = ran.name in _SUMS and math.isfinite(value) and size < _LEAST_TERM * abs(value)
    return None if is_minor or not size else "large"


def _behind_small(ran: Ran, element: Element, value: float) -> Trouble | None:
    size = abs(element.value)
    if _divides(ran, element) or (ran.name in SATURATING and size > 1):
        return "large" if size > 1 else None
    if size < TINY and not (ran.name in _SUMS and size > 2 * abs(value)):
        return "small"
    return "exact" if ran.name in _SUMS | SPREADS | LOGS else None  # they cancelled


def _behind_negative(ran: Ran, element: Element, value: float) -> Trouble | None:
    is_subtracted = (ran.name, element.position) in (("sub", 1), ("rsub", 0), ("neg", 0))
    if is_subtracted:
        return "large" if element.value > 0 else None
    return "negative" if element.value < 0 else None


def _behind_exact(ran: Ran, element: Element, value: float) -> Trouble | None:
    if ran.name in SATURATING and abs(element.value) > 1:
        return "large"
    if element.value == 0:
        return "small"
    return "exact" if abs(element.value) == abs(value) or ran.name in _SUMS else None


_BEHIND = {
    "large": _behind_large,
    "small": _behind_small,
    "negative": _behind_negative,
    "exact": _behind_exact,
}


def failure_of(ran: Ran) -> Made | None:
    """The solvers named `_ex` raise nothing, and return what went wrong as their last result."""
    if not ran.name.endswith("_ex") or not isinstance(info := ran.outputs[-1], Tensor):
        return None
    return Made("solver", float(info.max())) if info.numel() and info.any() else None


def making_of(
    ran: Ran, output: Output, index: Index, trouble: Trouble, value: float, given: list[Element]
) -> Made | None:
    assert isinstance(output.value, View)
    dtype, numbers = output.value.dtype, _numbers(ran)
    if ran.name in CASTS and given and given[0].view.dtype != dtype:
        before = given[0].value
        is_lost = value != before and (trouble == "exact" or abs(value - before) > abs(before) / 2)
        return Made("cast", before) if is_lost and math.isfinite(before) else None
    if (exact := _unwrapped(ran, output, index)) is not None and abs(exact - value) > abs(
        exact
    ) / 2:
        return Made("wrap", exact)
    if value in (0, 1, -1) and dtype.is_floating_point:
        rounded = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(dtype).tolist()
        lost = [x for x, held in zip(numbers, rounded, strict=True) if x != held == value]
        if lost:
            return Made("epsilon", lost[0])
    if ran.name in _TESTS:
        return Made("test", next(iter(numbers), None))
    if ran.entry.random and (not given or (trouble == "small" and "dropout" in ran.name)):
        return Made("random")
    if given:
        is_a_number = any(math.isclose(x, value, rel_tol=0.01) for x in numbers)
        is_a_constant = is_a_number and all(one.value != value for one in given)
    else:
        is_a_constant = bool(numbers) or not ran.entry.reads
    return Made("constant", value) if is_a_constant else None


def largest_number(ran: Ran) -> float | None:
    """Of the Python numbers that it computes with, as a factor: a divisor counts by its inverse."""
    factors = [1 / x if ran.name == "div" and x else x for x in _numbers(ran)]
    return max(factors, key=abs, default=None)


def _numbers(ran: Ran) -> list[float]:
    return [
        float(value)
        for name, value in zip(ran.op.arguments, ran.args, strict=True)
        if type(value) in (int, float) and name not in _SETTINGS and math.isfinite(value)
    ]


def _unwrapped(ran: Ran, output: Output, index: Index) -> float | None:
    """What integer arithmetic would have given with room enough."""
    assert isinstance(output.value, View)
    dtype = output.value.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return None
    if ran.name not in _WRAPPING:
        return None

    def widened(value: object) -> object:
        if isinstance(value, Tensor):
            return value.to("cpu", torch.float64, copy=True)
        return None if isinstance(value, torch.dtype) else value

    args = with_leaves(ran.args, widened)
    try:
        results = kernel_named(ran.entry.op)(args)
    except REFUSALS:
        return None
    return number_at(at(args if output.position < 0 else results, output), index)
