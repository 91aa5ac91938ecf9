"""Sites: an op at one stack, in one module and autograd node. Records name them by id."""

import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from nandbg._base.text import location
from nandbg._format.events import SiteEvent
from nandbg._format.evidence import ENVIRONMENT, Phase
from nandbg.tracer._compat.functions import with_applies
from nandbg.tracer._journal import stacks
from nandbg.tracer._journal.frames import Frame, Frames, Place, places_from
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._journal.names import NO_MODULE, ModuleName
from nandbg.tracer._torch.cache import Cache

_MAX_DEPTH = 200  # frames: only recursion goes deeper, and would make each site huge
_REMEMBERED = 100_000  # sites: only a program that keeps making new code has more


@dataclass(frozen=True, slots=True)
class Site:
    """A place in the program where records are made: an op, with its stack, module and node."""

    phase: Phase
    op: str | None
    stack: tuple[Frame, ...]  # innermost first
    frame: Frame | None  # the source location
    module: ModuleName = NO_MODULE
    node: str | None = None
    forward_op: str | None = None
    name: str | None = None
    via: str | None = None
    region: str | None = None  # the function that torch.compile made it from
    in_hook: bool = False
    is_custom: bool = False  # in the backward of an autograd.Function
    is_kernel: bool = False  # it stands for all that such a Function wrote by other means than ops
    id: int = field(default=0, compare=False)

    @property
    def where(self) -> str:
        return location(self.frame.file, self.frame.line) if self.frame else location(None, None)


def is_in_a_function(site: Site) -> bool:
    """Whether an autograd.Function's own code called the op, and not a model inside one."""
    return stacks.function_depth(site.stack) > 0


def python_stack_key() -> object:
    """Equal for equal stacks. The native probe has a faster way."""
    return tuple((id(code), offset) for code, offset in places_from(sys._getframe(2)))


class Sites:
    """Gives each distinct site an id, and stores it once."""

    def __init__(self, journal: Journal, frames: Frames, stack_key: Callable[[], object]) -> None:
        self._journal, self._frames, self._stack_key = journal, frames, stack_key
        self._ids = itertools.count(1)
        self._sites: Cache[Site, Site] = Cache()
        self._by_id: dict[int, Site] = {}
        self._here: Cache[tuple[object, ...], tuple[Site, object]] = Cache()
        self._lock = threading.RLock()
        self._differentiated: Cache[int, bool] = Cache()

    def by_id(self, id: int) -> Site:
        """Of one that has been forgotten only the id is left, which is all that a record needs."""
        return self._by_id.get(id) or Site("forward", None, (), None, id=id)

    def is_differentiated(self, id: int) -> bool:
        """Whether a backward pass has gone through an op at this site."""
        return id in self._differentiated

    def of_op(
        self, op: str, places: Sequence[Place], module: ModuleName, node: Site | None = None
    ) -> Site:
        """The site of an op. `node` is the site of the autograd node that is running."""
        frames = [self._frames.at(*place) for place in with_applies(places[:_MAX_DEPTH])]
        phase = stacks.phase_of(frames, node is not None)
        if node is None or phase != "backward":
            stack = stacks.visible(frames)
            site = Site(
                phase, op, stack, stacks.location_of(stack), module, via=stacks.via_of(stack)
            )
            return self.interned(replace(site, region=stacks.region_of(stack, module.model)))
        inside = stacks.visible(stacks.inside_engine(frames))
        own = (
            None
            if node.is_custom and stacks.is_custom_backward(inside)
            else stacks.user_frame(inside)
        )
        site = replace(node, op=op, stack=inside + node.stack)
        if own is not None:
            return self.interned(replace(site, frame=own, via=stacks.via_of(inside), in_hook=True))
        if node.frame is None:  # no forward op made it, so the backward() call stands in
            stack = stacks.visible(frames)
            return self.interned(replace(site, stack=stack, frame=stacks.location_of(stack)))
        return self.interned(site)

    def of_node(self, name: str, maker: Site | None) -> Site:
        """The site of an autograd node, given the site of the op that made it."""
        name = name.rpartition("::")[2]
        if maker is None:
            return self.interned(Site("backward", None, (), None, node=name))
        forward_op = stacks.op_before_batching(maker.stack, name) or maker.op
        self._differentiated.put(maker.id, True)
        site = replace(maker, phase="backward", op=None, node=name, forward_op=forward_op)
        site = replace(site, in_hook=False, is_custom=False)
        # A custom Function's node is first noticed by an op inside its forward().
        calls = [i for i, f in enumerate(stacks.inside_engine(maker.stack)) if stacks.is_apply(f)]
        if calls and maker.phase != "backward":
            stack = maker.stack[calls[-1] + 1 :]
            function = name.removesuffix("Backward")
            site = replace(
                site, stack=stack, frame=stacks.location_of(stack), via=stacks.via_of(stack)
            )
            site = replace(site, forward_op=function, is_custom=True)
        return self.interned(site)

    def here(self, op: str, phase: Phase | None = None, name: str | None = None) -> Site:
        """A site at the caller's stack, for what is not an aten op."""
        key = (op, phase, name, self._stack_key())
        if (known := self._here.get(key)) is None:
            places = places_from(sys._getframe(1))  # kept, so that no other code takes their ids
            site = self.of_op(op, places, NO_MODULE)
            site = self.interned(replace(site, phase=phase or site.phase, name=name))
            known = self._here.put(key, (site, places))
        return known[0]

    def in_function(self, place: Place, op: str, name: str) -> Site:
        """An input that a function has just returned. It is the location, even in a library."""
        frame, caller = self._frames.at(*place), self.here(op, "input", name)
        site = replace(caller, stack=(frame, *caller.stack), frame=frame)
        return self.interned(replace(site, via=frame.code.co_qualname))

    def described(self, file: str, line: int, function: str) -> Site:
        """An input that was returned at this line in another process."""
        frame = self._frames.described(file, line, function, None)
        return self.interned(Site("input", "input", (frame,), frame, via=function))

    def as_kernel(self, site: Site) -> Site:
        """The call of the Function that this op is in, as if it were one op."""
        depth = stacks.function_depth(site.stack)
        function = site.stack[depth - 1].code.co_qualname.rpartition("<locals>.")[2]
        site = replace(site, op=function.removesuffix(".forward"), is_kernel=True)
        if site.phase == "backward":  # it has the line of its forward call
            return self.interned(site)
        stack = site.stack[depth + 1 :]
        frame, via = stacks.location_of(stack), stacks.via_of(stack)
        return self.interned(replace(site, stack=stack, frame=frame, via=via))

    def as_input(self, site: Site, op: str = "input") -> Site:
        """Where a tensor that torch did not compute is first seen."""
        return self.interned(replace(site, phase="input", op=op, node=None, forward_op=None))

    def interned(self, site: Site) -> Site:
        with self._lock:
            if known := self._sites.get(site):
                return known
            site = replace(site, id=next(self._ids))
            self._journal.emit(Priority.DEFINITION, _event_of(site))
            self._sites.put(site, site)
            self._by_id[site.id] = site
            self._by_id.pop(site.id - _REMEMBERED, None)
            return site


def _event_of(site: Site) -> SiteEvent:
    is_own = site.op == ENVIRONMENT or site.in_hook
    library = None if is_own else stacks.in_library(site.stack)
    return SiteEvent(
        id=site.id,
        phase=site.phase,
        op=site.op,
        node=site.node,
        forward_op=site.forward_op,
        model=site.module.model,
        module=site.module.path,
        name=site.name,
        frame_id=site.frame.id if site.frame else None,
        library_frame_id=library.id if library else None,
        via=site.via,
        region=site.region,
        stack_ids=[frame.id for frame in site.stack],
    )
