"""Kernels that turn each node's entries into its edges: they merge repeats, work out views and count degrees.

An entry is a record of a node, a neighbour, a type with flags, and an edge key. Tags may follow.
"""

from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.store.manifest import SPLIT_SHIFT, Split, View

# The columns of an entry.
NODE = 0
NEIGHBOUR = 1
KIND = 2  # the edge type, shifted, above the flags
KEY = 3
TYPE_SHIFT = 8

# Flags of an entry, above those that parts store.
GHOST = 0x80
BACKWARD = 0x40
HIDDEN = 0x20

# The places in a tally.
MERGED = 0
UNMERGED = 1
WITHHELD = 2

_TRAIN_VIEW = int(View.TRAIN)
_INDUCTIVE_VIEW = int(View.INDUCTIVE)
_VAL = int(Split.VAL)
_GROUP_SHIFT = 40  # above any node key
_HASH_FACTOR = 0x2545F4914F6CDD1D


class TypeRules(NamedTuple):
    """What the kernels need to know of each edge type."""

    held_out_group: np.ndarray  # a held-out edge takes its pair out of training in all types of its group
    relation: np.ndarray  # the type itself, or the one that it reverses
    is_undirected: np.ndarray
    is_two_way: np.ndarray  # the mirror images of its rows are stored too
    is_fact: np.ndarray  # see `EdgeTypes.facts`
    merges_differently: bool  # whether repeats to merge are others than the repeats of held-out edges


class Columns(NamedTuple):
    """Settled entries."""

    neighbour: np.ndarray
    edge_type: np.ndarray
    key: np.ndarray
    flags: np.ndarray


@inlined_kernel
def _split_of(flags: int) -> int:
    return flags >> SPLIT_SHIFT & 3


@kernel
def _find_alike(
    entries: np.ndarray,
    low: int,
    size: int,
    group_of_type: np.ndarray,
    tags: np.ndarray,
    space: tuple,
    found: np.ndarray,
) -> None:
    """Group the `size` entries from `low` on that have the same neighbour, group of types and tag, if there are `tags`.

    `found[i, 0]` gets the first entry like entry i. At that first one, column 1 gets their strictest split, and
    column 2 the strictest of those that are no mirror images. `space` is for a hash table.
    """
    slots, codes = space
    mask = 15
    while mask < 3 * size:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        slots[slot] = -1
    has_tags = len(tags) > 0
    for i in range(size):
        kind = entries[low + i, KIND]
        code = group_of_type[kind >> TYPE_SHIFT] << _GROUP_SHIFT | entries[low + i, NEIGHBOUR]
        codes[i] = code
        hashed = mix(code, tags[low + i]) if has_tags else code ^ code >> _GROUP_SHIFT
        slot = hashed * _HASH_FACTOR >> 28 & mask
        first = slots[slot]
        while first >= 0 and (codes[first] != code or (has_tags and tags[low + first] != tags[low + i])):
            slot = (slot + 1) & mask
            first = slots[slot]
        if first < 0:
            first = i
            slots[slot] = i
            found[i, 1] = 0
            found[i, 2] = 0
        found[i, 0] = first
        found[first, 1] = max(found[first, 1], _split_of(kind))
        found[first, 2] = max(found[first, 2], 0 if kind & BACKWARD else _split_of(kind))


@kernel
def settle(
    entries: np.ndarray,
    indptr: np.ndarray,
    tags: tuple[np.ndarray, np.ndarray],
    rules: TypeRules,
    is_inductive: np.ndarray,
    out: Columns,
    tally: np.ndarray,
) -> np.ndarray:
    """Merge undirected repeats and work out the views. Writes what is left to `out`, and returns its indptr.

    `entries` are sorted by node, as `indptr` says. They are repeats only if their `tags` are equal: the first tag
    decides what repeats a held-out edge, and the second what is merged.
    """
    longest = 0
    for node in range(len(indptr) - 1):
        longest = max(longest, indptr[node + 1] - indptr[node])
    space = (np.empty(6 * longest + 16, np.int32), np.empty(longest, np.int64))
    same_pair = np.empty((longest, 3), np.int32)
    same_row = np.empty((longest, 3), np.int32) if rules.merges_differently else same_pair
    kept_indptr = np.zeros(len(indptr), np.int64)
    kept = 0
    for node in range(len(indptr) - 1):
        low = indptr[node]
        size = indptr[node + 1] - low
        _find_alike(entries, low, size, rules.held_out_group, tags[0], space, same_pair)
        if rules.merges_differently:
            _find_alike(entries, low, size, rules.relation, tags[1], space, same_row)

        for i in range(size):
            kind = entries[low + i, KIND]
            neighbour = entries[low + i, NEIGHBOUR]
            edge_type = kind >> TYPE_SHIFT
            is_forward = not kind & BACKWARD
            split = _split_of(kind)
            if rules.is_undirected[edge_type]:
                if same_row[i, 0] != i:
                    tally[MERGED] += is_forward
                    continue
                tally[UNMERGED] += is_forward & (same_pair[i, 0] != i)
                split = same_row[i, 1]

            first = same_pair[i, 0]
            is_held_out = same_pair[first, 1] >= _VAL
            is_own_fact = rules.is_fact[edge_type] and same_pair[first, 2] < _VAL
            is_withheld = is_held_out and split < _VAL and not is_own_fact
            tally[WITHHELD] += is_withheld & is_forward
            # A row is a target once, and never for training if its pair is held out.
            is_target = is_forward & (not is_withheld)
            flags = kind & GHOST | split * is_target << SPLIT_SHIFT
            if not is_held_out and not kind & HIDDEN:
                among_inductive = is_inductive[entries[low + i, NODE]] and is_inductive[neighbour]
                flags |= _TRAIN_VIEW | _INDUCTIVE_VIEW * among_inductive

            out.neighbour[kept] = neighbour
            out.edge_type[kept] = edge_type
            out.key[kept] = entries[low + i, KEY]
            out.flags[kept] = flags
            kept += 1
        kept_indptr[node + 1] = kept
    return kept_indptr


@kernel
def count_edges(
    columns: Columns, indptr: np.ndarray, first: int, is_two_way: np.ndarray, by_view: np.ndarray, by_split: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each node from `first` on: its stored edges, and its in- and out-degree in each view, without self loops.

    Adds the edges of each view to `by_view`, and those of each type and split to `by_split`.
    """
    stored = np.zeros(len(indptr) - 1, np.int32)
    degrees = np.zeros((len(stored), len(by_view), 2), np.int32)
    for node in range(len(stored)):
        for entry in range(indptr[node], indptr[node + 1]):
            flags = columns.flags[entry]
            edge_type = columns.edge_type[entry]
            is_stored = not flags & GHOST
            # The neighbour has the other entry of the same row, in the same views. If stored, it leaves this node.
            is_stored_there = is_two_way[edge_type] | (not is_stored)
            is_link = columns.neighbour[entry] != first + node
            stored[node] += is_stored
            by_split[edge_type, _split_of(flags)] += 1
            for view in range(3):
                is_in_view = flags & view == view
                by_view[view] += is_in_view & is_stored
                degrees[node, view, 0] += is_in_view & is_link & is_stored
                degrees[node, view, 1] += is_in_view & is_link & is_stored_there
    return stored, degrees
