"""Whether a sample is to blame, and how to name it."""

from dataclasses import replace

from nandbg._diagnosis.cause.ends import beside_its_like, shown
from nandbg._diagnosis.cause.values import Value
from nandbg._diagnosis.cause.verdict import Blame
from nandbg._format.inquiry import Batch, Sample
from nandbg._format.sql import Row
from nandbg._reading.evidence import Site

# With these the model or the optimizer is at fault, and some sample had to fail first.
_NOT_THE_DATA = ("hyperparameter", "parameter", "loaded-state", "uninitialised", "state", "random")
# With these the sample itself is the cause. With any other it is what met the cause.
_THE_DATA = ("input", "origin", "computed", "constant")


def with_samples(
    blame: Blame, batch: Batch | None, data: Value | None, getter: Site | None, holds: str | None
) -> Blame:
    """`data` is the input behind the value, and `holds` what is wrong with that, if anything."""
    if batch is None or blame.samples or blame.kind in _NOT_THE_DATA:
        return blame
    samples = [one for one in batch["samples"] if one["proved"] or holds]
    if getter and data and "worker" in batch:  # here it only arrives
        data = replace(data, site=getter)
        blame = replace(blame, site=getter) if blame.kind == "input" else blame
    if not samples:
        return blame
    rows = [_row(batch, one) for one in samples]
    is_a_placeholder = blame.kind == "constant" and data is None and holds is None
    if blame.kind not in _THE_DATA or is_a_placeholder:
        return replace(blame, samples=rows)
    named = in_words(batch, samples)
    if holds:
        message = f"{named} {'holds' if len(samples) == 1 else 'hold'} {holds}"
    else:
        message = f"{named} {'is the only one' if len(samples) == 1 else 'are the only ones'} "
        message += f"of its {batch['size']} on which the step fails."
    site = data.site if data and data.site["file"] else blame.site
    return replace(
        blame,
        kind="sample",
        site=site,
        subject=subject_of(rows),
        message=f"{message[0].upper()}{message[1:]}".strip(),
        fix="Repair or drop that sample." if len(samples) == 1 else "Repair or drop those samples.",
        is_hidden_by_a_clamp=bool(holds),
        samples=rows,
    )


def held_by(value: Value) -> str | None:
    """A zero, or a value at the edge of a domain, is not wrong in itself."""
    is_wrong = value.trouble in ("large", "negative")
    return f"{shown(value.number)}. {beside_its_like(value)}" if is_wrong else None


def _row(batch: Batch, sample: Sample) -> Row:
    row: Row = {**sample, "source": batch.get("source")}
    return {**row, "worker": batch.get("worker")} if batch.get("is_iterable") else row


def subject_of(samples: list[Row]) -> str:
    is_indexed = all(one["index"] is not None for one in samples)
    numbers = " and ".join(str(one["index" if is_indexed else "row"]) for one in samples)
    noun = ("sample" if is_indexed else "row") + ("s" if len(samples) > 1 else "")
    return f"{noun} {numbers}" if is_indexed else f"{noun} {numbers} of the batch"


def in_words(batch: Batch, samples: list[Sample]) -> str:
    subject = subject_of([dict(one) for one in samples])
    if any(one["index"] is None for one in samples):
        return subject
    rows = " and ".join(str(one["row"]) for one in samples)
    where = f"row {rows} of its batch" if len(samples) == 1 else f"rows {rows} of their batch"
    if batch.get("is_iterable"):
        who = f"worker {batch['worker']}" if "worker" in batch else "the loader"
        where = f"counting the items that {who} took from 0; {where}"
    source = f" of {batch['source']}" if batch.get("source", "list") != "list" else ""
    return f"{subject}{source} ({where})"
