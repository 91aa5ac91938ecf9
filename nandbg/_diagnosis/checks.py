"""The families of ops, and the longer conditions, that the table of reasons uses."""

import math

from nandbg._diagnosis.facts import Facts

LOGS = ("log", "log2", "log10")
EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")
_SPREADS = ("std", "var", "std_mean", "var_mean")
CASTS = ("to_copy", "copy", "to")
ROOTS = ("sqrt", "rsqrt", "std")
LENGTHS = ("hypot", "atan2", "linalg_vector_norm", "norm", "cdist_forward", "euclidean_dist")
AT_THE_EDGE = ("acos", "asin", "acosh", "atanh")
DECOMPOSITIONS = ("linalg_eigh", "linalg_eig", "linalg_svd")
WITHOUT_POLES = ("mul", "add", "sub", "sum", "mean", "prod", "var", "linalg_vector_norm")
_BOUNDED = ("acos", "asin", "atanh", "erfinv")


def is_slope_at_zero(f: Facts, ops: tuple[str, ...]) -> bool:
    return f.phase == "backward" and f.forward_op in ops and f.divisor == 0


def is_row_masked(f: Facts) -> bool:
    row = f.details.get("row", {})
    if not row and "softmax" in f.op and f.is_nan and f.others:  # no operands came off the device
        return all(cause.birth["provenance"] == "deliberate" for cause in f.others)
    return bool(row) and row["masked"] == row["length"]


def has_too_few_samples(f: Facts) -> bool:
    if f.op not in _SPREADS or not f.tensors or not f.is_nan:
        return False
    samples = math.prod(f.tensors[0]["shape"]) / max(math.prod(f.details["shape"]), 1)
    return bool(samples <= f.argument("correction").get("value", 1))


def are_all_ignored(f: Facts) -> bool:
    target, ignored = f.argument("target"), f.argument("ignore_index").get("value")
    return "nll_loss" in f.op and bool(target) and target["min"] == target["max"] == ignored


def is_outside_domain(f: Facts) -> bool:
    has_domain = f.op in ("sqrt", "rsqrt", "log1p", "acosh", *LOGS, *_BOUNDED)
    return f.is_nan and (has_domain or (f.op == "pow" and f.x < 0))


def is_at_pole(f: Facts) -> bool:
    return f.op in ("atanh", "erfinv", "logit") and overflows(f)


def overflows(f: Facts) -> bool:
    return f.were_finite and not f.is_nan


def is_product(f: Facts) -> bool:
    return f.op in ("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution", "linear", "matmul")
