"""Chooses each node's part: METIS on a cleaned copy of the graph, then a rebalancing."""

from pathlib import Path

import numpy as np
from numba import njit

from graphshard.partition.adjacency import Adjacency
from graphshard.partition.balance import balance
from graphshard.partition.metis import run_metis


def cut_graph(graph: Adjacency, is_seed: np.ndarray, parts: int, seed: int, folder: Path) -> np.ndarray:
    nodes = len(is_seed)
    if parts == 1:
        return np.zeros(nodes, np.int32)
    # Each load is scaled so that a part's fair share of it is 1.
    loads = np.stack([np.ones(nodes), graph.stored, is_seed], axis=1)
    loads *= parts / np.maximum(loads.sum(axis=0), 1)
    indptr, neighbour, weight = _simple_graph(graph.indptr, graph.neighbour)
    if len(neighbour):
        # pymetis balances one weight only, so it gets the sum, and `balance` evens out each load.
        blend = np.ceil(loads.sum(axis=1) * (10 * nodes / parts))
        owner = run_metis((indptr, neighbour, weight, blend), parts, seed, folder)
    else:
        owner = (np.arange(nodes) % parts).astype(np.int32)
    del indptr, neighbour, weight
    balance(graph.indptr, graph.neighbour, loads, owner, parts)
    assert np.bincount(owner, minlength=parts).all()
    return owner


@njit(cache=True, nogil=True)
def _simple_graph(indptr: np.ndarray, neighbour: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Drop self loops and turn repeats into weights, as METIS requires but does not check."""
    nodes = len(indptr) - 1
    starts = np.zeros(nodes + 1, np.int64)
    targets, weights = np.empty(len(neighbour), np.int64), np.empty(len(neighbour), np.int64)
    written_at = np.full(nodes, -1, np.int64)
    size = 0
    for node in range(nodes):
        for entry in range(indptr[node], indptr[node + 1]):
            other = neighbour[entry]
            if written_at[other] >= starts[node]:
                weights[written_at[other]] += 1
            elif other != node:
                targets[size], weights[size], written_at[other] = other, 1, size
                size += 1
        starts[node + 1] = size
    return starts, targets[:size], weights[:size]
