"""Every reason code, reached from the evidence that the tracer recorded for such a fault."""

import json
import re
from itertools import zip_longest
from pathlib import Path

import pytest
from programs import ROOT

from nandbg._diagnosis.explanation import what_happened
from nandbg._diagnosis.facts import Facts
from nandbg._diagnosis.reasons import REASONS, reason_for
from nandbg._format.evidence import Provenance
from nandbg._reading.evidence import LOST_SITE, Cause

CODES = [reason.code for reason in REASONS]


def written(provenance, **site):
    birth = {"kind": "nan", "provenance": provenance, "details": {}}
    return {"causes": [{"birth": birth, "site": site}], "dropped_by": None}


EVIDENCE = json.loads(Path(__file__).with_name("reasons.json").read_text()) | {
    # These take a compiler, an untraced rank and a lost definition, and rest on no details.
    "inside-compiled": written("computed", phase="forward", op="compiled_region", region="forward"),
    "from-another-rank": written("received", phase="input", op="allreduce_"),
    "unexplained": written("computed", phase="forward", op="erf"),
}


def facts_for(code):
    evidence = json.loads(json.dumps(EVIDENCE[code]))
    origin, *others = (
        Cause(
            {**cause["birth"], "provenance": Provenance(cause["birth"]["provenance"])},
            {**LOST_SITE, "file": "train.py", **cause["site"]},
            hops or [],
        )
        for cause, hops in zip_longest(evidence["causes"], evidence.get("hops", []))
    )
    nearby = (evidence.get(name, []) for name in ("made_of", "read_by"))
    return Facts(origin, others, evidence["dropped_by"], *nearby)


@pytest.mark.parametrize("code", CODES)
def test_each_code_is_reached(code):
    assert reason_for(facts_for(code)).code == code


def test_no_code_is_used_twice_and_no_evidence_is_left_over():
    assert sorted(CODES) == sorted(EVIDENCE)


def test_the_wording_of_each(gold):
    def paragraph(code):
        facts = facts_for(code)
        reason = reason_for(facts)
        return f"{code}\n  {what_happened(facts, reason, {'details': {}})}\n  {reason.fix}"

    gold("reasons.txt", "\n".join(map(paragraph, CODES)))


def test_the_manual_lists_the_codes_in_the_order_that_they_are_tried():
    section = (ROOT / "docs" / "diagnosis.md").read_text().split("\n## Reasons\n")[1]
    assert re.findall(r"(?m)^\| `([\w-]+)` \|", section.split("\n## ")[0]) == CODES


@pytest.mark.parametrize(
    ("code", "claims_less"),
    [
        ("division-by-zero", "overflow"),
        ("tiny-divisor", "overflow"),
        ("negative-probability", "invalid-operation"),
        ("infinite-slope", "overflow"),
    ],
)
def test_without_the_operands_values_a_reason_claims_less(code, claims_less):
    facts = facts_for(code)
    for argument in facts.arguments:
        argument.pop("at", None)
    assert reason_for(facts).code == claims_less
    assert facts.expression(0) is None


def test_float64_s_largest_value_is_not_rounded_up_to_inf():
    facts = facts_for("unexplained")
    facts.details["dtype"] = "float64"
    assert facts.limit == "float64 (largest value 1.8e308)"
