"""One process's tracer, from install to uninstall."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from nandbg._base.notices import notice
from nandbg._format.events import ProcessUpdate
from nandbg._store.launch import Launch
from nandbg.tracer._assembly import assemble, journal_for
from nandbg.tracer._compat.fitness import IS_UNTESTED, described
from nandbg.tracer._frameworks import notebook
from nandbg.tracer._frameworks.roles import started_earlier
from nandbg.tracer._probes.choice import Choice, NoNativeProbe, choose
from nandbg.tracer._probes.probe import ProbeKind
from nandbg.tracer._torch.patches import Patches
from nandbg.tracer._types import OnHarm, OnWarning, ProbeUnavailable

# A forked child cannot use its parent's devices, not even to free an event or pinned memory.
_inherited: list[object] = []


class Session:
    """Starts and ends this process's tracer, and passes the public functions on to its parts."""

    def __init__(self, launch: Launch, is_root: bool) -> None:
        choice = _chosen(launch.probe, is_root)
        kind, self._faults = _probe_kind(choice.probe), choice.faults
        # After a fall to the Python probe, children do not try the build again.
        self.launch = replace(launch, probe="python") if kind.name == "python" else launch
        self.is_root, self._probe_name = is_root, kind.name
        self._environment, self._patches = Patches(), Patches()
        self._journal = journal_for(launch, is_root, kind, self._at_child_exit)
        try:
            self._parts = assemble(self._journal, kind, self._faults, self._patches)
        except Exception:  # as when a name that is patched has moved
            self._patches.undo()
            raise
        self._switch, self._guarded = self._parts.switch, self._parts.switch.guarded
        self._export(self.launch)
        self._apply(launch)
        self._started_earlier = started_earlier(kind.name) if is_root else []
        self._switch.resume()
        if is_root and (fault := self._faults.get("lines")):  # so that every report says it too
            self.note_unwatched(f"a part of torch, so that {described({'lines': fault})}")

    def continues_as(self, launch: Launch) -> bool:
        return launch.run == self.launch.run and launch.probe in ("auto", self._probe_name)

    def configure(
        self, launch: Launch, on_harm: OnHarm | None, on_warning: OnWarning | None
    ) -> None:
        """An explicit `install()`. It opens the ring, so that a bad store is reported at once."""
        self.launch = replace(launch, probe=self.launch.probe)
        self._export(self.launch)
        if on_harm is not None:
            self._parts.response.choose(on_harm)
        if on_warning is not None:
            self._parts.response.on_warning = on_warning
        self._apply(launch)
        self._guarded(self._journal.open)
        if self._journal.is_open and launch.budget != self._journal.identity["budget"]:
            self._journal.update(ProcessUpdate(budget=launch.budget))
        while self._started_earlier:
            self.note_unwatched(self._started_earlier.pop())

    @property
    def is_spent(self) -> bool:
        """In a notebook, installing again after harm is the start of another attempt."""
        return self._parts.findings.is_harmed and notebook.shell() is not None

    def note_unwatched(self, what: str) -> None:
        if not (self._switch.has_failed or self._switch.is_closed):
            self._guarded(self._parts.findings.note_unwatched, what)

    def part_ended(self, error: BaseException | None) -> None:
        self._parts.endings.part_ended(error)

    def class_loaded(self) -> None:
        self._guarded(self._parts.environments.look_again)

    def set_step(self, number: int) -> None:
        self._guarded(self._parts.steps.renumber, number)
        self._parts.response.act()

    def watch(self, name: str, value: object) -> None:
        if self._switch.is_on:
            self._guarded(self._parts.watcher.watch, name, value)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if not self._switch.is_paused:
            self.note_unwatched("what ran under tracer.paused()")
            self._guarded(self._parts.scanner.measure_held)
        self._switch.pause()
        try:
            yield
        finally:
            self._switch.resume()

    def before_exit(self) -> None:
        if self._journal.is_open:
            self._parts.endings.program_ended()

    def close(self) -> None:
        if self._switch.is_closed:
            return
        if self._journal.is_open:
            self._guarded(self._parts.steps.finish)
            self._guarded(self._parts.backlog.settle)
            if not self._switch.has_failed:
                self._guarded(self._parts.graph_watch.check)
                self._guarded(self._parts.steps.at_end)
            self._parts.response.act(may_interrupt=False)
            self._guarded(self._parts.backlog.settle)  # it ships what those wrote
            if self.is_root and self.launch.parent is None and "ray" in sys.modules:
                self._parts.response.repeat_what_others_found()  # else `nandbg run` does
        self._detach()
        self._environment.undo()
        self._journal.close()

    def abandon(self) -> bool:
        """In a forked child, drop the parent's tracer. Returns whether it was still working."""
        self._switch.after_fork()
        if self._parts.backlog.is_in_use:
            _inherited.append(self._parts)
        self._detach()
        self._journal.abandon()
        return not self._switch.has_failed

    def _apply(self, launch: Launch) -> None:
        self._parts.compiled.set_eager(launch.compiled == "eager")
        self._parts.captures.set_limit(0 if "replay" in self._faults else launch.capture)

    def _at_child_exit(self) -> None:
        if not self._switch.is_closed:
            self.before_exit()
            self.close()

    def _detach(self) -> None:
        self._switch.close()
        self._patches.undo()

    def _export(self, launch: Launch) -> None:
        """So that child processes join the run."""
        for name, value in launch.variables(os.environ).items():
            self._environment.on_undo(_restorer(name))
            os.environ[name] = value


def _chosen(wanted: str, is_root: bool) -> Choice:
    """One notice says all that is not as it should be."""
    try:
        choice = choose(wanted)
    except NoNativeProbe as error:
        raise ProbeUnavailable(str(error)) from None
    remarks = []
    if why := choice.why_not_native:
        remarks.append(
            f"using the slower Python probe, since the native one is not available: {why}"
        )
    if is_root and IS_UNTESTED and choice.faults:
        failed = f"torch {torch.__version__} is newer than any tested, and failed a self-check"
        remarks.append(f"{failed}: {described(choice.faults)}")
    if remarks:
        notice("; ".join(remarks))
    return choice


def _probe_kind(name: str) -> ProbeKind:
    """Each is imported only if it is used: one needs its library, and one maps all of memory."""
    if name == "native":
        from nandbg.tracer._probes.native import probe as native

        return native.KIND
    from nandbg.tracer._probes.python import probe as python

    return python.KIND


def _restorer(name: str) -> Callable[[], Any]:
    before = os.environ.get(name)
    if before is None or name.startswith("_NANDBG"):  # the next install() starts a new run
        return lambda: os.environ.pop(name, None)
    return lambda: os.environ.update({name: before})
