"""What becomes of the queries whose IDs nothing describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from graphshard.server.client import GraphClient
from graphshard.trainer.config.settings import Unknown
from graphshard.trainer.overlay.adding.resolving import blank_nodes
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.targets.queries import NODE_COLUMNS, End, refuse_unknown, unknown_ids

_IDS_SHOWN = 20


@dataclass(frozen=True)
class Settled:
    """Queries that all have their nodes, in the `NODE_COLUMNS`, and the distinct IDs that were skipped."""

    table: pa.Table
    remark: str | None = None
    skipped: list[int | str] = field(default_factory=list)


def with_nodes(table: pa.Table, ends: Sequence[End]) -> pa.Table:
    for end in ends:
        table = table.append_column(NODE_COLUMNS[end.column], pa.array(end.nodes))
    return table


def settle(
    graph: GraphClient, table: pa.Table, ends: Sequence[End], unknown: Unknown, origin: str, scope: int = 0
) -> Settled:
    """Refuse the rows with an unknown ID, skip them, or add a blank node for each such ID to the graph's `scope`."""
    is_known = np.all([end.nodes >= 0 for end in ends], axis=0)
    if is_known.all():
        return Settled(with_nodes(table, ends))
    if unknown == "error":
        refuse_unknown(table, ends, origin, graph.manifest)
    ids = unknown_ids(ends)
    listed = ", ".join(map(repr, ids[:_IDS_SHOWN])) + (", ..." if len(ids) > _IDS_SHOWN else "")
    if unknown == "skip":
        rows = f"{np.count_nonzero(~is_known):,} of {len(table):,} row(s)"
        remark = f"{origin}: skipped {rows}, for {len(ids):,} unknown ID(s): {listed}."
        return Settled(with_nodes(table, ends).filter(is_known), remark, ids)

    assert isinstance(graph, Overlay)
    for end in ends:
        for node_type in np.unique(end.types[end.nodes < 0]).tolist():
            lacking = (end.nodes < 0) & (end.types == node_type)
            end.nodes[lacking] = _find_or_add(graph, node_type, end.ids.filter(lacking), scope)
    remark = f"{origin}: scored {len(ids):,} unknown ID(s) as new nodes, with empty cells and no edges: {listed}."
    return Settled(with_nodes(table, ends), remark)


def _find_or_add(graph: Overlay, node_type: int, ids: pa.Array, scope: int) -> np.ndarray:
    """The nodes of `ids`. Another column may have had some of them added already."""
    nodes = graph.find(node_type, ids, scope)
    lacking = nodes < 0
    if lacking.any():
        addition, nodes[lacking] = blank_nodes(graph, node_type, ids.filter(lacking), scope)
        graph.add(addition)
    return nodes
