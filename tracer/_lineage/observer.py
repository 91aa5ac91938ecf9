"""What the probes call when an op makes, reads or overwrites a non-finite value."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nandbg._records import BORN_INF, BORN_NAN
from nandbg.tracer._journal import Journal
from nandbg.tracer._lineage import elements, indexing
from nandbg.tracer._lineage.attribution import Output, Share, attribute
from nandbg.tracer._lineage.births import Births
from nandbg.tracer._lineage.escapes import Escapes
from nandbg.tracer._lineage.labels import Hop, Label, extended, union
from nandbg.tracer._lineage.ledger import Ledger
from nandbg.tracer._lineage.operands import Operand, Operands, is_plain, view_key
from nandbg.tracer._lineage.reader import Reader
from nandbg.tracer._lineage.taint import Region, Taints
from nandbg.tracer._ops import RUNNING_STATISTICS, SMALL_OPERAND, Call
from nandbg.tracer._probe import Probe
from nandbg.tracer._sites import Site
from nandbg.tracer._stats import EMPTY, UNSCANNED, Stats, can_be_non_finite, dense_part

_Listener = Callable[[Label, Site], None]


class Listeners(NamedTuple):
    """Told, in the middle of an op, what the program did with a non-finite value."""

    tested: _Listener
    escaped: _Listener
    failed: _Listener
    scrubbed: _Listener  # a gradient, during backward
    poisoned: _Listener  # a running statistic


class Lineage:
    listeners: Listeners

    def __init__(self, probe: Probe, journal: Journal) -> None:
        self.ledger = Ledger(journal)
        self.exact = True  # element by element; not worth its cost once the run is ruined
        self.non_finite_writes = 0
        self._probe = probe
        self._taints, self._escapes = Taints(probe), Escapes()
        self._births = Births(probe, self.ledger, self._escapes)
        self._reader = Reader(probe, self._taints, self._births)
        self._lock = threading.RLock()

    # For the step hooks

    def is_tainted(self, tensor: Tensor) -> bool:
        dense = dense_part(tensor)
        return dense is not None and self._taints.of(dense) is not None

    def label_of(self, tensor: Tensor, site: Site) -> Label:
        """Empty if the tensor is finite."""
        dense = dense_part(tensor)
        with self._lock:
            return () if dense is None else self._reader.read(dense, site, self.exact).label

    def leaves_torch(self, tensor: Tensor, site: Site) -> None:
        dense = dense_part(tensor)
        with self._lock:
            if dense is not None:
                self._escape(self._reader.read(dense, site, self.exact), site)

    def watched(self, dense: Tensor, site: Site, is_from_outside: bool) -> None:
        with self._lock:
            if is_from_outside:
                self._reader.take_in(dense, site, site)
                self._escape(self._reader.read(dense, site), site)  # torch may be given it later
                return
            operand = self._reader.read(dense, site, self.exact)
            layout, stats = self._probe.sites.layout(dense), operand.stats
            self._probe.write(site, layout, stats, stats.flags, [operand.record])

    # For the probes

    def first_seen(self, dense: Tensor, site: Site) -> None:
        with self._lock:
            self._take_in(dense, site, self._probe.sites.as_input(site))

    def adopt(self, call: Call, site: Site) -> None:
        dense = dense_part(call.results[0])
        if dense is None or not dense.numel():
            return
        # Several tensors of a checkpoint may share a storage, each with its own part.
        is_new_part = call.op.name == "set_" and not self._taints.of(dense)
        if is_new_part or not self._probe.writer(dense):
            with self._lock:
                self._take_in(dense, site, self._probe.sites.as_input(site, call.op.name))

    def _take_in(self, dense: Tensor, site: Site, input_site: Site) -> None:
        self._reader.take_in(dense, site, input_site)
        self.non_finite_writes += self._taints.of(dense) is not None

    def allocated(self, dense: Tensor, input_site: Site) -> int:
        # Otherwise it is scanned only if an op reads it: touching it would commit its pages.
        is_filled = torch.are_deterministic_algorithms_enabled() and can_be_non_finite(dense)
        stats = self._probe.scan(dense) if is_filled else UNSCANNED
        if not stats.flags:
            return self._probe.write(input_site, self._probe.sites.layout(dense), stats, 0)
        with self._lock:
            self._reader.uninitialised(dense, stats, input_site)
            self.non_finite_writes += 1
        return self._probe.writer(dense)

    def before_write(self, call: Call, site: Site) -> Operands:
        """The operands that an in-place op is about to overwrite."""
        earlier: Operands = {}
        read = {view_key(dense) for dense in _dense(call.read())}
        with self._lock:
            for dense in _dense(call.mutated()):
                if (key := view_key(dense)) in read and can_be_non_finite(dense):
                    operand = earlier[key] = self._reader.read(dense, site, self.exact)
                    is_risky = call.op.risky_in_place and dense.numel() <= SMALL_OPERAND
                    is_wanted = self.exact and (is_risky or bool(operand.parts))
                    if is_wanted and dense.numel() <= elements.MAX_ELEMENTS:
                        operand.value = dense.clone()
                    else:
                        operand.is_overwritten = True
        return earlier

    def op_failed(self, call: Call, site: Site) -> None:
        with self._lock:
            tainted = [dense for dense in _dense(call.read()) if can_be_non_finite(dense)]
            small = [dense for dense in tainted if dense.numel() <= elements.MAX_ELEMENTS]
            if label := union(self._reader.read(dense, site).label for dense in small):
                self.listeners.failed(extended(label, Hop(0, site, self._probe.step)), site)

    def observe(
        self, call: Call, site: Site, written: Sequence[tuple[Tensor, Stats]], earlier: Operands
    ) -> int:
        """Write the op's records and move its labels. Returns the first record."""
        outputs = [Output(tensor, dense_part(tensor), stats) for tensor, stats in written]
        with self._lock:
            operands: Operands = {}
            if not any(output.stats.flags for output in outputs):
                self._note_fates(call, site, outputs, earlier)
                shares: list[list[Share]] = [[] for _ in outputs]
            elif gathered := self._gathered(call, site, outputs[0]):
                shares = [gathered]
            else:
                operands = self._operands(call, site, earlier)
                shares = self._attribute(call, operands, outputs)
                self._note_status(site, operands, outputs)
            inputs = [
                0 if d is None else self._probe.writer(d) for d in map(dense_part, call.read())
            ]
            records = []
            for index, output in enumerate(outputs):
                flags = output.stats.flags | _birth_flags(output.stats, operands, shares[index])
                layout, number = self._probe.sites.layout(output.tensor), call.first_output + index
                records.append(self._probe.write(site, layout, output.stats, flags, inputs, number))
            for output, its_shares, record in zip(outputs, shares, records, strict=True):
                self._store(call, operands, output, its_shares, Hop(record, site, self._probe.step))
            return records[0] if records else 0

    def _operands(self, call: Call, site: Site, earlier: Operands) -> Operands:
        mutated = {view_key(dense) for dense in _dense(call.mutated())}
        operands: Operands = {}
        for dense in _dense(call.read()):
            if (key := view_key(dense)) in earlier:
                operands[key] = earlier[key]
            elif key in mutated:
                writer = self._probe.writer(dense)
                operands[key] = Operand(dense, EMPTY, writer, is_overwritten=True)
            elif key not in operands:
                operands[key] = self._reader.read(dense, site, self.exact)
        return operands

    def _attribute(
        self, call: Call, operands: Operands, outputs: Sequence[Output]
    ) -> list[list[Share]]:
        if call.op.source is None:
            return attribute(call, operands, outputs, self.exact)
        source = operands[view_key(_dense([call.args[call.op.source]])[0])]
        by_element = self.exact and source.value.numel() <= elements.MAX_ELEMENTS
        return [
            [Share(p.label, False, source.mask(p) if by_element else None) for p in source.parts]
        ]

    def _gathered(self, call: Call, site: Site, output: Output) -> list[Share] | None:
        """Look up only the elements that were picked, without scanning the rest."""
        if not (indexing.is_gather(call) and is_plain(call)):
            return None
        taint = self._taints.of(call.args[0])
        if taint is None:
            self._reader.read(call.args[0], site)
            taint = self._taints.ensure(call.args[0])
        if not (self.exact and taint.has_listed) or output.tensor.numel() > elements.MAX_ELEMENTS:
            return [Share(taint.everything(), False)]
        bad, shares = elements.bad_mask(output.tensor), []
        for label, chosen in taint.look_up(indexing.gathered_offsets(call)[bad]):
            if not label:
                return None
            mask = np.zeros(bad.shape, np.bool_)
            mask[bad] = chosen
            shares.append(Share(label, False, mask))
        return shares

    def _store(
        self, call: Call, operands: Operands, output: Output, shares: Sequence[Share], hop: Hop
    ) -> None:
        if (dense := output.dense) is None:
            return
        is_born = any(share.is_born for share in shares)
        born = self._births.of_op(call, operands, output, shares, hop) if is_born else ()
        regions = [
            Region(union([extended(s.inherited, hop), born if s.is_born else ()]), s.mask)
            for s in shares
        ]
        self._probe.set_writer(dense, hop.record, whole=call.op.source is None)
        if call.op.source is None:
            self._taints.written(dense, regions)
        else:
            self._store_indexed(call, dense, regions)
        self.non_finite_writes += bool(regions)
        if regions and any(output.tensor is call.argument(name) for name in RUNNING_STATISTICS):
            self.listeners.poisoned(union(region.label for region in regions), hop.site)

    def _store_indexed(self, call: Call, dense: Tensor, regions: Sequence[Region]) -> None:
        if not regions:
            self._taints.cleaned(dense, is_whole=False)
        for label, mask in regions:
            taint = self._taints.ensure(dense)
            is_known = mask is not None and is_plain(call)
            offsets = (
                indexing.written_offsets(call, mask) if mask is not None and is_known else None
            )
            if offsets is None:
                taint.rest = union([taint.rest, label])
            else:
                taint.add(label, offsets)

    def _note_status(self, site: Site, operands: Operands, outputs: Sequence[Output]) -> None:
        """A factorisation returns an integer status, and the next op raises on that alone."""
        if not all(can_be_non_finite(output.tensor) for output in outputs):
            label = union(operand.label for operand in operands.values())
            if label:
                self.listeners.failed(extended(label, Hop(0, site, self._probe.step)), site)

    def _note_fates(
        self, call: Call, site: Site, outputs: Sequence[Output], earlier: Operands
    ) -> None:
        """The op touched a tainted storage, and all that it wrote is finite."""
        is_test = not any(can_be_non_finite(output.tensor) for output in outputs)
        is_scrub = site.phase == "backward" and (site.in_hook or "nan_to_num" in call.op.name)
        read = {view_key(dense): dense for dense in _dense(call.read())}
        for key, dense in read.items():
            taint = self._taints.of(dense)
            if taint is None or not can_be_non_finite(dense):
                continue
            if indexing.is_gather(call) or dense.numel() > elements.MAX_ELEMENTS:
                self.ledger.fate(taint.everything(), "absorbed", site)
            elif (
                is_test
                or is_scrub
                or not self.ledger.knows_fate(taint.everything(), "absorbed", site)
            ):
                operand = earlier.get(key) or self._reader.read(dense, site, self.exact)
                if operand.parts:
                    self._note_fate(call, site, operand, is_test, is_scrub)
        for dense in _dense(call.mutated()):
            if view_key(dense) not in read and (taint := self._taints.of(dense)):
                self.ledger.fate(taint.everything(), "overwritten", site)

    def _note_fate(
        self, call: Call, site: Site, operand: Operand, is_test: bool, is_scrub: bool
    ) -> None:
        if call.results and isinstance(call.results[0], float | complex):
            self._escape(operand, site)
        elif is_test:
            self.ledger.fate(operand.label, "tested", site)
            self.listeners.tested(extended(operand.label, Hop(0, site, self._probe.step)), site)
        else:
            self.ledger.fate(operand.label, "absorbed", site)
            if is_scrub:
                self.listeners.scrubbed(operand.label, site)

    def _escape(self, operand: Operand, site: Site) -> None:
        if label := operand.label:
            hop = Hop(0, site, self._probe.step)
            self._escapes.left(operand.value, operand.stats, label, hop)
            self.ledger.fate(label, "left torch", site)
            self.listeners.escaped(extended(label, hop), site)


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [dense for tensor in tensors if (dense := dense_part(tensor)) is not None]


def _birth_flags(stats: Stats, operands: Operands, shares: Sequence[Share]) -> int:
    """A birth as the views define it, by whole tensors."""
    if not any(share.is_born for share in shares):
        return 0
    read = [operand.stats for operand in operands.values()]
    born_nan = stats.nan and not any(operand.nan for operand in read)
    born_inf = stats.inf and not any(operand.flags for operand in read)
    return (BORN_NAN if born_nan else 0) | (BORN_INF if born_inf else 0)
