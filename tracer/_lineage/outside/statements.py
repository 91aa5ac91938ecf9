"""A source file as statements: what each reads and writes, and which tests decide if it runs.

Names are only told apart, never interpreted, so renaming or re-spacing a program changes nothing.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nandbg.tracer._journal.frames import Frame

Name = tuple[object, str]  # a scope and a name in it; attributes share the scope "."
Position = tuple[int, int]  # a line, and a byte in it
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Scopes = tuple[_Function, ...]  # innermost first
_BRANCHING = ast.If | ast.While | ast.Match


class Passing(NamedTuple):
    """One argument of a call to a function of this file."""

    start: Position
    end: Position
    reads: frozenset[Name]
    parameters: frozenset[Name]


@dataclass(frozen=True, eq=False)
class Statement:
    """One statement. Of a compound one, only its header."""

    file: "SourceFile"
    node: ast.stmt
    parts: tuple[ast.AST, ...]  # the nodes of its expressions
    scopes: _Scopes
    end: Position
    reads: frozenset[Name]
    writes: frozenset[Name]
    passes: tuple[Passing, ...]
    under: tuple["Statement", ...]  # the tests in whose branches it stands
    after: tuple["Statement", ...]  # those that could have jumped past it

    @property
    def start(self) -> Position:
        return self.node.lineno, self.node.col_offset


class _Jump(NamedTuple):
    """A `return` or `break`, by the tests that lead to it."""

    tests: tuple[Statement, ...]
    is_return: bool


def statement_at(frame: Frame | None) -> Statement | None:
    return source_file(frame.code.co_filename).at((frame.line, frame.column)) if frame else None


def line_of_test_before(frame: Frame) -> int | None:
    """Of the nearest `if` that decides whether the statement there runs."""
    if (statement := statement_at(frame)) is None:
        return None
    jumps = [one for one in statement.file.statements if isinstance(one.node, ast.Continue)]
    passed = [one.under[-1] for one in jumps if one.under and one.scopes == statement.scopes]
    tests = [*statement.under, *statement.after, *passed]
    before = [one for one in tests if isinstance(one.node, ast.If) and one.start < statement.start]
    return max((one.node.lineno for one in before), default=None)


@functools.cache
def source_file(path: str) -> "SourceFile":
    try:
        return SourceFile(ast.parse("".join(linecache.getlines(path))))
    except (SyntaxError, ValueError, RecursionError):
        return SourceFile(ast.Module([], []))


class SourceFile:
    """Splits a parsed file into statements, and gives each name its scope."""

    def __init__(self, tree: ast.Module) -> None:
        self._imports: dict[str, str] = {}  # the dotted path behind each imported name
        self._locals: dict[_Function, set[str]] = {}
        self._functions: dict[str, list[_Function]] = {}  # by the name that calls them
        self._found: dict[Position, Statement | None] = {}
        self.statements: list[Statement] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._imports.update(_imported_by(node))
            elif isinstance(node, _Function):
                self._learn(node, node.name)
            elif isinstance(node, ast.ClassDef):
                for method in node.body:
                    if isinstance(method, _Function) and method.name == "__init__":
                        self._learn(method, node.name)
        self._add(tree.body, (), (), ())

    def at(self, position: Position) -> Statement | None:
        if position not in self._found:
            around = (s for s in reversed(self.statements) if s.start <= position <= s.end)
            self._found[position] = next(around, None)
        return self._found[position]

    def name_of(self, node: ast.Name | ast.Attribute, scopes: _Scopes) -> Name:
        if isinstance(node, ast.Attribute):
            return ".", node.attr
        return next((id(f) for f in scopes if node.id in self._locals[f]), None), node.id

    def imported(self, node: ast.AST) -> object:
        """What `np.inf` or an imported name stands for, or None. No code of the program's runs."""
        if isinstance(node, ast.Attribute):
            owner = self.imported(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, type(sys)) else None
        path = self._imports.get(node.id, "") if isinstance(node, ast.Name) else ""
        module, _, name = path.rpartition(".")
        return sys.modules.get(path) or getattr(sys.modules.get(module), "__dict__", {}).get(name)

    def _learn(self, function: _Function, called: str) -> None:
        inside = list(ast.walk(function))
        parameters = {node.arg for node in inside if isinstance(node, ast.arg)}
        assigned = {n.id for n in inside if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        shared = [node.names for node in inside if isinstance(node, ast.Global | ast.Nonlocal)]
        self._locals[function] = (parameters | assigned).difference(*shared)
        self._functions.setdefault(called, []).append(function)

    def _add(
        self,
        block: Iterable[ast.AST],
        scopes: _Scopes,
        under: tuple[Statement, ...],
        after: tuple[Statement, ...],
    ) -> list[_Jump]:
        """Add a block's statements. Returns the jumps that may leave it."""
        jumps: list[_Jump] = []
        for node in block:
            inner = [n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr)]
            passed = after + tuple(test for jump in jumps if jump.is_return for test in jump.tests)
            if isinstance(node, _Function):
                self._add(node.body, (node, *scopes), (), ())
            elif isinstance(node, ast.ClassDef) or not isinstance(node, ast.stmt):
                jumps += self._add(inner, scopes, under, passed)
            else:
                self.statements.append(one := self._statement(node, scopes, under, passed))
                jumps += self._add_branches(one, inner)
        return jumps

    def _add_branches(self, one: Statement, inner: list[ast.AST]) -> list[_Jump]:
        node = one.node
        under = (*one.under, one) if isinstance(node, _BRANCHING) else one.under
        if isinstance(node, ast.Return | ast.Break):
            return [_Jump(one.under[-1:], isinstance(node, ast.Return))]
        if not isinstance(node, ast.For | ast.AsyncFor | ast.While):
            return self._add(inner, one.scopes, under, one.after)
        jumps = self._add(node.body, one.scopes, under, one.after)
        passed = one.after + tuple(test for jump in jumps for test in jump.tests)
        returns = [jump for jump in jumps if jump.is_return]
        return returns + self._add(node.orelse, one.scopes, under, passed)

    def _statement(
        self,
        node: ast.stmt,
        scopes: _Scopes,
        under: tuple[Statement, ...],
        after: tuple[Statement, ...],
    ) -> Statement:
        header = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr | ast.withitem)]
        parts = tuple(part for one in header for part in ast.walk(one))
        spanned = [p for p in parts if isinstance(p, ast.expr)] if hasattr(node, "body") else [node]
        end = max([(node.lineno, node.col_offset), *map(_end_of, spanned)])
        writes = {name for part in (node, *parts) for name in self._written(part, node, scopes)}
        calls = [part for part in parts if isinstance(part, ast.Call)]
        passes = tuple(passing for call in calls for passing in self._passed(call, scopes))
        reads = self._read(parts, scopes)
        return Statement(
            self, node, parts, scopes, end, reads, frozenset(writes), passes, under, after
        )

    def _read(self, parts: Iterable[ast.AST], scopes: _Scopes) -> frozenset[Name]:
        named = (part for part in parts if isinstance(part, ast.Name | ast.Attribute))
        return frozenset(self.name_of(part, scopes) for part in named)

    def _written(self, node: ast.AST, statement: ast.stmt, scopes: _Scopes) -> Iterator[Name]:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            yield from self._holder(node, scopes)
        elif isinstance(node, ast.Return | ast.Yield) and scopes:
            yield from ((None, scopes[0].name), (".", scopes[0].name))
        elif isinstance(node, ast.Call) and (node.args or node.keywords):
            is_for_effect = isinstance(statement, ast.Expr) and statement.value is node
            if is_for_effect and isinstance(node.func, ast.Attribute):  # as in queue.append(x)
                yield from self._holder(node.func.value, scopes)

    def _holder(self, node: ast.AST, scopes: _Scopes) -> Iterator[Name]:
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Attribute) or (
            isinstance(node, ast.Name) and node.id not in (*self._imports, "self")
        ):
            yield self.name_of(node, scopes)

    def _passed(self, call: ast.Call, scopes: _Scopes) -> Iterator[Passing]:
        callee = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        for function in self._functions.get(str(callee), ()):
            declared = function.args
            every = [one.arg for one in ast.walk(declared) if isinstance(one, ast.arg)]
            in_order = [one.arg for one in (*declared.posonlyargs, *declared.args)]
            in_order = [name for name in in_order if name not in ("self", "cls")]
            is_spread = any(isinstance(one, ast.Starred) for one in call.args)
            given = [(v, [] if is_spread else in_order[n : n + 1]) for n, v in enumerate(call.args)]
            given += [(one.value, [n for n in every if n == one.arg]) for one in call.keywords]
            for value, names in given:
                parameters = frozenset((id(function), name) for name in names or every)
                start = (value.lineno, value.col_offset)
                yield Passing(
                    start, _end_of(value), self._read(ast.walk(value), scopes), parameters
                )


def _end_of(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _imported_by(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        else:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
