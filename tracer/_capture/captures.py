"""At harm or a leap of the loss: replaying the step, checking it by the records, and saving it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from nandbg._base.errors import reason_of
from nandbg._base.notices import is_from_a_signal_handler, log_swallowed, swallowing
from nandbg._base.text import location
from nandbg._format.events import InquiryEvent, ReplayEvent
from nandbg._format.evidence import ReplayDetails
from nandbg._format.inquiry import Inquiry
from nandbg._replay.step import Entry, Output, Step, View, has_target, leading_to
from nandbg.tracer._capture import unwinding
from nandbg.tracer._capture.graphs import Graphs
from nandbg.tracer._capture.keeper import Keeper
from nandbg.tracer._capture.lines import Lines
from nandbg.tracer._capture.refining import Refiner
from nandbg.tracer._capture.regions import Regions
from nandbg.tracer._capture.saving import save_within
from nandbg.tracer._capture.trial import Trial, tried
from nandbg.tracer._inquiry.deadline import OutOfTime
from nandbg.tracer._inquiry.inquirer import Inquirer
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._journal.names import Names
from nandbg.tracer._journal.sites import Sites
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._measure.stats import UNSCANNED, Stats
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.tape import Tape, Taped
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.tensors import dense_part, view_of

SECONDS = 20.0  # for all the runs of one step: the program waits meanwhile
# A leap may come to nothing, so it gets less of the run's time and of the disk.
LEAP_SECONDS, _LEAP_BYTES = 5.0, 2**28


class Compiled(NamedTuple):
    """What is known of compiled regions."""

    graphs: Graphs
    lines: Lines
    refiner: Refiner


@dataclass
class _Found:
    """The step on the tape, and what to judge its replay by."""

    step: Step
    recorded: dict[Output, Stats]
    lost: set[int]  # storages whose contents could not be kept


class Captures:
    """Tests and saves the step of the first harm."""

    def __init__(
        self,
        journal: Journal,
        sites: Sites,
        names: Names,
        writer: RecordWriter,
        scanner: Scanner,
        tape: Tape,
        keeper: Keeper,
        compiled: Compiled,
        inquirer: Inquirer,
    ) -> None:
        self._inquirer = inquirer
        self._journal, self._sites, self._names = journal, sites, names
        self._writer, self._scanner = writer, scanner
        self._tape, self._keeper, self._compiled = tape, keeper, compiled
        self._limit = 0

    def set_limit(self, nbytes: int) -> None:
        """Of the saved step's file. With 0 nothing is taped."""
        if nbytes != self._limit:
            self._limit = nbytes
            self._keeper.switch(nbytes > 0)

    def replay(self, incident: int, labels: list[Label]) -> None:
        """The incident's label is first, and then those of the harms that followed in its step.

        Whatever goes wrong in here, the diagnosis still has the records.
        """
        if not self._limit:
            return
        details: ReplayDetails = {"outcome": None}
        inquiry = Inquiry()
        for label in labels:
            self._compiled.refiner.want(label)
        try:
            with self._keeper.taken() as taped:
                if labels[0] and labels[0][0].birth.site.phase == "input":
                    inquiry["holders"] = self._inquirer.holders_of(labels[0][0].birth)
                self._replay(taped, labels[0], details, inquiry)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            log_swallowed(error, "replaying the step")
            cause = reason_of(error).partition("\n")[0][:200].rstrip(".")
            if details["outcome"] is None and "obstacle" not in details:
                details["obstacle"] = f"it ran into an error ({cause})"
            else:
                details["on_the_capture"] = f"The step could not be saved: {cause}."
        self._journal.emit(Priority.FINDING, ReplayEvent(incident, details))
        self._journal.emit(Priority.FINDING, InquiryEvent(incident, inquiry))

    def inquire(self, loss: float, bound: float) -> tuple[Inquiry, Path | None]:
        """Into the step that is under way, whose loss has leapt to this. The tape runs on."""
        deadline, inquiry = time.monotonic() + LEAP_SECONDS, Inquiry()
        with swallowing("replaying a leap of the loss"):
            found = self._step_of_loss(self._tape.take(), loss) if self._limit else None
            if found is None or any(entry.op == unwinding.GRAPH for entry in found.step.entries):
                return inquiry, None
            step, target = found.step, found.step.entries[-1].outputs[0]
            trial = tried(step, self._scanner, found.recorded, deadline)
            if trial.refusal or trial.first_difference:
                return inquiry, None
            step.bound, step.origin = (
                bound,
                {**step.places[step.entries[-1].site], "step": step.number},
            )
            inquiry = self._inquirer.into_a_loss(step, target, deadline)
            uid = f"{self._journal.identity['uid']}-{step.number}"
            path = self._journal.launch.store.capture(self._journal.run, uid)
            save_within(step, trial.read, path, min(self._limit, _LEAP_BYTES), deadline)
            return inquiry, path if path.exists() else None
        return inquiry, None

    def _step_of_loss(self, taped: Taped, loss: float) -> _Found | None:
        whole = unwinding.step_on(taped)
        ring, end = self._writer.ring, self._writer.position()
        recorded = unwinding.recorded_figures(taped, whole, ring, end)
        alike = [
            entry
            for entry in whole.entries
            if self._sites.is_differentiated(entry.site) and len(entry.outputs) <= 2
            if isinstance(view := entry.outputs[0].value, View) and math.prod(view.shape) == 1
            if math.isclose(recorded.get(entry.outputs[0], UNSCANNED).norm, abs(loss), rel_tol=1e-6)
        ]
        if not alike:
            return None
        self._name_tensors(whole, whole.entries)
        for entry in whole.entries:
            for output in entry.outputs:
                output.is_target = output is alike[-1].outputs[0]
        whole.number, alike[-1].is_origin = alike[-1].step, True
        return self._completed(
            whole.with_entries(leading_to(whole.entries, has_target)), taped, recorded
        )

    def _replay(self, taped: Taped, label: Label, details: ReplayDetails, inquiry: Inquiry) -> None:
        deadline = time.monotonic() + SECONDS
        if (found := self._step_behind(taped, label)) is None:
            details["obstacle"] = (
                "the update seemed safe, so the old weights were not kept"
                if self._keeper.skipped_update
                else "no op that carried the value is among those that were kept"
            )
            return
        step, trial = found.step, Trial()
        try:
            step, trial = self._test(found, deadline, details)
        except OutOfTime:
            details["obstacle"] = f"it would have held the run up for more than {SECONDS:g} seconds"
        if details["outcome"] == "differs" or any(e.op == unwinding.GRAPH for e in step.entries):
            return
        self._mark_origin(step, self._compiled.refiner.refined(label))
        details["has_origin"] = any(entry.is_origin for entry in step.entries)
        if details["outcome"] == "fails" and not step.fails_only_compiled:
            birth = self._compiled.refiner.refined(label)[0].birth
            inquiry |= self._inquirer.into_a_birth(step, birth, deadline)
        launch = self._journal.launch
        path = launch.store.capture(self._journal.run, self._journal.identity["uid"])
        if remark := save_within(step, trial.read, path, self._limit, time.monotonic() + SECONDS):
            details["on_the_capture"] = remark
        if path.exists():
            details["capture"] = str(path)

    def _test(self, found: _Found, deadline: float, details: ReplayDetails) -> tuple[Step, Trial]:
        """Returns the step with its graphs as ordinary ops, and how that ran."""
        step, (graphs, lines, refiner) = found.step, self._compiled
        regions = Regions(step, graphs, lines, refiner, self._sites.by_id, deadline)
        trial = tried(step, self._scanner, found.recorded, deadline, regions.run)
        if trial.refusal or trial.first_difference or not trial.fails:
            details["outcome"], details["obstacle"] = "differs", _difference(found, trial)
            refiner.forget()
            return step, trial
        details["outcome"] = "fails"
        if not any(entry.op == unwinding.GRAPH for entry in step.entries):
            return step, trial
        step = regions.expanded()
        trial = tried(step, self._scanner, {}, deadline)
        if regions.are_all_expanded and not trial.refusal:
            details["op_by_op"] = "fails" if trial.fails else "finite"
        if details.get("op_by_op") == "finite":
            remark = "It failed only as compiled, and a saved step runs op by op."
            step = replace(step, fails_only_compiled=True, remarks=[remark])
        return step, trial

    def _step_behind(self, taped: Taped, label: Label) -> _Found | None:
        whole = unwinding.step_on(taped)
        recorded = unwinding.recorded_figures(
            taped, whole, self._writer.ring, self._writer.position()
        )
        for judged in (self._before_the_ranks_sum(whole.entries), whole.entries):
            if (target := _target(judged, recorded, label)) is not None:
                break
        else:
            return None
        target.is_target = True
        whole.number = max(entry.step for entry in whole.entries if has_target(entry))
        self._name_tensors(whole, judged)
        entries = leading_to(whole.entries, lambda one: one.step == whole.number)
        return self._completed(whole.with_entries(entries), taped, recorded)

    def _before_the_ranks_sum(self, entries: list[Entry]) -> list[Entry]:
        """DDP ends backward by copying in a collective's result, which no change here can alter."""
        written = {view.storage for entry in entries for view in entry.written()}
        copies = {
            entry
            for entry in entries
            if entry.name == "copy_" and self._sites.by_id(entry.site).phase == "backward"
            if written.isdisjoint(view.storage for view in entry.read())
        }
        end = max((n for n, entry in enumerate(entries) if entry in copies), default=len(entries))
        return [entry for entry in entries[:end] if entry not in copies]

    def _completed(self, step: Step, taped: Taped, recorded: dict[Output, Stats]) -> _Found:
        sites = {entry.site for entry in step.entries}
        step.places = {id: unwinding.place_of(self._sites.by_id(id)) for id in sites}
        return _Found(step, recorded, unwinding.fill(step, taped))

    def _name_tensors(self, step: Step, judged: list[Entry]) -> None:
        """A changed replay has to leave every weight and gradient finite, to be called finite."""
        trained = set()
        for name, tensor in self._names.tensors():
            if view := self._view_of(tensor):
                (step.weights if tensor.requires_grad else step.buffers)[name] = view
            gradient = tensor.grad if tensor.requires_grad and tensor.is_leaf else None
            views = (view if gradient is not None else None, self._view_of(gradient))
            trained |= {one.storage for one in views if one}
        last = {}
        for entry in judged:
            for output in entry.outputs if entry.step == step.number else ():
                if isinstance(output.value, View) and output.value.storage in trained:
                    last[output.value] = output
        for output in last.values():
            output.is_target = True

    def _view_of(self, tensor: Tensor | None) -> View | None:
        dense = None if tensor is None else dense_part(tensor)
        id = None if dense is None else self._tape.id_of(dense)
        return None if dense is None or id is None else view_of(dense, id)

    def _mark_origin(self, step: Step, label: Label) -> None:
        birth = label[0].birth
        step.origin = {**unwinding.place_of(birth.site), "step": birth.step, "kind": birth.kind}
        for entry in step.entries:
            entry.is_origin = any(output.record == birth.id for output in entry.outputs)


def _target(entries: list[Entry], recorded: Mapping[Output, Stats], label: Label) -> Output | None:
    """The last output on the tape that carried the origin's value, or a later one at its site."""
    by_record = {output.record: output for entry in entries for output in entry.outputs}
    by_site = {
        entry.site: output
        for entry in entries
        for output in entry.outputs
        if output in recorded and recorded[output].flags
    }
    for hop in reversed(label[0].hops if label else ()):
        output = by_record.get(hop.record) if hop.record else None
        if output is not None and (output not in recorded or recorded[output].flags):
            return output
        if output is None and hop.site.id in by_site:
            return by_site[hop.site.id]
    return None


def _difference(found: _Found, trial: Trial) -> str:
    if trial.refusal:
        return trial.refusal.rstrip(".")
    entry = trial.first_difference
    if entry is None:
        return "it stayed finite"
    place = found.step.places[entry.site]
    where = f"{place['op']} at {location(place['file'], place['line'])} gave other values"
    if found.lost.isdisjoint(view.storage for view in entry.read()):
        return where
    return f"{where}, since a tensor that it read was freed or overwritten, and too large to keep"
