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
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.edge_types import EdgeTypes
from graphshard.partition.graph.edges import EdgeRows, contents_by_key, row_starts
from graphshard.partition.store.manifest import SPLIT_SHIFT, Split, View, index_dtype, relations
from graphshard.partition.work import Work

# Flags of an entry, above those that parts store.
GHOST = 0x80
_BACKWARD = 0x40
_HIDDEN = 0x20
_TRAIN_VIEW = int(View.TRAIN)
_INDUCTIVE_VIEW = int(View.INDUCTIVE)
_VAL = int(Split.VAL)

# While sorting, an entry is two words: flags, type and neighbour in one, and the edge's key.
_TYPE_SHIFT = 39
_FLAGS_SHIFT = 55
_TYPE_MASK = 0xFFFF
_NEIGHBOUR_MASK = (1 << _TYPE_SHIFT) - 1
_BELOW_FLAGS = (1 << _FLAGS_SHIFT) - 1

_WINDOW_ENTRIES = 1 << 28
_MOST_WINDOWS = 8  # each window is a pass over all rows, so windows grow with a larger graph
_BYTES_PER_ENTRY = 48
_BLOCK_ROWS = 2048
_AHEAD = 24

# The places in a tally.
_MERGED = 0
_UNMERGED = 1
_WITHHELD = 2


@dataclass(frozen=True)
class Adjacency:
    """Entries by node key. Within a node they are ordered by type, then by input row."""

    indptr: np.ndarray
    neighbour: np.ndarray
    edge_type: np.ndarray
    key: np.ndarray  # the input row, counted over all tables
    flags: np.ndarray
    stored: np.ndarray  # for each node: its entries that are not ghosts
    merged: int  # undirected rows that repeated an earlier one
    unmerged: int  # undirected rows that repeated a pair, but with another label, weight or features
    withheld: int  # rows that left training, as reverses or repeats of held-out edges

    def rows_in_training_view(self, row_count: int) -> np.ndarray:
        """For each edge key, whether training can see that row."""
        is_seen = np.zeros(row_count, np.bool_)
        _mark_training_view(self.key, self.flags, is_seen)
        return is_seen


def build_adjacency(
    tables: list[EdgeRows], numbering: EdgeTypes, is_inductive: np.ndarray, times: RowTimes | None, work: Work
) -> Adjacency:
    """Sort the rows of `tables` by destination, merge undirected repeats, and work out each edge's views.

    `is_inductive` says for each node key whether inductive training sees it. `times` are by edge key: rows at
    different times are not repeats of each other.
    """
    sorter = _WindowSorter(tables, numbering, is_inductive, times, work)
    entry_count = int(sorter.unmerged_indptr[-1])
    work.watcher.stage("Sorting edges", entry_count)
    wanted = max(_WINDOW_ENTRIES, entry_count // _MOST_WINDOWS)
    at_once = min(wanted, work.spare // _BYTES_PER_ENTRY, entry_count * 11 // 10)
    ranges = list(windows(sorter.unmerged_indptr, at_once // work.threads + 1))
    # Each thread keeps one buffer, since fresh pages for every window cost about as much as the sort.
    largest = max(sorter.unmerged_indptr[stop] - sorter.unmerged_indptr[start] for start, stop in ranges)
    buffers = [np.empty((largest, 2), np.int64) for _ in range(work.threads)]
    tasks = [partial(sorter.sort, *nodes, buffers[i % work.threads]) for i, nodes in enumerate(ranges)]

    writers = [ArrayWriter(work.scratch / f"{name}.npy", dtype) for name, dtype in sorter.dtypes.items()]
    tally = np.zeros(3, np.int64)
    for first in range(0, len(tasks), work.threads):
        for columns, window_tally in work.side_by_side(tasks[first : first + work.threads]):
            tally += window_tally
            for writer in writers:
                writer.append(columns.pop(0))
    neighbour, edge_type, key, flags = (writer.finish() for writer in writers)
    tally[_UNMERGED] *= sorter.compares_contents
    indptr = np.cumsum(sorter.kept, out=sorter.kept)
    return Adjacency(indptr, neighbour, edge_type, key, flags, sorter.stored, *tally.tolist())


class _WindowSorter:
    """Sorts the entries of any range of nodes. Threads may sort different ranges at once."""

    def __init__(
        self, tables: list[EdgeRows], numbering: EdgeTypes, is_inductive: np.ndarray, times: RowTimes | None, work: Work
    ) -> None:
        self._tables = tables
        self._numbering = numbering
        self._is_inductive = is_inductive
        self._work = work
        self._row_starts = row_starts(tables)
        self._undirected = np.array([tables[kind.edge_set].spec.undirected for kind in numbering.types], np.bool_)
        self._is_fact = np.isin(np.arange(len(numbering.types)), numbering.facts)

        # Entries are alike if they have the same neighbour, the same group of types and the same tag.
        relation = relations(numbering.types)
        own_times = _read_only(times.own if times else np.zeros(0, np.int64))
        contents = contents_by_key(tables, work.scratch / "contents.npy")
        self.compares_contents = contents is not None
        self._held_out_alike = (numbering.group, own_times)
        self._merged_alike = (relation, own_times if contents is None else _read_only(contents))
        has_wider_groups = not np.array_equal(numbering.group, relation)
        self._merges_differently = bool(self._undirected.any()) and (self.compares_contents or has_wider_groups)

        node_count = len(is_inductive)
        self.unmerged_indptr = np.zeros(node_count + 1, np.int64)
        for table in tables:
            _count(table.pairs, table.spec.reverse, self.unmerged_indptr[1:])
        np.cumsum(self.unmerged_indptr, out=self.unmerged_indptr)
        self.kept = np.zeros(node_count + 1, np.int64)  # 0, and then each node's entries after merging
        self.stored = np.zeros(node_count, np.int32)
        self.dtypes = {
            "neighbour": index_dtype(node_count),
            "edge_type": np.dtype(np.uint16),
            "key": index_dtype(self._row_starts[-1]),
            "flags": np.dtype(np.uint8),
        }

    def sort(self, start: int, stop: int, buffer: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The entries of the nodes `start:stop`, as one array for each of `dtypes`, and their tally.

        `buffer` is working space, with a row for each of them before merging.
        """
        bounds = self.unmerged_indptr[start : stop + 1] - self.unmerged_indptr[start]
        entries = buffer[: bounds[-1]]
        cursor = bounds[:-1].copy()
        for index, table in enumerate(self._tables):
            stores_mirror = table.spec.reverse or table.spec.undirected
            mirror_flags = _BACKWARD if stores_mirror else _BACKWARD | GHOST
            hidden = _read_only(np.zeros(0, np.bool_) if table.hidden is None else table.hidden)
            rows = (table.pairs, table.relation, table.split, hidden)
            types = (self._numbering.forward[index], self._numbering.backward[index])
            _scatter(rows, types, mirror_flags, self._row_starts[index], start, cursor, entries)

        tally = np.zeros(3, np.int64)
        rules = (self._held_out_alike, self._merged_alike, self._merges_differently, self._undirected, self._is_fact)
        counts = (self.kept[start + 1 : stop + 1], self.stored[start:stop], tally)
        kept = _settle(entries, bounds, rules, self._is_inductive, start, counts)
        columns = [np.empty(kept, dtype) for dtype in self.dtypes.values()]
        _unpack(entries, *columns)
        self._work.advance(len(entries))
        return columns, tally


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view like a file's map, so that numba compiles one version of a kernel for both."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _count(pairs: np.ndarray, mirror_loops: bool, counts: np.ndarray) -> None:
    for row in range(len(pairs)):
        counts[pairs[row, 1]] += 1
        if mirror_loops or pairs[row, 0] != pairs[row, 1]:
            counts[pairs[row, 0]] += 1


@kernel
def _scatter(
    rows: tuple, types: tuple, mirror_flags: int, first_key: int, start: int, cursor: np.ndarray, out: np.ndarray
) -> None:
    """Write a table's entries for the nodes from `start` on to `out`, at each node's `cursor`."""
    pairs, relation, split, hidden = rows
    forward, backward = types
    stop = start + len(cursor)
    ends = np.empty(2 * _BLOCK_ROWS + 1, np.int64)  # twice the row, plus 1 for the mirror image
    slots = np.empty(2 * _BLOCK_ROWS, np.int64)
    # Three short loops for each block of rows, so that no branch waits on a random read.
    for block in range(0, len(pairs), _BLOCK_ROWS):
        count = 0
        for row in range(block, min(block + _BLOCK_ROWS, len(pairs))):
            src = pairs[row, 0]
            dst = pairs[row, 1]
            is_own_mirror = src == dst and forward[relation[row]] == backward[relation[row]]
            ends[count] = 2 * row
            count += (dst >= start) & (dst < stop)
            ends[count] = 2 * row + 1
            count += (src >= start) & (src < stop) & (not is_own_mirror)
        for i in range(count):
            node = pairs[ends[i] >> 1, ~ends[i] & 1] - start
            slots[i] = cursor[node]
            cursor[node] += 1
        for i in range(count):
            prefetch_row(out, slots, i + _AHEAD)
            row = ends[i] >> 1
            is_mirror = ends[i] & 1
            edge_type = backward[relation[row]] if is_mirror else forward[relation[row]]
            flags = np.int64(split[row]) << SPLIT_SHIFT | is_mirror * mirror_flags
            if len(hidden) and hidden[row]:
                flags |= _HIDDEN
            out[slots[i], 0] = flags << _FLAGS_SHIFT | edge_type << _TYPE_SHIFT | np.int64(pairs[row, is_mirror])
            out[slots[i], 1] = first_key + row


@inlined_kernel
def _type_of(word: int) -> int:
    return word >> _TYPE_SHIFT & _TYPE_MASK


@inlined_kernel
def _split_of(word: int) -> int:
    return word >> (_FLAGS_SHIFT + SPLIT_SHIFT) & 3


@inlined_kernel
def _find_alike(entries: np.ndarray, low: int, size: int, rule: tuple, table: tuple, found: np.ndarray) -> None:
    """Group the `size` entries from `low` on that are alike by `rule`, with a hash `table` as working space.

    `found[0]` gets each entry's first such entry. At that first one, `found[1]` gets their strictest split, and
    `found[2]` the strictest of those that are no mirror images.
    """
    group_of_type, tag_of_key = rule
    slots, codes, tags = table
    mask = 3
    while mask + 1 < 2 * size:
        mask = 2 * mask + 1
    slots[: mask + 1] = -1
    for i in range(size):
        word = entries[low + i, 0]
        codes[i] = group_of_type[_type_of(word)] << _TYPE_SHIFT | word & _NEIGHBOUR_MASK
        hashed = codes[i] ^ codes[i] >> _TYPE_SHIFT
        if len(tag_of_key):
            tags[i] = tag_of_key[entries[low + i, 1]]
            hashed = mix(hashed, tags[i])
        slot = hashed * 0x2545F4914F6CDD1D >> 24 & mask
        while slots[slot] >= 0 and (codes[slots[slot]] != codes[i] or tags[slots[slot]] != tags[i]):
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = i
            found[1, i] = 0
            found[2, i] = 0
        first = slots[slot]
        found[0, i] = first
        found[1, first] = max(found[1, first], _split_of(word))
        if not word >> _FLAGS_SHIFT & _BACKWARD:
            found[2, first] = max(found[2, first], _split_of(word))


@kernel
def _settle(
    entries: np.ndarray, bounds: np.ndarray, rules: tuple, is_inductive: np.ndarray, start: int, counts: tuple
) -> int:
    """Merge undirected repeats, work out views, and order by type, compacting `entries`. Returns how many are left."""
    held_out_rule, merge_rule, merges_differently, undirected, is_fact = rules
    kept_counts, stored_counts, tally = counts
    longest = np.max(bounds[1:] - bounds[:-1])
    slots = np.empty(4 * longest + 4, np.int64)
    codes = np.empty(longest, np.int64)
    held_out_table = (slots, codes, np.zeros(longest, np.int64))
    merge_table = (slots, codes, np.zeros(longest, np.int64))
    same_pair = np.empty((3, longest), np.int64)
    same_row = np.empty((3, longest), np.int64) if merges_differently else same_pair
    kept = 0
    for node in range(len(bounds) - 1):
        low = bounds[node]
        size = bounds[node + 1] - low
        _find_alike(entries, low, size, held_out_rule, held_out_table, same_pair)
        if merges_differently:
            _find_alike(entries, low, size, merge_rule, merge_table, same_row)

        begin = kept
        in_order = True
        for i in range(size):
            word = entries[low + i, 0]
            key = entries[low + i, 1]
            flags = word >> _FLAGS_SHIFT
            edge_type = _type_of(word)
            is_forward = not flags & _BACKWARD
            split = _split_of(word)
            if undirected[edge_type]:
                if same_row[0, i] != i:
                    tally[_MERGED] += is_forward
                    continue
                tally[_UNMERGED] += is_forward and same_pair[0, i] != i
                split = same_row[1, i]

            is_held_out = same_pair[1, same_pair[0, i]] >= _VAL
            is_own_fact = is_fact[edge_type] and same_pair[2, same_pair[0, i]] < _VAL
            is_withheld = is_held_out and split < _VAL and not is_own_fact
            tally[_WITHHELD] += is_withheld and is_forward
            if is_withheld or not is_forward:
                split = 0  # a row is a target once, and never for training if its pair is held out
            is_seen = not is_held_out and not flags & _HIDDEN
            flags = flags & GHOST | split << SPLIT_SHIFT
            if is_seen:
                among_inductive = is_inductive[start + node] and is_inductive[word & _NEIGHBOUR_MASK]
                flags |= _TRAIN_VIEW | _INDUCTIVE_VIEW * among_inductive

            if kept > begin and _type_of(entries[kept - 1, 0]) > edge_type:
                in_order = False
            entries[kept, 0] = flags << _FLAGS_SHIFT | word & _BELOW_FLAGS
            entries[kept, 1] = key
            kept += 1
            stored_counts[node] += not flags & GHOST
        kept_counts[node] = kept - begin
        if not in_order:
            _sort_by_type(entries, begin, kept)
    return kept


@kernel
def _sort_by_type(entries: np.ndarray, start: int, stop: int) -> None:
    """Sort `entries[start:stop]` by type, keeping the order within each."""
    copy = entries[start:stop].copy()
    order = np.empty(len(copy), np.int64)
    for i in range(len(copy)):
        order[i] = _type_of(copy[i, 0]) << 40 | i
    order.sort()
    for i in range(len(copy)):
        source = order[i] & ((1 << 40) - 1)
        entries[start + i, 0] = copy[source, 0]
        entries[start + i, 1] = copy[source, 1]


@kernel
def _unpack(
    entries: np.ndarray, neighbour: np.ndarray, edge_type: np.ndarray, key: np.ndarray, flags: np.ndarray
) -> None:
    for i in range(len(neighbour)):
        word = entries[i, 0]
        neighbour[i] = word & _NEIGHBOUR_MASK
        edge_type[i] = _type_of(word)
        flags[i] = word >> _FLAGS_SHIFT
        key[i] = entries[i, 1]


@kernel
def _mark_training_view(key: np.ndarray, flags: np.ndarray, is_seen: np.ndarray) -> None:
    for i in range(len(key)):
        if flags[i] & _TRAIN_VIEW:
            is_seen[key[i]] = True
