"""Making births, for ops and for values that torch did not compute."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nandbg._base.op_facts import FILLS
from nandbg._format.evidence import BirthDetails, BirthKind, Provenance
from nandbg._format.records import BORN_INF, BORN_NAN
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage import elements
from nandbg.tracer._lineage.attribution import Share
from nandbg.tracer._lineage.elements import Mask
from nandbg.tracer._lineage.labels import (
    Birth,
    Hop,
    Label,
    extended,
    is_deliberate,
    label_of,
    union,
)
from nandbg.tracer._lineage.ledger import Ledger
from nandbg.tracer._lineage.operands import Operands
from nandbg.tracer._lineage.outside.errors import Errors
from nandbg.tracer._lineage.outside.escapes import Escapes
from nandbg.tracer._lineage.outside.handoffs import receipt_of
from nandbg.tracer._lineage.outside.infinities import uses_constant_infinity
from nandbg.tracer._lineage.snapshots import Snapshots
from nandbg.tracer._measure.stats import Stats, of_one_element
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._probes.listeners import Output
from nandbg.tracer._probes.routines import Lesson, Routines
from nandbg.tracer._probes.storages import Allocation, StorageTable
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.calls import Call, non_finite_scalars
from nandbg.tracer._torch.tensors import in_memory_order, widened

PROVENANCES = tuple(Provenance)  # a lesson gives one by its place here
_FROM_PYTHON = (Provenance.INPUT, Provenance.SCALAR, Provenance.ENVIRONMENT)


class Births:
    """Makes each birth, with its provenance and its snapshot."""

    def __init__(
        self,
        sites: Sites,
        storages: StorageTable,
        writer: RecordWriter,
        clock: Clock,
        ledger: Ledger,
        escapes: Escapes,
        snapshots: Snapshots,
        routines: Routines,
        errors: Errors,
    ) -> None:
        self._errors = errors
        self._sites, self._storages, self._writer, self._clock = sites, storages, writer, clock
        self._ledger, self._escapes = ledger, escapes
        self._snapshots, self._routines = snapshots, routines

    def of_op(
        self, call: Call, operands: Operands, output: Output, shares: Sequence[Share], hop: Hop
    ) -> Label:
        """The label of the elements that this op made non-finite."""
        masks = [share.mask for share in shares if share.is_born and share.mask is not None]
        mask = np.logical_or.reduce(masks) if masks else None
        if mask is not None:
            made_nan = bool((mask & elements.nan_mask(output.tensor, output.stats)).any())
        else:  # as a whole, it may have made only an Inf beside a NaN that it was given
            is_given = any(o.stats.nan for o in operands.values()) and bool(shares[0].inherited)
            made_nan = bool(output.stats.nan) and not is_given
        provenance, earlier = self.provenance_of_write(hop.site, non_finite_scalars(call), made_nan)
        snapshot = self._snapshots.of_op(call, operands, output, mask, hop.site.id)
        inputs = [operand.record for operand in operands.values()]
        kind = kind_of(made_nan)
        birth = Birth(
            hop.record, hop.step, hop.site, kind, provenance, hop.record, inputs, snapshot
        )
        return self.labelled(birth, earlier)

    def provenance_of_write(
        self, site: Site, scalars: Sequence[float], made_nan: bool
    ) -> tuple[Provenance, Label]:
        """How an op's write came to be non-finite.

        It also returns the label of the escaped value that has come back here, if one has.
        """
        if site.is_kernel:
            return Provenance.KERNEL, ()
        if site.phase == "input":
            is_allocation = "empty" in str(site.op)
            stats = of_one_element(made_nan)
            return (Provenance.UNINITIALISED, ()) if is_allocation else self._of_input(site, stats)
        if not scalars:
            return Provenance.COMPUTED, ()
        is_nan = any(map(math.isnan, scalars))
        if not is_nan and uses_constant_infinity(site.frame):
            return Provenance.COMPUTED if made_nan else Provenance.DELIBERATE, ()
        stats = of_one_element(is_nan)
        is_fill = not made_nan and str(site.op).rstrip("_") in FILLS
        # A library's own mask is never the user's number.
        earlier = () if is_fill and site.via else self._escapes.behind(site, stats, None)
        return Provenance.DELIBERATE if is_fill else Provenance.SCALAR, earlier

    def of_input(
        self,
        dense: Tensor,
        stats: Stats,
        mask: Mask | None,
        site: Site,
        made: Allocation | None = None,
        provenance: Provenance = Provenance.INPUT,
        details: BirthDetails | None = None,
        earlier: Label = (),
    ) -> Label:
        """Write the record of a non-finite input, and return its label.

        `made` is the op that first had the tensor, if its contents were not scanned then.
        """
        input_site, step = (made.site, made.step) if made else (site, self._clock.step)
        if input_site.phase != "input" and not input_site.is_kernel:
            input_site = self._sites.as_input(site)
        born = (BORN_NAN if stats.nan else 0) | (BORN_INF if stats.inf else 0)
        record = self._writer.write(input_site, dense, stats, born=born, step=step)
        self._storages.set_writer(dense, record, whole=False)
        if provenance is Provenance.INPUT:
            provenance, earlier = self._of_input(input_site, stats, dense)
        snapshot = self._snapshots.of_input(dense, stats, mask, input_site.id)
        if snapshot is not None:
            snapshot.details["arrival"] = receipt_of(dense)
            snapshot.details |= details or {}
        kind, created = kind_of(bool(stats.nan)), made.record if made else record
        birth = Birth(record, step, input_site, kind, provenance, created, (), snapshot)
        return self.labelled(birth, earlier)

    def _of_input(
        self, site: Site, stats: Stats, dense: Tensor | None = None
    ) -> tuple[Provenance, Label]:
        if not stats.nan and uses_constant_infinity(site.frame):
            return Provenance.DELIBERATE, ()
        earlier = self._escapes.behind(site, stats, dense)
        is_mask = is_deliberate(earlier) or (dense is not None and _looks_like_a_mask(dense, stats))
        return Provenance.DELIBERATE if is_mask and not stats.nan else Provenance.INPUT, earlier

    def labelled(self, birth: Birth, earlier: Label) -> Label:
        if birth.snapshot and birth.provenance in _FROM_PYTHON:
            error = self._errors.behind(birth.site, birth.kind == "nan")
            birth.snapshot.details |= {"after_error": error} if error else {}
        self._ledger.born(birth)
        lesson = Lesson(
            is_born=True,
            is_input=birth.site.phase == "input",
            provenance=PROVENANCES.index(birth.provenance),
            is_deliberate=birth.provenance is Provenance.DELIBERATE,
            is_mask=birth.is_mask,
            is_linked=bool(earlier),
        )
        self._routines.note_birth(lesson)
        if earlier and not is_deliberate(earlier):
            self._routines.insist()
        return linked(birth, earlier)


def linked(birth: Birth, earlier: Label) -> Label:
    """A birth's label. `earlier` is that of the escaped value which is taken to have come back."""
    comeback = Hop(birth.id, birth.site, birth.step, inferred=True)
    return union([label_of(birth), extended(earlier, comeback)])


def kind_of(is_nan: bool) -> BirthKind:
    return "nan" if is_nan else "inf"


def _looks_like_a_mask(dense: Tensor, stats: Stats) -> bool:
    """Nothing but -inf and one other value: `x[mask] = LOWEST`, or a mask made before tracing."""
    is_flat = stats.min == stats.max or math.isnan(stats.min)
    return (
        is_flat
        and dense.is_floating_point()
        and widened(in_memory_order(dense)).max().item() != math.inf
    )
