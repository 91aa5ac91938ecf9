"""Building the tracer's parts, each whole and in the order in which they need one another."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from nandbg._format.inquiry import Inquiry
from nandbg._store.launch import Launch
from nandbg._store.settings import STATISTICS, choice
from nandbg.tracer._capture.captures import Captures, Compiled
from nandbg.tracer._capture.examination import Engine
from nandbg.tracer._capture.examiner import Examiner
from nandbg.tracer._capture.graphs import Graphs
from nandbg.tracer._capture.keeper import Keeper
from nandbg.tracer._capture.lines import Lines
from nandbg.tracer._capture.refining import Refiner
from nandbg.tracer._compat.fitness import Faults
from nandbg.tracer._frameworks import notebook
from nandbg.tracer._frameworks.compiled import CompiledRegions
from nandbg.tracer._frameworks.counters import LoopCounters
from nandbg.tracer._frameworks.environments import Environments
from nandbg.tracer._frameworks.roles import role_here
from nandbg.tracer._harm.contained import Contained
from nandbg.tracer._harm.damage import Damage
from nandbg.tracer._harm.early_warning import EarlyWarning
from nandbg.tracer._harm.exits import Exits
from nandbg.tracer._harm.findings import Findings
from nandbg.tracer._harm.graph_watch import GraphWatch
from nandbg.tracer._harm.losses import Losses
from nandbg.tracer._harm.meter import Meter
from nandbg.tracer._harm.optimizers import Optimizers
from nandbg.tracer._harm.outcomes import Outcomes
from nandbg.tracer._harm.parameters import ParameterWatch
from nandbg.tracer._harm.readings import Gauge
from nandbg.tracer._harm.response import Response
from nandbg.tracer._harm.rhythm import Rhythm
from nandbg.tracer._harm.step_log import StepLog
from nandbg.tracer._harm.steps import Steps
from nandbg.tracer._harm.streaks import Streaks
from nandbg.tracer._harm.testing import Testing
from nandbg.tracer._harm.troubles.watch import Troubles
from nandbg.tracer._harm.waits import Waits
from nandbg.tracer._hooks.conversions import ConversionHooks
from nandbg.tracer._hooks.endings import EndingHooks
from nandbg.tracer._hooks.graphs import GraphHooks
from nandbg.tracer._hooks.jit import JitHooks
from nandbg.tracer._hooks.loaders import LoaderHooks
from nandbg.tracer._hooks.signals import SignalHooks
from nandbg.tracer._hooks.sources import SourceHooks
from nandbg.tracer._hooks.training import TrainingHooks
from nandbg.tracer._hooks.watch import Watcher
from nandbg.tracer._inquiry.inquirer import Inquirer
from nandbg.tracer._inquiry.settings import Settings
from nandbg.tracer._journal.frames import Frames
from nandbg.tracer._journal.journal import Journal
from nandbg.tracer._journal.layouts import Layouts
from nandbg.tracer._journal.names import Names
from nandbg.tracer._journal.sites import Site, Sites
from nandbg.tracer._lineage.births import Births
from nandbg.tracer._lineage.by_record.ancestry import Ancestry
from nandbg.tracer._lineage.by_record.backlog import Backlog
from nandbg.tracer._lineage.by_record.writes import Writes
from nandbg.tracer._lineage.choices import Choices
from nandbg.tracer._lineage.fates import NOBODY, Fates, Listeners
from nandbg.tracer._lineage.intake import Intake
from nandbg.tracer._lineage.labels import Label
from nandbg.tracer._lineage.ledger import Ledger
from nandbg.tracer._lineage.outside.environment import EnvironmentBirths
from nandbg.tracer._lineage.outside.errors import Errors
from nandbg.tracer._lineage.outside.escapes import Escapes
from nandbg.tracer._lineage.outside.handoffs import Handoffs
from nandbg.tracer._lineage.outside.outgoing import Outgoing
from nandbg.tracer._lineage.propagation import Propagation
from nandbg.tracer._lineage.reader import Reader
from nandbg.tracer._lineage.routine.loans import Loans
from nandbg.tracer._lineage.snapshots import Snapshots
from nandbg.tracer._lineage.taint import Taints
from nandbg.tracer._lineage.tracker import Tracker
from nandbg.tracer._measure.slots import Slots
from nandbg.tracer._probes.clock import Clock
from nandbg.tracer._probes.probe import ProbeKind, Surroundings
from nandbg.tracer._probes.recorder import Recorder
from nandbg.tracer._probes.scanner import Scanner
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.next_call import NextModuleCall
from nandbg.tracer._torch.patches import Patches

T = TypeVar("T")


class Parts(NamedTuple):
    """The parts that a session itself calls. The rest are reached through the hooks."""

    switch: Switch
    backlog: Backlog
    response: Response
    findings: Findings
    steps: Steps
    endings: EndingHooks
    watcher: Watcher
    compiled: CompiledRegions
    captures: Captures
    scanner: Scanner
    graph_watch: GraphWatch
    environments: Environments


def journal_for(
    launch: Launch, is_root: bool, kind: ProbeKind, at_child_exit: Callable[[], None]
) -> Journal:
    return Journal(
        launch,
        is_root=is_root,
        probe_name=kind.name,
        role_of=functools.partial(role_here, is_root, launch.trial is not None),
        on_open=kind.on_ring_opened,
        at_child_exit=at_child_exit,
    )


def assemble(journal: Journal, kind: ProbeKind, faults: Faults, patches: Patches) -> Parts:
    """Build the tracer and attach it, with its switch off. Undoing `patches` detaches it."""
    # Naming and recording.
    frames = Frames(journal, notebook.cell_name)
    sites = Sites(journal, frames, kind.stack_key)
    layouts, names, slots = Layouts(journal), Names(journal), Slots()
    defers_cpu = choice("NANDBG_STATISTICS", None, STATISTICS) == "deferred"
    around = Surroundings(journal, sites, layouts, names, slots, defers_cpu)
    storages, writer, scanner, graph, interceptor, routines, calm, tape = kind.build(around)
    switch, clock = Switch(interceptor, journal), Clock(writer)

    # What is known of non-finite values.
    ledger, escapes, writes = Ledger(journal), Escapes(clock, routines), Writes()
    loans = Loans(sites, escapes, routines)
    taints = Taints(storages, scanner, routines, loans)
    errors, snapshots = Errors(sites, clock), Snapshots(scanner)
    births = Births(sites, storages, writer, clock, ledger, escapes, snapshots, routines, errors)
    reader = Reader(storages, writer, scanner, taints, writes, births, routines)

    # Judging them.
    counters, response = LoopCounters(), Response(journal, journal.launch.on_harm)
    next_call, keeper = NextModuleCall(), Keeper(tape)
    testing = Testing(ledger, keeper)
    findings = Findings(journal, clock, ledger, reader, counters, response, next_call.ask, testing)
    exits = Exits(sites, clock, findings, routines, loans)
    damage = Damage(names, scanner, reader, findings)
    streaks = Streaks(clock, Rhythm(writer), findings)
    outcomes = Outcomes(Losses(findings), streaks, Contained(names, ledger, findings), findings)
    watch = ParameterWatch(sites, names, reader, damage, findings, next_call.ask)

    def looked(label: Label, site: Site, is_test: bool) -> None:
        exits.looked(label, site, is_test)
        outcomes.looked(label, site, is_test)

    def asserted(label: Label, site: Site, message: str) -> None:
        findings.harm("exception", label, site, message, {"type": "device-side assert"})
        response.act(may_interrupt=False)  # while the device can still replay the step

    listeners = Listeners(
        looked=looked,
        failed=exits.op_failed,
        raised=exits.op_raised,
        chose=outcomes.chose,
        asserted=asserted,
        written=watch.touched,
        scrubbed=outcomes.scrubbed,
        poisoned=damage.running_statistic,
    )

    # Following them from op to op.
    fates = Fates(clock, ledger, escapes, taints, reader, listeners, routines)
    handoffs = Handoffs(journal, ledger, clock)
    ancestry = Ancestry(sites, layouts, writer, writes, births, fates)
    unheard = Fates(clock, ledger, escapes, taints, reader, NOBODY, routines)
    again = Propagation(storages, clock, taints, births, reader, unheard)
    examiner = Examiner(tape, Engine(sites, storages, scanner, taints, reader, again, writes))
    backlog = Backlog(storages, writer, scanner, clock, slots, writes, ancestry, examiner.examine)
    intake = Intake(sites, storages, writer, scanner, taints, reader)
    choices = Choices(storages, clock, reader, fates)
    outgoing = Outgoing(sites, scanner, reader, fates, handoffs, backlog, choices)
    propagation = Propagation(storages, clock, taints, births, reader, fates)
    tracker = Tracker(
        storages, scanner, taints, reader, fates, propagation, backlog, outgoing, choices
    )
    recorder = Recorder(sites, storages, writer, scanner, intake, tracker)

    # Replaying.
    graphs = Graphs()
    lines = Lines(sites, frames, graphs)
    refiner = Refiner(storages, writer, clock, taints, reader, recorder)
    known = Compiled(graphs, lines, refiner)
    settings = Settings(storages, writer)
    inquirer = Inquirer(sites, names, writer, reader, tape, storages, settings)
    captures = Captures(journal, sites, names, writer, scanner, tape, keeper, known, inquirer)

    def replaying(run: Callable[[], T]) -> T:
        was_hidden = interceptor.hide_thread(True)
        try:
            backlog.settle()
            with scanner.at_once():
                return run()
        finally:
            interceptor.hide_thread(was_hidden)

    def ask_of_loss(loss: float, bound: float) -> tuple[Inquiry, Path | None]:
        return replaying(lambda: captures.inquire(loss, bound))

    test_the_harm = functools.partial(testing.run, captures.replay, refiner.refined)
    response.before_reporting(lambda: switch.guarded(replaying, test_the_harm))

    # Steps.
    gauge = Gauge(storages, scanner, reader, writes, backlog)
    log = StepLog(writer, graph, clock, counters)
    early_warning = EarlyWarning(sites, layouts, writer, clock, calm, findings)
    meter = Meter(journal, sites, interceptor.costs)
    troubles = Troubles(sites, names, writer, clock, gauge, findings, ask_of_loss)
    steps = Steps(
        switch,
        sites,
        gauge,
        log,
        damage,
        outcomes,
        watch,
        early_warning,
        findings,
        calm,
        meter,
        keeper,
        Waits(sites, writer, backlog),
        Optimizers(journal, names, clock, settings),
        troubles,
    )
    graph_watch = GraphWatch(sites, names, gauge, damage, findings)

    # Attaching to torch, Python and the frameworks.
    endings = EndingHooks(switch, backlog, exits, response)
    compiled = CompiledRegions(switch, interceptor, sites, scanner, intake, tape, known, patches)
    in_environments = EnvironmentBirths(
        journal, sites, scanner, clock, births, escapes, handoffs, troubles.outlier
    )
    TrainingHooks(switch, graph, steps, response, kind.stack_key).install(patches)
    ConversionHooks(switch, outgoing).install(patches)
    GraphHooks(switch, scanner, backlog, findings, graph_watch, response).install(patches)
    if "samples" not in faults:
        LoaderHooks(switch).install(patches)
    SourceHooks(switch, sites, settings, errors).install(patches)
    JitHooks(interceptor).install(patches)
    SignalHooks(switch, interceptor).install(patches)
    endings.install(patches)
    next_call.subscribe(lambda: switch.guarded(watch.check))
    next_call.subscribe(response.act)
    patches.on_undo(next_call.cancel)
    environments = Environments(switch, in_environments, counters, patches)
    environments.install()
    if "compile" in faults:
        compiled.refuse(faults["compile"], interceptor.stop)
    else:
        compiled.install()
    notebook.follow_cells(patches, endings.part_ended)
    interceptor.start(switch, recorder, tracker)
    patches.on_undo(interceptor.stop)

    watcher = Watcher(sites, intake, outgoing)
    return Parts(
        switch,
        backlog,
        response,
        findings,
        steps,
        endings,
        watcher,
        compiled,
        captures,
        scanner,
        graph_watch,
        environments,
    )
