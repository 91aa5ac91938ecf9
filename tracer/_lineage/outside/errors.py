"""NumPy's warnings that it has made NaN or Inf, and which of them an input may have come of."""

import os
from collections import deque

import numpy as np

from nandbg._format.evidence import NumPyError
from nandbg.tracer._journal.frames import Owner
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.outside.flow import can_reach
from nandbg.tracer._probes.clock import Clock

_NUMPY = os.path.dirname(np.__file__) + os.sep
_KEPT, _NAMED = 32, 3
# A rollout may be trained on for so long. For an earlier error, only dataflow is evidence.
_RECENT_STEPS = 1000


class Errors:
    """Python shows a line's warning once, so each is that of the first value that went wrong."""

    def __init__(self, sites: Sites, clock: Clock) -> None:
        self._sites, self._clock = sites, clock
        self._latest: deque[tuple[Site, NumPyError]] = deque(maxlen=_KEPT)

    def warned(self, message: str) -> None:
        site = self._sites.here("numpy", "input")
        inside: list[str] = []
        for frame in site.stack[: site.stack.index(site.frame)] if site.frame else ():
            owner = frame.code.co_qualname.partition(".")[0]
            is_named = frame.owner is Owner.LIBRARY and not frame.code.co_filename.startswith(
                _NUMPY
            )
            if is_named and not any(one.startswith(owner) for one in inside):
                inside.append(frame.code.co_qualname)
        step = self._clock.step
        error = NumPyError(site=site.id, step=step, message=message, inside=inside[:_NAMED])
        self._latest.append((site, error))

    def behind(self, site: Site, is_nan: bool) -> NumPyError | None:
        """The first of the latest step that has any whose value can have got here."""
        fitting = [
            (flows is True, error["step"], -order, error)
            for order, (made, error) in enumerate(self._latest)
            if is_nan or not error["message"].startswith("invalid")
            if (flows := _can_reach(made, site)) is not False
            if flows or self._clock.step - error["step"] <= _RECENT_STEPS
        ]
        return max(fitting, key=lambda one: one[:3])[3] if fitting else None


def _can_reach(made: Site, site: Site) -> bool | None:
    """Where a library called the line that warned, its result goes where no source here shows."""
    flows = can_reach(made, site)
    callers = made.stack[made.stack.index(made.frame) + 1 :] if made.frame else ()
    is_called_back = any(frame.owner is not Owner.USER for frame in callers[:1])
    return None if flows is False and is_called_back and len(callers) > 1 else flows
