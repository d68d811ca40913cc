"""Counts the in-edges that a query could draw, by binary search."""

import numpy as np

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import ALWAYS
from graphshard.partition.store.part import Part
from graphshard.server.kernels.bits import members_before
from graphshard.server.kernels.sampling import NO_TIMES, Query, end_of_type, first_from


def are_counted(part: Part, query: Query, span: slice) -> np.ndarray:
    """Which of the part's edges in `span` are in the query's view, could be drawn, and are no self loops."""
    edges = np.arange(span.start, span.stop, dtype=part["indptr"].dtype)
    counted = part["src"][span] != np.searchsorted(part["indptr"], edges, side="right") - 1 + part.start
    counted &= part["edge_flags"][span] & int(query.view) == int(query.view)
    return counted & (part["edge_weight"][span] > 0) if query.weighted else counted


def count_part(part: Part, nodes: np.ndarray, query: Query, counted: np.ndarray, before: np.ndarray) -> np.ndarray:
    """`counted` is the set of edges that `are_counted`. Types with a fan-out of 0 are left out."""
    fanout = np.resize(np.array(query.fanout, np.int64), max(len(part.manifest.edge_types), 1))
    in_time = part["edge_time"] if query.timed else NO_TIMES, before, query.window
    return _count(part["indptr"], part["edge_type"], counted, nodes - part.start, fanout, in_time)


@kernel
def _count(
    indptr: np.ndarray, edge_type: np.ndarray, counted: np.ndarray, rows: np.ndarray, fanout: np.ndarray, in_time: tuple
) -> np.ndarray:
    edge_time, before, window = in_time
    counts = np.zeros(len(rows), np.int64)
    for i in range(len(rows)):
        low, end = indptr[rows[i]] + 0, indptr[rows[i] + 1] + 0  # as 64 bits
        while low < end:
            high = following = end_of_type(edge_type, low, end)
            gap = after_gap = low  # the edges that have a time, and are older than the window
            if len(before):
                gap = after_gap = first_from(edge_time, low, high, ALWAYS + 1)
                high = first_from(edge_time, gap, high, before[i])
                if window:
                    after_gap = first_from(edge_time, gap, high, before[i] - window)
            if fanout[edge_type[low]]:
                counts[i] += members_before(counted, gap) - members_before(counted, low)
                counts[i] += members_before(counted, high) - members_before(counted, after_gap)
            low = following
    return counts
