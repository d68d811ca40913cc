"""Writes each part's files that have a row for each node."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.arrays import map_array, save_array
from graphshard.errors import InputError
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.graph.nodes import NodeSet, key_starts, node_keys
from graphshard.partition.store.manifest import Features, Labels, Split, View
from graphshard.partition.targets.label_rows import Chunks
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges
from graphshard.partition.workers.threads import in_threads
from graphshard.partition.write.feature_storage import FeatureStorage
from graphshard.partition.write.layout import Layout, slices
from graphshard.partition.write.part_files import NamedArrays, PartFiles, Runs

_ROWS_AT_ONCE = 1 << 18
_BYTES_AT_ONCE = 4 << 20
_IDS_AT_ONCE = 1 << 20  # a row group of a Parquet file
_THREAD_BYTES = 48 << 20
_MOST_THREADS = 2  # one thread reads for them, and keeps no more busy

_Piece = tuple[int, NamedArrays]  # the key of a node, and rows for the nodes from there on


class NodeWriter:
    """Every method is an exchange, unless it says otherwise."""

    def __init__(self, nodes: list[NodeSet], layout: Layout, files: PartFiles, work: Work) -> None:
        self._nodes = nodes
        self._layout = layout
        self._files = files
        self._work = work
        self._key_starts = key_starts(nodes)
        self._part_sizes = np.diff(layout.starts)
        self._earlier_rows = np.cumsum(layout.type_counts, axis=1) - layout.type_counts  # by part and type

    def write_keys_and_degrees(self, adjacency: Adjacency) -> None:
        """Write `node_key`, its inverse, and each view's degrees."""
        layout = self._layout
        self._files.create("node_key", self._part_sizes, layout.id_dtype)
        for view in View:
            self._files.create(f"degree-{view.value}", self._part_sizes, np.int32, (2,))

        def pieces() -> Iterator[_Piece]:
            first = adjacency.nodes.first
            for degrees in slices(adjacency.degrees, _ROWS_AT_ONCE):
                arrays = {f"degree-{view.value}": degrees[:, view] for view in View}
                yield first, {**arrays, "node_key": np.arange(first, first + len(degrees), dtype=layout.id_dtype)}
                first += len(degrees)

        self._send(pieces())
        for part, folder in layout.folders.items():
            save_array(folder / "id_of_key.npy", layout.id_of_key[layout.starts[part] : layout.starts[part + 1]])

    def write_columns(self, columns: NamedArrays) -> None:
        """Write arrays that have a value for each of this worker's nodes, type after type."""
        for name, column in columns.items():
            self._files.create(name, self._part_sizes, column.dtype)

        def pieces() -> Iterator[_Piece]:
            position = 0
            for index, nodes in enumerate(self._nodes):
                for start in range(0, len(nodes), _ROWS_AT_ONCE):
                    rows = slice(position + start, position + min(start + _ROWS_AT_ONCE, len(nodes)))
                    yield self._first_own_key(index) + start, {name: column[rows] for name, column in columns.items()}
                position += len(nodes)

        self._send(pieces())

    def write_labels(self, index: int) -> Labels | None:
        """Write one type's labels. Returns the manifest's entry for them."""
        nodes = self._nodes[index]
        if not nodes.labels:
            return None
        is_training = nodes.split == Split.TRAIN
        labels = nodes.labels.for_storage(is_training)
        self._write_rows(index, f"labels-{index}", labels.chunks(), *labels.layout)
        return labels.describe(is_training)

    def write_features(self, index: int, storage: FeatureStorage) -> Features | None:
        """Write one type's features. Returns the manifest's entry for them."""
        nodes = self._nodes[index]
        if not nodes.features:
            return None
        with storage.of(nodes) as stored:
            features = stored.features
            self._write_rows(index, f"features-{index}", stored.chunks, features.dtype, (features.width,))
        return features

    def write_ids(self, index: int) -> None:
        """Write the user's IDs of one type. Each worker asks for those of its parts, a row group at a time."""
        nodes = self._nodes[index]
        schema = pa.schema({"id": nodes.ids.own.type})
        group = self._layout.group
        no_rows = np.zeros(0, self._layout.id_dtype)
        for part in group.in_step(self._layout.folders, None):
            if part is None:
                for _ in group.in_step([], no_rows):
                    _ids_of(nodes, no_rows)  # to answer the others
                continue
            folder = self._layout.folders[part]
            start = self._earlier_rows[part, index]
            keys = map_array(folder / "node_key.npy")[start : start + self._layout.type_counts[part, index]]
            with pq.ParquetWriter(folder / f"ids-{index}.parquet", schema) as writer:
                for own_keys in group.in_step(slices(keys, _IDS_AT_ONCE), no_rows):
                    ids = _ids_of(nodes, own_keys - self._key_starts[index])
                    if len(ids):
                        writer.write_table(pa.table([ids], schema=schema))
                if not len(keys):
                    writer.write_table(schema.empty_table())

    def write_draw_order(self, draw_keys: np.ndarray) -> None:
        """Write `id_of_draw_key`. `draw_keys` has that of each of this worker's nodes, type after type."""
        layout = self._layout
        written = Ranges.at(layout.group, layout.starts[layout.first_parts])
        ids = np.zeros(written.own_count, layout.id_dtype)
        keys = node_keys(self._nodes)
        for rows in keys.slices():
            written.reduce_at(np.add, ids, draw_keys[rows], layout.id_of_key[keys.numbers(rows)])
        for part, folder in layout.folders.items():
            start, stop = layout.starts[part : part + 2] - written.first
            save_array(folder / "id_of_draw_key.npy", ids[start:stop])

    def write_members(self, graph_of: np.ndarray) -> None:
        """Write a second CSC, from each small graph to its nodes. `graph_of` has every node's. No exchange."""
        layout = self._layout
        first_graph_key = len(graph_of)
        for part, folder in layout.folders.items():
            keys = map_array(folder / "node_key.npy")
            graph_keys = first_graph_key + graph_of[keys[keys < first_graph_key]]
            graph_rows = layout.id_of_key[graph_keys] - layout.starts[part]
            indptr = np.concatenate([[0], np.cumsum(np.bincount(graph_rows, minlength=len(keys)))])
            members = np.argsort(graph_rows, kind="stable") + layout.starts[part]
            save_array(folder / "member_indptr.npy", indptr.astype(layout.id_dtype))
            save_array(folder / "members.npy", members.astype(layout.id_dtype))

    def _first_own_key(self, index: int) -> int:
        return int(self._key_starts[index]) + self._nodes[index].rows.first

    def _write_rows(self, index: int, name: str, chunks: Chunks, dtype: npt.DTypeLike, shape: tuple[int, ...]) -> None:
        """Write an array with a row for each node of one type, from `chunks` of this worker's."""
        self._files.create(name, self._layout.type_counts[:, index], dtype, shape)
        row_bytes = np.dtype(dtype).itemsize * math.prod(shape)
        step = min(_ROWS_AT_ONCE, self._layout.piece_factor * _BYTES_AT_ONCE // row_bytes + 1)
        errors: list[InputError] = []

        def pieces() -> Iterator[_Piece]:
            try:
                for start, values in chunks:
                    key = self._first_own_key(index) + start
                    for rows in slices(values, step):
                        yield key, {name: rows}
                        key += len(rows)
                        self._work.advance(len(rows))
            except InputError as error:
                errors.append(error)  # a worker with earlier rows may yet find the first bad one

        self._send(pieces(), self._earlier_rows[:, index])
        if errors:
            raise errors[0]

    def _send(self, pieces: Iterator[_Piece], skipped_rows: np.ndarray | int = 0) -> None:
        """Send each node's rows to its part. The files have no rows for the first `skipped_rows` nodes of each."""
        threads = min(self._work.threads_for(_THREAD_BYTES), _MOST_THREADS)
        self._files.send(in_threads(partial(self._by_part, skipped_rows), pieces, threads))

    def _by_part(self, skipped_rows: np.ndarray | int, piece: _Piece) -> Runs:
        first, arrays = piece
        order, counts = self._layout.by_part(first, first + len(next(iter(arrays.values()))))
        places = self._layout.rows_in_parts(first + order, counts) - skipped_rows
        return Runs({name: array.take(order, axis=0) for name, array in arrays.items()}, counts, places)


def _ids_of(nodes: NodeSet, rows: np.ndarray) -> pa.Array:
    """The user's IDs of any `rows` of one type, which are in rising order. An exchange."""
    ranges = nodes.rows
    asked = ranges.group.all_to_all(np.split(rows, np.searchsorted(rows, ranges.starts[1:-1])))
    return pa.concat_arrays(ranges.group.all_to_all([nodes.ids.own.take(wanted - ranges.first) for wanted in asked]))
