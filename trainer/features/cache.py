"""Copies of remote feature rows, in read-only files that a host's trainers share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numba import njit

from graphshard.common.arrays import map_array
from graphshard.common.intrinsics import count_ones
from graphshard.server.kernels.gather import Routed, copy_rows
from graphshard.server.sources import RowCounts, Wanted
from graphshard.server.tables import TableName


@dataclass(frozen=True)
class IdSet:
    """A set of node IDs that gives a member's rank in one memory read, for two bits a node."""

    words: np.ndarray  # for each 64 IDs: their bits, and how many members come before them

    @staticmethod
    def nbytes_for(num_nodes: int) -> int:
        return 16 * (num_nodes // 64 + 1)

    @classmethod
    def of(cls, ids: np.ndarray, num_nodes: int) -> "IdSet":
        words = np.zeros((num_nodes // 64 + 1, 2), np.int64)
        np.bitwise_or.at(words[:, 0], ids >> 6, np.int64(1) << (ids & 63))
        words[1:, 1] = np.cumsum(np.bincount(ids >> 6, minlength=len(words)))[:-1]
        words.flags.writeable = False
        return cls(words)

    def ranks_of(self, ids: np.ndarray) -> np.ndarray:
        """Each ID's rank among the members, or -1."""
        return _ranks(self.words, ids)

    def split(self, wanted: Wanted) -> tuple[dict[int, Routed], Wanted]:
        """For each part, the positions and ranks of the wanted IDs that are members; and the other IDs."""
        found, lacking = {}, {}
        for part, (at, ids) in wanted.by_part.items():
            ranks = self.ranks_of(ids)
            hit, missed = np.flatnonzero(ranks >= 0), np.flatnonzero(ranks < 0)
            found[part], lacking[part] = (at[hit], ranks[hit]), (at[missed], ids[missed])
        return found, Wanted(wanted.table, lacking)


@dataclass(frozen=True)
class CachedRows:
    """A `FeatureSource` of one table's rows."""

    index: IdSet
    rows: np.ndarray

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[np.ndarray], object], Wanted]:
        found, lacking = self.index.split(wanted)
        counts["cached"] += sum(len(at) for at, _ in found.values())

        def write(out: np.ndarray) -> None:
            for at, slots in found.values():
                copy_rows(self.rows, slots, out, at)

        return write, lacking


def cache_paths(folder: Path, node_type: int) -> tuple[Path, Path]:
    return folder / f"index-{node_type}.npy", folder / f"rows-{node_type}.npy"


def open_cache(folder: Path, node_types: int) -> dict[TableName, CachedRows]:
    paths = {TableName("features", node_type): cache_paths(folder, node_type) for node_type in range(node_types)}
    return {name: CachedRows(IdSet(map_array(i)), map_array(rows)) for name, (i, rows) in paths.items() if i.exists()}


@njit(cache=True, nogil=True)
def _ranks(words: np.ndarray, ids: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        bits, bit = words[ids[i] >> 6, 0], 1 << (ids[i] & 63)
        rank = words[ids[i] >> 6, 1] + count_ones(bits & (bit - 1))
        ranks[i] = rank if bits & bit else -1
    return ranks
