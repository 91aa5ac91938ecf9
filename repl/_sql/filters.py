"""The filters of a sentence, each as SQL and as words to quote back."""

import math
from dataclasses import dataclass

from nandbg._base.errors import NandbgError
from nandbg.repl._language.parser import Clause, branches, tokens
from nandbg.repl._sql import conditions
from nandbg.repl._sql.columns import Subject

KIND_NAMES = {"nan": "NaN", "inf": "Inf"}


@dataclass(frozen=True)
class Filter:
    """One condition of a sentence, as SQL and as the words in which an answer quotes it."""

    rule: str  # its rule in the grammar
    sql: str
    words: str
    values: tuple[str, ...] = ()  # the names, kinds or columns that it mentions


@dataclass(frozen=True)
class Scope:
    """Holds the steps and the rank that a sentence asks about."""

    first: float = -math.inf
    last: float = math.inf
    rank: int | None = None

    @property
    def limits_steps(self) -> bool:
        return math.isfinite(self.first) or math.isfinite(self.last)

    @property
    def steps_sql(self) -> str:
        if self.first == self.last:
            return f"step = {self.first}"
        bounds = {">=": self.first, "<=": self.last}
        tests = [f"step {sign} {bound}" for sign, bound in bounds.items() if math.isfinite(bound)]
        return " AND ".join(tests) or "true"

    @property
    def steps_words(self) -> str:
        if self.first == self.last:
            return f"at step {self.first}"
        if math.isinf(self.last):
            return f"since step {self.first}"
        if math.isinf(self.first):
            return f"before step {self.last + 1}"
        return f"between steps {self.first} and {self.last}"

    def filters(self) -> list[Filter]:
        steps = [Filter("step", self.steps_sql, self.steps_words)] if self.limits_steps else []
        rank = Filter("rank", f"rank = {self.rank}", f"on rank {self.rank}")
        return steps if self.rank is None else [*steps, rank]


def scope_of(sentence: Clause) -> Scope:
    first, last = -math.inf, math.inf
    ranks = set()
    for part in branches(sentence):
        numbers = [int(token) for token in tokens(part) if token.type == "INTEGER"]
        match part.data:
            case "step" | "between":
                first, last = max(first, min(numbers)), min(last, max(numbers))
            case "before":
                last = min(last, numbers[0] - 1)
            case "after":
                first = max(first, numbers[0] + 1)
            case "since":
                first = max(first, numbers[0])
            case "rank":
                ranks.add(numbers[0])
    if first > last:
        raise NandbgError("no step meets all those limits. For a range: `between steps A and B`.")
    if len(ranks) > 1:
        raise NandbgError("a sentence takes one rank. For several: `where rank = 0 or rank = 1`.")
    return Scope(first, last, min(ranks, default=None))


def non_finite(subject: Subject, rule: str, kinds: list[str]) -> Filter:
    words = " or ".join(KIND_NAMES[kind] for kind in kinds)
    return Filter(rule, conditions.non_finite(subject, rule, kinds), words, tuple(kinds))


def filter_of(subject: Subject, part: Clause) -> Filter | None:
    """None for the parts of a sentence that are not filters, or that `Scope` holds."""
    rule = str(part.data)
    values = tuple(map(str, tokens(part)))
    value = values[0] if values else ""
    match rule:
        case "producing" | "holding":
            kinds = [kind for kind in KIND_NAMES if kind in values or "non-finite" in values]
            return non_finite(subject, rule, kinds)
        case "where":
            sql = conditions.condition(subject, branches(part)[0])
            columns = [subject.column(tokens(test)[0]) for test in part.find_data("comparison")]
            words = f"where {_condition_words(branches(part)[0])}"
            return Filter(rule, sql, words, tuple(dict.fromkeys(columns)))
        case "phase":
            sql, words = f"phase = {conditions.literal(value)}", f"in {value}"
        case "module" | "named" if subject.is_gradients:
            rule, sql, words = "parameter", conditions.under("name", value), f"of {value}"
        case "module":
            sql, words = conditions.under("module", value), f"in module {value}"
        case "named":
            names = [conditions.matches(column, value) for column in ("op", "name")]
            sql, words = conditions.any_of(names), f"in an op named {value}"
        case "node":
            sql, words = conditions.matches("node", value), f"in node {value}"
        case "location":
            sql, words = conditions.at_location(value), f"at {value}"
        case "file":
            sql, words = conditions.at_frames(conditions.in_file(value)), f"in file {value}"
        case "line":
            sql, words = f"line = {int(value)}", f"at line {value}"
        case _:
            return None
    return Filter(rule, sql, words, values)


def _condition_words(clause: Clause, inside: str = "") -> str:
    if clause.data == "comparison":
        return " ".join(tokens(clause))
    parts = [_condition_words(part, clause.data) for part in branches(clause)]
    words = (" or " if clause.data == "either" else " and ").join(parts)
    return f"({words})" if inside == "both" else words


def where_clause(filters: list[Filter]) -> str:
    return "\nWHERE " + "\n  AND ".join(one.sql for one in filters) if filters else ""
