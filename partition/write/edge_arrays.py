"""Writes each part's arrays that have a row for each edge."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, windows
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.adjacency import GHOST, Adjacency
from graphshard.partition.graph.edges import EdgeRows, row_starts
from graphshard.partition.graph.holdout.draw_keys import DrawKeys
from graphshard.partition.store.manifest import ALWAYS, EdgeSet, Split, index_dtype
from graphshard.partition.tables.matrices import CHUNK_BYTES, Matrix
from graphshard.partition.work import Work
from graphshard.partition.write.layout import Layout, describe_features, slices
from graphshard.partition.write.timeline import Timeline, order_by_time

_WINDOW_ENTRIES = 2 << 20

NamedArrays = dict[str, np.ndarray]


def write_edges(
    layout: Layout,
    adjacency: Adjacency,
    tables: list[EdgeRows],
    type_count: int,
    timeline: Timeline | None,
    draw_keys: DrawKeys | None,
    work: Work,
) -> None:
    """Write each edge's source, type, key, flags and times to the part of its destination."""
    writers = {
        "src": layout.writers("src", layout.id_dtype),
        "edge_type": layout.writers("edge_type", np.uint8 if type_count <= 256 else np.uint16),
        "edge_key": layout.writers("edge_key", adjacency.key.dtype),
        "edge_flags": layout.writers("edge_flags", np.uint8),
    }
    if timeline:
        writers |= {name: layout.writers(name, np.int64) for name in timeline.edge_arrays}
    elif _have_order(tables):
        writers["edge_time"] = layout.writers("edge_time", np.int64)
    if draw_keys:
        writers["edge_draw_key"] = layout.writers("edge_draw_key", adjacency.key.dtype)

    for start, stop in windows(adjacency.indptr, _WINDOW_ENTRIES):
        work.advance(stop - start)
        for part, nodes in enumerate(layout.by_part(start, stop)):
            columns = _edges_into(nodes + start, layout, adjacency, tables, timeline)
            if draw_keys:
                columns["edge_draw_key"] = draw_keys.of_edge[columns["edge_key"]]
            for name, column in columns.items():
                writers[name][part].append(column)
    for part_writers in writers.values():
        for writer in part_writers:
            writer.finish()


def _edges_into(
    nodes: np.ndarray, layout: Layout, adjacency: Adjacency, tables: list[EdgeRows], timeline: Timeline | None
) -> NamedArrays:
    """The edges that end at the nodes with these keys, in stored order."""
    sizes = adjacency.stored[nodes]
    entries = _stored_entries(adjacency.indptr, adjacency.flags, nodes, sizes.sum())
    sources = adjacency.neighbour[entries]
    columns = {
        "src": layout.id_of_key[sources],
        "edge_type": adjacency.edge_type[entries],
        "edge_key": adjacency.key[entries],
        "edge_flags": adjacency.flags[entries],
    }
    if timeline:
        columns |= timeline.of_edges(columns["edge_key"], sources)
    elif _have_order(tables):
        columns["edge_time"] = _order_of(columns["edge_key"], tables)
    else:
        return columns
    order = order_by_time(sizes, columns["edge_type"], columns["edge_time"])
    return {name: column[order] for name, column in columns.items()}


def _have_order(tables: list[EdgeRows]) -> bool:
    return any(table.order is not None for table in tables)


def _order_of(keys: np.ndarray, tables: list[EdgeRows]) -> np.ndarray:
    """The `order` of the rows with these edge keys, or `ALWAYS` where a table has none."""
    edge_set, input_row = _input_rows(keys, row_starts(tables))
    times = np.full(len(keys), ALWAYS)
    for index, table in enumerate(tables):
        if table.order is not None:
            times[edge_set == index] = table.order[input_row[edge_set == index]]
    return times


def write_edge_values(layout: Layout, tables: list[EdgeRows], feature_dtype: str, work: Work) -> list[EdgeSet]:
    """Give each part the features, labels and weights of its written edges. Returns the manifest's edge sets."""
    values: dict[int, NamedArrays] = defaultdict(dict)  # by edge set and file name
    edge_sets = []
    for index, table in enumerate(tables):
        if table.features:
            path = work.scratch / f"edge-features-{index}.npy"
            values[index][f"edge_features-{index}"] = _copy_to_scratch(table.features, feature_dtype, path)
        described_labels = None
        if table.labels:
            is_training = table.split == Split.TRAIN
            labels = table.labels.for_storage(is_training)
            _, values[index][f"edge_labels-{index}"] = next(labels.chunks())
            described_labels = labels.describe(is_training)
        edge_sets.append(
            EdgeSet(
                name=table.name,
                rows=len(table),
                undirected=table.spec.undirected,
                weighted=table.weight is not None,
                features=describe_features(table.features, feature_dtype),
                labels=described_labels,
                timed=table.times is not None,
                time_column=table.time_column,
                ordered=table.order is not None,
            )
        )
    starts = row_starts(tables)
    weights = {index: table.weight for index, table in enumerate(tables) if table.weight is not None}
    for folder in layout.folders:
        if values:
            _write_rows(folder, values, starts)
        if weights:
            _write_weights(folder, weights, starts)
    return edge_sets


def _copy_to_scratch(matrix: Matrix, dtype: str, path: Path) -> np.ndarray:
    """The checked rows of `matrix`, in a file that can be read in any order."""
    writer = ArrayWriter(path, dtype, (matrix.width,))
    for _, rows in matrix.chunks(dtype):
        writer.append(rows)
    return writer.finish()


def _write_rows(folder: Path, values: dict[int, NamedArrays], starts: np.ndarray) -> None:
    """Write one part's rows of each edge set's `values`, and `edge_row`, which leads from an edge to them."""
    keys = map_array(folder / "edge_key.npy")
    arrays = {name: array for named in values.values() for name, array in named.items()}
    writers = {name: ArrayWriter(folder / f"{name}.npy", a.dtype, a.shape[1:]) for name, a in arrays.items()}
    row_writer = ArrayWriter(folder / "edge_row.npy", index_dtype(len(keys)))
    widest = max(4 * math.prod(array.shape[1:]) for array in arrays.values())
    for chunk in slices(keys, CHUNK_BYTES // max(widest, 16) + 1):
        edge_set, input_row = _input_rows(chunk, starts)
        stored_row = np.full(len(chunk), -1)
        for index, named in values.items():
            edges = np.flatnonzero(edge_set == index)
            for name, array in named.items():
                stored_row[edges] = writers[name].rows + np.arange(len(edges))
                writers[name].append(array[input_row[edges]])
        row_writer.append(stored_row)
    for writer in (*writers.values(), row_writer):
        writer.finish()


def _write_weights(folder: Path, weights: dict[int, np.ndarray], starts: np.ndarray) -> None:
    """Write the weight of each edge of one part: 1 in the edge sets that have no `weights`."""
    writer = ArrayWriter(folder / "edge_weight.npy", np.float32)
    for chunk in slices(map_array(folder / "edge_key.npy"), _WINDOW_ENTRIES):
        edge_set, input_row = _input_rows(chunk, starts)
        weight = np.ones(len(chunk), np.float32)
        for index, values in weights.items():
            weight[edge_set == index] = values[input_row[edge_set == index]]
        writer.append(weight)
    writer.finish()


def _input_rows(keys: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edge set of each edge key, and its row there."""
    edge_set = np.searchsorted(starts, keys, side="right") - 1
    return edge_set, keys - starts[edge_set]


@kernel
def _stored_entries(indptr: np.ndarray, flags: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` entries of `nodes` that are not ghosts."""
    entries = np.empty(count, np.int64)
    size = 0
    for node in nodes:
        for entry in range(indptr[node], indptr[node + 1]):
            if not flags[entry] & GHOST:
                entries[size] = entry
                size += 1
    return entries
