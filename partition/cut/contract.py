"""Makes each cluster a node of the next level, whose edges stay in scratch files."""

from functools import partial
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, save_array, windows
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.cut.level import SLICE_NODES, Level
from graphshard.partition.graph import buckets
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges
from graphshard.partition.workers.threads import in_threads

_HEAVIEST = 2**31 - 1  # of an edge
_AHEAD = 32  # how many entries ahead memory is prefetched


def contract(level: Level, cluster: np.ndarray, count: int, folder: Path, work: Work) -> Level:
    """The graph of the `count` clusters, with no loops and no repeats. Its files go to `folder`.

    The order of a node's entries depends on the workers, so nothing else may depend on that.
    """
    own = level.own

    def clusters_at(entries: np.ndarray) -> np.ndarray:
        home = cluster[own][np.searchsorted(level.indptr, entries, side="right") - 1]
        return home[home != cluster[level.neighbour[entries]]]

    def between_clusters(rows: tuple[int, int]) -> tuple[int, np.ndarray]:
        return 0, _between_clusters(level.graph, own.start, cluster, *rows)

    spilled = buckets.Buckets(folder / "buckets", cluster.dtype, 3, work)
    spilled.plan(count, len(level.neighbour), clusters_at)
    spilled.fill(between_clusters, windows(level.indptr, buckets.PIECE_RECORDS))

    indptr = ArrayWriter(folder / "indptr.npy", np.int64)
    neighbour = ArrayWriter(folder / "neighbour.npy", cluster.dtype)
    edge_weight = ArrayWriter(folder / "edge_weight.npy", np.int32)
    indptr.append(np.zeros(1))
    threads = work.threads_for(spilled.sorting_bytes + 4 * count)
    for ends, others, weights in in_threads(partial(_merge, spilled, count), range(len(spilled)), threads):
        indptr.append(ends + neighbour.rows)
        neighbour.append(others)
        edge_weight.append(weights)

    nodes = Ranges.at(work.group, spilled.starts)
    save_array(folder / "loads.npy", _cluster_loads(level, cluster[own], nodes))
    return Level(
        nodes=nodes,
        entries=work.group.sum(neighbour.rows),
        indptr=indptr.finish(),
        neighbour=neighbour.finish(),
        edge_weight=edge_weight.finish(),
        loads=map_array(folder / "loads.npy"),
    )


def _merge(spilled: buckets.Buckets, count: int, bucket: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _merge_repeats(*spilled.by_node(bucket, spilled.take(bucket)), count)


def _cluster_loads(level: Level, own_cluster: np.ndarray, coarse: Ranges) -> np.ndarray:
    """The summed loads of the clusters that this worker holds as `coarse` nodes."""
    loads = np.zeros((coarse.own_count, level.loads.shape[1]), np.int64)
    for rows in level.nodes.slices(SLICE_NODES):
        holders = coarse.holders(own_cluster[rows])
        clusters, added = coarse.group.shuffle(holders, own_cluster[rows], level.loads[rows])
        for total, column in zip(loads.T, added.T, strict=True):
            np.add.at(total, clusters - coarse.first, column)
    return loads


@kernel
def _between_clusters(graph: tuple, first: int, cluster: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Both clusters and the weight of each entry of the rows `start:stop` that joins two clusters."""
    indptr, neighbour, edge_weight = graph
    records = np.empty((indptr[stop] - indptr[start] + 1, 3), cluster.dtype)
    count = 0
    for row in range(start, stop):
        home = cluster[first + row]
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch_row(cluster, neighbour, entry + _AHEAD)
            other = cluster[neighbour[entry]]
            records[count, 0] = home
            records[count, 1] = other
            records[count, 2] = edge_weight[entry] if len(edge_weight) else 1
            count += other != home
    return records[:count]


@kernel
def _merge_repeats(records: np.ndarray, indptr: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add up the records of each pair. Returns where each node's entries end, their neighbours and their weights."""
    ends = np.empty(len(indptr) - 1, np.int64)
    neighbour = np.empty(len(records), records.dtype)
    weight = np.empty(len(records), np.int32)
    written_at = np.empty(count, np.int32)  # never cleared: a place counts only if it has that neighbour
    size = 0
    for row in range(len(ends)):
        begin = size
        for index in range(indptr[row], indptr[row + 1]):
            other = records[index, 1]
            place = begin + written_at[other]
            if not (begin <= place < size and neighbour[place] == other):
                place = size
                size += 1
                written_at[other] = place - begin
                neighbour[place] = other
                weight[place] = 0
            weight[place] = min(np.int64(weight[place]) + records[index, 2], _HEAVIEST)
        ends[row] = size
    return ends, neighbour[:size], weight[:size]
