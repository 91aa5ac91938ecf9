"""What the replay of the harmed step adds to a diagnosis."""

from dataclasses import replace

from nandbg._diagnosis.cause.samples import subject_of
from nandbg._diagnosis.model import Diagnosis
from nandbg._format.evidence import ReplayDetails
from nandbg._format.inquiry import Inquiry
from nandbg._format.sql import Row

_PLACE = ("file", "line", "step", "source", "columns", "library")
_OF_DATA = ("origin", "input", "computed", "cast", "integer-wrap", "numpy")
_OUTCOMES = {"finite": "is finite", "fails": "still fails", "differs": "could not be run"}
_RECORDS_ALONE = "This report stands on the records alone."
_THE_COMPILER = (
    "The compiler is the cause: the same graph is finite when it is run op by op, and fails only "
    "as Inductor compiled it."
)
_AVOID_IT = (
    "Keep this part out of torch.compile (torch.compiler.disable), write it with other ops, or "
    "compute it in float32: fused kernels round at other points than single ops do."
)


def with_replay(diagnosis: Diagnosis, replay: ReplayDetails | None, inquiry: Inquiry) -> Diagnosis:
    if replay is None:
        return diagnosis
    outcome = replay["outcome"]
    replays: list[Row] = [{"change": None, "outcome": outcome}] if outcome else []
    if "op_by_op" in replay:
        replays.append({"change": "op by op", "outcome": replay["op_by_op"]})
    if replay.get("op_by_op") == "finite":
        explanation = f"{_THE_COMPILER} {diagnosis.explanation}"
        compiler = {"kind": "compiler", "subject": "the compiler", "message": _THE_COMPILER}
        place = {key: (diagnosis.origin or {}).get(key) for key in _PLACE}
        cause = {**(diagnosis.cause or {}), **place, **compiler, "name": None}
        chain = [{key: cause[key] for key in diagnosis.chain[-1]}, diagnosis.chain[-1]]
        diagnosis = replace(diagnosis, reason="compiler", explanation=explanation, samples=[])
        diagnosis = replace(diagnosis, fixes=[_AVOID_IT], cause=cause, chain=chain)
    changed, said = _changed(diagnosis, inquiry)
    first, *rest = _sentences(replay)
    tested = " ".join(filter(None, [first, *said, *rest]))
    replays += changed
    return replace(diagnosis, tested=tested, replays=replays, capture=replay.get("capture"))


def _changed(diagnosis: Diagnosis, inquiry: Inquiry) -> tuple[list[Row], list[str]]:
    """The replays with a change, and a sentence for each."""
    replays, said, batch = list[Row](), [], inquiry.get("batch")
    blamed = [(one["index"], one["row"]) for one in diagnosis.samples if one["proved"]]
    if batch and blamed and blamed == [(one["index"], one["row"]) for one in batch["samples"]]:
        replays.append({"change": f"without {subject_of(diagnosis.samples)}", "outcome": "finite"})
        said.append(f"Without {subject_of(diagnosis.samples)} it is finite.")
    elif batch and batch.get("is_shared") and (diagnosis.cause or {}).get("kind") in _OF_DATA:
        replays.append({"change": "without half of the batch", "outcome": "fails"})
        said.append("Many samples fail alike, so no one of them is to blame.")
    for attempt in inquiry.get("attempts", []):
        replays.append({**attempt})
        if attempt["outcome"] == "finite" or (diagnosis.cause or {}).get("kind") == "origin":
            said.append(f"With {attempt['change']} it {_OUTCOMES[attempt['outcome']]}.")
    return replays, said


def _sentences(replay: ReplayDetails) -> list[str | None]:
    if replay["outcome"] == "differs":
        result = f"A replay of the step differed: {replay.get('obstacle')}. {_RECORDS_ALONE}"
    elif replay["outcome"] is None:
        result = f"The step was not replayed: {replay.get('obstacle')}. {_RECORDS_ALONE}"
    elif replay.get("op_by_op") == "finite":
        result = "Replayed as compiled, the step fails again. Op by op it is finite."
    elif replay.get("has_origin", True):
        result = "Replayed, the step fails again."
    else:
        result = "Replayed, the step fails again, on the value that came into it."
    how = "`nandbg replay` runs it." if "capture" in replay else None
    return [result, replay.get("on_the_capture"), how]
