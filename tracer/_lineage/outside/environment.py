"""Births in an environment, where no tensor holds the value yet."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nandbg._format.events import OutlierEvent
from nandbg._format.evidence import ENVIRONMENT, BirthDetails, Provenance
from nandbg.tracer._journal.frames import return_in
from nandbg.tracer._journal.journal import Journal, Priority
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.births import Births
from nandbg.tracer._lineage.labels import Hop, Label
from nandbg.tracer._lineage.outside.escapes import Escapes
from nandbg.tracer._lineage.outside.handoffs import Handoffs
from nandbg.tracer._measure.stats import Stats
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._probes.scanner import Scanner


class Returned(NamedTuple):
    """A non-finite value that an environment's method returned, and its birth."""

    label: Label
    site: Site
    value: Tensor
    stats: Stats


class EnvironmentBirths:
    """Gives a non-finite observation or reward a birth, and lets it be found in a tensor later."""

    def __init__(
        self,
        journal: Journal,
        sites: Sites,
        scanner: Scanner,
        clock: Clock,
        births: Births,
        escapes: Escapes,
        handoffs: Handoffs,
        on_outlier: Callable[[Site, float], None],
    ) -> None:
        self._journal, self._on_outlier = journal, on_outlier
        self._sites, self._scanner, self._clock = sites, scanner, clock
        self._births, self._escapes, self._handoffs = births, escapes, handoffs

    def returned(
        self, method: CodeType, value: Any, details: BirthDetails, was_given_one: bool
    ) -> Returned:
        """`was_given_one`: the action was not finite either, and may have come from torch."""
        array = np.array(value, order="C")
        is_supported = array.dtype in (np.float16, np.float32)
        dense = torch.from_numpy(array if is_supported else array.astype(np.float64))
        site = self._sites.in_function((method, return_in(method)), ENVIRONMENT, details["part"])
        stats = self._scanner.scan(dense)
        earlier = self._escapes.latest() if was_given_one else ()
        label = self._births.of_input(
            dense, stats, None, site, None, Provenance.ENVIRONMENT, details, earlier
        )
        return Returned(label, site, dense, stats)

    def outlier(self, method: CodeType, details: BirthDetails) -> None:
        """It is finite, so it has no birth. But a value that overflows later may be made of it."""
        site = self._sites.in_function((method, return_in(method)), ENVIRONMENT, details["part"])
        self._journal.emit(Priority.DEFINITION, OutlierEvent(site.id, self._clock.step, details))
        self._on_outlier(site, float(details["results"][0]))

    def given_to_the_program(self, returned: Returned) -> None:
        """No wrapper cleaned it, so it may become a tensor, here or in another process."""
        label, site, dense, stats = returned
        self._escapes.left(dense, stats, label, Hop(0, site, self._clock.step))
        self._handoffs.sent("environment", dense, label, site)
