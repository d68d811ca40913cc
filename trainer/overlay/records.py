"""The new nodes and edges of an overlay, in the order in which they were added."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphshard.partition.store.manifest import ALWAYS, Features, Manifest
from graphshard.trainer.overlay.runs import Growing, look_up


class Nodes(NamedTuple):
    """Some new nodes of one type."""

    node_type: int
    ids: list[str] | None  # the user's. None if the table has none, so that its rows are numbered
    own_times: np.ndarray
    known_times: np.ndarray
    features: np.ndarray | None  # as parts store them


class Edges(NamedTuple):
    """Some new edges of one edge set, in each direction that parts would store."""

    edge_set: int
    src: np.ndarray
    dst: np.ndarray
    types: np.ndarray
    times: np.ndarray  # after which each can be followed
    own_times: np.ndarray
    weights: np.ndarray
    features: np.ndarray | None


@dataclass
class Addition:
    """Checked rows, ready for `Overlay.add`. The nodes get the overlay's next IDs, in order."""

    scope: int
    nodes: list[Nodes] = field(default_factory=list)
    edges: list[Edges] = field(default_factory=list)
    members: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # nodes, and the small graph of each
    latest: int = ALWAYS  # the last time that any of the rows has
    lines: list[np.ndarray] = field(default_factory=list)  # for each table that was given: its rows that were taken
    remarks: list[str] = field(default_factory=list)


class _FeatureRows:
    """The features of items that come from several tables."""

    def __init__(self, tables: list[Features | None]) -> None:
        self._tables = tables
        self._values: dict[int, Growing] = {}
        self._rows = Growing()  # of each item, among those of its table

    def append(self, table: int, count: int, rows: np.ndarray | None) -> None:
        features = self._tables[table]
        if features is None or rows is None:
            self._rows.extend(count)
            return
        values = self._values.setdefault(table, Growing(features.dtype, (features.width,)))
        self._rows.append(np.arange(len(values), len(values) + count))
        values.append(rows)

    def of(self, table: int, items: np.ndarray) -> np.ndarray:
        return self._values[table].values[self._rows.values[items]]


class NodeRecords:
    """New nodes, numbered from 0."""

    def __init__(self, manifest: Manifest) -> None:
        self.types = Growing()
        self.rows = Growing()  # each one's row in its table, after the rows that the graph had
        self.own_times = Growing()
        self.known_times = Growing()
        self.ids = Growing(object)
        self.features = _FeatureRows([kind.features for kind in manifest.node_types])
        self._numbers: dict[tuple[int, int], dict[str, int]] = {}  # by scope and type, and then by the user's ID

    def __len__(self) -> int:
        return len(self.types)

    def count(self, scope: int, node_type: int) -> int:
        return len(self._numbers.get((scope, node_type), ()))

    def all_of(self, scope: int, node_type: int) -> np.ndarray:
        """The numbers of a scope's nodes of one type."""
        return np.fromiter(self._numbers.get((scope, node_type), {}).values(), np.int64)

    def find(self, scope: int, node_type: int, ids: pa.Array) -> np.ndarray:
        """The number of the node that has each of the text `ids`, or -1."""
        return look_up(self._numbers.get((scope, node_type), {}), ids.to_pylist())

    def append(self, scope: int, nodes: Nodes, rows_before: int) -> None:
        """`rows_before` is how many nodes of the type the graph has without this overlay's."""
        count = len(nodes.own_times)
        rows = np.arange(count) + (rows_before + self.count(scope, nodes.node_type))
        ids = rows.astype(str).tolist() if nodes.ids is None else nodes.ids
        numbers = self._numbers.setdefault((scope, nodes.node_type), {})
        numbers.update(zip(ids, range(len(self), len(self) + count), strict=True))
        self.types.append(np.full(count, nodes.node_type))
        self.rows.append(rows)
        self.own_times.append(nodes.own_times)
        self.known_times.append(nodes.known_times)
        self.ids.append(np.array(ids, object))
        self.features.append(nodes.node_type, count, nodes.features)


class EdgeRecords:
    """New edges, numbered from 0."""

    def __init__(self, manifest: Manifest) -> None:
        self.src = Growing()
        self.dst = Growing()
        self.types = Growing()
        self.times = Growing()
        self.own_times = Growing()
        self.weights = Growing(np.float32)
        self.features = _FeatureRows([edge_set.features for edge_set in manifest.edge_sets])

    def __len__(self) -> int:
        return len(self.src)

    def append(self, edges: Edges) -> None:
        self.src.append(edges.src)
        self.dst.append(edges.dst)
        self.types.append(edges.types)
        self.times.append(edges.times)
        self.own_times.append(edges.own_times)
        self.weights.append(edges.weights)
        self.features.append(edges.edge_set, len(edges.src), edges.features)
