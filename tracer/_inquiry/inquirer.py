"""Putting the three questions to a step that is known to replay as it ran."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from nandbg._base.notices import swallowing
from nandbg._base.op_facts import CASTS, family_of
from nandbg._format.inquiry import Attempt, Inquiry, Link, Outcome
from nandbg._format.records import INLINE_INPUTS, VALUE
from nandbg._replay.machine import REFUSALS, Machine
from nandbg._replay.outcome import is_failing
from nandbg._replay.samples import StandIns
from nandbg._replay.step import Entry, Output, Step, View, has_target, leading_to
from nandbg.tracer._inquiry import mending, samples
from nandbg.tracer._inquiry.batches import Batches, Candidate
from nandbg.tracer._inquiry.deadline import check
from nandbg.tracer._inquiry.dependence import Index
from nandbg.tracer._inquiry.links import Found, Walk, first_of_kind
from nandbg.tracer._inquiry.settings import Settings
from nandbg.tracer._journal.names import Names, in_sight
from nandbg.tracer._journal.sites import Sites
from nandbg.tracer._lineage.labels import Birth
from nandbg.tracer._lineage.reader import Reader
from nandbg.tracer._probes.storages import StorageTable
from nandbg.tracer._probes.tape import Tape
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.tensors import dense_part

_MAX_CANDIDATES, _MAX_HOLDERS = 8, 4


class Runner(Protocol):
    """A machine, or what stands for one."""

    def entries(self) -> Iterator[Entry]: ...

    def run(self, entry: Entry) -> list[Tensor]: ...


class Question(NamedTuple):
    """A step, and the element at which its trouble shows."""

    step: Step
    start: Output | None  # none if the value was born outside the step
    choose: Callable[[Tensor], Index]
    deadline: float


class Inquirer:
    """Finds the values behind a trouble, the samples that it needs, and what mends it."""

    def __init__(
        self,
        sites: Sites,
        names: Names,
        writer: RecordWriter,
        reader: Reader,
        tape: Tape,
        storages: StorageTable,
        settings: Settings,
    ) -> None:
        self._sites, self._names, self._writer, self._reader = sites, names, writer, reader
        self._tape, self._storages, self._settings = tape, storages, settings

    def into_a_birth(self, step: Step, birth: Birth, deadline: float) -> Inquiry:
        outputs = (output for entry in step.entries for output in entry.outputs)
        start = next((output for output in outputs if output.record == birth.id), None)
        indices = birth.details.get("indices", [])
        choose = first_of_kind(birth.kind == "nan", next(iter(indices), None))
        question = Question(step, start, choose, deadline)
        shape = birth.details.get("shape", [])
        inquiry = self._ask(question, [(shape, index) for index in indices])
        if start is not None and birth.site.region is None:
            with swallowing("trying fixes"):
                inquiry["attempts"] = []
                for attempt in self._attempts(question, birth, inquiry.get("links", [])):
                    inquiry["attempts"].append(attempt)
        return inquiry

    def into_a_loss(self, step: Step, loss: Output, deadline: float) -> Inquiry:
        return self._ask(Question(step, loss, lambda one: (0,) * one.dim(), deadline), [])

    def holders_of(self, birth: Birth) -> list[str]:
        """The named tensors that have an input's value as it came in, or a copy of it."""

        def holds(tensor: Tensor) -> bool:
            return any(
                all(hop.site.phase == "input" or family_of(hop.site.op) in CASTS for hop in hops)
                for one, hops in self._reader.taint_of(tensor)
                if one is birth
            )

        return [name for name, tensor in self._named() if holds(tensor)][:_MAX_HOLDERS]

    def _ask(self, question: Question, places: list[tuple[list[int], list[int]]]) -> Inquiry:
        """Each part stands by itself, and one that runs out of time keeps what it had."""
        step, start, inquiry = question.step, question.start, Inquiry()
        entries = [one for one in step.entries if start in one.outputs]
        found: list[Found] = []
        if start is not None and isinstance(start.value, View):
            walk = Walk(step, entries[0], question.deadline)
            with swallowing("following the value back"):
                walk.run(start, question.choose)
            found = walk.found
            inquiry["links"] = self._completed(found)
        places = [(list(one.view.shape), list(one.index)) for one in found[:64]] + places
        with swallowing("looking for the sample"):
            first = entries[0] if entries else next(filter(has_target, step.entries))
            candidates = Batches(step, first, question.deadline).candidates()
            for candidate, _ in zip(candidates, range(_MAX_CANDIDATES), strict=False):
                if self._search(question, candidate, places, inquiry):
                    break
        return inquiry

    def _search(
        self,
        question: Question,
        candidate: Candidate,
        places: list[tuple[list[int], list[int]]],
        inquiry: Inquiry,
    ) -> bool:
        step = question.step
        needed = step.with_entries(leading_to(step.entries, has_target))

        def test(stand_ins: StandIns) -> Outcome:
            return _outcome(Machine(needed, stand_ins=stand_ins), question)

        batch, rows = samples.searched(candidate, samples.rows_at(places, candidate.size), test)
        if ticket := candidate.ticket:
            batch.update({"source": ticket.source, "is_iterable": ticket.is_iterable})
            if ticket.worker is not None:
                batch["worker"] = ticket.worker
            if ticket.getter:
                batch["site"] = self._sites.described(*ticket.getter).id
        if batch["samples"] or "batch" not in inquiry:
            inquiry["batch"], step.rows = batch, rows
        return bool(batch["samples"])

    def _attempts(self, question: Question, birth: Birth, links: list[Link]) -> Iterator[Attempt]:
        step, site_of = question.step, self._sites.by_id
        assert question.start is not None
        value = question.start.value
        dtype = (value if isinstance(value, View) else value.values).dtype
        if not dtype.is_floating_point or dtype.itemsize == 1:
            return
        trouble = next((link["trouble"] for link in links if link["parent"] == 0), None)
        entries = mending.forward_entries(step, birth.site, site_of)
        attempt = None
        for mend in mending.mends_for(entries[0], trouble, dtype) if entries else ():
            machine = Machine(step, run=mending.Mended(step, entries, mend, site_of).run)
            attempt = Attempt(change=mend.words, outcome=_outcome(machine, question, set(entries)))
            if attempt["outcome"] != "fails":
                break
        yield from filter(None, [attempt])
        if dtype is not torch.float64 and (trouble == "large" or dtype.itemsize == 2):
            widened = mending.Widened(step, birth.site, dtype, site_of)
            yield Attempt(change=widened.words, outcome=_outcome(widened, question))

    def _completed(self, found: list[Found]) -> list[Link]:
        """With what the program calls each tensor, and the last write to each from outside."""
        by_storage: dict[int | None, tuple[str, Tensor]] = {}
        by_writer: dict[int, tuple[str, Tensor]] = {}  # of one that the tape copies at each read
        for name, tensor in self._named():
            if (dense := dense_part(tensor)) is not None:
                by_storage.setdefault(self._tape.id_of(dense), (name, tensor))
                by_writer.setdefault(self._storages.writer(dense) or -1, (name, tensor))
        for one in found:
            link, is_outside = one.link, one.link.get("making") == "outside"
            if is_outside:
                link["record"] = self._input_of(one)
            if named := by_storage.get(one.view.storage) or by_writer.get(link["record"]):
                link["name"], tensor = named
                if tensor.requires_grad:
                    link["parameter"] = self._names.of_parameter(tensor)
                setting = self._settings.of(tensor)
                if setting and (is_outside or setting["record"] == link["record"]):
                    link["setting"] = setting
        return [one.link for one in found]

    def _input_of(self, found: Found) -> int:
        """Inputs past the inline ones are in the records that follow."""
        reader = found.reader.outputs[0].record
        if not reader or found.operand < 0 or self._sites.by_id(found.reader.site).region:
            return 0
        id, slot = reader + found.operand // INLINE_INPUTS, found.operand % INLINE_INPUTS
        first, data = self._writer.ring.records(id, id + 1)
        return int(np.frombuffer(data, VALUE)["inputs"][0, slot]) if data and first == id else 0

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        named = list(self._names.tensors())
        yield from named
        for optimizer in in_sight(Optimizer):
            for name, tensor in named:
                state = optimizer.state.get(tensor)
                for key, value in state.items() if isinstance(state, dict) else ():
                    if isinstance(value, Tensor):
                        yield f"the {key} of {name}", value


def _outcome(runner: Runner, question: Question, mended: Container[Entry] = ()) -> Outcome:
    """A mended op runs even if no gradient needs its result: its backward follows from that."""
    needed = set(leading_to(question.step.entries, lambda one: has_target(one) or one in mended))
    for entry in runner.entries():
        check(question.deadline)
        try:
            values = runner.run(entry) if entry in needed else None
        except REFUSALS:
            return "differs"
        for output, value in zip(entry.outputs, values or (), strict=False):
            if output.is_target and is_failing(question.step, value):
                return "fails"
    return "finite"
