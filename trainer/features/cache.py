"""Copies of remote feature rows, in read-only files that a host's trainers share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numba import njit

from graphshard.common.files import map_array
from graphshard.common.intrinsics import count_ones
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


@dataclass(frozen=True)
class CachedRows:
    index: IdSet
    rows: np.ndarray


@dataclass(frozen=True)
class FeatureCache:
    tables: dict[TableName, CachedRows]

    @property
    def nbytes(self) -> int:
        return sum(table.index.words.nbytes + table.rows.nbytes for table in self.tables.values())


def cache_paths(folder: Path, node_type: int) -> tuple[Path, Path]:
    return folder / f"index-{node_type}.npy", folder / f"rows-{node_type}.npy"


def open_cache(folder: Path, node_types: int) -> FeatureCache:
    paths = {node_type: cache_paths(folder, node_type) for node_type in range(node_types)}
    return FeatureCache(
        {
            TableName("features", node_type): CachedRows(IdSet(map_array(index)), map_array(rows))
            for node_type, (index, rows) in paths.items()
            if index.exists()
        }
    )


@njit(cache=True, nogil=True)
def _ranks(words: np.ndarray, ids: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        bits, bit = words[ids[i] >> 6, 0], 1 << (ids[i] & 63)
        rank = words[ids[i] >> 6, 1] + count_ones(bits & (bit - 1))
        ranks[i] = rank if bits & bit else -1
    return ranks
