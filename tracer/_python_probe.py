"""The Python probe: a dispatch mode that turns each op into records."""

import math
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nandbg._records import INLINE_INPUTS, Kind, pack_continuations, pack_value
from nandbg.tracer import _stats
from nandbg.tracer._cache import Cache
from nandbg.tracer._frames import places_from
from nandbg.tracer._lineage.operands import Operands
from nandbg.tracer._mode import Mode
from nandbg.tracer._names import NO_MODULE, Names
from nandbg.tracer._ops import SMALL_OPERAND, Call, Op, Role, tensors_in
from nandbg.tracer._probe import UNMEASURED, Allocation, Measure, Probe
from nandbg.tracer._python_graph import Graph
from nandbg.tracer._sites import Site, Sites
from nandbg.tracer._stats import EMPTY, UNSCANNED, Stats, dense_part

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_NO_INPUTS = (0,) * INLINE_INPUTS


class _State:
    """Lives on the storage's Python object, which torch keeps for as long as the storage."""

    __slots__ = ("allocation", "marked", "owner", "writer")

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.writer = 0
        self.marked = False
        self.allocation: Allocation | None = None


class PythonProbe(Probe):
    name = "python"

    def __init__(self, sites: Sites, names: Names, fail: Callable[[Exception], None]) -> None:
        super().__init__(sites, names, fail)
        self._mode = Mode(self)
        self._graph = Graph(self)
        self._site_cache: Cache[tuple[object, ...], tuple[Site, object]] = Cache()
        self._owner = object()  # tells this probe's states from those of an earlier install()
        self._lock = threading.RLock()

    def start(self) -> None:
        self._mode.start()

    def stop(self) -> None:
        self._mode.stop()

    # Observing an op

    def begin(self, call: Call, frame: FrameType | None) -> tuple[Site, Operands] | None:
        """Before the op runs. Returns what `end` needs, or None if there is nothing to record."""
        op = call.op
        if op.role is Role.VIEW and not op.may_copy:
            if self._graph.has_new_nodes():
                self._graph.made_by(self._site(op, frame), 0)
            return None
        site = self._site(op, frame)
        earlier: Operands = {}
        if op.role is Role.COMPUTE:
            for tensor in call.read():
                dense = dense_part(tensor)
                if dense is not None and not self._state(dense).writer:
                    self.lineage.first_seen(dense, site)
            if op.writes and any(self._needs_copy(op, tensor) for tensor in call.mutated()):
                earlier = self.lineage.before_write(call, site)
        return site, earlier

    def _needs_copy(self, op: Op, tensor: Tensor) -> bool:
        dense = dense_part(tensor)
        if dense is None or op.source is not None:
            return False
        if self._state(dense).marked or (op.risky_in_place and dense.numel() <= SMALL_OPERAND):
            return True
        return not dense.untyped_storage().resizable()  # NumPy can write to it unseen

    def end(self, call: Call, site: Site, earlier: Operands) -> None:
        role, first = call.op.role, 0
        if role is Role.ADOPT:
            self.lineage.adopt(call, site)
        elif role is Role.ALLOCATE:
            self._allocated(call, site)
        elif role is Role.VIEW:
            self._maybe_copied(call, site)
        else:
            for item in call.items():
                record = self._computed(item, item.written(), site, earlier)
                first = first or record
        self._graph.made_by(site, first, is_write=bool(call.op.writes))

    def _allocated(self, call: Call, site: Site) -> None:
        for tensor in call.written():
            if (dense := dense_part(tensor)) is not None:
                input_site = self.sites.as_input(site, call.op.name)
                state = self._state(dense)
                state.writer = self.lineage.allocated(dense, input_site)
                state.allocation = Allocation(input_site, self.step, state.writer)

    def _maybe_copied(self, call: Call, site: Site) -> None:
        # Only under inference_mode, where composite ops such as `to` arrive undecomposed.
        source, result = dense_part(call.args[0]), call.results[0]
        dense = dense_part(result) if isinstance(result, Tensor) else None
        if source is None or dense is None or dense.untyped_storage() is source.untyped_storage():
            return
        if not self._state(source).writer:
            self.lineage.first_seen(source, site)
        self._computed(call, [result], site, {})

    def _computed(self, call: Call, written: list[Tensor], site: Site, earlier: Operands) -> int:
        inputs, unusual = [], False
        for tensor in call.read():
            dense = dense_part(tensor)
            state = None if dense is None else self._state(dense)
            inputs.append(state.writer if state else 0)
            unusual = unusual or bool(state and state.marked)
        outputs = []
        for tensor in written:
            dense = dense_part(tensor)
            scanned = dense if call.op.source is None else self._source(call)
            stats = UNSCANNED if scanned is None else _stats.scan(scanned)
            outputs.append((tensor, dense, stats))
            unusual = unusual or bool(stats.flags or (dense is not None and self._marked(dense)))
        if unusual:
            return self.lineage.observe(call, site, [(t, s) for t, _, s in outputs], earlier)
        first = 0
        for output, (tensor, dense, stats) in enumerate(outputs, call.first_output):
            record = self.write(site, self.sites.layout(tensor), stats, 0, inputs, output)
            first = first or record
            if dense is not None:
                self.set_writer(dense, record, whole=call.op.source is None)
        return first

    def _source(self, call: Call) -> Tensor | None:
        assert call.op.source is not None
        sources = tensors_in(call.args[call.op.source])
        return dense_part(sources[0]) if sources else None

    def _site(self, op: Op, innermost: FrameType | None) -> Site:
        node = self._graph.running()
        key: list[object] = [op, node and node.site.id]
        frame, module = innermost, None
        while frame is not None:
            code = frame.f_code
            key += (id(code), frame.f_lasti)
            if code is _MODULE_CALL and module is None:
                module = self.names.of_module(frame.f_locals["self"])
            frame = frame.f_back
        cached = self._site_cache.get(whole := (module, *key))
        if cached is None:
            places = places_from(innermost)  # kept, so that no other code takes their ids
            site = self.sites.of_op(op.name, places, module or NO_MODULE, node and node.site)
            cached = self._site_cache.put(whole, (site, places))
        return cached[0]

    def _state(self, dense: Tensor) -> _State:
        attributes = dense.untyped_storage().__dict__
        state: _State | None = attributes.get("_nandbg")
        if state is None or state.owner is not self._owner:
            state = attributes["_nandbg"] = _State(self._owner)
        return state

    def _marked(self, dense: Tensor) -> bool:
        return self._state(dense).marked

    # The Probe interface

    def scan(self, dense: Tensor) -> Stats:
        return _stats.scan(dense)

    def append(self, records: bytes) -> int:
        with self._lock:
            return self.ring.append_records(records)

    def write(
        self,
        site: Site,
        layout: int,
        stats: Stats,
        flags: int,
        inputs: Sequence[int] = (),
        output: int = 0,
        step: int | None = None,
    ) -> int:
        step = self.step if step is None else step
        node = self._graph.running() if site.node else None
        inline = (*inputs, *_NO_INPUTS)[:INLINE_INPUTS]
        with self._lock:
            link = self.position() - node.record if node and node.record else 0
            head = (Kind.VALUE, flags, output & 0xFFFF, site.id, layout, link, step)
            records = pack_value(*head, *stats, *inline)
            if len(inputs) > INLINE_INPUTS:
                records += pack_continuations(Kind.MORE_INPUTS, step, inputs)
            return self.ring.append_records(records)

    def writer(self, dense: Tensor) -> int:
        return self._state(dense).writer

    def set_writer(self, dense: Tensor, record: int, whole: bool = True) -> None:
        state = self._state(dense)
        state.writer = record
        if state.allocation and whole and dense.nbytes >= dense.untyped_storage().nbytes():
            state.allocation = None

    def mark(self, dense: Tensor, non_finite: bool) -> None:
        self._state(dense).marked = non_finite

    def allocation(self, dense: Tensor) -> Allocation | None:
        return self._state(dense).allocation

    def measure(self, tensors: Sequence[Tensor | None]) -> list[Measure]:
        return [_measure(None if tensor is None else dense_part(tensor)) for tensor in tensors]

    def begin_backward(self, roots: Sequence[Any]) -> tuple[object, list[Tensor]]:
        return self._graph.record(roots)

    def end_backward(self, token: object) -> None:
        self._graph.forget(token)


def _measure(dense: Tensor | None) -> Measure:
    if dense is None or not _stats.can_be_non_finite(dense):
        return UNMEASURED
    if dense.dtype is torch.float32:
        norm = torch.linalg.vector_norm(dense).item()
        if 1e-15 < norm < math.inf:
            return norm, 0, 0
    stats = _stats.scan(dense)
    norm = math.nan if stats.nan else math.inf if stats.inf else 0 if stats is EMPTY else stats.norm
    return norm, stats.nan, stats.inf
