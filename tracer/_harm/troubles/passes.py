"""Backward passes that go on while the updates have stopped."""

from collections.abc import Iterator

from nandbg.tracer._harm.troubles.trouble import Trouble
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.outside.statements import line_of_test_before
from nandbg.tracer._probes.writer import RecordWriter

_LEAST_UPDATES = 10  # before which nothing is known of how many passes make one
_TIMES_THE_MOST = 10  # that any update has had: accumulation may be made longer
_LASTING, _LASTING_AT_THE_END = 200, 40  # passes


class Passes:
    """Counts those since the last update. One for saliency or an attack is at another line."""

    def __init__(self, sites: Sites, writer: RecordWriter) -> None:
        self._sites, self._writer = sites, writer
        self.count = self.most = self.updates = 0
        self.look_at = 1  # the count at which to call `look`
        self.step_site: Site | None = None
        self._training: set[int] = set()  # the sites of passes that have led to updates
        self._first: Site | None = None  # of this step
        self._idle = self._position = 0
        self._is_told = False

    def updated(self, site: Site, wants_a_look: bool) -> None:
        """It looks at the first pass of some steps, and at each of a step that has had too many."""
        if self._first is not None and len(self._training) < 64:
            self._training.add(self._first.id)
        self.most = max(self.most, self.count) if not self._idle else self.most
        self.step_site, self._first, self.updates = site, None, self.updates + 1
        self.count = self._idle = 0
        self._is_told = False
        self.look_at = 1 if wants_a_look or self.updates < _LEAST_UPDATES else self._too_many

    @property
    def _too_many(self) -> int:
        return _TIMES_THE_MOST * max(self.most, 1) if self.updates >= _LEAST_UPDATES else 2**62

    def look(self, step: int) -> Iterator[Trouble]:
        site = self._sites.here("backward", "backward")
        if self.count == 1:
            self._first, self.look_at = site, self._too_many
        elif site.id in self._training:
            self._position = self._position if self._idle else self._writer.position()
            self._idle += 1
            yield from self._lasting(_LASTING, step)

    def at_end(self, step: int) -> Iterator[Trouble]:
        return self._lasting(_LASTING_AT_THE_END, step)

    def _lasting(self, passes: int, step: int) -> Iterator[Trouble]:
        if self._idle < passes or self._is_told or (site := self.step_site) is None:
            return
        self._is_told = True
        message = (
            f"the updates stopped: {self.count:,} backward passes have run since the last one, and "
            f"at most {self.most} came before any other"
        )
        trouble = Trouble("updates-stalled", step, site, message, {"position": self._position})
        if site.frame and (line := line_of_test_before(site.frame)):
            function = site.frame.code.co_qualname
            trouble.details["guard"] = self._sites.described(site.frame.file, line, function).id
        yield trouble
