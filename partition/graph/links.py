"""Foreign keys as edges: from each row of a node table to the node that one of its columns names."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import ArrayWriter
from graphshard.common.columns import exact_integers, is_text
from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.errors import InputError
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.config.spec import EdgeSpec, link_name
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.nodes import NodeReader, NodeSet
from graphshard.partition.store.manifest import Clock, Split, index_dtype
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Chunk
from graphshard.partition.targets.splits import draw_edge_split
from graphshard.partition.values.cells import MISSING, filled, is_among, mask
from graphshard.partition.work import Work


class LinkReader:
    """Reads one entry of `links` as `EdgeReader` reads a table."""

    least_width, time, label = 0, None, None

    def __init__(self, nodes: NodeReader, column: str, ends: tuple[int, int], is_target: bool) -> None:
        """Only with `is_target` are the edges split, and so learned by link prediction."""
        assert nodes.table is not None
        self._table, self._column, self._is_target = nodes.table, column, is_target
        self.name, self.ends = link_name(nodes.name, column), ends
        self.spec = EdgeSpec.model_validate({"file": self._table.name, "reverse": True})
        self.is_text, self.about_rows, self.has_own_split = nodes.is_text, nodes.about_rows, not is_target
        self._source_rows, self._first_key = np.zeros(0, np.int64), 0

    def place(self, row: int) -> str:
        """The file and line of an edge. It reads the files again, so use it only for errors."""
        return self._table.place(int(self._source_rows[row]) - self._first_key, self._column)

    def end_ids(self, node_type: int) -> Iterator[pa.Array]:
        """Yield every ID of this node type that the column names."""
        for chunk in self._table.chunks([self._column]) if node_type == self.ends[1] else ():
            if len(keys := self._keys(chunk, None)[1]):
                yield keys

    def spill(
        self, nodes: list[NodeSet], clock: Clock | None, options: PartitionOptions, work: Work, folder: Path
    ) -> EdgeRows:
        folder.mkdir()
        key_starts = np.cumsum([0] + [len(node_set) for node_set in nodes])
        (self._first_key, first_target), targets = key_starts[list(self.ends)], nodes[self.ends[1]]
        pairs = ArrayWriter(folder / "pairs.npy", index_dtype(key_starts[-1]), (2,))
        relation, split = ArrayWriter(folder / "relation.npy", np.uint16), ArrayWriter(folder / "split.npy", np.uint8)
        given, first_lost = 0, None
        for rows, keys in self._groups(targets, work):
            found = targets.index.rows_of(keys)
            given += len(rows)
            for index in np.flatnonzero(found < 0)[:1]:
                first_lost = first_lost or (int(rows[index]), keys[index].as_py())
            ends = np.stack([rows + self._first_key, found + first_target], axis=1)[found >= 0]
            pairs.append(ends)
            relation.append(np.zeros(len(ends), np.uint16))
            if self._is_target and options.edge_split:
                state = stream(Purpose.EDGE_SPLIT, options.seed)
                split.append(draw_edge_split(ends, np.cumsum(options.edge_split), state))
            else:
                split.append(np.full(len(ends), Split.TRAIN if self._is_target else Split.NONE, np.uint8))
        if first_lost:
            row, value = first_lost
            near = targets.index.near_miss(value)
            work.remarks.append(
                f"{given - pairs.rows:,} of {given:,} keys in column {self._column!r} point at no {targets.name}, and "
                f"give no edge. The first is {value!r}, at {self._table.place(row, self._column)}."
                + ("" if near is None else f" {targets.origin} has {near!a}: IDs must match exactly.")
            )
        if empty := len(nodes[self.ends[0]]) - given:
            work.remarks.append(f"{self._table.name}: {empty:,} row(s) have no {self._column!r}, and so no such edge.")
        stored = pairs.finish()
        self._source_rows = stored[:, 0]
        weight = np.zeros(0, np.float32)
        arrays = (stored, relation.finish(), split.finish(), weight)
        return EdgeRows(self.name, self.spec, self.ends, [self.name], *arrays, None, is_link=True)

    def _groups(self, targets: NodeSet, work: Work) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Rows of the table and their keys, as many at a time as make a lookup cheap."""
        marks = pa.array([], pa.large_string())
        if is_text(targets.index.ids):
            marks = targets.index.ids.filter(is_among(targets.index.ids, MISSING))
        rows, keys, done = [], [], 0
        for chunk in self._table.chunks([self._column]):
            is_given, given = self._keys(chunk, marks)
            if len(given):
                rows.append(done + np.flatnonzero(is_given))
                keys.append(given)
            done += len(chunk)
            work.advance(len(chunk))
            if sum(map(len, rows)) > targets.index.cheap_lookup_size:
                yield np.concatenate(rows), ids.concatenate(keys)
                rows, keys = [], []
        if rows:
            yield np.concatenate(rows), ids.concatenate(keys)

    def _keys(self, chunk: Chunk, real_ids: pa.Array | None) -> tuple[np.ndarray, pa.Array]:
        """Which rows have a key, and those keys. `real_ids` look like missing values, but are nodes, as NA may be."""
        column = chunk.columns[self._column]
        is_given = mask(filled(column).is_valid())
        if real_ids is not None and is_text(column):
            is_given = is_given | mask(pc.is_in(column, real_ids))
        chunk = chunk.select(is_given)
        keys = chunk.columns[self._column]
        if not len(keys):
            return is_given, keys
        if pa.types.is_floating(keys.type):  # as pandas saves integers with gaps
            whole = exact_integers(keys)
            if whole is None or pc.max(pc.abs(keys)).as_py() >= 2 ** (np.finfo(f"f{keys.type.byte_width}").nmant + 1):
                raise InputError(
                    f"{chunk.path}: column {self._column!r} holds floats that are not exact integers, and keys must "
                    "be integers or text. Save it as one of those."
                )
            return is_given, whole
        return is_given, ids.id_column(chunk, self._column)
