"""Labels for a device's writes, and from the records alone where no replay has given one.

Such a label belongs to a whole write, and no operand is kept. Where two births are possible,
both are kept, and the later one is marked as unsure.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nandbg._base.op_facts import OFTEN_GIVE_BIRTH, POLES
from nandbg._format.evidence import Argument, BirthDetails, Provenance
from nandbg._format.records import BORN_INF, BORN_NAN, HAS_NAN, INLINE_INPUTS, VALUE
from nandbg.tracer._journal.layouts import Layouts
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.births import Births, kind_of
from nandbg.tracer._lineage.by_record.window import Window
from nandbg.tracer._lineage.by_record.writes import Stretch, Writes, written_over
from nandbg.tracer._lineage.fates import Fates
from nandbg.tracer._lineage.labels import Birth, Hop, Label, extended, is_deliberate, union
from nandbg.tracer._lineage.snapshot import Snapshot
from nandbg.tracer._lineage.taint import Taint
from nandbg.tracer._measure.stats import of_one_element
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.tensors import dtype_name

_FIRST_STATISTIC = 3  # among a batch norm's outputs
_PARTIAL_WRITES = 2**16  # remembered: about as many as fill a rollout buffer row by row


class Exact(NamedTuple):
    """What a replay found of one write."""

    label: Label  # of the elements that it wrote
    taint: Taint | None  # of its whole storage afterwards, if that lists any


class Ancestry:
    """Labels each non-finite write from the labels of the writes that its op read."""

    def __init__(
        self,
        sites: Sites,
        layouts: Layouts,
        writer: RecordWriter,
        writes: Writes,
        births: Births,
        fates: Fates,
    ) -> None:
        self._sites, self._layouts, self._writer = sites, layouts, writer
        self._writes, self._births, self._fates = writes, births, fates
        self._scalars: dict[int, Sequence[float]] = {}  # non-finite arguments, by record
        self._partial: deque[int] = deque(maxlen=_PARTIAL_WRITES)  # in order

    def note_partial_writes(self, window: Window) -> None:
        """A completed record no longer says that it describes only a part of its storage."""
        self._partial.extend(window.partial_writes())

    def _wrote_a_part(self, id: int) -> bool:
        at = bisect_left(self._partial, id)
        return at < len(self._partial) and self._partial[at] == id

    def note_scalars(self, record: int, scalars: Sequence[float]) -> None:
        self._scalars[record] = scalars

    def escape(self, record: int, site: Site) -> None:
        if write := self._writes.get(record):
            self._fates.escaped(None, of_one_element(write.has_nan), write.label, site)

    def unexplained(self, window: Window) -> list[int]:
        """The non-finite writes that are more than a mask, or one that is passed on."""
        non_finite, masks = window.non_finite(), set()
        known = set(non_finite)
        for id in non_finite:
            are_masks = [
                one in masks or is_deliberate(self._writes.label_of(one))
                for one in window.inputs(id)
                if one in known or self._writes.get(one)
            ]
            is_given = id in self._scalars or bool(are_masks)
            if is_given and all(are_masks) and not window[id]["flags"] & HAS_NAN:
                masks.add(id)
        return [id for id in non_finite if id not in masks]

    def follow(self, window: Window, id: int, exact: Exact | None) -> None:
        """Label a write that may be non-finite, or that read or covered one that was."""
        record, (span, left, reads_part) = window[id], window.written(id)
        site, has_nan = self._sites.by_id(int(record["site"])), bool(record["flags"] & HAS_NAN)
        if exact is not None:
            label = exact.label
        elif record["flags"]:
            label = self._label(window, id, site, reads_part)
        elif not window.is_measured(id):
            sources = [write for write in map(self._writes.get, window.inputs(id)) if write]
            hop = Hop(id, site, int(record["step"]))
            label = extended(union(source.label for source in sources), hop)
            has_nan = any(source.has_nan for source in sources)
        else:
            label = ()
        if window.is_measured(id) and not record["flags"]:
            self._note_absorbed(window, id, site)
        is_batch_norm = "batch_norm" in str(site.op) and "backward" not in str(site.op)
        if record["flags"] and is_batch_norm and record["output"] >= _FIRST_STATISTIC:
            self._fates.poisoned(label, site)
        is_whole = not left and window.is_measured(id)
        write = written_over(self._writes.get(left), Stretch(span, label, has_nan), is_whole)
        if write is not None:
            self._writes.made(id, write._replace(taint=exact.taint) if exact else write, site)

    def _label(self, window: Window, id: int, site: Site, is_partial: bool) -> Label:
        record, inputs = window[id], window.inputs(id)
        hop, is_nan = Hop(id, site, int(record["step"])), bool(record["flags"] & HAS_NAN)
        sources = [write for write in map(self._writes.get, inputs) if write]
        nans = [source for source in sources if source.has_nan]
        reaching = (nans if is_nan else [s for s in sources if not s.has_nan]) or sources
        inherited = extended(union(source.label for source in reaching), hop)
        is_born = not (nans if is_nan else sources)
        may_have_missed = is_partial or not all(source.is_whole for source in reaching)
        is_unsure = not is_born and may_have_missed and str(site.op).rstrip("_") in OFTEN_GIVE_BIRTH
        scalars = self._scalars.pop(hop.record, [])
        if not (is_born or is_unsure or scalars):
            return inherited
        if is_born:
            record["flags"] |= BORN_NAN if is_nan else BORN_INF
        provenance, earlier = self._births.provenance_of_write(site, scalars, is_nan)
        details = self._details(record, site, inputs, is_partial)
        details |= {"deferred": True, "unsure": is_unsure}
        if is_born and (unmeasured := _unmeasured_before(window, inputs)):
            details["after_unmeasured"] = self._sites.by_id(int(window[unmeasured]["site"])).where
        collective = next(filter(None, map(self._writes.exchanged.get, inputs)), None)
        if collective is not None and is_born and not scalars:
            site, provenance, details = collective, Provenance.RECEIVED, self._form(record)
        snapshot = Snapshot(details, not_kept="they were on a device, and no replay reached them")
        kind = kind_of(is_nan)
        birth = Birth(hop.record, hop.step, site, kind, provenance, hop.record, inputs, snapshot)
        return union([inherited, self._births.labelled(birth, earlier)])

    def forget_scalars_before(self, end: int) -> None:
        self._scalars = {id: scalars for id, scalars in self._scalars.items() if id >= end}

    def _note_absorbed(self, window: Window, id: int, site: Site) -> None:
        record = window[id]
        if not (label := union(map(self._writes.label_of, window.inputs(id)))):
            return
        dtype = self._dtype(record)
        self._fates.absorbed(label, site, is_test=dtype is torch.bool)
        # Which score was chosen is not known, nor whether it is read, but NaN always wins.
        written = self._writes.get(int(record["inputs"][0]))
        if site.op in ("argmax", "argmin") and written and written.has_nan and written.is_whole:
            hop = Hop(0, site, int(record["step"]))
            self._fates.chose(extended(label, hop), site, f"NaN decided what {site.op} chose")
        # A factorisation returns an integer status, and the next op raises on that alone.
        if record["output"] and dtype is torch.int32:
            self._fates.may_have_failed(label, site)

    def _dtype(self, record: np.void) -> torch.dtype | None:
        return self._layouts.by_id(int(record["layout"])).dtype

    def _details(
        self, record: np.void, site: Site, inputs: list[int], is_partial: bool
    ) -> BirthDetails:
        """The operands' ranges, where their records are still in the ring."""
        arguments: list[Argument] = []
        for position, id in enumerate(inputs[:INLINE_INPUTS]):
            _, data = self._writer.ring.records(id, id + 1)
            if not data:
                return self._form(record)
            operand = np.frombuffer(data, VALUE)[0]
            write, low = self._writes.get(id), float(operand["min"])
            form = self._form(operand)
            argument = Argument(
                name=f"operand {position}", shape=form["shape"], dtype=form["dtype"]
            )
            argument |= {"min": low, "max": float(operand["max"])}
            argument |= {"nan": int(bool(write and write.has_nan)), "inf": int(bool(write))}
            # No element was kept, but a pole's operand whose least value is 0 tells what happened.
            if POLES.get(str(site.op).rstrip("_")) == position and low == 0 and not is_partial:
                argument["at"] = [low]
            arguments.append(argument)
        # An operand's record is of its last write, which may have been to one row of it.
        is_partial = is_partial or any(map(self._wrote_a_part, inputs[:INLINE_INPUTS]))
        return {**self._form(record), "arguments": arguments, "partial": is_partial}

    def _form(self, record: np.void) -> BirthDetails:
        shape, dtype = self._layouts.by_id(int(record["layout"]))
        return {"shape": list(shape or ()), "dtype": dtype_name(dtype or "its dtype")}


def _unmeasured_before(window: Window, inputs: list[int]) -> int:
    """The first in a row of writes that were overwritten before they were measured, or 0."""
    earliest = 0
    while found := [
        one for one in inputs if window.was_pending(one) and not window.is_measured(one)
    ]:
        earliest, inputs = found[0], window.inputs(found[0])
    return earliest
