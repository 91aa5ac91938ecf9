"""Every command, declared once with its help."""

from collections.abc import Callable
from dataclasses import dataclass

from nandbg._errors import NandbgError
from nandbg._runs import OpenRun, find_run, list_runs, traces_in
from nandbg._sql import Rows
from nandbg.repl import _answers as answers
from nandbg.repl import _lookups as lookups
from nandbg.repl._context import Answer, Context
from nandbg.repl._mistakes import Mistake, closest
from nandbg.repl._parser import Node, branches, tokens
from nandbg.repl._selection import selection_of
from nandbg.repl._words import SYNONYMS


@dataclass(frozen=True)
class Command:
    example: str
    summary: str
    answer: Callable[[Context, Node], Answer]
    sql: Callable[[Node], str] | None = None  # for `explain`
    details: str = ""


def answer(context: Context, tree: Node) -> Answer:
    *explain, sentence = branches(tree)
    command = COMMANDS[sentence.data]
    if not explain:
        return command.answer(context, sentence)
    if command.sql is None:
        raise NandbgError(f"`{sentence.data}` is not one SQL query, so there is none to explain.")
    sql = command.sql(sentence)
    return Answer(Rows(["sql"], [[sql]]), sql + ";")


def _selection_sql(sentence: Node) -> str:
    return selection_of(sentence).sql()


def _why(context: Context, _: Node) -> Answer:
    from nandbg._diagnosis import commands

    with context.open() as source:
        return Answer(None, commands.why(source, context.format))


def _path(context: Context, _: Node) -> Answer:
    from nandbg._diagnosis import commands

    with context.open() as source:
        rows = commands.path(source)
    return Answer(rows, instead="no path from a birth to harm was found; `why` gives the verdict")


def _dismissed(context: Context, _: Node) -> Answer:
    from nandbg._diagnosis.dismissed import dismissed

    with context.open() as source:
        return Answer(dismissed(source), instead="no birth was dismissed")


def _runs(context: Context, _: Node) -> Answer:
    empty = f"there are no runs in {context.store}; `nandbg run SCRIPT` records one"
    return Answer(list_runs(traces_in(context.store)), instead=empty)


def _trials(context: Context, _: Node) -> Answer:
    from nandbg._diagnosis.verdict import trials_of

    with context.open() as source:
        return Answer(trials_of(source), instead="this run has no Tune trials")


def _use(context: Context, sentence: Node) -> Answer:
    path = find_run(context.store, *map(str, tokens(sentence)))
    with OpenRun(path) as source:
        [[name]] = source.sql("SELECT name FROM run").rows
    context.path, context.trial = path, None
    return Answer(Rows(["name", "path"], [[name, str(path)]]), f"using {name} ({path.name})")


def _quit(context: Context, _: Node) -> Answer:
    context.finished = True
    return Answer(None)


def _help(_: Context, sentence: Node) -> Answer:
    chosen = COMMANDS
    if topics := tokens(sentence):
        name = SYNONYMS.get(topics[0].lower(), topics[0].lower())
        if name not in COMMANDS:
            guess = closest(name, COMMANDS)
            hint = f"Did you mean `{guess}`?" if guess else f"Try {', '.join(COMMANDS)}."
            raise Mistake.at(topics[0], f"there is no help on `{topics[0]}`", hint)
        chosen = {name: COMMANDS[name]}
    rows = [[name, command.example, command.summary] for name, command in chosen.items()]
    lines = "\n".join(f"{example:<38} {summary}" for _, example, summary in rows)
    more = COMMANDS[rows[0][0]].details if topics else _GENERAL_HELP
    return Answer(Rows(["command", "example", "summary"], rows), f"{lines}\n\n{more}".rstrip())


_GENERAL_HELP = """\
Anything that starts as SQL is SQL. `explain SENTENCE` shows a sentence's SQL.
`help ops` and `help gradients` list the filters."""
_SHARED_HELP = """\
  at step N, between steps A and B, before | after | since step N
  on rank N
  where COLUMN = != < <= > >= VALUE, joined by and, or and brackets

`first [N]` and `last [N]` go by time, `top [N] ... by COLUMN` by size, and
`count ... [by COLUMN]` counts. With none of them, every match is listed."""
_OPS_HELP = f"""\
Filters, in any order:
  producing nan | inf | non-finite      it was born in this op
  with nan | inf | non-finite           the output holds one, born or passed on
  in forward | backward | optimizer | input
  in module encoder.*, named log, in node LogBackward0
  at train.py:14, at line 14, in file train.py
{_SHARED_HELP}"""
_GRADIENTS_HELP = f"""\
Filters, in any order:
  with nan | inf | non-finite
  before clipping, after clipping
  of encoder.*
{_SHARED_HELP}"""

# Keyed by the sentence's rule in the grammar.
COMMANDS = {
    "why": Command("why", "what was harmed, and where that began", _why),
    "path": Command("path", "the ops from the origin to the harm", _path),
    "dismissed": Command("dismissed", "births that did no harm, and why", _dismissed),
    "ops": Command(
        "first op producing nan in backward",
        "find or count op outputs",
        answers.select,
        _selection_sql,
        _OPS_HELP,
    ),
    "gradients": Command(
        "top 10 gradients by norm at step 0",
        "find or count parameters' gradients",
        answers.select,
        _selection_sql,
        _GRADIENTS_HELP,
    ),
    "show": Command("show 12", "one op or autograd node in full", answers.show, lookups.show_sql),
    "inputs": Command(
        "inputs of 12", "the values that an op read", answers.inputs, lookups.inputs_sql
    ),
    "consumers": Command(
        "consumers of 12", "the ops that read a value", answers.consumers, lookups.consumers_sql
    ),
    "graph": Command(
        "graph at step 0",
        "a step's autograd nodes and links",
        answers.graph,
        lookups.graph_sql,
        "With no step, it is the last one that has a graph. `on rank N` picks a rank.",
    ),
    "history": Command(
        "history of train.py:14",
        "how a line's values moved over the run",
        answers.history,
        lookups.history_sql,
        "It also takes a name that was given to `tracer.watch`.",
    ),
    "runs": Command("runs", "the runs in the store", _runs),
    "trials": Command("trials", "each Tune trial's verdict", _trials),
    "use": Command(
        "use train",
        "switch to a run, by name or file",
        _use,
        details="With no name, it is the latest run. Quote a name that has spaces.",
    ),
    "views": Command(
        "\\d ops", "a view's columns; alone, every view", answers.views, lookups.views_sql
    ),
    "help": Command("help ops", "this list, or more on one command", _help),
    "quit": Command("quit", "leave the prompt, as Ctrl-D does", _quit),
}
