"""Where each node goes: its part, its place in the stored order, and the worker that writes it."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphshard.partition.store.manifest import index_dtype
from graphshard.partition.workers.group import Group

_NODES_AT_ONCE = 1 << 19
_PARTS_PER_PIECE = 128


class Layout:
    """Within a part, nodes keep their key order, so consecutive keys give consecutive rows of every part.

    Attributes:
        folders: The folder of each part that this worker writes.
        first_parts: The first part of each worker, and then the number of parts.
        piece_factor: By how much to enlarge pieces of rows, so that each of many parts gets a good share of one.
        type_counts: The nodes of each part and type.
        starts: Each part's first ID, and then the node count.
        id_of_key: Every node's ID.
    """

    def __init__(self, root: Path, owner: np.ndarray, parts: int, key_starts: np.ndarray, group: Group) -> None:
        """Make this worker's folders in `root`. `owner` has every node's part, and `key_starts` each type's first."""
        self.group = group
        self.parts = parts
        self.folders = {part: root / f"part-{part:04d}" for part in group.parts_of(parts)}
        for folder in self.folders.values():
            folder.mkdir()
        self.first_parts = np.cumsum([0, *(len(group.parts_of(parts, rank)) for rank in range(group.size))])
        self.piece_factor = min(parts // _PARTS_PER_PIECE + 1, 4)
        self._owner = owner
        self.id_dtype = index_dtype(len(owner))

        self.type_counts = np.zeros((parts, len(key_starts) - 1), np.int64)
        for index, (first, stop) in enumerate(pairwise(key_starts)):
            for piece in slices(owner[first:stop], _NODES_AT_ONCE):
                self.type_counts[:, index] += np.bincount(piece, minlength=parts)
        self.starts = np.cumsum([0, *self.type_counts.sum(axis=1)])

        self.id_of_key = np.empty(len(owner), self.id_dtype)
        next_id = self.starts[:-1].copy()
        for first in range(0, len(owner), _NODES_AT_ONCE):
            order, counts = self.by_part(first, first + _NODES_AT_ONCE)
            self.id_of_key[first + order] = np.repeat(next_id - first_rows(counts), counts) + np.arange(len(order))
            next_id += counts

    def by_part(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys `start:stop` in stored order, counted from `start`, and how many of them each part has."""
        owner = self._owner[start:stop]
        return np.argsort(owner, kind="stable"), np.bincount(owner, minlength=self.parts)

    def rows_in_parts(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For each part, the row of the first of its `counts` among `keys`, which are in stored order."""
        rows = np.zeros(self.parts, np.int64)
        has_some = counts > 0
        rows[has_some] = self.id_of_key[keys[first_rows(counts)[has_some]]] - self.starts[:-1][has_some]
        return rows

    def sum_by_part(self, first: int, values: np.ndarray) -> np.ndarray:
        """The sum in each part of `values`, which has an integer for each key from `first` on."""
        sums = np.zeros(self.parts, np.int64)
        for start in range(0, len(values), _NODES_AT_ONCE):
            piece = values[start : start + _NODES_AT_ONCE]
            np.add.at(sums, self._owner[first + start : first + start + len(piece)], piece.astype(np.int64))
        return sums


def first_rows(counts: np.ndarray) -> np.ndarray:
    """Where each of several runs of `counts` rows begins."""
    return np.cumsum(counts) - counts


def slices(array: np.ndarray, step: int) -> Iterator[np.ndarray]:
    for start in range(0, len(array), step):
        yield array[start : start + step]
