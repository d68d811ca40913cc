"""The nodes of each type, as the later stages read them from scratch files."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.ids.node_ids import NodeIds
from graphshard.partition.store.manifest import ALWAYS, Split
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.targets.labels import LabelRows
from graphshard.partition.workers.ranges import Ranges


@dataclass
class NodeSet:
    """A worker's own nodes of one type, in key order. `rows` says which they are."""

    name: str
    origin: str  # where they came from, for messages
    ids: NodeIds
    split: np.ndarray
    has_table: bool = True  # otherwise they are the IDs that edges name
    features: Matrix | None = None
    labels: LabelRows | None = None
    graph_ids: pa.Array | None = None
    times: RowTimes | None = None
    id_column: str = ""  # if it is not `id`
    time_column: str = ""  # empty if the times are inherited

    def __len__(self) -> int:
        return len(self.split)

    @property
    def rows(self) -> Ranges:
        return self.ids.rows

    def has_split(self) -> bool:
        """Whether a node of any worker is in a split. An exchange."""
        return self.rows.group.any(bool(self.split.any()))

    @property
    def extra_bytes(self) -> int:
        """Memory beyond what every node needs: for text IDs, times and wide labels."""
        size = 0
        if self.ids.is_text:
            size += 2 * self.ids.own.nbytes
        if self.times:
            size += 4 * self.times.own.nbytes
        if self.labels and self.labels.kind == "regression" and len(self.labels.names) > 1:
            size += 32 * len(self) * len(self.labels.names)
        return size

    def row_bytes(self, feature_dtype: str) -> int:
        """The bytes of one node's stored features and label."""
        size = 0
        if self.features:
            size += self.features.width * np.dtype(feature_dtype).itemsize
        if self.labels:
            dtype, shape = self.labels.layout
            size += dtype.itemsize * math.prod(shape)
        return size


def key_starts(nodes: list[NodeSet]) -> np.ndarray:
    """The first key of each node type, and then the node count."""
    return np.cumsum([0] + [node_set.rows.total for node_set in nodes])


def node_keys(nodes: list[NodeSet]) -> Ranges:
    """Who holds each node key. A worker's arrays by key have its own nodes of each type in turn."""
    return Ranges.joined([node_set.rows for node_set in nodes])


def own_starts(nodes: list[NodeSet]) -> np.ndarray:
    """Where each node type begins in this worker's arrays by key, and then their length."""
    return np.cumsum([0] + [len(node_set) for node_set in nodes])


def times_by_key(nodes: list[NodeSet]) -> RowTimes:
    """The times of this worker's nodes in new arrays, with `ALWAYS` for the types that have none."""
    starts = own_starts(nodes)
    own = np.full(starts[-1], ALWAYS)
    known = np.full(starts[-1], ALWAYS)
    for start, node_set in zip(starts, nodes, strict=False):
        if node_set.times:
            own[start : start + len(node_set)] = node_set.times.own
            known[start : start + len(node_set)] = node_set.times.known
    return RowTimes(own, known)


def training_nodes(nodes: list[NodeSet]) -> np.ndarray:
    """For each of this worker's nodes, whether it is in the training split."""
    return np.concatenate([node_set.split == Split.TRAIN for node_set in nodes])


def inductive_nodes(nodes: list[NodeSet]) -> np.ndarray:
    """For every node key, whether inductive training may see it. A type with no split stays whole. An exchange."""
    has_no_split = [np.full(len(node_set), not node_set.has_split()) for node_set in nodes]
    return node_keys(nodes).whole(training_nodes(nodes) | np.concatenate(has_no_split))
