"""Datasets of many small graphs. Each graph is a node of an extra, last node type, and stays within one part."""

from collections.abc import Callable

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.workers.ranges import Ranges


def graph_rows(members: NodeSet, graphs: NodeSet, finder: IdFinder) -> np.ndarray:
    """For each of this worker's `members`, the row of its graph. `finder` is that of `graphs`. An exchange."""
    graph_ids = members.graph_ids
    assert graph_ids is not None
    rows = finder.rows_of_all(graph_ids)
    members.rows.refuse(
        rows < 0,
        lambda row: (
            f"{members.origin}: node {members.ids.own[row].as_py()!r} is in graph {graph_ids[row].as_py()!r}, which "
            f"is not in {graphs.origin}. Add the graph, or drop the node."
        ),
    )
    return rows


def require_inner_edges(graph_of: np.ndarray, keys: Ranges, table: EdgeRows, place: Callable[[int], str]) -> None:
    """Raise if an edge joins two graphs. An exchange.

    `graph_of` has the graph of each of this worker's `keys`, and `place` the file and line of an own row of `table`.
    """
    crossing: list[int] = []
    for rows in table.slices():
        src, dst = keys.take(graph_of, table.pairs[rows].ravel()).reshape(-1, 2).T
        crossing += (rows.start + np.flatnonzero(src != dst)[:1]).tolist()
    if crossing:
        raise InputError(f"{place(crossing[0])}: the edge joins two graphs. Drop it, or correct its nodes.")
    keys.group.barrier()
