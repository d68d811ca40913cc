"""Shares a host's nodes among its trainers, for passes over the whole graph."""

from collections.abc import Iterator

import numpy as np

from graphshard.partition.graph.adjacency import windows
from graphshard.trainer.runtime.supervisor import Runtime


def own_share(runtime: Runtime, marks: np.ndarray | None = None) -> np.ndarray:
    """This rank's share of its host's nodes, or of the marked ones. Each trainer gets about as many edges."""
    placement, parts = runtime.placement, runtime.client.local.parts.values()
    nodes = np.concatenate([np.empty(0, np.int64), *(np.arange(part.start, part.stop) for part in parts)])
    nodes = nodes if marks is None else nodes[marks[nodes] != 0]
    work = _work_before(runtime, nodes)
    return nodes[work[:-1] * placement.trainers_per_host // max(work[-1], 1) == placement.local_rank]


def in_windows(runtime: Runtime, nodes: np.ndarray, edges: int) -> Iterator[np.ndarray]:
    """Runs of this host's `nodes` with at most `edges` in-edges in all, or one node that has more."""
    return (nodes[start:stop] for start, stop in windows(_work_before(runtime, nodes), edges))


def _work_before(runtime: Runtime, nodes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(runtime.client.local.stored_degrees(nodes) + 1)])
