"""A sampled neighbourhood as arrays, and how a hop is added to one."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import Manifest
from graphshard.server.kernels.relabel import relabel
from graphshard.server.kernels.sampling import Neighbours

_NONE = np.empty(0, np.int64)
Column = np.ndarray | Tensor  # a tensor if it was sampled on the device


@dataclass(frozen=True)
class Hop:
    """Edges from the first `num_src` nodes of a neighbourhood to its first `len(indptr) - 1`."""

    indptr: Column
    src: Column
    num_src: int
    edge_type: Column  # these three are empty unless the query asked for details
    edge_id: Column
    type_share: Column  # 1 over the number of edges that have this one's destination and type
    edge_time: np.ndarray = field(default_factory=lambda: _NONE)  # in a timed sample


@dataclass(frozen=True)
class Neighbourhood:
    nodes: np.ndarray  # IDs, distinct unless timed: the seeds, then the rest in the order reached
    hops: list[Hop]  # from the seeds outward
    times: np.ndarray | None = None  # in a timed sample: for each node, the time of the seed that it was reached for


class Excluded:
    """Edges to remove from a sample, together with their reverses and repeats."""

    def __init__(self, manifest: Manifest, types: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        self.relation = manifest.relation_of_type
        self.codes = np.sort(_pair_codes(self.relation[types], src, dst))

    def remove_from(self, edges: Neighbours, nodes: np.ndarray) -> Neighbours:
        owner = np.repeat(np.arange(len(nodes)), edges.counts)
        codes = _pair_codes(self.relation[edges.columns[1]], edges.src, nodes[owner])
        keep = self.codes[np.searchsorted(self.codes[:-1], codes)] != codes
        return Neighbours(np.bincount(owner[keep], minlength=len(nodes)), [column[keep] for column in edges.columns])


@kernel
def _pair_codes(relation: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """63-bit hashes of (relation, unordered pair). A collision could only exclude one edge more."""
    codes = np.empty(len(src), np.int64)
    for i in range(len(src)):
        codes[i] = mix(mix(mix(relation[i], 0), min(src[i], dst[i])), max(src[i], dst[i]))
    return codes


def run_starts(edges: Neighbours) -> np.ndarray:
    """Where each run of edges with one destination and type starts, and then the number of edges."""
    types = edges.columns[1]
    starts_run = np.ones(len(types) + 1, np.bool_)
    starts_run[1:-1] = types[1:] != types[:-1]
    starts_run[np.cumsum(edges.counts)] = True
    return np.flatnonzero(starts_run)


def type_shares(edges: Neighbours) -> np.ndarray:
    if len(edges.columns) == 1:
        return np.empty(0)
    lengths = np.diff(run_starts(edges))
    return np.repeat(1 / lengths, lengths)


def add_hop(nodes: np.ndarray, edges: Neighbours, num_nodes: int) -> tuple[np.ndarray, Hop]:
    """Add the sources of `edges` to `nodes`. Returns the longer node list, and the edges as positions in it."""
    nodes, src = relabel(nodes, edges.src, num_nodes)
    indptr = np.zeros(len(edges.counts) + 1, np.int64)
    np.cumsum(edges.counts, out=indptr[1:])
    edge_type, edge_id = edges.columns[1:3] or (_NONE, _NONE)
    return nodes, Hop(indptr, src, len(nodes), edge_type, edge_id, type_shares(edges), *edges.columns[3:])
