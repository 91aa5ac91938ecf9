"""Why an op makes NaN or Inf, and what to do about it. The first reason that applies is given.

To add one, put a row above the more general rows, list it in docs/diagnosis.md, and give it a
program in tests/unit/diagnosis/reasons.toml. `what` and `fix` are formatted with `f`, the birth's
Facts. A comparison with an operand that was not kept is false, so such a birth falls through to a
row that claims less.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nandbg._base.op_facts import AT_THE_EDGE, CASTS, EXPONENTIALS, LOGS, names
from nandbg._diagnosis import checks
from nandbg._diagnosis.facts import Facts
from nandbg._format.evidence import COMPILED_REGION, Provenance


class Reason(NamedTuple):
    """One way in which a value becomes non-finite: how to recognise it, say it and mend it."""

    code: str
    applies: Callable[[Facts], object]
    what: str
    fix: str


FIND_THE_COMPILED_LINE = (
    'For the exact line, run it again with NANDBG_COMPILED=eager or install(compiled="eager").'
)

_VALUES_FROM_OUTSIDE = (
    Reason(
        "uninitialised",
        lambda f: f.provenance is Provenance.UNINITIALISED,
        "Memory from torch.{f.allocator} held {f.kind}, and no torch op had written over it",
        "Initialise it, with torch.zeros or an nn.init function.",
    ),
    Reason(
        "inside-a-kernel",
        lambda f: f.provenance is Provenance.KERNEL,
        "{f.op} gave {f.kind}, in memory that no torch op had written: a kernel of its own did, or "
        "left it unwritten",
        "Run the same inputs through a version of it in plain torch ops, which can be traced.",
    ),
    Reason(
        "from-the-environment",
        lambda f: f.provenance is Provenance.ENVIRONMENT,
        "{f.via} returned {f.kind} in its {f.cause.site[name]}{f.moment}",
        "Find out why the environment gave that. Until then, end or drop such episodes in a "
        "wrapper, so that the value reaches no buffer or running average.",
    ),
    Reason(
        "inside-compiled",
        lambda f: f.op == COMPILED_REGION,
        "{f.kind} was born inside what torch.compile made of {f.region}, whose fused ops cannot be "
        "told apart",
        FIND_THE_COMPILED_LINE,
    ),
    Reason(
        "from-another-rank",
        lambda f: f.provenance is Provenance.RECEIVED,
        "{f.kind} arrived from another process, through a collective",
        "Trace every rank into one run. If none of them held the value, the reduction overflowed.",
    ),
    Reason(
        "infinite-constant",
        lambda f: f.provenance is Provenance.DELIBERATE,
        "An infinity was written on purpose, and nothing removed it",
        "Use a large finite value such as torch.finfo(x.dtype).min, or leave the masked elements "
        "out before they reach the loss.",
    ),
    Reason(
        "non-finite-input",
        lambda f: f.provenance is Provenance.INPUT,
        "No recorded torch op computed this tensor, and it already held {f.kind}",
        "Check what produced it (NumPy, a data set, a file, another process or a compiled kernel), "
        "and drop or fill the bad values before any arithmetic on them.",
    ),
    Reason(
        "non-finite-hyperparameter",
        lambda f: f.provenance is Provenance.SCALAR and f.phase == "optimizer",
        "The optimizer used a Python number that was not finite ({f.bad_scalar})",
        "Check the learning rate and its schedule at this step, and clamp the schedule's progress "
        "to the range that it was written for.",
    ),
    Reason(
        "nan-padding",
        checks.is_nan_padding,
        "A tensor was padded or filled with NaN, which no mask on scores or weights removes: 0*NaN "
        "is NaN",
        "Pad with 0, or set the padded places to 0 before any arithmetic, as with x.nan_to_num().",
    ),
    Reason(
        "non-finite-scalar",
        lambda f: f.provenance is Provenance.SCALAR,
        "{f.op} was given a Python number that was not finite ({f.bad_scalar})",
        "Check that number with math.isfinite where it is computed.",
    ),
)

_IN_BACKWARD = (
    Reason(
        "masked-product",
        checks.is_a_masked_product,
        "The backward of a product multiplied a zero gradient by {f.infinity}. Selecting from the "
        "result afterwards hides that from the loss, but not from backward",
        "Replace the infinite elements before the product, as in logp.masked_fill(illegal, 0).",
    ),
    Reason(
        "where-gradient-trap",
        lambda f: f.phase == "backward" and f.dropped_by and f.dropped_by["op"] == "where",
        "torch.where hid this line's non-finite result from the loss, but backward still goes "
        "through the unused branch, where a zero gradient met an infinite slope",
        "Make the input safe, not the output: torch.where(ok, x, 1.0).{f.forward_op}(), and then "
        "select.",
    ),
    Reason(
        "log-slope-at-zero",
        lambda f: checks.is_slope_at_zero(f, LOGS),
        "The input of log was exactly 0, and the backward of log divides the gradient by it, even "
        "where the gradient is 0",
        "Take log_softmax of the logits instead of the log of probabilities, or use "
        "x.clamp(min={f.epsilon}).log().",
    ),
    Reason(
        "infinite-slope",
        lambda f: checks.is_slope_at_zero(f, checks.TAKE_A_ROOT),
        "{f.forward_op} has an infinite slope at 0, so its backward divided by zero",
        "Keep its input above 0, as in (x + {f.epsilon}).sqrt(), or use torch.linalg.vector_norm, "
        "whose gradient at 0 is 0.",
    ),
    Reason(
        "fractional-power-at-zero",
        lambda f: checks.is_slope_at_zero(f, names("pow")),
        "A fractional power has an infinite derivative at 0: the first if it is below 1, and a "
        "higher one otherwise",
        "Keep the base above 0, as in (x + {f.epsilon}) ** p.",
    ),
    Reason(
        "no-slope-at-origin",
        lambda f: checks.is_slope_at_zero(f, checks.LENGTHS),
        "{f.forward_op} has no derivative where all its inputs are 0, so its backward divided by "
        "zero",
        "Keep the point off the origin: write it as (x.square().sum(-1) + {f.epsilon}).sqrt(), or "
        "mask those rows out before this line.",
    ),
    Reason(
        "slope-at-edge",
        lambda f: checks.is_slope_at_zero(f, AT_THE_EDGE),
        "{f.forward_op} has an infinite slope at the edge of its domain",
        "Clamp its input a little inside, as in x.clamp(-1 + {f.margin}, 1 - {f.margin}).",
    ),
    Reason(
        "repeated-eigenvalues",
        lambda f: checks.is_slope_at_zero(f, checks.DECOMPOSITIONS),
        "Two eigenvalues or singular values were equal, and the backward of {f.forward_op} "
        "divides by the gaps between them",
        "Separate them with a small diagonal of distinct values, or avoid differentiating the "
        "vectors (a Cholesky factor whitens too).",
    ),
)

_OF_WHOLE_TENSORS = (
    Reason(
        "fully-masked-row",
        checks.is_row_masked,
        "Every entry of a softmax row was masked by {f.infinity}, which leaves 0/0",
        "Leave at least one entry of each row unmasked, or mask with torch.finfo(x.dtype).min "
        "and zero those rows afterwards.",
    ),
    Reason(
        "all-targets-ignored",
        checks.are_all_ignored,
        "Every target was ignore_index, so the mean loss is 0/0",
        'Skip such batches, or use reduction="sum" and divide by the count clamped to 1.',
    ),
    Reason(
        "impossible-alignment",
        lambda f: f.op == "ctc_loss" and checks.overflows(f),
        "A target has no alignment with its input, as when it is longer, so its loss is infinite",
        "Drop samples whose input is shorter than the target plus its repeated labels, or pass "
        "zero_infinity=True.",
    ),
    Reason(
        "empty-mean",
        lambda f: f.is_empty and f.is_nan,
        "{f.op} was taken over an empty tensor, which is 0/0",
        "Handle the empty case, as in x.sum() / max(x.numel(), 1).",
    ),
    Reason(
        "too-few-samples",
        checks.has_too_few_samples,
        "{f.op} was taken over a single element, so its n - 1 denominator is 0",
        "Drop or merge one-element batches, or pass correction=0.",
    ),
)

_DIVISIONS = (
    Reason(
        "epsilon-underflow",
        lambda f: f.phase == "optimizer" and f.divisor == 0 and f.dtype == "float16",
        "The optimizer's denominator was 0: in float16, an eps below 3e-8 rounds to 0",
        "Keep the parameters in float32 and use autocast, or raise eps to 1e-4.",
    ),
    Reason(
        "zero-epsilon",
        lambda f: f.phase == "optimizer" and f.is_nan and f.argument("eps").get("value") == 0,
        "The optimizer's eps is 0, so an element whose gradients have all been 0 gets 0/0",
        "Give it an eps above 0, such as 1e-8.",
    ),
    Reason(
        "python-zero-divisor",
        lambda f: f.op == "div" and f.argument("other").get("value") == 0,
        "A tensor was divided by a Python number that was 0",
        "Keep that number away from 0, as in max(d, 1e-8), or treat that case separately.",
    ),
    Reason(
        "zero-over-zero",
        lambda f: f.is_nan and (f.divisor == 0 or (f.op == "div" and f.were_finite)),
        "A division computed 0/0",
        "Keep the divisor away from 0, as in x / (d + {f.epsilon}) or x / "
        "d.clamp(min={f.epsilon}).",
    ),
    Reason(
        "division-by-zero",
        lambda f: f.divisor == 0,
        "A number was divided by zero",
        "Keep the divisor away from 0, as in d.clamp(min={f.epsilon}), or treat that case "
        "separately.",
    ),
    Reason(
        "inf-over-inf",
        lambda f: math.isinf(f.divisor) and math.isinf(f.x),
        "A division computed inf/inf, with {f.infinity}",
        "Mask with a large finite value, or select the valid elements before dividing.",
    ),
    Reason(
        "tiny-scale",
        lambda f: checks.has_tiny_divisor(f) and "log_prob" in f.via,
        "A division by the distribution's spread (about {f.divisor:.0e}) overflowed {f.dtype}",
        "Bound the scale, as in log_std.clamp(min=-12).",
    ),
    Reason(
        "tiny-divisor",
        checks.has_tiny_divisor,
        "A division by a tiny number (about {f.divisor:.0e}) overflowed {f.dtype}",
        "Bound the divisor from below, as in d.clamp(min={f.margin}). Backward divides by its "
        "square.",
    ),
)

_OTHER_ARITHMETIC = (
    Reason(
        "zero-times-inf",
        lambda f: f.op == "mul" and f.is_nan and (f.read_inf or math.isinf(f.y)),
        "Zero was multiplied by {f.infinity}, and 0*inf is NaN",
        "Select instead of multiplying: replace the infinite elements first, as in "
        "x.masked_fill(mask, 0).",
    ),
    Reason(
        "forbidden-choice",
        checks.is_a_forbidden_choice,
        "An action or a label was one that its mask forbids, so its log-probability is "
        "{f.infinity}, and inf - inf was computed",
        "Choose only among the legal actions, and store each one's mask with it. A finite fill "
        "would only hide the fault.",
    ),
    Reason(
        "inf-minus-inf",
        lambda f: f.op in ("add", "sub", "rsub") and f.is_nan and f.read_inf,
        "inf - inf was computed, with {f.infinity}",
        "Mask with a large finite value, or leave out the rows that are wholly masked.",
    ),
    Reason(
        "log-of-zero",
        lambda f: f.op in LOGS and checks.overflows(f),
        "{f.op} was taken of 0, which gives -inf",
        "Unless that is meant as a mask, keep its input above 0, as in "
        "x.clamp(min={f.epsilon}).log(), or use log_softmax or logsigmoid.",
    ),
    Reason(
        "log1p-of-minus-one",
        lambda f: f.op == "log1p" and checks.overflows(f),
        "log1p was taken of -1, which gives -inf; in {f.dtype} a probability near 1 rounds to 1",
        "Work from the logits, with logsigmoid(-x) or binary_cross_entropy_with_logits.",
    ),
    Reason(
        "negative-probability",
        lambda f: f.op == "xlogy" and f.y < 0,
        "xlogy, as in kl_div's target term, was given the negative probability {f.y:.4g}",
        "Pass probabilities, not logits or log-probabilities, or pass log_target=True to kl_div.",
    ),
    Reason(
        "pole",
        checks.is_at_pole,
        "{f.op} was taken at the edge of its domain, where it is infinite",
        "Clamp its input a little inside, as in x.clamp(-1 + {f.margin}, 1 - {f.margin}), or keep "
        "the value from before it was squashed.",
    ),
    Reason(
        "outside-domain",
        checks.is_outside_domain,
        "{f.op} was given a value outside its domain",
        "Clamp its input into the domain, or produce it with a function that stays there, such as "
        "softplus.",
    ),
    Reason(
        "cast-overflow",
        lambda f: f.op in CASTS and checks.overflows(f),
        "A finite value did not fit when it was cast to {f.limit}",
        "Keep it in the wider dtype, or clamp it first. For a mask, use torch.finfo(dtype).min.",
    ),
    Reason(
        "softmax-without-maximum",
        checks.is_a_bare_softmax,
        "exp of a raw score overflowed {f.limit}, in a softmax or a log-sum-exp that is written "
        "out",
        "Subtract the maximum of each row or segment first, or use torch.softmax or "
        "torch.logsumexp.",
    ),
    Reason(
        "exp-overflow",
        lambda f: f.op in EXPONENTIALS and checks.overflows(f),
        "{f.op} of a large number overflowed {f.limit}",
        "Bound the exponent, as in x.clamp(max={f.exponent}).exp(), or use a stable form such as "
        "sigmoid, softplus or logsumexp.",
    ),
    Reason(
        "squared-gradient-overflow",
        lambda f: f.phase == "optimizer" and f.op == "addcmul" and checks.overflows(f),
        "The optimizer squared a huge gradient, which overflowed {f.limit}",
        "Clip the gradients before the step, and look for what makes them so large.",
    ),
    Reason(
        "float16-gradient-overflow",
        lambda f: f.dtype == "float16" and f.phase == "backward" and checks.overflows(f),
        "A gradient computed by {f.op} overflowed {f.limit}",
        "Use torch.amp.GradScaler, which skips such steps and lowers the scale, or use bfloat16.",
    ),
    Reason(
        "float16-overflow",
        lambda f: f.dtype == "float16" and checks.overflows(f),
        "The result of {f.op} overflowed {f.limit}",
        "Use bfloat16, run this layer in float32, or normalise its input.",
    ),
    Reason(
        "product-overflow",
        lambda f: f.op in checks.PRODUCTS and f.were_finite,
        "A matrix product of very large values overflowed {f.limit}",
        "Bound what feeds it: normalise or reset a carried state, or lower the learning rate.",
    ),
    Reason(
        "loss-overflow",
        lambda f: f.op in ("mse_loss", "smooth_l1_loss", "huber_loss") and checks.overflows(f),
        "The error was so large that {f.op} overflowed {f.limit}",
        "Lower the learning rate, or scale the inputs and targets to about 1.",
    ),
    Reason(
        "arithmetic-overflow",
        lambda f: (
            (f.op in checks.WITHOUT_POLES or (f.op == "pow" and f.y > 0)) and checks.overflows(f)
        ),
        "The result of {f.op} overflowed {f.limit}",
        "Bound or rescale its operands, or compute this line in a wider dtype.",
    ),
)

# What IEEE 754 leaves, for any op.
GENERIC = (
    Reason(
        "overflow",
        checks.overflows,
        "{f.op} made Inf from finite operands: it overflowed {f.limit}, or met a pole",
        "Bound or rescale its operands, or compute this line in a wider dtype.",
    ),
    Reason(
        "undefined-on-infinity",
        lambda f: f.is_nan and f.read_inf,
        "{f.op} made NaN from {f.infinity}, as inf - inf, 0*inf and inf/inf do",
        "Mask with a large finite value, or remove the infinite elements before this op.",
    ),
    Reason(
        "invalid-operation",
        lambda f: f.were_finite,
        "{f.op} made NaN from finite operands: it has no value there, or it overflowed inside",
        "Check its operands against what {f.op} accepts. `nandbg repro` writes them to a script.",
    ),
    Reason(
        "unexplained",
        lambda f: True,
        "{f.op} made {f.kind}",
        "Look at its operands: `inputs of` in `nandbg repl` lists them.",
    ),
)

REASONS = (
    *_VALUES_FROM_OUTSIDE,
    *_IN_BACKWARD,
    *_OF_WHOLE_TENSORS,
    *_DIVISIONS,
    *_OTHER_ARITHMETIC,
    *GENERIC,
)


def reason_for(facts: Facts) -> Reason:
    reason = next(reason for reason in REASONS if reason.applies(facts))
    return reason._replace(what=reason.what.format(f=facts), fix=reason.fix.format(f=facts))
