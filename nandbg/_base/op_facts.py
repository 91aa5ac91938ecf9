"""What is known of ops and dtypes by their names alone, for the tracer and for readers."""

from typing import NamedTuple


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def family_of(op: str | None) -> str:
    """`_foreach_div_`, `div_` and `div` are all `div`."""
    return str(op).removeprefix("_foreach_").strip("_")


# The position of the operand that the op divides by.
DIVISORS = {"div": 1, "floor_divide": 1, "remainder": 1, "fmod": 1, "addcdiv": 2}
DIVISORS |= {"reciprocal": 0, "rsqrt": 0}

LOGS = names("log log2 log10")
ROOTS = names("sqrt rsqrt")
# Their slope is infinite at 0. Unlike a division's, it does not hold the operand's square.
STEEP_AT_ZERO = LOGS | ROOTS
# The position of the operand at whose zero the result or the slope is infinite.
POLES = {op: DIVISORS[op] for op in ("div", "addcdiv", "reciprocal")}
POLES |= dict.fromkeys(STEEP_AT_ZERO, 0)

EXPONENTIALS = names("exp exp2 expm1 cosh sinh")
# A large operand gives exactly the end of their range.
SATURATING = EXPONENTIALS | names("sigmoid tanh softmax softplus erf erfc")
AT_THE_EDGE = names("acos asin acosh atanh")  # their domain ends at 1
SPREADS = names("std var std_mean var_mean")
CASTS = names("to_copy copy to")

# They often make NaN or Inf of finite operands.
OFTEN_GIVE_BIRTH = names("div reciprocal log log1p log2 sqrt rsqrt exp pow std var acos atanh")
# Run in place, they overwrite the one operand that would explain their birth.
RISKY_IN_PLACE = names("div_ log_ log1p_ log2_ log10_ sqrt_ rsqrt_ exp_ pow_ reciprocal_ atanh_")

# Their last output is the index of a score that they chose.
CHOOSERS = names("argmax argmin max min topk sort")

# They write a scalar argument as it is, so an infinite one is a mask.
FILLS = names("""
    full full_like new_full fill masked_fill index_fill scalar_tensor scatter constant_pad_nd pad
    where threshold fill_diagonal nan_to_num""")
# Scalar arguments for which infinity only means "no bound" or "the max norm".
BOUND_ARGUMENTS = names("min max min_val max_val ord p threshold")


class Limits(NamedTuple):
    """The range of a floating-point dtype."""

    largest: float
    smallest: float  # above 0, counting subnormal numbers


LIMITS = {
    "float16": Limits(65504.0, 2.0**-24),
    "bfloat16": Limits((2 - 2.0**-7) * 2.0**127, 2.0**-133),
    "float32": Limits((2 - 2.0**-23) * 2.0**127, 2.0**-149),
    "float64": Limits((2 - 2.0**-52) * 2.0**1023, 2.0**-1074),
}


def epsilon_for(dtype: str | None) -> str:
    """One that the dtype can add to 0, and divide by."""
    return "1e-4" if dtype == "float16" else "1e-8"


def margin_for(dtype: str | None) -> str:
    """One that the dtype can take from 1."""
    return {"float16": "1e-3", "bfloat16": "1e-2"}.get(str(dtype), "1e-6")
