"""Going back from an op through its inputs: `lineage` and `zero`."""

from nandbg._base.text import paragraph
from nandbg._format.sql import Rows, Source
from nandbg._reading.outputs import Output, outputs_by_id
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._context.defaults import op_id_in
from nandbg.repl._context.extent import step_of_op
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._show.tables import plain_table
from nandbg.repl._show.trees import tree
from nandbg.repl._show.wording import line_of, op_words, range_words

_FINITE_LEVELS = 4  # enough to show how a birth's operands were made
_MOST_OPS = 60  # a line each, so about one tall screen
_OP_FIELDS = "id step phase op node module file line min max nan_count inf_count"
_HOW_ZEROS_ARISE = {
    "_softmax softmax exp sigmoid softplus": "Its result was too small for the dtype, or masked.",
    "relu clamp clamp_min threshold hardtanh": "It cuts values off at 0.",
    "std var": "All the values that it read were equal.",
    "sub rsub": "Its two operands were equal there.",
    "masked_fill where fill zero zeros zeros_like full": "It writes a constant.",
    "eq ne lt le gt ge": "A comparison was false there.",
    "lift_fresh input set": "It came from outside torch like that.",
}


def lineage(context: Context, sentence: Clause) -> Answer:
    with context.open() as source:
        step = step_of_op(source, root := op_id_in(source, sentence))
        ops = _ancestors(source, root)

    def label(id: int) -> str:
        op = ops[id]
        name = f"input ({op.op})" if op.phase == "input" and op.op != "input" else op.op
        when = "" if op.step == step else f" (step {op.step})"
        more = "" if all(one in ops for one in op.inputs) else " ..."
        return f"{id} {name}  {line_of(op)}  {range_words(op)}{when}{more}"

    drawn = tree([root], lambda id: [one for one in ops[id].inputs if one in ops], label)
    rows = Rows.of(f"{_OP_FIELDS} inputs", [op._asdict() for op in ops.values()])
    return Answer(rows, f"What op {root} was computed from, at step {step}:\n{drawn}")


def _ancestors(source: Source, root: int) -> dict[int, Output]:
    """Back to where a non-finite value was born, and then a few finite ops further."""
    ops: dict[int, Output] = {}
    level = {root: 0}  # with how many finite ops lie on the way to each
    while level and len(ops) < _MOST_OPS:
        found = outputs_by_id(source, list(level))
        ops |= found
        finite = {id: level[id] + (not (op.has_nan or op.has_inf)) for id, op in found.items()}
        level = {
            one: finite[id]
            for id, op in found.items()
            for one in op.inputs
            if one not in ops and finite[id] < _FINITE_LEVELS
        }
    return ops


def zero(context: Context, sentence: Clause) -> Answer:
    """Ranges are all that is kept of finite values, so a zero shows only at one end of a range."""
    with context.open() as source:
        step_of_op(source, id := op_id_in(source, sentence))
        start = outputs_by_id(source, [id])[id]
        chain = [start] if tokens(sentence) and _holds_zero(start) else []
        inputs = _inputs_of(source, start)
        while (earlier := next(filter(_holds_zero, inputs), None)) and len(chain) < _MOST_OPS:
            chain.insert(0, earlier)
            inputs = _inputs_of(source, earlier)
    rows = Rows.of(_OP_FIELDS, [op._asdict() for op in chain])
    if not chain:
        nothing = f"no range at op {id} or its inputs ends at 0."
        unseen = "One inside a range of both signs does not show."
        return Answer(rows, instead=paragraph(nothing, unseen))
    maker = chain[0]
    name = str(maker.op).rstrip("_")
    how = next((words for ops, words in _HOW_ZEROS_ARISE.items() if name in ops.split()), None)
    read = ", and ".join(filter(None, map(range_words, reversed(inputs))))
    headline = f"The zero first shows in {op_words(maker)}, at step {maker.step}."
    table = [{**op._asdict(), "location": line_of(op), "range": range_words(op)} for op in chain]
    text = paragraph(headline, how, f"It read values from {read}." if read else None)
    return Answer(rows, f"{text}\n{plain_table(table, 'id step phase op location range')}")


def _inputs_of(source: Source, op: Output) -> list[Output]:
    """The last comes first, since that is the divisor."""
    found = outputs_by_id(source, op.inputs)
    return [found[id] for id in reversed(op.inputs) if id in found]


def _holds_zero(op: Output) -> bool:
    return 0 in (op.min, op.max) and "int" not in str(op.dtype)  # not an index
