"""Finds clusters of bounded weight by label propagation.

Every worker holds each node's cluster and each cluster's weight. A cluster is named after the node that began it.
"""

from functools import partial

import numpy as np

from graphshard.common.compiled.hashing import mix, scramble
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.cut.level import SLICE_NODES, Level, prefetch_next, sweep
from graphshard.partition.work import Work

SWEEPS = 6  # at the most; the last one is for the nodes that are still alone

_FULL = 1 << 30  # the weight of a cluster that can take no more
_HUB_DEGREE = 1 << 18  # a node with more entries stays where it is, and others join it
_GROUP_SLOTS = 1 << 20
_HIGHEST_RATING = (1 << 30) - 1
_HASH_FACTOR = 0x2545F4914F6CDD1D


def find_clusters(level: Level, least: int, state: int, work: Work) -> tuple[np.ndarray, int]:
    """The cluster of each of the level's nodes, numbered from 0, and the number of clusters.

    A node's weight is its mean share of the loads. No cluster of several nodes weighs more than `1 / least`.
    """
    own = level.own
    cluster = np.arange(level.nodes.total, dtype=level.neighbour.dtype)
    cluster_weight = _node_weights(level, least, work)
    node_weight = cluster_weight[own].copy()
    labels = (cluster, cluster_weight)
    no_groups = np.zeros((0, 2), cluster.dtype)
    for turn in range(SWEEPS - 1):
        propose = partial(_propose, level.graph, own.start, node_weight, labels, mix(state, -turn - 1), False)
        moved = sum(_admit(moves, labels, no_groups) for moves in sweep(level, propose, mix(state, turn), work))
        work.advance(len(node_weight))
        if moved <= level.nodes.total // 100:
            break

    groups = np.full((min(level.nodes.total + 1, _GROUP_SLOTS), 2), -1, cluster.dtype)
    propose = partial(_propose, level.graph, own.start, node_weight, labels, state, True)
    for moves in sweep(level, propose, state, work):
        _admit(moves, labels, groups)
    return cluster, _renumber(cluster, cluster_weight)


def _node_weights(level: Level, least: int, work: Work) -> np.ndarray:
    """The weight of every node, from 1 to `_FULL`."""
    totals = work.group.all_reduce(level.loads.sum(axis=0))
    scale = _FULL * least / np.count_nonzero(totals) / np.maximum(totals, 1)
    weight = np.empty(level.nodes.total, np.int32)
    for rows in level.nodes.slices(SLICE_NODES):
        exact = sum(column * factor for column, factor in zip(level.loads[rows].T, scale, strict=True))
        weight[level.own][rows] = np.minimum(np.ceil(exact), _FULL)
    work.group.all_gather_into(weight, level.nodes.starts)
    return weight


def _renumber(cluster: np.ndarray, cluster_weight: np.ndarray) -> int:
    """Number the clusters that have a node from 0, in place. Returns their count. `cluster_weight` is used up."""
    number = cluster_weight.astype(cluster.dtype, copy=False)
    slices = [slice(start, start + SLICE_NODES) for start in range(0, len(cluster), SLICE_NODES)]
    count = 0
    for rows in slices:
        number[rows] = np.cumsum(number[rows] > 0) + (count - 1)
        count = int(number[rows][-1]) + 1
    for rows in slices:
        cluster[rows] = number[cluster[rows]]
    return count


@kernel
def _table_mask(degree: int) -> int:
    """One less than the slots of a hash table for a node with this many entries: a power of two, and mostly empty."""
    mask = 1023
    while mask < 2 * degree:
        mask = 2 * mask + 1
    return mask


@kernel
def _propose(
    graph: tuple, first: int, node_weight: np.ndarray, labels: tuple, state: int, is_last: bool, rows: np.ndarray
) -> np.ndarray:
    """The node, the new cluster and the node's weight, for each of `rows` that has more edges to a cluster with room.

    If `is_last`, each node that is alone names its favourite cluster, even a full one, or -1 if it has no edges.
    """
    indptr, neighbour, edge_weight = graph
    cluster, cluster_weight = labels
    longest = 0
    for row in rows:
        degree = indptr[row + 1] - indptr[row]
        longest = max(longest, degree * (degree <= _HUB_DEGREE))
    # A hash table of the clusters around one node, with the weight of its edges to each. An empty slot has 0.
    adjacent = np.empty(_table_mask(longest) + 1, cluster.dtype)
    rating = np.zeros(len(adjacent), np.int32)
    used_slots = np.empty(longest + 1, np.int32)
    moves = np.empty((len(rows), 3), cluster.dtype)
    move_count = 0
    for at in range(len(rows)):
        row = rows[at]
        node = first + row
        home = cluster[node]
        weight = node_weight[row]
        degree = indptr[row + 1] - indptr[row]
        if degree > _HUB_DEGREE or (is_last and cluster_weight[home] != weight):
            continue
        prefetch_next(indptr, neighbour, cluster, rows, at)

        # Both loops avoid branches that depend on the data, as those would take most of the time.
        mask = _table_mask(degree)
        count = 0
        for entry in range(indptr[row], indptr[row + 1]):
            if neighbour[entry] != node:
                other = cluster[neighbour[entry]]
                slot = other * _HASH_FACTOR >> 40 & mask
                while np.int64(rating[slot]) * (adjacent[slot] ^ other):
                    slot = (slot + 1) & mask
                adjacent[slot] = other
                used_slots[count] = slot
                count += rating[slot] == 0
                rating[slot] = min(rating[slot] + (edge_weight[entry] if len(edge_weight) else 1), _HIGHEST_RATING)

        best = -1 if is_last else home
        key = mix(state, node)
        for checks_room in range(2):
            best_score = 0
            for i in range(count):
                other = adjacent[used_slots[i]]
                if checks_room and other != home and cluster_weight[other] > _FULL - weight:
                    continue
                # A tie leaves the node at home, or else goes by a hash.
                draw = np.int64(scramble(np.uint32(other), np.uint32(key), np.uint32(key >> 32)))
                score = np.int64(rating[used_slots[i]]) << 33 | (other == home) << 32 | draw
                best = other if score > best_score else best
                best_score = max(score, best_score)
            if is_last or best == home or cluster_weight[best] <= _FULL - weight:
                break
            best = home
        for i in range(count):
            rating[used_slots[i]] = 0

        if best != home:
            moves[move_count, 0] = node
            moves[move_count, 1] = best
            moves[move_count, 2] = weight
            move_count += 1
    return moves[:move_count]


@kernel
def _admit(moves: np.ndarray, labels: tuple, groups: np.ndarray) -> int:
    """Make the moves in turn, as far as the clusters have room. Returns how many were made.

    With `groups`, nodes that their favourite does not take join each other, as the leaves of a star must. Each of its
    rows has a favourite, and the cluster that now collects its nodes.
    """
    cluster, cluster_weight = labels
    moved = 0
    for index in range(len(moves)):
        node = moves[index, 0]
        target = moves[index, 1]
        weight = moves[index, 2]
        home = cluster[node]
        if len(groups) and cluster_weight[home] != weight:
            continue  # another node has joined it meanwhile
        if target < 0 or not 0 < cluster_weight[target] <= _FULL - weight:
            if not len(groups):
                continue
            slot = (target + 1) % len(groups)
            favourite = target
            target = groups[slot, 1]
            if groups[slot, 0] != favourite or target < 0 or cluster_weight[target] > _FULL - weight:
                groups[slot, 0] = favourite
                groups[slot, 1] = home
                continue
        cluster_weight[home] -= weight
        cluster_weight[target] += weight
        cluster[node] = target
        moved += 1
    return moved
