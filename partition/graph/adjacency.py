"""Sorts all edges by destination into scratch files, a window of nodes at a time.

Each input row gives an entry at both of its ends. Where the graph does not store the mirror image,
that entry is a ghost: the cut needs it for symmetry, and it tells a node of held-out reverses.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from graphshard.common.arrays import ArrayWriter, windows
from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.edge_types import EdgeTypes
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.store.manifest import SPLIT_SHIFT, Split, View, index_dtype, relations
from graphshard.partition.work import Work

GHOST = 0x80
_BACKWARD = 0x40
_TRAIN_VIEW, _INDUCTIVE_VIEW, _VAL = int(View.TRAIN), int(View.INDUCTIVE), int(Split.VAL)
# While sorting, an entry is two words: flags, type and neighbour in one, and the edge's key.
_TYPE_SHIFT, _FLAGS_SHIFT = 39, 55
_NEIGHBOUR_MASK = (1 << _TYPE_SHIFT) - 1
_WINDOW_ENTRIES, _PASSES = 1 << 28, 8  # each window is a pass over all rows, so windows grow with a larger graph
_BLOCK_ROWS, _AHEAD = 2048, 24


@dataclass(frozen=True)
class Adjacency:
    """Entries by node key. Within a node they are ordered by type, then by input row."""

    indptr: np.ndarray
    neighbour: np.ndarray
    edge_type: np.ndarray
    key: np.ndarray  # the input row, counted over all tables
    flags: np.ndarray
    stored: np.ndarray  # for each node: its entries that are not ghosts
    merged: int  # undirected rows that repeated a pair
    withheld: int  # other rows that left the training view, as reverses or repeats of held-out edges


def build_adjacency(
    tables: list[EdgeRows], numbering: EdgeTypes, is_training: np.ndarray, row_time: np.ndarray, work: Work
) -> Adjacency:
    """`row_time` has each edge key's own time, or is empty. Rows at different times are not repeats of each other."""
    nodes = len(is_training)
    raw_indptr = np.zeros(nodes + 1, np.int64)
    for table in tables:
        _count(table.pairs, table.spec.reverse, raw_indptr[1:])
    np.cumsum(raw_indptr, out=raw_indptr)
    row_starts = np.cumsum([0] + [len(table.pairs) for table in tables])
    types = numbering.types
    relation = relations(types)
    undirected = np.array([tables[t.edge_set].spec.undirected for t in types], np.bool_)

    dtypes = {
        "neighbour": index_dtype(nodes),
        "edge_type": np.dtype(np.uint16),
        "key": index_dtype(row_starts[-1]),
        "flags": np.dtype(np.uint8),
    }
    writers = [ArrayWriter(work.scratch / f"{name}.npy", dtype) for name, dtype in dtypes.items()]
    indptr, stored, tally = np.zeros(nodes + 1, np.int64), np.zeros(nodes, np.int32), np.zeros(2, np.int64)

    def sort_window(start: int, stop: int) -> tuple[list[np.ndarray], np.ndarray]:
        bounds = raw_indptr[start : stop + 1] - raw_indptr[start]
        entries, cursor, own_tally = np.empty((bounds[-1], 2), np.int64), bounds[:-1].copy(), np.zeros_like(tally)
        for index, table in enumerate(tables):
            mirror = _BACKWARD if table.spec.reverse or table.spec.undirected else _BACKWARD | GHOST
            rows, both_types = (
                (table.pairs, table.relation, table.split),
                (numbering.forward[index], numbering.backward[index]),
            )
            _scatter(rows, both_types, mirror, row_starts[index], start, cursor, entries)
        counts = (indptr[start + 1 : stop + 1], stored[start:stop], own_tally)
        kept = _settle(entries, bounds, relation, undirected, is_training, row_time, start, counts)
        columns = [np.empty(kept, dtype) for dtype in dtypes.values()]
        _unpack(entries, *columns)
        work.advance(len(entries))
        return columns, own_tally

    work.watcher.stage("Sorting edges", int(raw_indptr[-1]))
    size = (
        min(max(_WINDOW_ENTRIES, int(raw_indptr[-1]) // _PASSES), work.spare // 48, int(raw_indptr[-1]) * 11 // 10)
        // work.threads
        + 1
    )
    tasks = [partial(sort_window, *window) for window in windows(raw_indptr, size)]
    for first in range(0, len(tasks), work.threads):
        for columns, own_tally in work.side_by_side(tasks[first : first + work.threads]):
            tally += own_tally
            for writer in writers:
                writer.append(columns.pop(0))
    neighbour, edge_type, key, flags = (writer.finish() for writer in writers)
    return Adjacency(np.cumsum(indptr, out=indptr), neighbour, edge_type, key, flags, stored, *tally.tolist())


@kernel
def _count(pairs: np.ndarray, mirror_loops: bool, counts: np.ndarray) -> None:
    for i in range(len(pairs)):
        counts[pairs[i, 1]] += 1
        if mirror_loops or pairs[i, 0] != pairs[i, 1]:
            counts[pairs[i, 0]] += 1


@kernel
def _scatter(
    rows: tuple, types: tuple, mirror: int, first_key: int, start: int, cursor: np.ndarray, out: np.ndarray
) -> None:
    pairs, relation, split = rows
    (forward, backward), stop = types, start + len(cursor)
    # Three short loops for each block of rows, so that no branch waits on a random read.
    ends, slots = np.empty(2 * _BLOCK_ROWS + 1, np.int64), np.empty(2 * _BLOCK_ROWS, np.int64)
    for block in range(0, len(pairs), _BLOCK_ROWS):
        count = 0
        for i in range(block, min(block + _BLOCK_ROWS, len(pairs))):
            is_own_mirror = pairs[i, 0] == pairs[i, 1] and forward[relation[i]] == backward[relation[i]]
            ends[count] = 2 * i
            count += (pairs[i, 1] >= start) & (pairs[i, 1] < stop)
            ends[count] = 2 * i + 1
            count += (pairs[i, 0] >= start) & (pairs[i, 0] < stop) & (not is_own_mirror)
        for j in range(count):
            node = pairs[ends[j] >> 1, ~ends[j] & 1] - start
            slots[j] = cursor[node]
            cursor[node] += 1
        for j in range(count):
            prefetch_row(out, slots, j + _AHEAD)
            i, side = ends[j] >> 1, ends[j] & 1
            edge_type = backward[relation[i]] if side else forward[relation[i]]
            flags = np.int64(split[i]) << SPLIT_SHIFT | side * mirror
            out[slots[j], 0] = flags << _FLAGS_SHIFT | edge_type << _TYPE_SHIFT | np.int64(pairs[i, side])
            out[slots[j], 1] = first_key + i


@kernel
def _settle(
    entries: np.ndarray,
    bounds: np.ndarray,
    relation: np.ndarray,
    undirected: np.ndarray,
    is_training: np.ndarray,
    row_time: np.ndarray,
    start: int,
    counts: tuple,
) -> int:
    """Merge undirected repeats, work out views, and order by type, compacting `entries` in place."""
    kept_counts, stored_counts, tally = counts
    longest = np.max(bounds[1:] - bounds[:-1])
    slots = np.empty(4 * longest + 4, np.int64)  # a hash table of the node's (relation, neighbour, time) groups
    group, first = np.empty(longest, np.int64), np.empty(longest, np.int64)
    strictest, moment = np.empty(longest, np.int64), np.zeros(longest, np.int64)
    kept = 0
    for node in range(len(bounds) - 1):
        low, size = bounds[node], bounds[node + 1] - bounds[node]
        mask = 3
        while mask + 1 < 2 * size:
            mask = 2 * mask + 1
        slots[: mask + 1] = -1
        for i in range(size):
            word = entries[low + i, 0]
            group[i] = relation[word >> _TYPE_SHIFT & 0xFFFF] << _TYPE_SHIFT | word & _NEIGHBOUR_MASK
            hashed = group[i] ^ group[i] >> _TYPE_SHIFT
            if len(row_time):
                moment[i] = row_time[entries[low + i, 1]]
                hashed = mix(hashed, moment[i])
            slot = hashed * 0x2545F4914F6CDD1D >> 24 & mask
            while slots[slot] >= 0 and (group[slots[slot]] != group[i] or moment[slots[slot]] != moment[i]):
                slot = (slot + 1) & mask
            if slots[slot] < 0:
                slots[slot], strictest[i] = i, 0
            first[i] = slots[slot]
            strictest[first[i]] = max(strictest[first[i]], word >> _FLAGS_SHIFT + SPLIT_SHIFT & 3)

        begin, in_order = kept, True
        for i in range(size):
            word, key = entries[low + i, 0], entries[low + i, 1]
            flags, edge_type = word >> _FLAGS_SHIFT, word >> _TYPE_SHIFT & 0xFFFF
            split, held_out = flags >> SPLIT_SHIFT & 3, strictest[first[i]] >= _VAL
            if undirected[edge_type]:
                if first[i] != i:
                    tally[0] += not flags & _BACKWARD
                    continue
                split = strictest[i]
            tally[1] += held_out and split < _VAL and not flags & _BACKWARD
            if flags & _BACKWARD or (held_out and split < _VAL):
                split = 0  # a pair is a target once, and never for training if it is held out
            flags = flags & GHOST | split << SPLIT_SHIFT
            if not held_out:
                among_training = is_training[start + node] and is_training[word & _NEIGHBOUR_MASK]
                flags |= _TRAIN_VIEW | _INDUCTIVE_VIEW * among_training
            if kept > begin and entries[kept - 1, 0] >> _TYPE_SHIFT & 0xFFFF > edge_type:
                in_order = False
            entries[kept, 0], entries[kept, 1] = flags << _FLAGS_SHIFT | word & (1 << _FLAGS_SHIFT) - 1, key
            kept += 1
            stored_counts[node] += not flags & GHOST
        kept_counts[node] = kept - begin
        if not in_order:
            _sort_by_type(entries, begin, kept)
    return kept


@kernel
def _unpack(
    entries: np.ndarray, neighbour: np.ndarray, edge_type: np.ndarray, key: np.ndarray, flags: np.ndarray
) -> None:
    for i in range(len(neighbour)):
        word, key[i] = entries[i, 0], entries[i, 1]
        neighbour[i], edge_type[i], flags[i] = (
            word & _NEIGHBOUR_MASK,
            word >> _TYPE_SHIFT & 0xFFFF,
            word >> _FLAGS_SHIFT,
        )


@kernel
def _sort_by_type(entries: np.ndarray, start: int, stop: int) -> None:
    copy = entries[start:stop].copy()
    order = np.empty(len(copy), np.int64)
    for i in range(len(copy)):
        order[i] = (copy[i, 0] >> _TYPE_SHIFT & 0xFFFF) << 40 | i
    order.sort()
    for i in range(len(copy)):
        source = order[i] & (1 << 40) - 1
        entries[start + i, 0], entries[start + i, 1] = copy[source, 0], copy[source, 1]
