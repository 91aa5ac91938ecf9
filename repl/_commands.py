"""Every command, declared once with its help."""

from collections.abc import Callable
from dataclasses import dataclass

from nandbg._base.errors import NandbgError
from nandbg._format.sql import Rows
from nandbg.repl import _help
from nandbg.repl._answers import (
    causes,
    checkpoint,
    clipping,
    curves,
    damage,
    diff,
    follow,
    headroom,
    layers,
    lineage,
    operands,
    replays,
    runs,
    select,
    source,
    terms,
    verdict,
)
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.mistakes import Mistake, closest
from nandbg.repl._language.parser import Clause, branches, tokens
from nandbg.repl._language.words import SYNONYMS
from nandbg.repl._sql import lookups
from nandbg.repl._sql.selection import selection_of

# The commands whose rule in the grammar is not named for their first word.
_RULE_STARTING_WITH = {"clipping": "clipped", "last": "healthy", "loss": "terms", "which": "sample"}


@dataclass(frozen=True)
class Command:
    """One kind of sentence: how to answer it, and what `help` says of it."""

    example: str
    summary: str
    answer: Callable[[Context, Clause], Answer]
    sql: Callable[[Clause], str] | None = None  # for `explain`
    details: str = ""


def answer(context: Context, tree: Clause) -> Answer:
    *explain, sentence = branches(tree)
    command = COMMANDS[sentence.data]
    if not explain:
        return command.answer(context, sentence)
    if command.sql is None:
        raise NandbgError(f"`{sentence.data}` is not one SQL query, so there is none to explain.")
    sql = command.sql(sentence)
    return Answer(Rows(["sql"], [[sql]]), sql + ";")


def _selection_sql(sentence: Clause) -> str:
    return selection_of(sentence).sql()


def _quit(context: Context, _: Clause) -> Answer:
    context.finished = True
    return Answer(None)


def _help_on(_: Context, sentence: Clause) -> Answer:
    chosen = COMMANDS
    if topics := tokens(sentence):
        name = SYNONYMS.get(topics[0].lower(), topics[0].lower())
        name = _RULE_STARTING_WITH.get(name, name)
        if name not in COMMANDS:
            guess = closest(name, COMMANDS)
            hint = f"Did you mean `{guess}`?" if guess else f"Try {', '.join(COMMANDS)}."
            raise Mistake.at(topics[0], f"there is no help on `{topics[0]}`", hint)
        chosen = {name: COMMANDS[name]}
    rows = [[name, command.example, command.summary] for name, command in chosen.items()]
    lines = "\n".join(f"{example:<36} {summary}" for _, example, summary in rows)
    more = COMMANDS[rows[0][0]].details if topics else _help.GENERAL
    return Answer(Rows(["command", "example", "summary"], rows), f"{lines}\n\n{more}".rstrip())


_OF_THE_ORIGIN = "With no id, it is about the origin."
_AT_THE_HARM = "It is about the harm's step, or else the last. `at step N` picks another."

# Keyed by the sentence's rule in the grammar.
COMMANDS = {
    "why": Command(
        "why",
        "what was harmed, and where that began",
        verdict.diagnosis,
        details="`why at step N` says what was unusual in that step, or that nothing was.",
    ),
    "cause": Command("cause", "what to change, and the chain from there", causes.cause),
    "sample": Command("which sample", "the samples that are to blame", causes.sample),
    "large": Command("why is log_std large", "what made a parameter grow", causes.large),
    "path": Command("path", "the ops from the origin to the harm", verdict.path),
    "dismissed": Command("dismissed", "births that did no harm, and why", verdict.dismissed_births),
    "ops": Command(
        "first op producing nan in backward",
        "find or count op outputs",
        select.select,
        _selection_sql,
        _help.OPS,
    ),
    "gradients": Command(
        "top 10 gradients by norm at step 0",
        "find or count parameters' gradients",
        select.select,
        _selection_sql,
        _help.GRADIENTS,
    ),
    "show": Command("show 12", "one op or autograd node in full", select.show, lookups.show_sql),
    "inputs": Command(
        "inputs of 12", "the values that an op read", select.inputs, lookups.inputs_sql
    ),
    "consumers": Command(
        "consumers of 12", "the ops that read a value", select.consumers, lookups.consumers_sql
    ),
    "graph": Command(
        "graph at step 0",
        "a step's autograd nodes and links",
        select.graph,
        lookups.graph_sql,
        "With no step, it is the last one that has a graph. `on rank N` picks a rank.",
    ),
    "history": Command(
        "history of train.py:14",
        "how a line's values moved, and when",
        curves.history,
        lookups.history_sql,
        _help.HISTORY,
    ),
    "plot": Command(
        "plot gradient norm of encoder.*",
        "a curve, with NaN and Inf marked",
        curves.plot,
        details=_help.PLOT,
    ),
    "operands": Command(
        "operands of 12",
        "the values and rows at the bad elements",
        operands.operands,
        details=_OF_THE_ORIGIN,
    ),
    "replay": Command(
        "replay in float64",
        "run the harmed step again",
        replays.replay,
        details="Alone, it runs the step as it was. `on cuda:0` picks a device, and "
        "`without sample 7` leaves one out.",
    ),
    "values": Command(
        "values of train.py:14",
        "a whole tensor from that step",
        replays.values,
        details=f"It also takes an id, and `in float64`. {_OF_THE_ORIGIN}",
    ),
    "lineage": Command(
        "lineage of 12",
        "a tree of what an op was computed from",
        lineage.lineage,
        details=_OF_THE_ORIGIN,
    ),
    "zero": Command("zero in 12", "where a zero came from", lineage.zero, details=_OF_THE_ORIGIN),
    "source": Command(
        "source of DivBackward0",
        "your line that made a backward node",
        source.source_of,
        details=f"It also takes an id. {_OF_THE_ORIGIN}",
    ),
    "terms": Command(
        "loss terms", "which term carried the bad gradient", terms.terms, details=_AT_THE_HARM
    ),
    "clipped": Command(
        "clipping", "gradients before and after clipping", clipping.clipping, details=_AT_THE_HARM
    ),
    "damage": Command("damage", "parameters and states, as they were hit", damage.damage),
    "layers": Command(
        "layers", "whose gradients vanish or explode", layers.layers, details=_help.LAYERS
    ),
    "diff": Command(
        "diff step 0 and 1", "what changed between two steps", diff.diff, details=_help.DIFF
    ),
    "healthy": Command(
        "last healthy step", "the last safe checkpoint", checkpoint.last_healthy_step
    ),
    "headroom": Command("headroom", "how close the run came to overflowing", headroom.headroom),
    "compare": Command(
        "compare with train",
        "where two runs part, and their headroom",
        headroom.compare,
        details="With no name, it is the run before this one.",
    ),
    "follow": Command("follow", "watch a live run until harm or its end", follow.follow),
    "runs": Command("runs", "the runs in the store", runs.runs),
    "trials": Command("trials", "each Tune trial's verdict", runs.trials),
    "use": Command(
        "use train",
        "switch to a run, by name or file",
        runs.use,
        details="With no name, it is the latest run. Quote a name that has spaces.",
    ),
    "views": Command(
        "\\d ops", "a view's columns; alone, every view", select.views, lookups.views_sql
    ),
    "help": Command("help ops", "this list, or more on one command", _help_on),
    "quit": Command("quit", "leave the prompt, as Ctrl-D does", _quit),
}
