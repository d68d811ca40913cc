"""Brings the columns of `features`, which are stored as the user gave them, to one size."""

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.common.compiled.hashing import shuffled_range
from graphshard.partition.store.manifest import NodeType, Split
from graphshard.partition.store.scales import from_stored
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import features_table, id_table, split_table

_MOST_NODES = 1 << 14
_MOST_VALUES = 1 << 23
_MOST_GRAPHS = 1 << 10


class ColumnScales(nn.Module):
    """A scale and a shift for each of a node type's input columns. Until `fit`, they change nothing."""

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    def fit(self, client: GraphClient, node_type: int) -> None:
        """Take the scales from a fixed sample of the type's nodes that are not held out."""
        table = features_table(client.manifest, node_type)
        most = min(_MOST_NODES, max(_MOST_VALUES // table.row_shape[0], 256))
        nodes = _fitting_nodes(client, node_type, most)
        if not len(nodes):
            return
        kind = client.manifest.node_types[node_type]
        assert kind.features
        columns = raw_columns(kind)
        rows = from_stored(kind.features, client.fetch(table, nodes))
        centre, spread = centre_and_spread(rows[:, :columns].astype(np.float64))
        self.scale[:columns] = torch.from_numpy(1 / spread).to(self.scale)
        self.shift[:columns] = torch.from_numpy(-centre / spread).to(self.shift)


def raw_columns(kind: NodeType) -> int:
    """How many leading columns of a type's features are to be scaled: those that no encoder has made.

    A type with times has none, as a run's held-out period may begin before the graph's.
    """
    if kind.timed or not kind.features:
        return 0
    return kind.features.width - sum(encoder.width for encoder in kind.features.encoders)


def centre_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to take off each column, and what to divide it by.

    A column of measurements is standardised. One of flags, or mostly of zeros, keeps its zeros, and its other values
    come to about 1. Standardising would make a rare word weigh most.
    """
    nonzero = np.count_nonzero(rows, axis=0)
    is_flag = ((rows == 0) | (rows == 1)).all(0)
    is_measurement = ~is_flag & (2 * nonzero > len(rows))
    centre = np.where(is_measurement, rows.mean(0), 0)
    counted = np.where(is_measurement, len(rows), np.maximum(nonzero, 1))
    spread = np.sqrt(np.square(rows - centre).sum(0) / counted)
    is_constant = spread <= 1e-6 * np.abs(centre) + 1e-30
    return centre, np.where(is_constant, np.maximum(np.abs(centre), 1), spread)


def _fitting_nodes(client: GraphClient, node_type: int, most: int) -> np.ndarray:
    """Up to `most` nodes of a type that are not held out, nor in a small graph that is. The cut changes none."""
    manifest = client.manifest
    if manifest.graph_type is None:
        return _not_held_out(client, _some_nodes(client, node_type, most))
    graphs = _not_held_out(client, _some_nodes(client, manifest.graph_type, _MOST_GRAPHS))
    members = client.sample(graphs, Query(members=True)).src.astype(np.int64)
    return _not_held_out(client, members[manifest.types_of(members) == node_type][:most])


def _some_nodes(client: GraphClient, node_type: int, most: int) -> np.ndarray:
    manifest = client.manifest
    count = manifest.node_types[node_type].count
    if not count:
        return np.empty(0, np.int64)
    keys = manifest.key_starts[node_type] + shuffled_range(0, count, 0, min(count, most))
    return client.fetch(id_table(manifest), keys).astype(np.int64)


def _not_held_out(client: GraphClient, nodes: np.ndarray) -> np.ndarray:
    return nodes[client.fetch(split_table(), nodes) < Split.VAL]
