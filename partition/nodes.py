"""Reads each node type's IDs, labels and split into memory, and opens its features."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition import ids, labels
from graphshard.partition.features import (
    ColumnSpill,
    Matrix,
    feature_columns,
    is_matrix_file,
    load_matrix,
    open_features,
)
from graphshard.partition.hashing import Purpose, stream
from graphshard.partition.ids import IdIndex
from graphshard.partition.labels import NodeLabels
from graphshard.partition.manifest import Split
from graphshard.partition.options import PartitionOptions
from graphshard.partition.spec import NodeSpec
from graphshard.partition.splits import draw_node_split, split_column
from graphshard.partition.tables import Table


@dataclass
class NodeSet:
    """The nodes of one type, in key order."""

    name: str
    origin: str
    index: IdIndex
    split: np.ndarray
    features: Matrix | None = None
    labels: NodeLabels | None = None

    def __len__(self) -> int:
        return len(self.split)


def read_nodes(
    name: str, spec: NodeSpec, base: Path, edge_ends: Iterable[pa.Array], options: PartitionOptions, spill_path: Path
) -> NodeSet:
    """`edge_ends` is read only if the type has no file of its own."""
    columns = feature_columns(spec.features)
    label_file = base / spec.label if spec.label and is_matrix_file(spec.label) else None
    if spec.file is None:
        if columns or spec.split or spec.id or spec.columns or (spec.label and not label_file):
            raise InputError(f"nodes.{name} names columns, but no `file` that holds them.")
        distinct = ids.sorted_distinct(edge_ends)
        origin = "the edges, in sorted order"
        nodes = NodeSet(name, origin, IdIndex(distinct), np.zeros(len(distinct), np.uint8))
        spill, table = ColumnSpill(spill_path, [], origin), None
    else:
        table = Table(base, spec.file, [spec.id or "id"], spec.columns)
        spill = ColumnSpill(spill_path, columns, table.name)
        nodes = _read_table(name, spec, table, spill)

    of_what = f"nodes in {nodes.origin}"
    nodes.features = open_features(base, spec.features, spill)
    if nodes.features:
        nodes.features.require_rows(len(nodes), of_what)
    if label_file:
        values = load_matrix(label_file)
        values = values if isinstance(values, np.ndarray) else values.toarray()
        if values.shape[:1] != (len(nodes),):
            raise InputError(f"{label_file} has shape {values.shape}, but there are {len(nodes):,} {of_what}.")
        nodes.labels = labels.from_array(values, spec.label_kind, str(label_file))

    if options.split and nodes.labels:
        if nodes.split.any():
            raise InputError(f"{nodes.origin} has a split already. Drop --split, or drop that column.")
        nodes.split = draw_node_split(nodes.labels.known, options.split, stream(Purpose.NODE_SPLIT, options.seed))
    if table and (nodes.labels or spec.label or table.has("label")):
        _require_labels(nodes, table, spec.id or "id")
    return nodes


def _read_table(name: str, spec: NodeSpec, table: Table, spill: ColumnSpill) -> NodeSet:
    id_name = spec.id or "id"
    label_name = spec.label or ("label" if table.has("label") else None)
    label_name = None if label_name and is_matrix_file(label_name) else label_name
    split_name = spec.split or ("split" if table.has("split") else None)
    id_chunks, label_chunks, split_chunks = [], [], [np.zeros(0, np.uint8)]
    untyped = False
    for chunk in table.chunks([*filter(None, [id_name, label_name, split_name]), *feature_columns(spec.features)]):
        id_chunks.append(ids.id_column(chunk, id_name))
        split_chunks.append(split_column(chunk, split_name) if split_name else np.zeros(len(chunk), np.uint8))
        if label_name:
            label_chunks.append(pa.table({"label": chunk.columns[label_name]}))
        untyped |= chunk.is_text
        spill.add(chunk)

    nodes = NodeSet(name, table.name, IdIndex(ids.concatenate(id_chunks)), np.concatenate(split_chunks))
    if repeat := nodes.index.first_repeat():
        first, second = (table.place(row, id_name) for row in repeat)
        raise InputError(
            f"{second}: ID {nodes.index.ids[repeat[0]].as_py()!r} is already at {first}. List each node once."
        )
    if label_chunks:
        column = _join_labels(label_chunks, table)
        nodes.labels = labels.from_column(column, spec.label_kind, untyped, lambda row: table.place(row, id_name))
    return nodes


def _join_labels(chunks: list[pa.Table], table: Table) -> pa.Array:
    # A file without any label may have been saved with any type.
    chunks = [
        pa.table({"label": pa.nulls(len(chunk))}) if chunk["label"].null_count == len(chunk) else chunk
        for chunk in chunks
    ]
    try:
        return pa.concat_tables(chunks, promote_options="permissive")["label"].combine_chunks()
    except pa.ArrowException:
        raise InputError(f"The files of {table.name} hold labels of different types. Save them alike.") from None


def _require_labels(nodes: NodeSet, table: Table, id_name: str) -> None:
    unlabelled = nodes.split != Split.NONE
    if nodes.labels:
        unlabelled &= ~nodes.labels.known
    if unlabelled.any():
        row = int(np.argmax(unlabelled))
        raise InputError(
            f"{table.place(row, id_name)}: node {nodes.index.ids[row].as_py()!r} is in the "
            f"{Split(nodes.split[row]).name.lower()} split, but its label is empty or NaN "
            f"({unlabelled.sum():,} such nodes). Label it, or leave its split empty."
        )
