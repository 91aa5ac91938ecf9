"""The terms that add up to a step's loss, found in its autograd graph."""

import math
from typing import NamedTuple

from nandbg._format.sql import Source
from nandbg._reading import evidence, library
from nandbg._reading.evidence import LOST_SITE, LibraryFrame
from nandbg._reading.graph import Graph, Node, graph_at

_SUMS = ("AddBackward", "SubBackward", "RsubBackward", "StackBackward")
_SCALINGS = (
    "MulBackward",
    "DivBackward",
    "NegBackward",
    "SumBackward",
    "MeanBackward",
    "CloneBackward",
)


class Term(NamedTuple):
    """One term of a loss, with its weight."""

    id: int  # of its autograd node
    text: str
    file: str | None  # the user's line
    line: int | None
    library: LibraryFrame | None  # the line that the text is from, if that is not the user's
    value: float | None
    feeds: bool  # its gradient reaches the node that was asked about

    @property
    def is_finite(self) -> bool:
        return self.value is None or math.isfinite(self.value)


def terms_at(source: Source, process: int, step: int, node_id: int | None = None) -> list[Term]:
    """Given one of the step's nodes, only the losses that reach it. Empty without a graph."""
    graph = graph_at(source, process, step)
    target = node_id if node_id in graph.nodes else None
    roots = [root for root in graph.roots if target is None or target in graph.under(root)]
    found = [pair for root in roots for pair in _terms_under(graph, root)]
    ids = {node.site for pair in found for node in pair if node}
    sites, in_library = evidence.sites(source, ids), library.expressions(source, ids)

    def described(node: Node, total: Node | None) -> Term:
        site = sites.get(node.site, LOST_SITE)
        # Where the user wrote the sum, each term has a name there, whoever computed it.
        is_librarys = node.site in in_library and (total is None or total.site in in_library)
        own = (site["source"] or "")[site["first_column"] : site["end_column"]].strip()
        return Term(
            node.id,
            (in_library[node.site] if is_librarys else own) or node.name,
            site["file"],
            site["line"],
            site["library"] if is_librarys else None,
            math.nan if node.has_nan else math.inf if node.has_inf else node.min,
            target is not None and target in graph.under(node.id),
        )

    return [described(*pair) for pair in found]


def carriers(terms: list[Term]) -> list[Term]:
    """A term that is itself non-finite is to blame. Otherwise it is each that feeds the node."""
    return [term for term in terms if not term.is_finite] or [term for term in terms if term.feeds]


def _terms_under(graph: Graph, root: int) -> list[tuple[Node, Node | None]]:
    """The leaves of the sum of scalars at the graph's top, each with the node that adds it."""
    found, seen = [], set()
    waiting: list[tuple[int, Node | None]] = [(root, None)]
    while waiting:
        id, total = waiting.pop()
        if id in seen:
            continue
        seen.add(inner := id)
        while _is_scalar(graph.nodes[inner], _SCALINGS) and len(graph.after(inner)) == 1:
            [inner] = graph.after(inner)
        if _is_scalar(graph.nodes[inner], _SUMS) and graph.after(inner):
            waiting += [(one, graph.nodes[inner]) for one in reversed(graph.after(inner))]
        else:
            found.append((graph.nodes[id], total))
    return found


def _is_scalar(node: Node, names: tuple[str, ...]) -> bool:
    """Whether it has one of those names, and yields one number or a stack of terms."""
    name = str(node.name)
    return name.startswith(names) and (math.prod(node.shape) == 1 or name.startswith("Stack"))
