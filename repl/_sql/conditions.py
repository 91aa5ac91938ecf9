"""SQL conditions. Every piece of a user's text enters SQL through this file."""

import math
import re

from lark import Token

from nandbg.repl._language.mistakes import Mistake
from nandbg.repl._language.parser import INTEGER, Clause, branches, tokens
from nandbg.repl._sql.columns import Subject


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def any_of(conditions: list[str]) -> str:
    return f"({' OR '.join(conditions)})" if conditions[1:] else conditions[0]


def matches(expression: str, pattern: str) -> str:
    """Whatever the case. Only `*` and `?` are wild."""
    pattern = re.sub(r"\*+", "*", pattern.lower())
    if "*" not in pattern and "?" not in pattern:
        return f"lower({expression}) = {literal(pattern)}"
    escaped = re.sub(r"[\[\\]", r"\\\g<0>", pattern)
    return f"lower({expression}) GLOB {literal(escaped)}"


def under(column: str, pattern: str) -> str:
    """A dotted path and everything under it, with or without the model's name in front."""
    subtree = pattern.removesuffix(".*") + ".*"
    paths = [f"{column} || '.'", f"model || '.' || {column} || '.'"]
    return any_of([matches(path, subtree) for path in paths])


def in_file(name: str) -> str:
    """A file by any tail of its path."""
    return matches("'/' || file", "*/" + re.sub(r"^(\.{0,2}/)+", "", name))


def at_location(text: str) -> str:
    file, _, line = text.rpartition(":")
    return at_frames(f"{in_file(file)} AND line = {int(line)}")


def at_frames(test: str) -> str:
    """The sites located there. If there are none, as in a library, those that it called."""
    located = f"SELECT site FROM sites WHERE {test}"
    called = f"SELECT site FROM stacks WHERE {test}\n      AND NOT EXISTS ({located})"
    return f"site IN (\n    {located}\n    UNION {called})"


def non_finite(subject: Subject, verb: str, kinds: list[str]) -> str:
    if subject.is_gradients:
        # Off the CPU the elements are not counted, and the norm tells.
        holds = "coalesce({0}_{1}_count > 0, is{1}({0}_norm))"
        return any_of([holds.format(stage, kind) for stage in subject.stages for kind in kinds])
    return any_of([f"{'born' if verb == 'producing' else 'has'}_{kind}" for kind in kinds])


def condition(subject: Subject, clause: Clause) -> str:
    """The text after `where`."""
    if clause.data == "comparison":
        return _comparison(subject, *tokens(clause))
    parts = [condition(subject, part) for part in branches(clause)]
    return any_of(parts) if clause.data == "either" else f"({' AND '.join(parts)})"


def _comparison(subject: Subject, name: Token, sign: Token, value: Token) -> str:
    column = subject.column(name)
    kind = subject.types[column]
    operator = {"==": "=", "<>": "!="}.get(sign, str(sign))
    if kind is float:
        return f"{column} {operator} {_number(column, value)}"
    if kind is list:
        raise Mistake.at(name, f"`{column}` is a list", "Compare it in SQL: `shape = [32, 2]`.")
    if operator not in ("=", "!="):
        raise Mistake.at(sign, f"`{column}` is not a number", "Compare it with = or !=.")
    if kind is bool:
        if value.lower() not in ("true", "false"):
            raise Mistake.at(value, f"`{column}` is true or false", f"Try `{column} = true`.")
        return f"{column} {operator} {value.lower()}"
    equal = in_file(value) if column == "file" else matches(column, value)
    return equal if operator == "=" else f"({equal}) IS NOT TRUE"


def _number(column: str, token: Token) -> str:
    if INTEGER.fullmatch(token):
        return str(int(token.replace(",", "")))
    try:
        value = float(token.replace("\u2212", "-"))
    except ValueError:
        hint = "Write one like 1200, 0.5, 1e-4, inf or nan."
        raise Mistake.at(token, f"`{column}` is a number, and this is not", hint) from None
    return repr(value) if math.isfinite(value) else f"'{value}'::DOUBLE"
