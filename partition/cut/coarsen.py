"""Shrinks a graph for METIS: label propagation finds clusters of bounded weight, and each becomes a node.

Edges stay in mapped scratch files at every level, so memory follows the number of nodes.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, windows
from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel

_ROUNDS = 5
_WINDOW_ENTRIES = 2 << 20
_AHEAD = 32


@dataclass(frozen=True)
class Level:
    """A symmetric graph."""

    indptr: np.ndarray
    neighbour: np.ndarray
    edge_weight: np.ndarray  # empty where all are 1
    node_weight: np.ndarray

    @property
    def size(self) -> int:
        return len(self.neighbour) + len(self.node_weight)


def unweighted(indptr: np.ndarray, neighbour: np.ndarray, node_weight: np.ndarray) -> Level:
    return Level(indptr, neighbour, np.frombuffer(b"", np.int64), node_weight)


def find_clusters(level: Level, cap: float, state: int) -> np.ndarray:
    """Each node's cluster, numbered from 0."""
    nodes, dtype = len(level.node_weight), level.neighbour.dtype
    cluster, wish = np.arange(nodes, dtype=dtype), np.full(nodes, nodes, dtype)
    weight = level.node_weight.copy()
    graph = (level.indptr, level.neighbour, level.edge_weight, level.node_weight)
    for turn in range(_ROUNDS):
        if _propagate(graph, cluster, weight, wish, cap, mix(state, turn)) < nodes // 100:
            break
    _group_loners(level.node_weight, cluster, np.bincount(cluster, minlength=nodes) == 1, wish, cap)
    return (np.cumsum(np.bincount(cluster) > 0) - 1).astype(dtype)[cluster]


def contract(level: Level, cluster: np.ndarray, stem: Path, keep_rate: float = 1.0) -> Level:
    """The graph of the clusters, with no loops and no repeats, as METIS requires but does not check.

    With a `keep_rate` below 1, an edge stays with that probability for each unit of its weight.
    """
    members = np.argsort(cluster, kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(cluster))])
    work = np.concatenate([[0], np.cumsum(np.bincount(cluster, np.diff(level.indptr))).astype(np.int64)])
    count = len(starts) - 1
    indptr, written_at = np.zeros(count + 1, np.int64), np.full(count, -1, np.int64)
    targets = ArrayWriter(stem.with_suffix(".neighbour.npy"), level.neighbour.dtype)
    weights = ArrayWriter(stem.with_suffix(".weight.npy"), np.int64)
    graph = (level.indptr, level.neighbour, level.edge_weight)
    for first, stop in windows(work, _WINDOW_ENTRIES):
        out = np.empty((2, min(int(work[stop] - work[first]), (stop - first) * count)), np.int64)
        size = _contract(graph, cluster, (members, starts), first, stop, keep_rate, written_at, indptr, out)
        targets.append(out[0, :size])
        weights.append(out[1, :size])
    return Level(indptr, targets.finish(), weights.finish(), np.bincount(cluster, level.node_weight))


@kernel
def _propagate(graph: tuple, cluster: np.ndarray, weight: np.ndarray, wish: np.ndarray, cap: float, state: int) -> int:
    """Move each node to the cluster with room that it has most edges to. Returns how many moved."""
    indptr, neighbour, edge_weight, node_weight = graph
    longest = min(np.max(indptr[1:] - indptr[:-1]), len(cluster))
    slots = np.empty(4 * longest + 4, np.int64)  # a hash table of the clusters around one node
    around, pull = np.empty(longest + 1, np.int64), np.empty(longest + 1, np.int64)
    moved = 0
    for node in range(len(cluster)):
        mask, count = 3, 0
        while mask + 1 < 2 * min(indptr[node + 1] - indptr[node], longest):
            mask = 2 * mask + 1
        slots[: mask + 1] = -1
        for entry in range(indptr[node], indptr[node + 1]):
            prefetch_row(cluster, neighbour, entry + _AHEAD)
            if neighbour[entry] != node:
                other = np.int64(cluster[neighbour[entry]])
                slot = other * 0x2545F4914F6CDD1D >> 24 & mask
                while slots[slot] >= 0 and around[slots[slot]] != other:
                    slot = (slot + 1) & mask
                if slots[slot] < 0:
                    slots[slot], around[count], pull[count] = count, other, 0
                    count += 1
                pull[slots[slot]] += edge_weight[entry] if len(edge_weight) else 1

        home, best, best_pull, most, salt = cluster[node], cluster[node], 0.0, 0, mix(state, node)
        for i in range(count):
            if pull[i] > most:
                wish[node], most = around[i], pull[i]
            if pull[i] + 1 > best_pull:
                rated = pull[i] + (0.999 if around[i] == home else 0.99 * unit(mix(salt, around[i])))  # breaks ties
                if rated > best_pull and (around[i] == home or weight[around[i]] + node_weight[node] <= cap):
                    best, best_pull = around[i], rated
        if best != home:
            weight[home] -= node_weight[node]
            weight[best] += node_weight[node]
            cluster[node] = best
            moved += 1
    return moved


@kernel
def _group_loners(weight: np.ndarray, cluster: np.ndarray, is_single: np.ndarray, wish: np.ndarray, cap: float) -> None:
    """Cluster the leftover single nodes: those that preferred the same full cluster, and those with no edges."""
    group, load = np.full(len(cluster) + 1, -1, cluster.dtype), np.zeros(len(cluster) + 1, np.float32)
    for node in range(len(cluster)):
        if is_single[cluster[node]]:
            if group[wish[node]] < 0 or load[wish[node]] + weight[node] > cap:
                group[wish[node]], load[wish[node]] = cluster[node], 0
            cluster[node] = group[wish[node]]
            load[wish[node]] += weight[node]


@kernel
def _contract(
    graph: tuple,
    cluster: np.ndarray,
    grouping: tuple,
    first: int,
    stop: int,
    keep_rate: float,
    written_at: np.ndarray,
    new_indptr: np.ndarray,
    out: np.ndarray,
) -> int:
    indptr, neighbour, edge_weight = graph
    members, starts = grouping
    size = 0
    for own in range(first, stop):
        begin = size
        for member in range(starts[own], starts[own + 1]):
            for entry in range(indptr[members[member]], indptr[members[member] + 1]):
                other = cluster[neighbour[entry]]
                if other != own:
                    if written_at[other] < 0:
                        out[0, size], out[1, size], written_at[other] = other, 0, size
                        size += 1
                    out[1, written_at[other]] += edge_weight[entry] if len(edge_weight) else 1
        end, size = size, begin
        for at in range(begin, end):
            other = out[0, at]
            written_at[other] = -1
            if keep_rate >= 1 or unit(mix(mix(0, min(own, other)), max(own, other))) < keep_rate * out[1, at]:
                out[0, size], out[1, size] = other, out[1, at]
                size += 1
        new_indptr[own + 1] = new_indptr[own] + size - begin
    return size
