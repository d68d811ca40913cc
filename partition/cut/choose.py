"""Chooses each node's part: coarsens the graph, has METIS cut the coarsest level, and refines the cut at each level."""

import shutil
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, save_array
from graphshard.common.compiled.hashing import Purpose, shuffled_range, stream
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.cut import clusters
from graphshard.partition.cut.assignment import PART_DTYPE
from graphshard.partition.cut.coarsest import cut_coarsest
from graphshard.partition.cut.contract import contract
from graphshard.partition.cut.level import NO_WEIGHTS, SLICE_NODES, Level
from graphshard.partition.cut.refine import refine
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.work import METIS_BYTES_PER_ENTRY, Shortage, Work

# The largest level that METIS gets. It is fixed, so that the cut does not depend on --memory, and fits the least.
_WHOLE_UP_TO = 1_500_000
_CLUSTERS_PER_PART = 64  # at the least, so that METIS can still balance
_STALLED = 0.95  # coarsening ends when a level keeps this share of the nodes


def cut_graph(graph: Adjacency, is_seed: np.ndarray, options: PartitionOptions, work: Work) -> np.ndarray:
    """Every node's part, the same on all workers. Parts get even shares of the nodes, edges and training nodes.

    `is_seed` marks the training nodes among those whose entries this worker holds.
    """
    node_count = graph.nodes.total
    if options.parts == 1:
        return np.zeros(node_count, PART_DTYPE)
    if options.method == "random":
        return _random_cut(node_count, options)

    folder = work.scratch / "levels"
    folder.mkdir()
    finest = _finest_level(graph, is_seed, folder / "loads.npy", work)
    room = _room_for_metis(finest, options, work)
    levels, own_clusters = _coarsen(finest, room, folder, options, work)

    work.watcher.stage("Cutting", 1)
    owner = cut_coarsest(levels[-1], room, options, work)

    # The coarsest level has been refined already, unless it was thinned out.
    to_refine = [level for level in levels if level.size > room]
    work.watcher.stage("Refining the cut", sum(level.entries for level in to_refine))
    for depth, level in reversed(list(enumerate(to_refine))):
        if depth < len(own_clusters):
            owner = _project(owner, level, own_clusters[depth], work)
        refine(level, owner, options.parts, stream(Purpose.CUT, options.seed, depth, 1), work)
        work.advance(len(level.neighbour))
    shutil.rmtree(folder, ignore_errors=True)
    return owner


def _random_cut(node_count: int, options: PartitionOptions) -> np.ndarray:
    """Deal the nodes out in a random order, to parts 0..n, n..0 and so on."""
    parts = options.parts
    owner = np.empty(node_count, PART_DTYPE)
    for start in range(0, node_count, SLICE_NODES):
        stop = min(start + SLICE_NODES, node_count)
        turn, place = np.divmod(np.arange(start, stop), parts)
        nodes = shuffled_range(stream(Purpose.CUT, options.seed), node_count, start, stop)
        owner[nodes] = np.where(turn % 2, parts - 1 - place, place)
    return owner


def _finest_level(graph: Adjacency, is_seed: np.ndarray, path: Path, work: Work) -> Level:
    """The graph itself, with its loads in the scratch file `path`."""
    loads = ArrayWriter(path, np.int64, (3,))
    for start in range(0, len(is_seed), SLICE_NODES):
        edges = graph.stored[start : start + SLICE_NODES]
        loads.append(np.stack([np.ones_like(edges), edges, is_seed[start : start + SLICE_NODES]], axis=1))
    entries = work.group.sum(len(graph.neighbour))
    return Level(graph.nodes, entries, graph.indptr, graph.neighbour, NO_WEIGHTS, loads.finish())


def _room_for_metis(level: Level, options: PartitionOptions, work: Work) -> int:
    """The largest `Level.size` that METIS is given."""
    if options.method != "metis":
        return _WHOLE_UP_TO
    if work.group.rank == 0 and level.size * METIS_BYTES_PER_ENTRY > work.spare:
        needed = (work.held + level.size * METIS_BYTES_PER_ENTRY) // 2**20 + 1
        raise Shortage(f"METIS needs --memory {needed}M to see this whole graph. Raise that, or drop --method metis.")
    return level.size


def _coarsen(
    level: Level, room: int, folder: Path, options: PartitionOptions, work: Work
) -> tuple[list[Level], list[np.ndarray]]:
    """The levels from `level` to one that fits `room` or shrinks no more, with their files in `folder`.

    Also returns, for each level but the last, the node in the next level of each of this worker's nodes.
    """
    levels = [level]
    own_clusters: list[np.ndarray] = []
    while level.size > room:
        depth = len(own_clusters)
        work.watcher.stage(f"Coarsening, level {depth + 1}", clusters.SWEEPS * level.nodes.total)
        state = stream(Purpose.CUT, options.seed, depth)
        cluster, count = clusters.find_clusters(level, options.parts * _CLUSTERS_PER_PART, state, work)
        if count >= _STALLED * level.nodes.total:
            break
        own_folder = folder / str(depth)
        own_folder.mkdir()
        save_array(own_folder / "cluster.npy", cluster[level.own])
        own_clusters.append(map_array(own_folder / "cluster.npy"))
        level = contract(level, cluster, count, own_folder, work)
        levels.append(level)
        del cluster
    return levels, own_clusters


def _project(coarse_owner: np.ndarray, level: Level, own_cluster: np.ndarray, work: Work) -> np.ndarray:
    """The part of each of the level's nodes: that of its cluster."""
    owner = np.empty(level.nodes.total, PART_DTYPE)
    for rows in level.nodes.slices(SLICE_NODES):
        owner[level.own][rows] = coarse_owner[own_cluster[rows]]
    work.group.all_gather_into(owner, level.nodes.starts)
    return owner
