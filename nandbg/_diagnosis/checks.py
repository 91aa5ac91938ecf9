"""The families of ops, and the longer conditions, that the table of reasons uses."""

import math

from nandbg._base.op_facts import AT_THE_EDGE, LOGS, ROOTS, SPREADS, family_of, names
from nandbg._diagnosis.facts import Facts
from nandbg._format.evidence import Provenance

TAKE_A_ROOT = ROOTS | {"std"}
LENGTHS = names("hypot atan2 linalg_vector_norm norm cdist_forward euclidean_dist")
DECOMPOSITIONS = names("linalg_eigh linalg_eig linalg_svd")
WITHOUT_POLES = names("mul add sub sum mean prod var linalg_vector_norm")
PRODUCTS = names("mm addmm bmm baddbmm mv dot convolution linear matmul")
_WITH_A_DOMAIN = ROOTS | LOGS | AT_THE_EDGE | {"log1p", "erfinv"}
_PADDING = names("full full_like new_full constant_pad_nd pad")
_PICKING = names("gather nll_loss_forward")
_SUMMING = names("sum scatter_add index_add scatter_reduce segment_reduce cumsum")
# A divisor this small takes the blame for an overflow: alone, it costs float16 most of its range.
_TINY_DIVISOR = 1e-3


def is_slope_at_zero(f: Facts, ops: frozenset[str]) -> bool:
    return f.phase == "backward" and f.forward_op in ops and f.divisor == 0


def is_row_masked(f: Facts) -> bool:
    row = f.details.get("row")
    if not row and "softmax" in f.op and f.is_nan and f.others:  # no operands came off the device
        return all(cause.birth["provenance"] is Provenance.DELIBERATE for cause in f.others)
    return row is not None and row["masked"] == row["length"]


def has_too_few_samples(f: Facts) -> bool:
    if f.op not in SPREADS or not f.tensors or not f.is_nan:
        return False
    samples = math.prod(f.tensors[0]["shape"]) / max(math.prod(f.details["shape"]), 1)
    correction = f.argument("correction").get("value", 1)
    return isinstance(correction, int | float) and samples <= correction


def are_all_ignored(f: Facts) -> bool:
    target, ignored = f.argument("target"), f.argument("ignore_index").get("value")
    if f.op == "div" and f.is_nan and f.divisor == 0:  # a sum over a count of its own
        return any("nll_loss" in str(op) for op in f.made_of[:1])
    return "nll_loss" in f.op and bool(target) and target["min"] == target["max"] == ignored


def is_nan_padding(f: Facts) -> bool:
    return f.provenance is Provenance.SCALAR and f.is_nan and f.op in _PADDING


def is_a_masked_product(f: Facts) -> bool:
    is_in_a_product = f.phase == "backward" and f.op == f.forward_op == "mul"
    return is_in_a_product and f.is_nan and f.read_inf and f.dropped_by is not None


def is_a_forbidden_choice(f: Facts) -> bool:
    is_a_difference = f.op in ("sub", "add") and f.is_nan and f.read_inf
    return is_a_difference and any(
        family_of(hop["op"]) in _PICKING
        for cause in f.others
        if cause.birth["provenance"] is Provenance.DELIBERATE
        for hop in cause.hops
        if hop["phase"] == "forward"
    )


def is_a_bare_softmax(f: Facts) -> bool:
    """The exponentials are summed, and then divided by that or taken the log of."""
    after = list(map(family_of, f.read_by))
    summed = next((at for at, op in enumerate(after) if op in _SUMMING), None)
    is_normalised = summed is not None and not {"div", "log"}.isdisjoint(after[summed:])
    return f.op == "exp" and overflows(f) and is_normalised


def is_outside_domain(f: Facts) -> bool:
    return f.is_nan and (f.op in _WITH_A_DOMAIN or (f.op == "pow" and f.x < 0))


def is_at_pole(f: Facts) -> bool:
    return f.op in ("atanh", "erfinv", "logit") and overflows(f)


def overflows(f: Facts) -> bool:
    return f.were_finite and not f.is_nan


def has_tiny_divisor(f: Facts) -> bool:
    return overflows(f) and abs(f.divisor) < _TINY_DIVISOR
