"""Chooses each node's part: METIS on the graph or on a coarsened one, then a rebalancing."""

from functools import partial

import numpy as np

from graphshard.common.arrays import windows
from graphshard.common.compiled.hashing import Purpose, shuffled_range, stream
from graphshard.errors import InputError
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.cut.balance import balance
from graphshard.partition.cut.coarsen import Level, contract, find_clusters, unweighted
from graphshard.partition.cut.metis import run_metis
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.work import METIS_BYTES_PER_ENTRY, Work

# Past this size METIS takes most of the time and memory, and coarsening first cuts as well.
_WHOLE_UP_TO = 8 << 20
_CLUSTERS_PER_PART = 64  # at the least, so that METIS can still balance
_STALLED = 0.95
_LOPSIDED = 1.1
MOST_METIS_RUNS = 2  # with the training nodes weighted, and without


def deal_out(order: np.ndarray, parts: int) -> np.ndarray:
    """Assign the items in `order` to parts 0..n, n..0 and so on, which balances what they are sorted by."""
    turn, seat = np.divmod(np.arange(len(order)), parts)
    owner = np.empty(len(order), np.int32)
    owner[order] = np.where(turn % 2, parts - 1 - seat, seat)
    return owner


def cut_graph(graph: Adjacency, is_seed: np.ndarray, options: PartitionOptions, work: Work) -> np.ndarray:
    nodes, parts = len(is_seed), options.parts
    work.watcher.stage("Cutting", 3)
    if parts == 1:
        return np.zeros(nodes, np.int32)
    if options.method == "random":
        return deal_out(shuffled_range(stream(Purpose.CUT, options.seed), nodes, 0, nodes), parts)
    # Each load is scaled so that a part's fair share of it is 1.
    loads = np.empty((nodes, 3), np.float32)
    for column, load in enumerate((np.ones(nodes, np.bool_), graph.stored, is_seed)):
        loads[:, column] = load * (parts / max(load.sum(), 1))
    level, coarse_node = _shrink(unweighted(graph.indptr, graph.neighbour, loads.sum(1, np.float64)), options, work)
    work.advance(1)
    # pymetis balances one weight only, so it gets the loads' sum, and `balance` evens out each of them.
    owners = [_initial_cut(level, level.node_weight, options, work)[coarse_node]]
    if is_seed.any() and np.bincount(owners[0], loads[:, 2]).max() > _LOPSIDED:
        # The training nodes sit together. Moving just them afterwards may cut less than weighting them did.
        owners.append(_initial_cut(level, np.bincount(coarse_node, loads[:, :2].sum(1)), options, work)[coarse_node])
    work.advance(1)
    del level, coarse_node
    for owner in owners:
        balance(graph.indptr, graph.neighbour, loads, owner, parts)
        assert np.bincount(owner, minlength=parts).all()
    return min(owners, key=partial(_edges_cut, graph)) if len(owners) > 1 else owners[0]


def _initial_cut(level: Level, weight: np.ndarray, options: PartitionOptions, work: Work) -> np.ndarray:
    if not len(level.neighbour):
        return deal_out(np.argsort(weight, kind="stable"), options.parts)
    whole_weight = np.ceil(weight * (10 * len(weight) / options.parts))
    arrays = (level.indptr, level.neighbour, level.edge_weight, whole_weight)
    return run_metis(arrays, options.parts, options.seed, work.scratch)


def _edges_cut(graph: Adjacency, owner: np.ndarray) -> int:
    total = 0
    for start, stop in windows(graph.indptr, 1 << 20):
        own = np.repeat(owner[start:stop], np.diff(graph.indptr[start : stop + 1]))
        total += int(np.count_nonzero(own != owner[graph.neighbour[graph.indptr[start] : graph.indptr[stop]]]))
    return total


def _shrink(level: Level, options: PartitionOptions, work: Work) -> tuple[Level, np.ndarray]:
    """A graph small enough for METIS, without loops or repeats, and each original node's node in it."""
    room = work.spare // METIS_BYTES_PER_ENTRY
    if options.method == "metis" and level.size > room:
        needed = (work.held + level.size * METIS_BYTES_PER_ENTRY) // 2**20 + 1
        raise InputError(f"METIS needs --memory {needed}M to see this whole graph. Raise that, or drop --method metis.")
    room = room if options.method == "metis" else min(room, _WHOLE_UP_TO)
    coarse_node = np.arange(len(level.node_weight), dtype=level.neighbour.dtype)
    cap, depth = level.node_weight.sum() / (options.parts * _CLUSTERS_PER_PART), 0
    while level.size > room:
        cluster = find_clusters(level, cap, stream(Purpose.CUT, options.seed, depth))
        if cluster.max() >= _STALLED * len(cluster):
            break
        level, coarse_node = contract(level, cluster, work.scratch / f"level-{depth}"), cluster[coarse_node]
        depth += 1
    if not depth or level.size > room:
        total = level.edge_weight.sum() if depth else len(level.neighbour)
        keep_rate = 1.0 if level.size <= room else room / 2 / max(total, 1)
        same = np.arange(len(level.node_weight), dtype=level.neighbour.dtype)
        level = contract(level, same, work.scratch / "cleaned", keep_rate)
    return level, coarse_node
