"""Names the tables whose rows can be fetched by ID."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.partition.store.manifest import Labels, Manifest, View

BY_NODE_TYPE = ("features", "labels")
BY_EDGE = ("edge_features", "edge_labels", "edge_time", "edge_own_time")
STORED = (*BY_NODE_TYPE, *BY_EDGE, "degree", "split", "node_time", "node_key", "id_of_key")


class BadRequest(ValueError):
    """An invalid request, which must not be retried."""


@dataclass(frozen=True)
class TableName:
    name: str
    index: int | None = None  # a node type; for degrees a view, and for edge features and labels an edge set
    job: str = ""  # set for a table that this job's trainers wrote to scratch

    @property
    def stem(self) -> str:
        return self.name if self.index is None else f"{self.name}-{self.index}"

    @property
    def is_by_edge(self) -> bool:
        return self.name in BY_EDGE and not self.job

    @property
    def node_type(self) -> int | None:
        """The one node type that has rows here, or None if all have."""
        return self.index if self.job or self.name in BY_NODE_TYPE else None

    def scratch_path(self, scratch: Path, part: int) -> Path:
        if not all(re.fullmatch(r"\w[\w-]{0,99}", word, re.ASCII) for word in (self.job, self.name)):
            raise BadRequest("a job or table name has characters that are not allowed")
        return scratch / self.job / f"{self.stem}.part-{part}.npy"


@dataclass(frozen=True)
class Table:
    name: TableName
    dtype: np.dtype
    row_shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)


def features_table(manifest: Manifest, node_type: int) -> Table:
    features = manifest.node_types[node_type].features
    assert features
    return Table(TableName("features", node_type), np.dtype(features.dtype), (features.width,))


def edge_features_table(manifest: Manifest, edge_set: int) -> Table:
    features = manifest.edge_sets[edge_set].features
    assert features
    return Table(TableName("edge_features", edge_set), np.dtype(features.dtype), (features.width,))


def labels_table(manifest: Manifest, node_type: int) -> Table:
    return table_of_labels(TableName("labels", node_type), manifest.node_types[node_type].labels)


def edge_labels_table(manifest: Manifest, edge_set: int) -> Table:
    return table_of_labels(TableName("edge_labels", edge_set), manifest.edge_sets[edge_set].labels)


def node_time_table() -> Table:
    return Table(TableName("node_time"), np.dtype(np.int64), ())


def edge_time_table(manifest: Manifest) -> Table:
    """Each edge's own time. It is stored apart only if some edge is older than its source."""
    name = "edge_own_time" if "edge_own_time.npy" in manifest.parts[0].files else "edge_time"
    return Table(TableName(name), np.dtype(np.int64), ())


def table_of_labels(name: TableName, labels: Labels | None) -> Table:
    assert labels
    dtype = {"class": np.int32, "multilabel": np.uint8, "regression": np.float32}[labels.kind]
    shape = () if labels.kind == "class" else (len(labels.names),)
    return Table(name, np.dtype(dtype), shape)


def degree_table(view: View) -> Table:
    """Rows of (in-degree, out-degree), without self loops."""
    return Table(TableName("degree", int(view)), np.dtype(np.int32), (2,))


def split_table() -> Table:
    return Table(TableName("split"), np.dtype(np.uint8), ())


def key_table(manifest: Manifest) -> Table:
    return Table(TableName("node_key"), manifest.id_dtype, ())


def id_table(manifest: Manifest) -> Table:
    """The inverse of `key_table`: it is indexed by key."""
    return Table(TableName("id_of_key"), manifest.id_dtype, ())


def labor_table(job: str) -> TableName:
    """A code for each edge, which LABOR sampling reads on the edge's own host."""
    return TableName("labor", job=job)
