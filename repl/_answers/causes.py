"""What lies behind a harm or a trouble: `cause`, `which sample` and `why is NAME large`."""

from nandbg._base.errors import NandbgError
from nandbg._base.text import location, number, paragraph
from nandbg._diagnosis.cause.search import cause_of_growth
from nandbg._diagnosis.conclusions import conclusions
from nandbg._diagnosis.diagnose import diagnose
from nandbg._diagnosis.text import cause_block, leading_trouble, section
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading import parameters, training
from nandbg._reading.series import span_of
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.mistakes import Mistake, closest
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._show.tables import plain_table


def cause(context: Context, _: Clause) -> Answer:
    with context.open() as source:
        diagnosis = diagnose(source.for_verdict())
    found = leading_trouble(diagnosis) or vars(diagnosis)
    rows = conclusions(diagnosis)["chain"]
    if not found["cause"]:
        return Answer(rows, instead=f"no cause was found; the verdict is {diagnosis.verdict}")
    return Answer(rows, explained(found["cause"], found["chain"][1:], found["fixes"]))


def explained(cause: Row, links: list[Row], fixes: list[str]) -> str:
    table = [{**one, "location": location(one["file"], one["line"])} for one in links]
    blocks = [
        "\n".join(cause_block(cause)),
        plain_table(table, "step location message") if table else "",
        "\n".join(section("help", [" ".join(fixes)])),
    ]
    return "\n\n".join(filter(None, blocks))


def sample(context: Context, _: Clause) -> Answer:
    with context.open() as source:
        diagnosis = diagnose(source.for_verdict())
    rows = conclusions(diagnosis)["samples"]
    cause = (leading_trouble(diagnosis) or vars(diagnosis))["cause"]
    if not rows.rows:
        why = f": the cause is {cause['subject']}" if cause and cause["kind"] != "origin" else ""
        return Answer(rows, instead=f"no one sample is to blame{why}")
    shown = [name for name in rows.columns if any(row[name] is not None for row in rows.dicts())]
    table = plain_table(rows.dicts(), " ".join(shown))
    return Answer(rows, f"{paragraph(cause['message'])}\n{table}" if cause else table)


def large(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        span = span_of(source)
        harm = diagnose(source).harm
        step = harm["step"] if harm else span.last + 1
        name, parameter = _parameter_named(source, span.process, sentence)
        norms = training.weight_norms(source, parameter, step - 1)
        blame = cause_of_growth(source, span.process, parameter, step) if norms else None
    if not norms:
        raise NandbgError(f"no finite norm of {name} was recorded, since no update was.")
    first, last = norms[0], norms[-1]
    row = {"name": name, "first_norm": first.value, "last_norm": last.value}
    rows = Rows.of(
        "name first_norm last_norm kind file line step message",
        [{**(blame.row() if blame else {}), **row}],
    )
    if blame is not None:
        return Answer(rows, explained(blame.row(), blame.links, [blame.fix] if blame.fix else []))
    text = (
        f"Training has not made {name} large: its norm was {number(first.value, 3)} after step "
        f"{first.step}, and {number(last.value, 3)} after step {last.step}."
    )
    return Answer(rows, paragraph(text))


def _parameter_named(source: Source, process: int, sentence: Clause) -> tuple[str, int]:
    [wanted] = tokens(sentence)
    known = {name: id for id, name in parameters.ids_and_names(source, process).items()}
    found = [wanted] if wanted in known else [one for one in known if one.endswith(f".{wanted}")]
    if len(found) == 1:
        return str(found[0]), known[found[0]]
    if found:
        raise Mistake.at(wanted, f"`{wanted}` names several", f"Say which, as in `{found[0]}`.")
    guess = closest(wanted, [*known, *(name.partition(".")[2] for name in known)])
    hint = f"Did you mean `{guess}`?" if guess else "`gradients` lists them."
    raise Mistake.at(wanted, f"no parameter is named `{wanted}`", hint)
