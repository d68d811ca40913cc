"""Sends every edge to the worker that holds its destination, which sorts it into scratch files.

Each input row gives an entry at both of its ends. Where the graph does not store the mirror image,
that entry is a ghost: the cut needs it for symmetry, and it tells a node of held-out reverses.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphshard.common.arrays import ArrayWriter
from graphshard.partition.graph import buckets
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.edge_types import EdgeTypes
from graphshard.partition.graph.edges import EdgeRows, contents_by_key, own_row_starts, row_starts
from graphshard.partition.graph.entries import (
    BACKWARD,
    GHOST,
    HIDDEN,
    KEY,
    KIND,
    MERGED,
    NEIGHBOUR,
    NODE,
    TYPE_SHIFT,
    UNMERGED,
    WITHHELD,
    Columns,
    TypeRules,
    count_edges,
    settle,
)
from graphshard.partition.store.manifest import SPLIT_SHIFT, Split, View, index_dtype, relations
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges
from graphshard.partition.workers.threads import in_threads


@dataclass(frozen=True)
class Adjacency:
    """The entries of this worker's `nodes`, in scratch files. A node's are ordered by type, then by input row.

    The counts are those of all workers.
    """

    nodes: Ranges  # of node keys, with about as many entries on each worker
    indptr: np.ndarray
    neighbour: np.ndarray
    edge_type: np.ndarray
    key: np.ndarray  # the input row, counted over all tables
    flags: np.ndarray
    stored: np.ndarray  # for each node: its entries that are not ghosts
    degrees: np.ndarray  # for each node and view: its in- and out-degree, without self loops
    view_edges: list[int]
    split_edges: list[list[int]]  # for each edge type and split: the edges that are its targets
    merged: int  # undirected rows that repeated an earlier one
    unmerged: int  # undirected rows that repeated a pair, but with another label, weight or features
    withheld: int  # rows that left training, as reverses or repeats of held-out edges

    def rows_in_training_view(self, edge_keys: Ranges) -> np.ndarray:
        """For each of this worker's `edge_keys`, whether training can see that row. An exchange."""
        group = edge_keys.group
        is_seen = np.zeros(edge_keys.own_count, np.bool_)
        for entries in Ranges.of(group, len(self.key)).slices():
            keys = self.key[entries][self.flags[entries] & int(View.TRAIN) > 0]
            (own_keys,) = group.shuffle(edge_keys.holders(keys), keys)
            is_seen[edge_keys.positions(own_keys)] = True
        return is_seen


def build_adjacency(
    tables: list[EdgeRows],
    numbering: EdgeTypes,
    is_inductive: np.ndarray,
    times: RowTimes | None,
    work: Work,
    folder: Path,
) -> Adjacency:
    """Sort the rows of `tables` by destination, merge undirected repeats, and work out each edge's views.

    `is_inductive` says for every node key whether inductive training sees it. `times` are by own edge key: rows at
    different times are not repeats of each other. The result's files go to `folder`.
    """
    group = work.group
    sorter = _Sorter(tables, numbering, is_inductive, times, work)
    work.watcher.stage("Sorting edges", 4 * int(row_starts(tables)[-1]))  # two entries a row, each sent and sorted
    spilled = sorter.spill()

    indptr = ArrayWriter(folder / "indptr.npy", np.int64)
    columns = [ArrayWriter(folder / f"{name}.npy", dtype) for name, dtype in sorter.dtypes.items()]
    stored = ArrayWriter(folder / "stored.npy", np.int32)
    degrees = ArrayWriter(folder / "degrees.npy", np.int32, (len(View), 2))
    counts = _Counts.zeros(len(numbering.types))
    indptr.append(np.zeros(1))
    threads = work.threads_for(spilled.sorting_bytes)
    for piece in in_threads(lambda bucket: sorter.sort(spilled, bucket), range(len(spilled)), threads):
        indptr.append(piece.indptr[1:] + columns[0].rows)
        for writer, column in zip(columns, piece.columns, strict=True):
            writer.append(column[: piece.indptr[-1]])
        stored.append(piece.stored)
        degrees.append(piece.degrees)
        for total, added in zip(counts, piece.counts, strict=True):
            total += added

    tally, by_view, by_split = map(group.all_reduce, counts)
    by_split[:, Split.NONE] = 0
    neighbour, edge_type, key, flags = (writer.finish() for writer in columns)
    return Adjacency(
        nodes=Ranges.at(group, spilled.starts),
        indptr=indptr.finish(),
        neighbour=neighbour,
        edge_type=edge_type,
        key=key,
        flags=flags,
        stored=stored.finish(),
        degrees=degrees.finish(),
        view_edges=by_view.tolist(),
        split_edges=by_split.tolist(),
        merged=int(tally[MERGED]),
        unmerged=int(tally[UNMERGED]) if sorter.compares_contents else 0,
        withheld=int(tally[WITHHELD]),
    )


class _Counts(NamedTuple):
    tally: np.ndarray
    by_view: np.ndarray
    by_split: np.ndarray

    @classmethod
    def zeros(cls, type_count: int) -> "_Counts":
        return cls(np.zeros(3, np.int64), np.zeros(len(View), np.int64), np.zeros((type_count, len(Split)), np.int64))


class _SortedBucket(NamedTuple):
    indptr: np.ndarray
    columns: Columns  # with unused room after the last node's entries
    stored: np.ndarray
    degrees: np.ndarray
    counts: _Counts


class _Sorter:
    """Makes the entries of this worker's rows, and sorts those of its nodes. Threads may do either side by side."""

    def __init__(
        self, tables: list[EdgeRows], numbering: EdgeTypes, is_inductive: np.ndarray, times: RowTimes | None, work: Work
    ) -> None:
        self._tables = tables
        self._numbering = numbering
        self._is_inductive = is_inductive
        self._work = work
        self._row_starts = row_starts(tables)
        self._own_starts = own_row_starts(tables)
        self.dtypes = {
            "neighbour": index_dtype(len(is_inductive)),
            "edge_type": np.dtype(np.uint16),
            "key": index_dtype(self._row_starts[-1]),
            "flags": np.dtype(np.uint8),
        }
        self._dtype = np.promote_types(self.dtypes["neighbour"], self.dtypes["key"])

        # Each tag is an int64 by own edge key, and travels in the columns after an entry's key.
        contents = contents_by_key(tables, work.scratch / "contents.npy")
        self.compares_contents = contents is not None
        self._has_times = times is not None
        self._tags = [tag for tag in (times.own if times else None, contents) if tag is not None]
        self._tag_width = 8 // self._dtype.itemsize
        self._width = KEY + 1 + len(self._tags) * self._tag_width

        specs = [tables[kind.edge_set].spec for kind in numbering.types]
        is_undirected = np.array([spec.undirected for spec in specs], np.bool_)
        relation = relations(numbering.types)
        has_wider_groups = not np.array_equal(numbering.group, relation)
        self._rules = TypeRules(
            held_out_group=numbering.group,
            relation=relation,
            is_undirected=is_undirected,
            is_two_way=np.array([spec.undirected or spec.reverse for spec in specs], np.bool_),
            is_fact=np.isin(np.arange(len(specs)), numbering.facts),
            merges_differently=bool(is_undirected.any()) and (self.compares_contents or has_wider_groups),
        )

    def spill(self) -> buckets.Buckets:
        """Send all entries to their nodes' workers. Returns this one's."""
        spilled = buckets.Buckets(self._work.scratch / "unsorted", self._dtype, self._width, self._work)
        spilled.plan(len(self._is_inductive), 2 * int(self._own_starts[-1]), self._nodes_at)
        step = buckets.PIECE_RECORDS // 2
        pieces = [
            (index, slice(start, start + step))
            for index, table in enumerate(self._tables)
            for start in range(0, len(table), step)
        ]
        spilled.fill(lambda piece: self._entries(*piece), pieces)
        return spilled

    def sort(self, spilled: buckets.Buckets, bucket: int) -> _SortedBucket:
        """The settled entries of one bucket's nodes."""
        type_count = len(self._numbering.types)
        entries = spilled.take(bucket)
        if type_count > 1:
            entries, _ = buckets.sort_records(entries, (entries[:, KIND] >> TYPE_SHIFT).astype(np.int32), type_count)
        entries, indptr = spilled.by_node(bucket, entries)

        no_tags = np.zeros(0, np.int64)
        tags = [entries[:, self._tag_columns(index)].copy().view(np.int64).ravel() for index in range(len(self._tags))]
        held_out_tags = tags[0] if self._has_times else no_tags
        merged_tags = tags[-1] if tags else no_tags

        columns = Columns(*(np.empty(len(entries), dtype) for dtype in self.dtypes.values()))
        counts = _Counts.zeros(type_count)
        rules = self._rules
        indptr = settle(entries, indptr, (held_out_tags, merged_tags), rules, self._is_inductive, columns, counts.tally)
        first = spilled.nodes(bucket).start
        stored, degrees = count_edges(columns, indptr, first, rules.is_two_way, counts.by_view, counts.by_split)
        self._work.advance(len(entries))
        return _SortedBucket(indptr, columns, stored, degrees, counts)

    def _nodes_at(self, ends: np.ndarray) -> np.ndarray:
        """The nodes at some ends of this worker's rows, which are counted through all tables in rising order."""
        by_table = np.split(ends, np.searchsorted(ends, 2 * self._own_starts[1:-1]))
        nodes = [np.zeros(0, np.int64)]
        for table, start, own_ends in zip(self._tables, self._own_starts, by_table, strict=False):
            nodes.append(table.pairs[own_ends // 2 - start, own_ends % 2])
        return np.concatenate(nodes)

    def _entries(self, index: int, rows: slice) -> tuple[int, np.ndarray]:
        """The first key of some own `rows` of a table, and two entries for each: the edge, then its mirror image."""
        table = self._tables[index]
        pairs = table.pairs[rows]
        relation = table.relation[rows]
        first_key = int(self._row_starts[index]) + table.rows.first + rows.start
        flags = table.split[rows] << SPLIT_SHIFT
        if table.hidden is not None:
            flags[table.hidden[rows]] |= HIDDEN
        mirror_flags = BACKWARD if table.spec.reverse or table.spec.undirected else BACKWARD | GHOST
        forward_kind = (self._numbering.forward[index] << TYPE_SHIFT).astype(self._dtype)
        backward_kind = (self._numbering.backward[index] << TYPE_SHIFT | mirror_flags).astype(self._dtype)

        entries = np.empty((len(pairs), 2, self._width), self._dtype)
        keys = np.arange(first_key, first_key + len(pairs), dtype=self._dtype)
        for side, kind in enumerate((forward_kind, backward_kind)):
            entries[:, side, NODE] = pairs[:, 1 - side]
            entries[:, side, NEIGHBOUR] = pairs[:, side]
            entries[:, side, KIND] = kind.take(relation) | flags
            entries[:, side, KEY] = keys
        position = self._own_starts[index] + rows.start
        for number, tag in enumerate(self._tags):
            words = np.ascontiguousarray(tag[position : position + len(pairs)]).view(self._dtype)
            entries[:, :, self._tag_columns(number)] = words.reshape(len(pairs), 1, -1)
        self._work.advance(2 * len(pairs))
        return first_key, entries.reshape(-1, self._width)

    def _tag_columns(self, number: int) -> slice:
        start = KEY + 1 + number * self._tag_width
        return slice(start, start + self._tag_width)
