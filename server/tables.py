"""Names the tables whose rows can be fetched by ID."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.partition.store.manifest import Labels, Manifest, View, index_dtype

BY_NODE_TYPE = ("features", "labels")
BY_EDGE = ("edge_features", "edge_labels", "edge_time", "edge_own_time", "edge_key", "edge_draw_key", "edge_weight")
BY_NODE = ("degree", "split", "node_time", "node_own_time", "node_key", "id_of_key", "node_draw_key", "id_of_draw_key")
STORED = (*BY_NODE_TYPE, *BY_NODE, *BY_EDGE)


class BadRequest(ValueError):
    """An invalid request, which must not be retried."""


@dataclass(frozen=True)
class TableName:
    """Identifies a table in every part."""

    name: str
    index: int | None = None  # a node type; for degrees a view, and for edge features and labels an edge set
    job: str = ""  # set for a table that this job's trainers wrote to scratch

    @property
    def stem(self) -> str:
        """The name of its file, without the ending."""
        return self.name if self.index is None else f"{self.name}-{self.index}"

    @property
    def is_by_edge(self) -> bool:
        """Whether its IDs are those of edges, and not of nodes."""
        return self.name in BY_EDGE and not self.job

    @property
    def node_type(self) -> int | None:
        """The one node type that has rows here, or None if all have."""
        return self.index if self.job or self.name in BY_NODE_TYPE else None

    def scratch_path(self, scratch: Path, part: int) -> Path:
        """The file with one part's rows of a job's table."""
        _require_plain_names(self.job, self.name)
        return scratch / self.job / f"{self.stem}.part-{part}.npy"


@dataclass(frozen=True)
class Table:
    """A table, and what its rows look like."""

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
    """The time from which other nodes can see each node."""
    return Table(TableName("node_time"), np.dtype(np.int64), ())


def node_own_time_table(manifest: Manifest) -> Table:
    """Each node's time as a seed."""
    return Table(TableName(manifest.array_name("node_own_time")), np.dtype(np.int64), ())


def edge_time_table(manifest: Manifest) -> Table:
    """Each edge's time as a seed."""
    return Table(TableName(manifest.array_name("edge_own_time")), np.dtype(np.int64), ())


def edge_weight_table() -> Table:
    return Table(TableName("edge_weight"), np.dtype(np.float32), ())


def table_of_labels(name: TableName, labels: Labels | None) -> Table:
    assert labels
    dtype = {"class": "int32", "multilabel": "uint8", "regression": labels.dtype}[labels.kind]
    shape = () if labels.kind == "class" else (len(labels.names),)
    return Table(name, np.dtype(dtype), shape)


def degree_table(view: View) -> Table:
    """Rows of (in-degree, out-degree), without self loops."""
    return Table(TableName("degree", int(view)), np.dtype(np.int32), (2,))


def split_table() -> Table:
    return Table(TableName("split"), np.dtype(np.uint8), ())


def key_table(manifest: Manifest) -> Table:
    """Each node's key, which does not depend on the cut."""
    return Table(TableName("node_key"), manifest.id_dtype, ())


def id_table(manifest: Manifest) -> Table:
    """The inverse of `key_table`: it is indexed by key."""
    return Table(TableName("id_of_key"), manifest.id_dtype, ())


def node_draw_key_table(manifest: Manifest) -> Table:
    """The number that each node's random draws hash. No row of the test period changes an earlier node's."""
    return Table(TableName(manifest.array_name("node_draw_key")), manifest.id_dtype, ())


def id_of_draw_key_table(manifest: Manifest) -> Table:
    """The inverse of `node_draw_key_table`: it is indexed by draw key."""
    return Table(TableName(manifest.array_name("id_of_draw_key")), manifest.id_dtype, ())


def edge_draw_key_table(manifest: Manifest) -> Table:
    """As `node_draw_key_table`, by edge ID."""
    rows = sum(edge_set.rows for edge_set in manifest.edge_sets)
    return Table(TableName(manifest.array_name("edge_draw_key")), index_dtype(rows), ())


def timeline_folder(scratch: Path, job: str, name: str, node_type: int, part: int) -> Path:
    """The folder with one part's files of a timeline."""
    _require_plain_names(job, name)
    return scratch / job / f"{name}-{node_type}-part-{part}"


def _require_plain_names(*names: str) -> None:
    if not all(re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII) for name in names):
        raise BadRequest("a job or table name has characters that are not allowed")


def labor_table(job: str) -> TableName:
    """A code for each edge, which LABOR sampling reads on the edge's own host."""
    return TableName("labor", job=job)
