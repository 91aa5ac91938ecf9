"""What C++ calls in the middle of an op: to name what is new, and to hand over what is unusual."""

import itertools
import re
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandbg._base.notices import log_swallowed
from nandbg._base.op_facts import POLES
from nandbg._replay.private import AUTOCAST_KEYS, schema_of
from nandbg.tracer._compat.dynamo import hidden_from_compiler
from nandbg.tracer._compat.landmarks import BUILT_IN_NODE, LEAF_NODE
from nandbg.tracer._compat.private import has_kernel
from nandbg.tracer._journal.frames import Place, places_from
from nandbg.tracer._journal.names import NO_MODULE, ModuleName
from nandbg.tracer._journal.sites import Site, is_in_a_function
from nandbg.tracer._measure.stats import Stats
from nandbg.tracer._probes.listeners import Kept, OpListener
from nandbg.tracer._probes.native import nandbg_native as native
from nandbg.tracer._probes.probe import Surroundings
from nandbg.tracer._probes.recorder import Recorder
from nandbg.tracer._probes.routines import Lesson, Loan, Routines
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.cache import MAX_ENTRIES
from nandbg.tracer._torch.calls import Call
from nandbg.tracer._torch.freed import when_freed
from nandbg.tracer._torch.ops import COMPOSITES_THAT_COMPUTE, Effect, Op, describe

_OWN_KERNELS = (
    "CPU",
    "CUDA",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
_GIVE_A_NUMBER = ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense")


class NativeOp(NamedTuple):
    """An op as state.h's `Op` takes it."""

    op: Op
    number: int  # by which C++ names it from then on
    effect: Effect
    dtypes: list[int]  # the arguments that C++ has as integers, and Python as dtypes
    autocast: list[str]  # the keys under which it casts and calls itself again
    pole: int | None  # the operand at whose zero its result or slope is infinite
    gives_a_number: bool
    returns_what_it_writes: bool


class NativeSite(NamedTuple):
    """A site as state.h's `Site` takes it."""

    id: int
    in_node: bool
    is_in_torch: bool
    is_forward: bool
    is_for_a_kernel: bool


class Callbacks:
    """The Python side of the native probe. nandbg_native.pyi lists what C++ expects of it."""

    def __init__(
        self,
        around: Surroundings,
        switch: Switch,
        recorder: Recorder,
        listener: OpListener,
        routines: Routines,
        scanner: Scanner,
        ops: dict[int, NativeOp],
    ) -> None:
        self._routines = routines
        self._sites, self._layouts = around.sites, around.layouts
        self._names, self._scanner = around.names, scanner
        self._switch, self._guarded = switch, switch.guarded
        self._recorder, self._listener = recorder, listener
        self._ops = ops
        self._op_numbers = itertools.count()
        self._modules: list[ModuleName] = [NO_MODULE]
        self._module_numbers = {NO_MODULE: 0}
        self._watched_modules: dict[int, weakref.ref[nn.Module]] = {}
        self._next_weeding = 1
        self._stacks: list[list[Place]] = []  # C++ knows code by address, so it must stay alive

    def forget_modules(self) -> None:
        self._watched_modules.clear()

    # Naming

    @hidden_from_compiler
    def op(self, name: str, overload_name: str) -> NativeOp | None:
        namespace, _, short_name = name.partition("::")
        try:
            packet = getattr(getattr(torch.ops, namespace), short_name)
            overload = getattr(packet, overload_name or "default")
        except (AttributeError, RuntimeError) as error:  # its inner ops must do, then
            log_swallowed(error, f"looking up the op {name}")
            return None
        op, number, declared = describe(overload), next(self._op_numbers), schema_of(overload)
        self._ops[number] = NativeOp(
            op,
            number,
            Effect.COMPOSITE if _only_decomposes(overload) else op.effect,
            [i for i, one in enumerate(declared.arguments) if "ScalarType" in str(one.real_type)],
            [key for key in AUTOCAST_KEYS if has_kernel(overload, key)],
            POLES.get(op.name.rstrip("_")),
            name in _GIVE_A_NUMBER,
            namespace == "aten" and _returns_what_it_writes(op, declared),
        )
        return self._ops[number]

    @hidden_from_compiler
    def module_number(self, module: nn.Module) -> int:
        name, address = self._names.of_module(module), id(module)
        if len(self._watched_modules) >= self._next_weeding:
            watched = self._watched_modules.copy().items()
            for gone in [at for at, known in watched if known() is None]:
                self._watched_modules.pop(gone, None)
            self._next_weeding = 2 * len(self._watched_modules) + 1
        # Another module may take its address.
        self._watched_modules[address] = when_freed(module, native.forget_module, address)
        if name not in self._module_numbers:
            self._modules.append(name)
            self._module_numbers[name] = len(self._modules) - 1
        return self._module_numbers[name]

    @hidden_from_compiler
    def op_site(self, op: int, module: int, node: int) -> NativeSite:
        if len(self._stacks) >= MAX_ENTRIES:
            native.forget_sites()
            self._stacks = []
        places = places_from(sys._getframe().f_back)
        self._stacks.append(places)
        running = self._sites.by_id(node) if node else None
        site = self._sites.of_op(self._ops[op].op.name, places, self._modules[module], running)
        return NativeSite(
            site.id,
            in_node=site.node is not None,
            is_in_torch=_is_in_torchs_node(site),
            is_forward=site.phase == "forward",
            is_for_a_kernel=self._ops[op].effect is Effect.ALLOCATE and is_in_a_function(site),
        )

    @hidden_from_compiler
    def input_site(self, site: int, op: int | None) -> int:
        name = "input" if op is None else self._ops[op].op.name
        return self._sites.as_input(self._sites.by_id(site), name).id

    @hidden_from_compiler
    def node_site(self, name: str, maker: int) -> tuple[int, bool]:
        site = self._sites.of_node(name, self._sites.by_id(maker) if maker else None)
        return site.id, site.is_custom

    @hidden_from_compiler
    def layout(self, shape: list[int], dtype: torch.dtype, device: torch.device) -> int:
        return self._layouts.id_of(tuple(shape), dtype, device)

    # Handing over

    @hidden_from_compiler
    def measure_held(self) -> None:
        self._guarded(self._scanner.measure_held)

    @hidden_from_compiler
    def begin(self, op: int, args: list[Any], site: int) -> Kept | None:
        call = Call(self._ops[op].op, args)
        return self._guarded(self._recorder.begin, call, self._sites.by_id(site))

    @hidden_from_compiler
    def end(
        self,
        op: int,
        args: list[Any],
        results: list[Any],
        site: int,
        kept: Kept | None,
        overwritten: list[tuple[Tensor, Any, Tensor | None]],
    ) -> tuple[int, Lesson]:
        """`overwritten` has the operands' statistics and copies, if `begin` was not called."""
        call = Call(self._ops[op].op, args, results)
        self._routines.begin_lesson()
        first = self._guarded(self._end, call, self._sites.by_id(site), kept or {}, overwritten)
        return first or 0, self._routines.lesson

    def _end(
        self, call: Call, site: Site, kept: Kept, overwritten: list[tuple[Tensor, Any, Any]]
    ) -> int:
        kept = dict(kept)
        for dense, before, copy in overwritten:
            kept |= self._listener.overwritten(dense, before and Stats(*before), copy)
        return self._recorder.end(call, site, kept)

    @hidden_from_compiler
    def first_seen(self, dense: Tensor, site: int) -> tuple[int, Lesson]:
        self._routines.begin_lesson()
        self._guarded(self._recorder.first_seen, dense, self._sites.by_id(site))
        return 0, self._routines.lesson

    @hidden_from_compiler
    def lend(self, dense: Tensor) -> tuple[list[Loan], bool] | None:
        return self._guarded(self._listener.lend, dense)

    @hidden_from_compiler
    def failed(self, op: int, args: list[Any], site: int) -> None:
        self._guarded(self._listener.failed, Call(self._ops[op].op, args), self._sites.by_id(site))

    @hidden_from_compiler
    def exchanging(self, tensors: list[Tensor], site: int) -> None:
        self._guarded(self._listener.exchanging, tensors, self._sites.by_id(site))

    @hidden_from_compiler
    def backed_up(self) -> None:
        self._guarded(self._listener.backed_up)

    @hidden_from_compiler
    def fail(self, error: BaseException) -> None:
        self._switch.fail(error)


def _is_in_torchs_node(site: Site) -> bool:
    is_built_in = site.node == LEAF_NODE or bool(re.fullmatch(BUILT_IN_NODE, site.node or ""))
    return is_built_in and not (site.is_custom or site.in_hook)


def _only_decomposes(overload: Any) -> bool:
    """Its inner ops are what a dispatch mode sees, and what autograd makes nodes for."""
    if overload.name() in COMPOSITES_THAT_COMPUTE:
        return False
    is_composite = has_kernel(overload, "CompositeImplicitAutograd")
    return is_composite and not any(has_kernel(overload, key) for key in _OWN_KERNELS)


def _returns_what_it_writes(op: Op, declared: torch.FunctionSchema) -> bool:
    if op.effect is not Effect.COMPUTE or op.fresh or len(op.writes) != 1:
        return False
    return [str(one.type) for one in declared.returns] == ["Tensor"]
