"""Turning one op into records. The native probe does the same in C++ when all is ordinary."""

import torch
from torch import Tensor

from nandbg.tracer._lineage.operands import Operands, all_tensors, dense_parts
from nandbg.tracer._ops import SMALL_OPERAND, Call, Op, Role
from nandbg.tracer._probe import Allocation, Probe
from nandbg.tracer._sites import Site
from nandbg.tracer._stats import UNSCANNED, dense_part


class Recorder:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def begin(self, call: Call, site: Site) -> Operands:
        """Before the op runs. Returns the operands that it is about to overwrite."""
        probe, op = self._probe, call.op
        if op.role is Role.COLLECTIVE:
            probe.lineage.exchanging(all_tensors(call), probe.sites.as_input(site, op.name))
        if op.role is not Role.COMPUTE:
            return {}
        for tensor in call.read():
            dense = dense_part(tensor)
            if dense is not None and not probe.writer(dense):
                probe.lineage.first_seen(dense, site)
        if op.writes and any(self._needs_copy(op, tensor) for tensor in call.mutated()):
            return probe.lineage.before_write(call, site)
        return {}

    def _needs_copy(self, op: Op, tensor: Tensor) -> bool:
        dense = dense_part(tensor)
        if dense is None or op.source is not None or self._probe.is_deferred(dense):
            return False
        if self._probe.is_marked(dense) or (op.risky_in_place and dense.numel() <= SMALL_OPERAND):
            return True
        return not dense.untyped_storage().resizable()  # NumPy can write to it unseen

    def end(self, call: Call, site: Site, earlier: Operands) -> int:
        """After the op has run. Returns its first record, if it computed anything."""
        role, first = call.op.role, 0
        if role is Role.COMPUTE:
            for item in call.items():
                record = self._computed(item, item.written(), site, earlier)
                first = first or record
        elif role is Role.ADOPT:
            self._probe.lineage.adopt(call, site)
        elif role is Role.ALLOCATE:
            self._allocated(call, site)
        elif role is Role.COLLECTIVE:
            self._exchanged(call, site)
        else:
            self._maybe_copied(call, site)
        return first

    def _allocated(self, call: Call, site: Site) -> None:
        probe = self._probe
        for tensor in call.written():
            if (dense := dense_part(tensor)) is not None:
                input_site = probe.sites.as_input(site, call.op.name)
                record = probe.lineage.allocated(dense, input_site)
                probe.set_writer(dense, record)
                probe.set_allocation(dense, Allocation(input_site, probe.step, record))

    def _exchanged(self, call: Call, site: Site) -> None:
        probe = self._probe
        made = Allocation(probe.sites.as_input(site, call.op.name), probe.step, probe.position())
        for dense in dense_parts(all_tensors(call)):
            probe.set_allocation(dense, made)

    def _maybe_copied(self, call: Call, site: Site) -> None:
        # Only under inference_mode, where a mode sees composite ops such as `to` undecomposed.
        source, result = dense_part(call.args[0]), call.results[0]
        dense = dense_part(result) if isinstance(result, torch.Tensor) else None
        if source is None or dense is None or dense.untyped_storage() is source.untyped_storage():
            return
        if not self._probe.writer(source):
            self._probe.lineage.first_seen(source, site)
        self._computed(call, [result], site, {})

    def _computed(self, call: Call, written: list[Tensor], site: Site, earlier: Operands) -> int:
        probe = self._probe
        read, outputs = list(map(dense_part, call.read())), list(map(dense_part, written))
        scanned = outputs if call.op.source is None else [call.source()]
        inputs, is_unusual = [], False
        for dense in (*outputs, *scanned) if written else read:
            if dense is not None and probe.is_deferred(dense):
                return probe.deferred.record(call, written, site)
        for dense in read:
            inputs.append(0 if dense is None else probe.writer(dense))
            is_unusual = is_unusual or (dense is not None and probe.is_marked(dense))
        stats = [UNSCANNED if dense is None else probe.scan(dense) for dense in scanned]
        for dense, one in zip(outputs, stats, strict=True):
            is_unusual = is_unusual or bool(
                one.flags or (dense is not None and probe.is_marked(dense))
            )
        if is_unusual:
            return probe.lineage.observe(
                call, site, list(zip(written, stats, strict=True)), earlier
            )
        first = 0
        for index, dense in enumerate(outputs):
            layout, output = probe.sites.layout(written[index]), call.first_output + index
            record = probe.write(site, layout, stats[index], 0, inputs, output)
            first = first or record
            if dense is not None:
                probe.set_writer(dense, record, whole=call.op.source is None)
        return first
