"""What the tables of `server/tables.py` hold for new nodes and edges."""

import numpy as np

from graphshard.partition.store.manifest import Manifest
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.degrees import DegreeColumn, DegreeTable, in_and_out_columns
from graphshard.trainer.overlay.records import EdgeRecords, NodeRecords


def new_values(
    table: TableName, numbers: np.ndarray, nodes: NodeRecords, edges: EdgeRecords, manifest: Manifest
) -> np.ndarray | int:
    """The rows of the new nodes or edges with these numbers. A job's tables give 0."""
    match "" if table.job else table.name:
        case "features":
            return nodes.features.of(table.index or 0, numbers)
        case "node_time":
            return nodes.known_times.values[numbers]
        case "node_own_time":
            return nodes.own_times.values[numbers]
        case "node_key" | "node_draw_key":
            return manifest.key_starts[nodes.types.values[numbers]] + nodes.rows.values[numbers]
        case "edge_features":
            return edges.features.of(table.index or 0, numbers)
        case "edge_time":
            return edges.times.values[numbers]
        case "edge_own_time":
            return edges.own_times.values[numbers]
        case "edge_weight":
            return edges.weights.values[numbers]
        case "edge_key" | "edge_draw_key":
            return -1
    return 0


def degree_columns(table: Table) -> tuple[DegreeColumn, ...]:
    """What each column of a table of degrees counts. Any other table has none. New edges are in every view."""
    if isinstance(table, DegreeTable):
        return table.columns
    return in_and_out_columns(Query()) if table.name.name == "degree" else ()
