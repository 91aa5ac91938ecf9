"""Births in an environment, where no tensor holds the value yet."""

import dis
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nandbg.tracer._lineage.births import Births
from nandbg.tracer._lineage.escapes import Escapes
from nandbg.tracer._lineage.handoffs import Handoffs
from nandbg.tracer._lineage.labels import Hop, Label, Provenance
from nandbg.tracer._probe import Probe
from nandbg.tracer._sites import ENVIRONMENT, Site
from nandbg.tracer._stats import Stats


class Arrival(NamedTuple):
    label: Label
    site: Site
    value: Tensor
    stats: Stats


class Outside:
    def __init__(self, probe: Probe, births: Births, escapes: Escapes, handoffs: Handoffs) -> None:
        self._probe, self._births = probe, births
        self._escapes, self._handoffs = escapes, handoffs

    def returned(
        self, method: CodeType, value: Any, facts: dict[str, Any], was_given_one: bool
    ) -> Arrival:
        """`was_given_one`: the action was not finite either, and may have come from torch."""
        array = np.array(value, order="C")
        is_supported = array.dtype in (np.float16, np.float32)
        dense = torch.from_numpy(array if is_supported else array.astype(np.float64))
        site = self._probe.sites.in_function(
            (method, _return_in(method)), ENVIRONMENT, facts["part"]
        )
        stats = self._probe.scan(dense)
        earlier = self._escapes.latest() if was_given_one else ()
        label = self._births.of_input(
            dense, stats, None, site, None, Provenance.ENVIRONMENT, facts, earlier
        )
        return Arrival(label, site, dense, stats)

    def given_to_the_program(self, arrival: Arrival) -> None:
        """No wrapper cleaned it, so it may become a tensor, here or in another process."""
        label, site, dense, stats = arrival
        self._escapes.left(dense, stats, label, Hop(0, site, self._probe.step))
        self._handoffs.sent("environment", dense, label, site)


def _return_in(method: CodeType) -> int:
    """The offset of its one return statement, or else of its `def`: which ran is not known."""
    returns = {
        one.positions.lineno: one.offset
        for one in dis.get_instructions(method)
        if one.opname.startswith("RETURN_") and one.positions
    }
    return next(iter(returns.values())) if len(returns) == 1 else 0
