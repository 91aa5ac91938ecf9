"""How close a run came to overflowing, alone or beside another run."""

import math
from typing import NamedTuple

from nandbg._base import op_facts
from nandbg._base.errors import NandbgError
from nandbg._base.places import innermost_line, library_columns
from nandbg._base.text import number, paragraph, plural
from nandbg._diagnosis.diagnose import diagnose
from nandbg._format.sql import Row, Rows, Source
from nandbg._reading.parting import Parting, parting
from nandbg._reading.ranges import RunRange, operand_sites, ranges_until_harm
from nandbg._reading.runs import OpenRun, TracePath, find_run, traces_in
from nandbg.repl._context.answer import Answer
from nandbg.repl._context.context import Context
from nandbg.repl._language.parser import Clause, tokens
from nandbg.repl._show.tables import by_module

_SHOWN = 8  # lines; those further down have room to spare
_MASK = 0.99  # of a dtype's largest value: one so near it is `finfo.min`, written on purpose
# `addcdiv` is an optimizer's op, and an optimizer adds its own epsilon to the divisor.
_POLES = {op: position for op, position in op_facts.POLES.items() if op != "addcdiv"}
_NOTHING = "no floating-point value was recorded"
_ROOM = (
    "Room is the powers of ten left before the largest output overflows, or before the smallest "
    "divisor or input of a log or root becomes 0."
)


class _Margin(NamedTuple):
    """How near one quantity at a site came to the end of its dtype's range."""

    at: RunRange
    quantity: str  # "output", "divisor" or "input"
    value: float
    decades: float

    @property
    def key(self) -> tuple[object, ...]:
        """It names the same quantity in another run, even if the line has moved."""
        library = self.at.library and self.at.library["source"]
        return self.at.source, library, self.at.module, *self.kind

    @property
    def kind(self) -> tuple[object, ...]:
        return self.at.phase, self.at.op, self.at.node, self.quantity

    @property
    def room(self) -> str:
        return f"{self.decades:.1f}" if self.decades else "none"

    def as_row(self) -> Row:
        figures = {"quantity": self.quantity, "value": self.value, "decades": self.decades}
        return {**self.at._asdict(), **figures, **library_columns(self.at._asdict())}

    def as_cells(self) -> Row:
        at, module = self.at, self.at.module
        if module and at.model and module[0].isdigit():  # a bare index says little
            module = f"{at.model}.{module}"
        place = {"location": str(innermost_line(at._asdict())), "library": at.library}
        return {**place, "module": module, "op": at.node or at.op, "quantity": self.quantity}


def headroom(context: Context, _: Clause) -> Answer:
    with context.open() as source:
        closest = _closest(_margins(source))
    columns = (
        "quantity phase op node file line dtype value decades module library_file library_line"
    )
    table = [{**one.as_cells(), "value": number(one.value, 3), "room": one.room} for one in closest]
    text = f"{_table(table, 'value', 'room')}\n{paragraph(_ROOM)}"
    return Answer(Rows.of(columns, [one.as_row() for one in closest]), text, instead=_NOTHING)


def compare(context: Context, sentence: Clause) -> Answer:
    with context.open() as source, OpenRun(_other_run(context, sentence, source.path)) as other:
        new, old, [[name]] = (
            _margins(source),
            _margins(other),
            other.sql("SELECT name FROM run").rows,
        )
        parted, shared = parting(source, other)
    rows, table, pairs = [], [], []
    for margin in (*_closest(old)[: _SHOWN // 2], *_closest(new)[: _SHOWN // 2]):
        pair = {"old": _counterpart(margin, old), "new": _counterpart(margin, new)}
        if pair in pairs:
            continue
        pairs.append(pair)
        latest = pair["new"] or margin
        row, cells = latest.as_row(), latest.as_cells()
        for run, one in pair.items():
            cells[run] = f"{number(one.value, 3)} ({one.room})" if one else "-"
            if one:
                row |= {f"{run}_value": one.value, f"{run}_decades": one.decades}
        rows.append(row)
        table.append(cells)
    least = [next((one.room for one in _closest(run)), "unknown") for run in (new, old)]
    headline = f"This run's least room is {least[0]}, against {least[1]} in {name}."
    shown = _table(table, "old", "new")
    text = f"{paragraph(_where_they_part(parted, shared), headline)}\n{shown}\n{paragraph(_ROOM)}"
    columns = "quantity phase op node file line old_value old_decades new_value new_decades"
    columns += " module library_file library_line parted_step parted_module"
    rows = [
        {**row, "parted_step": parted and parted.step, "parted_module": parted and parted.module}
        for row in rows
    ]
    return Answer(Rows.of(columns, rows), text, instead=_NOTHING)


def _where_they_part(parted: Parting | None, shared: int) -> str | None:
    if parted is None:
        return f"The runs agree in all {plural(shared, 'step')} that both have." if shared else None
    if parted.op is None:
        return f"The runs first part at step {parted.step}."
    inside = f" in {parted.module}" if parted.module else ""
    place = f"{parted.op}{inside}, at {innermost_line(parted._asdict())}"
    return f"The runs first part at step {parted.step}, in {parted.phase}: {place}."


def _table(rows: list[Row], *figures: str) -> str:
    shown = ["location", "op", "quantity", *figures]
    return by_module(rows, ["location", "module"], shown, [])


def _place(row: Row) -> tuple[object, ...]:
    """Where a site or the origin is. One line of the user's may lead to a whole model."""
    return row.get("file"), row.get("line"), innermost_line(row), row.get("module")


def _other_run(context: Context, sentence: Clause, this: TracePath) -> TracePath:
    if named := tokens(sentence):
        return find_run(context.store, str(named[0]))
    latest_first = list(traces_in(context.store))
    if this not in latest_first[:-1]:
        raise NandbgError("there is no earlier run in the store. Say which: `compare with NAME`.")
    return latest_first[latest_first.index(this) + 1]


def _margins(source: Source) -> list[_Margin]:
    """The narrowest for each key. What follows the first harm says nothing, and is left out."""
    origin = diagnose(source).origin or {}
    sites = {one.site: one for one in ranges_until_harm(source) if one.dtype in op_facts.LIMITS}
    margins = [*_before_overflow(sites), *_before_zero(source, sites, origin)]
    if origin.get("kind") == "inf" and not any(one.value == 0 for one in margins):
        overflowed = (_place(origin), origin["op"], origin["node"])
        margins += [
            _Margin(one, "output", math.inf, 0.0)
            for one in sites.values()
            if (_place(one._asdict()), one.op, one.node) == overflowed
        ]
    return list({one.key: one for one in sorted(margins, key=lambda one: -one.decades)}.values())


def _before_overflow(sites: dict[int, RunRange]) -> list[_Margin]:
    margins = []
    for site in sites.values():
        largest, size = _limits(site.dtype).largest, max(-(site.min or 0), site.max or 0)
        if 0 < size < _MASK * largest:
            margins.append(_Margin(site, "output", size, math.log10(largest) - math.log10(size)))
    return margins


def _before_zero(source: Source, sites: dict[int, RunRange], origin: Row) -> list[_Margin]:
    readers = {
        site.example: site
        for site in sites.values()
        if str(site.op).rstrip("_") in _POLES and site.phase != "optimizer"
    }
    positions = {id: _POLES[site.op.rstrip("_")] for id, site in readers.items()}
    margins = []
    for id, operand in operand_sites(source, positions).items():
        reader, low = readers[id], sites[operand].min if operand in sites else None
        quantity = "divisor" if reader.op.startswith("div") else "input"
        if low is not None and low > 0:
            decades = math.log10(low) - math.log10(_limits(reader.dtype).smallest)
            margins.append(_Margin(reader, quantity, low, max(decades, 0)))
        # A healthy run holds zeros that are masked out, so only those on the origin's line count.
        elif low == 0 and _place(reader._asdict()) == _place(origin):
            margins.append(_Margin(reader, quantity, 0.0, 0.0))
    return margins


def _limits(dtype: str) -> op_facts.Limits:
    """Room is measured from the limits as they are commonly quoted, such as 3.4e38 and 6e-8."""
    largest, smallest = op_facts.LIMITS[dtype]
    if dtype != "float16":  # its 65504 is quoted whole
        largest = min(float(f"{largest:.3g}"), 1.79e308)  # float64's would round up to Inf
    return op_facts.Limits(largest, float(f"{smallest:.2g}"))


def _counterpart(margin: _Margin, among: list[_Margin]) -> _Margin | None:
    """The same quantity on a line with the same text or number, in the same module if it can be."""
    same = [one for one in among if one.key == margin.key]
    alike = sorted((one for one in among if one.kind == margin.kind), key=lambda one: one.decades)
    edited = [o for o in alike if o.at.line == margin.at.line and o.key[1:] == margin.key[1:]]
    moved = [one for one in alike if one.key[:2] == margin.key[:2]]  # as when a layer is inserted
    return next(iter(same + edited + moved), None)


def _closest(margins: list[_Margin]) -> list[_Margin]:
    """One for each place and phase. Those that show the same room keep the program's order."""
    lines: dict[tuple[object, ...], _Margin] = {}
    for one in sorted(margins, key=lambda one: (round(one.decades, 1), one.at.site)):
        lines.setdefault((_place(one.at._asdict()), one.at.phase), one)
    return list(lines.values())[:_SHOWN]
