"""The native probe's parts, each a thin layer over C++. Import this only after `build.load`."""

from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from torch import Tensor

from nandbg._replay.step import Sparse, View
from nandbg.tracer._compat.private import MODULE_CALL
from nandbg.tracer._journal.names import Names
from nandbg.tracer._journal.sites import Sites
from nandbg.tracer._measure import stats
from nandbg.tracer._measure.located import Located
from nandbg.tracer._measure.stats import Measure, Stats
from nandbg.tracer._probes.calm import Calm
from nandbg.tracer._probes.listeners import OpListener
from nandbg.tracer._probes.native import nandbg_native as native
from nandbg.tracer._probes.native.callbacks import Callbacks, NativeOp
from nandbg.tracer._probes.probe import Probe, ProbeKind, Surroundings
from nandbg.tracer._probes.recorder import Recorder
from nandbg.tracer._probes.routines import News, RoutineLook, Routines
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.storages import Allocation
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._probes.tape import Outside, Taped, TapedOp, Undo
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.patches import Patches


class NativeStorages:
    """The `StorageTable` in storages.h."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites

    def writer(self, dense: Tensor) -> int:
        return native.writer(dense)

    def set_writer(self, dense: Tensor, record: int, whole: bool = True) -> None:
        native.set_writer(dense, record, whole)

    def is_marked(self, dense: Tensor) -> bool:
        return native.is_marked(dense)

    def mark(self, dense: Tensor, non_finite: bool) -> None:
        native.mark(dense, non_finite)

    def allocation(self, dense: Tensor) -> Allocation | None:
        site, step, record = native.allocation(dense)
        return Allocation(self._sites.by_id(site), step, record) if record else None

    def set_allocation(self, dense: Tensor, allocation: Allocation) -> None:
        native.set_allocation(dense, (allocation.site.id, allocation.step, allocation.record))


class NativeWriter(RecordWriter):
    """Appends through C++, whose threads share the ring without the GIL."""

    def set_step(self, step: int) -> None:
        self.step = step
        native.set_step(step)

    def append(self, packed: bytes) -> int:
        return native.append(packed, False)

    def append_in_node(self, packed: bytes) -> int:
        return native.append(packed, True)

    position = staticmethod(native.position)


class NativeHolds:
    """The `Holds` in deferred.h."""

    add = staticmethod(native.add_hold)
    release = staticmethod(native.release_holds)
    take = staticmethod(native.take_holds)
    allow = staticmethod(native.allow_holds)


class NativeScanner(Scanner):
    """Scans in one pass in C++, and leaves unusual dtypes and layouts to torch's own ops."""

    def scan(self, dense: Tensor) -> Stats:
        found = native.scan(dense)
        return stats.scan(dense) if found is None else Stats(*found)

    def locate(self, dense: Tensor, stats: Stats) -> Located | None:
        found = native.locate(dense, stats.nan, stats.inf)
        return found and Located(*found)

    def measure(self, tensors: list[Tensor], gradients: bool) -> list[Measure | None]:
        measures = native.measure(tensors, gradients)
        if None in measures:
            for index, tensor in enumerate(tensors):
                if measures[index] is None:
                    measures[index] = self.measure_one(tensor.grad if gradients else tensor)
        return measures

    def end_step(self) -> None:
        native.distrust()


class NativeGraph:
    """The `GraphRecorder` in graph.h."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def begin_backward(self, roots: Sequence[Any]) -> tuple[int, list[Tensor]]:
        return native.begin_backward(roots, self._names.of_leaf)

    end_backward = staticmethod(native.end_backward)

    def parameter_ids(self, tensors: list[Tensor]) -> list[int]:
        return native.parameters_of(tensors, self._names.of_parameter)


class NativeRoutines(Routines):
    """The routines in routines.h."""

    def take_news(self, dense: Tensor) -> News | None:
        return native.take_news(dense)

    def take_returned(self) -> Sequence[int]:
        return native.take_returned()

    def looks(self) -> Sequence[RoutineLook]:
        return native.looks()

    def forget(self) -> None:
        native.forget_routines()

    def coarsen(self) -> None:
        native.coarsen()


class NativeCalm(Calm):
    """The shortcuts in calm.h."""

    set = staticmethod(native.set_calm)
    loss = staticmethod(native.calm_loss)
    gradients = staticmethod(native.calm_gradients)
    update = staticmethod(native.calm_update)
    step = staticmethod(native.calm_step)
    was_ordinary = staticmethod(native.was_ordinary)


class NativeTape:
    """The `Tape` in tape.h."""

    allow = staticmethod(native.allow_tape)
    restart = staticmethod(native.restart_tape)
    keep_whole = staticmethod(native.keep_tape_whole)
    may_cut = staticmethod(native.may_cut_tape)
    id_of = staticmethod(native.tape_id)
    begin_graph = staticmethod(native.begin_graph)
    end_graph = staticmethod(native.end_graph)

    def __init__(self, ops: Mapping[int, NativeOp]) -> None:
        self._ops = ops

    def take(self) -> Taped:
        ops, storages, outside, undos = native.take_tape(View, Sparse)
        held, saved = list(starmap(Outside, outside)), list(starmap(Undo, undos))
        return Taped(list(starmap(self._taped, ops)), storages, held, saved)

    def _taped(self, number: int, *rest: Any) -> TapedOp:
        if number < 0:
            return TapedOp(None, *rest)
        taped = TapedOp(self._ops[number].op, *rest)
        for position in self._ops[number].dtypes:
            if taped.args[position] is not None:
                taped.args[position] = native.dtype_numbered(taped.args[position])
        return taped


class NativeInterceptor:
    """Starts and stops the callbacks in observer.h, which see every thread."""

    unobserved = staticmethod(native.unobserved)
    hide_thread = staticmethod(native.hide_thread)
    costs = staticmethod(native.costs)

    def __init__(self, around: Surroundings, routines: Routines, scanner: Scanner) -> None:
        self._around, self._routines, self._scanner = around, routines, scanner
        self.ops: dict[int, NativeOp] = {}
        self._started = Patches()
        self._is_running = False  # C++ has one state, which a later install() takes over

    def start(self, switch: Switch, recorder: Recorder, listener: OpListener) -> None:
        callbacks = Callbacks(
            self._around, switch, recorder, listener, self._routines, self._scanner, self.ops
        )
        native.start(callbacks, MODULE_CALL, self._around.defers_cpu)
        self._is_running = True
        self._started.on_undo(native.stop)
        self._started.on_undo(callbacks.forget_modules)

    def stop(self) -> None:
        self._is_running = False
        self._started.undo()

    def set_recording(self, recording: bool) -> None:
        if self._is_running:
            native.set_recording(recording)


def _build(around: Surroundings) -> Probe:
    writer = NativeWriter(around.journal, around.layouts)
    scanner = NativeScanner(NativeHolds(), around.slots, around.defers_cpu)
    storages, graph = NativeStorages(around.sites), NativeGraph(around.names)
    routines = NativeRoutines()
    interceptor = NativeInterceptor(around, routines, scanner)
    calm, tape = NativeCalm(), NativeTape(interceptor.ops)
    return Probe(storages, writer, scanner, graph, interceptor, routines, calm, tape)


KIND = ProbeKind("native", _build, native.stack_hash, lambda ring: native.attach(ring.memory))
