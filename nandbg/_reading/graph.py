"""The autograd graph of one step."""

from typing import NamedTuple

from nandbg._format.schema import PROCESS_SPAN
from nandbg._format.sql import Source

_NODES = """
    SELECT n.id, n.name, n.site, o.min, coalesce(o.shape, []), coalesce(o.has_nan, false),
        coalesce(o.has_inf, false), coalesce(e.next_nodes, [])
    FROM (FROM nodes WHERE step = {step} AND process = {process}) n
    LEFT JOIN (FROM ops WHERE step = {step}) o ON o.id = n.forward_id
    LEFT JOIN (SELECT node, list(next_node ORDER BY position) AS next_nodes FROM node_edges
               WHERE node IN (SELECT id FROM raw.nodes WHERE step = {step}) GROUP BY 1) e
        ON e.node = n.id
    ORDER BY n.id"""


class Node(NamedTuple):
    """An autograd node, with what its forward op computed."""

    id: int
    name: str
    site: int
    min: float | None
    shape: list[int]
    has_nan: bool
    has_inf: bool
    next_nodes: list[int]


class Graph:
    """Autograd nodes by their ids, and the links among them, which lead away from the loss."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = {node.id: node for node in nodes}
        fed = {one for node in nodes for one in node.next_nodes}
        self.roots = [id for id in self.nodes if id not in fed]

    def after(self, id: int) -> list[int]:
        """The nodes to which this one hands its gradients."""
        return [one for one in self.nodes[id].next_nodes if one in self.nodes]

    def under(self, root: int) -> set[int]:
        """That node, and every node that its gradient reaches."""
        reached, waiting = {root}, [root]
        while waiting:
            new = set(self.after(waiting.pop())) - reached
            waiting += new
            reached |= new
        return reached


def graph_at(source: Source, process: int, step: int) -> Graph:
    rows = source.sql(_NODES.format(step=step, process=process)).rows
    return Graph([Node(*row) for row in rows])


def loss_record(source: Source, process: int, step: int) -> int | None:
    """The output that the step's last backward pass began at."""
    statement = f"""
        SELECT forward_id FROM raw.nodes WHERE step = {step} AND id // {PROCESS_SPAN} = {process}
        ORDER BY id DESC LIMIT 1"""
    return next((id for [id] in source.sql(statement).rows), None)
