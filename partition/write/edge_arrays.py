"""Writes each part's arrays that have a row for each edge."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, windows
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.graph.edges import EdgeRows, edge_keys, row_starts
from graphshard.partition.graph.entries import GHOST, Columns
from graphshard.partition.graph.holdout.draw_keys import DrawKeys
from graphshard.partition.store.manifest import ALWAYS, EdgeSet, Split, index_dtype
from graphshard.partition.tables.matrices import CHUNK_BYTES
from graphshard.partition.work import Work
from graphshard.partition.workers.threads import in_threads
from graphshard.partition.write.feature_storage import FeatureStorage, StoredRows
from graphshard.partition.write.layout import Layout, first_rows, slices
from graphshard.partition.write.part_files import NamedArrays, PartFiles, Runs
from graphshard.partition.write.timeline import Timeline, order_by_time

_WINDOW_ENTRIES = 1 << 19
_WINDOW_NODES = 1 << 19
_THREAD_BYTES = 32 << 20
_AHEAD = 4  # how many nodes ahead memory is prefetched


class _Window(NamedTuple):
    """The edges into some consecutive nodes, with the nodes in stored order."""

    node_counts: np.ndarray  # by part
    node_places: np.ndarray  # the row of the first of them in each part
    sizes: np.ndarray  # each node's edges
    sources: np.ndarray  # each edge's, as a node key
    arrays: NamedArrays


class EdgeWriter:
    """Every method is an exchange."""

    def __init__(self, tables: list[EdgeRows], layout: Layout, files: PartFiles, work: Work) -> None:
        self._tables = tables
        self._layout = layout
        self._files = files
        self._work = work
        self._row_starts = row_starts(tables)
        self._orders = {index: table.order for index, table in enumerate(tables) if table.order is not None}

    def write_edges(
        self, adjacency: Adjacency, type_count: int, timeline: Timeline | None, draw_keys: DrawKeys | None
    ) -> None:
        """Write `indptr`, and each edge's source, type, key, flags and times, to the part of its destination."""
        layout = self._layout
        group = layout.group
        by_worker = np.array(group.all_gather(layout.sum_by_part(adjacency.nodes.first, adjacency.stored)))
        self._create_files(by_worker.sum(axis=0), type_count, timeline, draw_keys is not None)
        first_places = by_worker[: group.rank].sum(axis=0)
        self._files.send_in_step(self._edge_runs(adjacency, first_places, timeline, draw_keys))

    def _edge_runs(
        self, adjacency: Adjacency, places: np.ndarray, timeline: Timeline | None, draw_keys: DrawKeys | None
    ) -> Iterator[Runs]:
        """The rows for `write_edges`, in step with the other workers. `places` has this one's first in each part."""
        gather = partial(_gather_window, adjacency, self._layout)
        factor = self._layout.piece_factor
        threads = self._work.threads_for(factor * _THREAD_BYTES)
        gathered = in_threads(gather, _node_windows(adjacency.indptr, factor * _WINDOW_ENTRIES), threads)
        for window in self._layout.group.in_step(gathered, gather((0, 0))):
            arrays = self._with_times(window, timeline)
            if draw_keys and self._tables:
                arrays["edge_draw_key"] = edge_keys(self._tables).take(draw_keys.of_edge, arrays["edge_key"])

            ends = np.concatenate([[0], np.cumsum(window.sizes)])
            earlier = ends[first_rows(window.node_counts)]  # for each part: the window's edges in the parts before it
            counts = np.diff(earlier, append=ends[-1])
            indptr = ends[1:] + np.repeat(places - earlier, window.node_counts)
            yield Runs({"indptr": indptr}, window.node_counts, window.node_places + 1)
            yield Runs(arrays, counts, places)
            places = places + counts
            self._work.advance(len(window.sizes))

    def write_values(self, storage: FeatureStorage) -> list[EdgeSet]:
        """Give each part the features, labels and weights of its written edges. Returns the manifest's edge sets."""
        values: dict[int, NamedArrays] = defaultdict(dict)  # by edge set and file name
        edge_sets = []
        for index, table in enumerate(self._tables):
            features = None
            if table.features:
                path = self._work.scratch / f"edge-features-{index}.npy"
                with storage.of(table) as stored:
                    features = stored.features
                    values[index][f"edge_features-{index}"] = _copy_to_scratch(stored, path)
                self._layout.group.barrier()  # so that an earlier table's bad value is reported first
            described_labels = None
            if table.labels:
                is_training = table.split == Split.TRAIN
                labels = table.labels.for_storage(is_training)
                _, values[index][f"edge_labels-{index}"] = next(labels.chunks())
                described_labels = labels.describe(is_training)
            edge_sets.append(
                EdgeSet(
                    name=table.name,
                    rows=table.rows.total,
                    undirected=table.spec.undirected,
                    weighted=table.weight is not None,
                    features=features,
                    labels=described_labels,
                    timed=table.times is not None,
                    time_column=table.time_column,
                    ordered=table.order is not None,
                )
            )
        if values:
            self._write_rows(values)
        weights = {index: table.weight for index, table in enumerate(self._tables) if table.weight is not None}
        if weights:
            self._write_weights(weights)
        return edge_sets

    def _create_files(self, edges: np.ndarray, type_count: int, timeline: Timeline | None, has_draw_keys: bool) -> None:
        """`edges` has the number in each part."""
        layout = self._layout
        key_dtype = index_dtype(self._row_starts[-1])
        dtypes = {
            "src": layout.id_dtype,
            "edge_type": np.dtype(np.uint8 if type_count <= 256 else np.uint16),
            "edge_key": key_dtype,
            "edge_flags": np.dtype(np.uint8),
        }
        if timeline:
            dtypes |= dict.fromkeys(timeline.edge_arrays, np.dtype(np.int64))
        elif self._orders:
            dtypes["edge_time"] = np.dtype(np.int64)
        if has_draw_keys:
            dtypes["edge_draw_key"] = key_dtype
        for name, dtype in dtypes.items():
            self._files.create(name, edges, dtype)
        for part in layout.folders:
            rows = int(layout.starts[part + 1] - layout.starts[part]) + 1
            self._files.create_in(part, "indptr", (rows,), index_dtype(edges[part]))

    def _with_times(self, window: _Window, timeline: Timeline | None) -> NamedArrays:
        """The window's arrays. If there are times, they are added, and each node's edges are put in their order."""
        keys = window.arrays["edge_key"]
        if timeline:
            arrays = window.arrays | timeline.of_edges(keys, window.sources)
        elif self._orders:
            arrays = window.arrays | {"edge_time": self._by_key(self._orders, keys, np.int64(ALWAYS))}
        else:
            return dict(window.arrays)
        order = order_by_time(window.sizes, arrays["edge_type"], arrays["edge_time"])
        return {name: array[order] for name, array in arrays.items()}

    def _write_rows(self, values: dict[int, NamedArrays]) -> None:
        """Write each part's rows of each edge set's `values`, and `edge_row`, which leads from an edge to them."""
        arrays = {name: array for named in values.values() for name, array in named.items()}
        writers: dict[int, dict[str, ArrayWriter]] = {}
        for own, folder in self._layout.folders.items():
            writers[own] = {n: ArrayWriter(folder / f"{n}.npy", a.dtype, a.shape[1:]) for n, a in arrays.items()}
            edge_count = len(map_array(folder / "edge_key.npy"))
            writers[own]["edge_row"] = ArrayWriter(folder / "edge_row.npy", index_dtype(edge_count))

        widest = max(4 * math.prod(array.shape[1:]) for array in arrays.values())
        for part, keys in self._written_keys(CHUNK_BYTES // max(widest, 16) + 1):
            edge_set, input_row = self._input_rows(keys)
            stored_row = np.full(len(keys), -1)
            for index, named in values.items():
                edges = np.flatnonzero(edge_set == index)
                for name, array in named.items():
                    rows = self._tables[index].rows.take(array, input_row[edges])
                    if part is not None:
                        stored_row[edges] = writers[part][name].rows + np.arange(len(edges))
                        writers[part][name].append(rows)
            if part is not None:
                writers[part]["edge_row"].append(stored_row)
        for part_writers in writers.values():
            for writer in part_writers.values():
                writer.finish()

    def _write_weights(self, weights: dict[int, np.ndarray]) -> None:
        """Write the weight of each edge: 1 in the edge sets that have no `weights`."""
        folders = self._layout.folders
        writers = {part: ArrayWriter(folder / "edge_weight.npy", np.float32) for part, folder in folders.items()}
        for part, keys in self._written_keys(_WINDOW_ENTRIES):
            weight = self._by_key(weights, keys, np.float32(1))
            if part is not None:
                writers[part].append(weight)
        for writer in writers.values():
            writer.finish()

    def _written_keys(self, step: int) -> Iterator[tuple[int | None, np.ndarray]]:
        """Pieces of the edge keys of each own part, with the part. Then no part and no keys, until all are done."""
        pieces = (
            (part, keys)
            for part, folder in self._layout.folders.items()
            for keys in slices(map_array(folder / "edge_key.npy"), step)
        )
        return self._layout.group.in_step(pieces, (None, np.zeros(0, np.int64)))

    def _by_key(self, columns: dict[int, np.ndarray], keys: np.ndarray, default: np.generic) -> np.ndarray:
        """The values of any edge `keys`. `columns` has this worker's rows of some edge sets; the rest get `default`."""
        edge_set, input_row = self._input_rows(keys)
        values = np.full(len(keys), default)
        for index, column in columns.items():
            is_in_set = edge_set == index
            values[is_in_set] = self._tables[index].rows.take(column, input_row[is_in_set])
        return values

    def _input_rows(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The edge set of each edge key, and its row there."""
        edge_set = np.searchsorted(self._row_starts, keys, side="right") - 1
        return edge_set, keys - self._row_starts[edge_set]


def _copy_to_scratch(stored: StoredRows, path: Path) -> np.ndarray:
    """The rows, in a file that can be read in any order."""
    writer = ArrayWriter(path, stored.features.dtype, (stored.features.width,))
    for _, rows in stored.chunks:
        writer.append(rows)
    return writer.finish()


def _node_windows(indptr: np.ndarray, entries: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows with at most `entries` entries, unless one node has more, and a bounded number of nodes."""
    for first, stop in windows(indptr, entries):
        for start in range(first, stop, _WINDOW_NODES):
            yield start, min(start + _WINDOW_NODES, stop)


def _gather_window(adjacency: Adjacency, layout: Layout, rows: tuple[int, int]) -> _Window:
    """The stored edges of a range of this worker's nodes."""
    start, stop = rows
    first = adjacency.nodes.first + start
    order, counts = layout.by_part(first, first + stop - start)
    sizes = adjacency.stored[start + order]
    entries = Columns(adjacency.neighbour, adjacency.edge_type, adjacency.key, adjacency.flags)
    edge_count = sizes.sum(dtype=np.int64)
    edges = Columns(*(np.empty(edge_count + 1, column.dtype) for column in entries))
    _copy_stored(adjacency.indptr, entries, start + order, edges)
    sources, edge_type, key, flags = (column[:edge_count] for column in edges)
    arrays = {"src": layout.id_of_key.take(sources), "edge_type": edge_type, "edge_key": key, "edge_flags": flags}
    return _Window(counts, layout.rows_in_parts(first + order, counts), sizes, sources, arrays)


@kernel
def _copy_stored(indptr: np.ndarray, entries: Columns, rows: np.ndarray, out: Columns) -> None:
    """Copy the entries of `rows` that are not ghosts to `out`, which has room for one more."""
    size = 0
    for at in range(len(rows)):
        if at + _AHEAD < len(rows):
            prefetch_row(entries.neighbour, indptr, rows[at + _AHEAD])
            prefetch_row(entries.key, indptr, rows[at + _AHEAD])
        for entry in range(indptr[rows[at]], indptr[rows[at] + 1]):
            out.neighbour[size] = entries.neighbour[entry]
            out.edge_type[size] = entries.edge_type[entry]
            out.key[size] = entries.key[entry]
            out.flags[size] = entries.flags[entry]
            size += not entries.flags[entry] & GHOST
