"""Datasets of many small graphs. Each graph is a node of an extra, last node type, and stays within one part."""

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.edges import EdgeReader, EdgeRows
from graphshard.partition.graph.links import LinkReader
from graphshard.partition.graph.nodes import NodeSet

_ROWS_AT_ONCE = 1 << 20


def graph_of_nodes(nodes: list[NodeSet]) -> np.ndarray:
    """For each node key, its graph's row. The graphs themselves are the last of `nodes`."""
    *members, graphs = nodes
    rows = []
    for node_set in members:
        assert node_set.graph_ids is not None
        rows.append(graphs.index.rows_of(node_set.graph_ids))
        for row in np.flatnonzero(rows[-1] < 0)[:1]:
            raise InputError(
                f"{node_set.origin}: node {node_set.index.ids[row].as_py()!r} is in graph "
                f"{node_set.graph_ids[row].as_py()!r}, which is not in {graphs.origin}. "
                "Add the graph, or drop the node."
            )
    return np.concatenate(rows)


def require_inner_edges(graph_of: np.ndarray, reader: EdgeReader | LinkReader, table: EdgeRows) -> None:
    for start in range(0, len(table.pairs), _ROWS_AT_ONCE):
        src, dst = graph_of[table.pairs[start : start + _ROWS_AT_ONCE]].T
        for row in np.flatnonzero(src != dst)[:1]:
            raise InputError(f"{reader.place(start + row)}: the edge joins two graphs. Drop it, or correct its nodes.")
