"""Typed text as words, and telling a sentence from SQL."""

import re
from dataclasses import dataclass

from nandbg._base.errors import NandbgError
from nandbg._base.text import printable
from nandbg._format.sql import MAX_SQL
from nandbg.repl._language.mistakes import Mistake

_MAX_SENTENCE = 2_000  # characters; nobody types more, and the parser slows with the length
_MAX_NESTING = 20  # brackets, far below the depth at which Python's recursion would fail

_SPELLINGS = {
    "ops": "op operation operations",
    "gradients": "gradient grad grads",
    "step": "steps",
    "module": "modules layer",
    "nan": "nans nan's",
    "inf": "infs infinity infinities infinite",
    "non-finite": "nonfinite non_finite non-finites",
    "producing": "produce produces produced creating created making made",
    "with": "having has have had containing contains contain holding holds against to vs",
    "first": "earliest",
    "last": "latest",
    "count": "many",
    "by": "per",
    "in": "during",
    "named": "called",
    "backward": "backwards",
    "optimizer": "optimiser",
    "inputs": "input",
    "consumers": "consumer",
    "operands": "operand",
    "terms": "term",
    "zero": "zeros",
    "weights": "weight",
    "norm": "norms",
    "healthy": "safe good",
    "diff": "difference",
    "cause": "causes",
    "sample": "samples",
    "large": "big huge",
    "\\d": "\\dt \\dv .tables",
    "help": "? \\? \\h .help",
    "quit": "exit \\q .quit .exit",
}
SYNONYMS = {other: plain for plain, others in _SPELLINGS.items() for other in others.split()}
_FILLER = """a an the all any that which what what's how is are was were do does did there me
    please find list get value values output outputs pass phase ,"""
FILLER = frozenset(_FILLER.split())

_LEADING_COMMENTS = re.compile(r"(?:[\s\ufeff]|(?:--|#)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
# Statements that write are SQL too, so that they are refused for the right reason.
_SQL_START = re.compile(
    r"""(?:explain\s+)?(?:\(|(?:select|with|from|table|describe|desc|summarize|pivot|unpivot
    |values(?=(?:\s|--[^\n]*|/\*.*?\*/)*+\()  # with no row to follow, it begins a sentence
    |pragma|analyze|show\s+(?:all\s+)?(?:tables|databases|schemas)|insert|update|delete|merge|create
    |drop|alter|truncate|copy|export|import|attach|detach|install|load|set|reset|call|checkpoint
    |vacuum|begin|commit|rollback)\b)""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_SQL_QUOTES = re.compile(
    r"""'[^']*'|"[^"]*"|--[^\n]*|\u2018([^\u2018\u2019']*)\u2019|\u201c([^\u201c\u201d"]*)\u201d"""
)
_WORD = re.compile(
    r"""(?P<comment>(?:--|\#(?=\s|$)).*)
    | (?: '(?P<single>(?:[^']|'')*)' | "(?P<double>[^"]*)"
        | [\u2018\u201c](?P<curly>[^\u2019\u201d]*)[\u2019\u201d] ) (?P<line>:[0-9]+)?
    | (?P<unclosed>['"\u2018\u201c])
    | [<>!=]=|<>|[<>=(),;!]
    | (?:[^\s<>=(),;!]|(?<=[0-9]),(?=[0-9]))+""",
    re.VERBOSE,
)
_CLOSING = "?;.!"


@dataclass(frozen=True)
class Word:
    """One word of a sentence, with its place in the text so that a caret can point at it."""

    text: str
    start: int
    end: int
    quoted: bool = False

    @property
    def spellings(self) -> list[str]:
        """The keywords that this word could be."""
        lower = self.text.lower().replace("\u2019", "'")
        return [] if self.quoted else [lower, SYNONYMS.get(lower, lower)]


def without_comments(text: str) -> str:
    """The text from its first word on. It is empty if there is nothing to run."""
    found = _LEADING_COMMENTS.match(text)
    return text[found.end() if found else 0 :].rstrip()


def is_sql(text: str) -> bool:
    return _SQL_START.match(text) is not None


def clean_sql(text: str) -> str:
    """Straighten curly quotes, except inside a literal."""

    def straighten(found: re.Match[str]) -> str:
        if found[1] is not None:
            return f"'{found[1]}'"
        return found[0] if found[2] is None else f'"{found[2]}"'

    _check_length(text, MAX_SQL, "an SQL statement")
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise NandbgError("the statement holds bytes that are not text. Save it as UTF-8.")
    return _SQL_QUOTES.sub(straighten, text.rstrip("?; \t\r\n"))


def split(text: str) -> list[Word]:
    _check_length(text, _MAX_SENTENCE, "a sentence")
    words: list[Word] = []
    depth = 0
    for found in _WORD.finditer(text):
        if found["comment"]:
            continue
        if found["unclosed"]:
            raise Mistake("this quote is never closed", *found.span())
        if printable(found[0]) != found[0]:
            raise Mistake("this is not printable UTF-8 text", *found.span())
        depth += (found[0] == "(") - (found[0] == ")")
        if depth > _MAX_NESTING:
            raise Mistake(f"brackets nest at most {_MAX_NESTING} deep", *found.span())
        words.append(_word(found))
    return _without_question(_without_closing(words))


def _without_question(words: list[Word]) -> list[Word]:
    """Drop the frame of "where did ... come from", whose words mean something elsewhere."""
    plain = [word.spellings[:1] for word in words]
    is_question = plain[:1] == [["where"]] and plain[-2:] == [["come"], ["from"]]
    return words[1:-2] if is_question else words


def _word(found: re.Match[str]) -> Word:
    if found["single"] is not None:
        inside = found["single"].replace("''", "'")
    elif (inside := found["double"]) is None and (inside := found["curly"]) is None:
        return Word(found[0], *found.span())
    return Word(inside + (found["line"] or ""), *found.span(), quoted=True)


def _without_closing(words: list[Word]) -> list[Word]:
    if len(words) == 1 and words[0].text in SYNONYMS:  # `?` alone asks for help
        return words
    while words and not words[-1].quoted:
        last = words.pop()
        if text := last.text.rstrip(_CLOSING):
            return [*words, Word(text, last.start, last.start + len(text))]
    return words


def _check_length(text: str, limit: int, what: str) -> None:
    if len(text) > limit:
        raise NandbgError(f"{what} has at most {limit:,} characters, and this has {len(text):,}.")
