"""The values that an op read where its output is NaN or Inf."""

import math

from nandbg._base.errors import NandbgError
from nandbg._base.text import paragraph, plural
from nandbg._format.evidence import Argument, BirthDetails
from nandbg._format.sql import Rows
from nandbg._reading.library import is_born_in_a_loader
from nandbg._reading.outputs import birth_details, outputs_by_id
from nandbg._render.rows import as_table
from nandbg.repl._context import extent
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._context.defaults import op_id_in
from nandbg.repl._language.parser import Clause
from nandbg.repl._show.wording import op_words


def operands(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        id = op_id_in(source, sentence)
        if not (details := birth_details(source, id)).get("indices"):
            extent.step_of_op(source, id)  # a wrong id gets a better message there
            raise NandbgError(
                f"no elements of op {id} were kept. They are for each site's first births and for "
                f"those that did harm, on the CPU. `inputs of {id}` has its operands' ranges."
            )
        op = outputs_by_id(source, [id]).get(id)
        # A loader's tensors are single samples until it has stacked them.
        has_a_batch = not (op and op.phase == "optimizer") and not is_born_in_a_loader(source, id)
    arguments = {
        _name_of(one): one
        for one in details.get("arguments", [])
        if "shape" in one or "value" in one
    }
    rows = _bad_elements(details, arguments)
    count, elements = details["nan"] + details["inf"], math.prod(details["shape"])
    which = f"Op {id}, {op_words(op)}," if op else f"Op {id}"
    what = f"{which} has {plural(count, 'bad element')} of {elements:,}"
    shown = f"; the first {len(rows.rows)}:" if count > len(rows.rows) else ":"
    headline = paragraph(f"{what}, in shape {details['shape']}{shown}")
    remarks = paragraph(_batch_rows(details) if has_a_batch else None, _mixing(id, arguments))
    return Answer(rows, "\n".join(filter(None, [headline, as_table(rows), remarks])))


def _name_of(argument: Argument) -> str:
    return "input" if argument["name"] == "self" else argument["name"]


def _bad_elements(details: BirthDetails, arguments: dict[str, Argument]) -> Rows:
    elements = enumerate(zip(details["indices"], details["results"], strict=True))
    rows = [
        [index, *(_value_at(one, element) for one in arguments.values()), float(result)]
        for element, (index, result) in elements
    ]
    return Rows(["index", *arguments, "result"], rows)


def _value_at(argument: Argument, element: int) -> object:
    if samples := argument.get("at"):
        return float(samples[min(element, len(samples) - 1)])
    return argument.get("value")


def _batch_rows(details: BirthDetails) -> str | None:
    if not (rows := details.get("rows")):
        return None
    count, size = details["row_count"], details["shape"][0]
    if count == size > 1:
        which = f"all {size:,} rows"
    else:
        more = f" and {count - len(rows):,} more" if count > len(rows) else ""
        which = f"{'rows' if count > 1 else 'row'} {', '.join(map(str, rows))}{more} of {size:,}"
    return f"If the first dimension is the batch, that is {which}."


def _mixing(id: int, arguments: dict[str, Argument]) -> str | None:
    """A hint, if a tensor has no one element behind each of the output's, as in `mm`."""
    for name, one in arguments.items():
        if "shape" in one and "at" not in one and "overwritten" not in one:
            return f"This op mixes elements, so `inputs of {id}` tells more about {name}."
    return None
