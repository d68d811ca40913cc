"""A sampled neighbourhood as arrays, and how a hop is added to one."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import Manifest
from graphshard.server.kernels.relabel import relabel
from graphshard.server.kernels.sampling import Neighbours

_EMPTY = np.empty(0, np.int64)
Column = np.ndarray | Tensor  # a tensor if it was sampled on the device


@dataclass(frozen=True)
class Hop:
    """Edges from the first `num_src` nodes of a neighbourhood to its first `num_dst`, in CSC form."""

    indptr: Column
    src: Column
    num_src: int
    edge_type: Column  # these three are empty unless the query asked for details
    edge_id: Column
    type_share: Column  # 1 over the number of edges that have this one's destination and type
    edge_time: np.ndarray = field(default_factory=lambda: _EMPTY)  # empty unless the query asked for it
    undrawn: Column | None = None  # see `Query.undrawn`

    @property
    def num_dst(self) -> int:
        return len(self.indptr) - 1


@dataclass(frozen=True)
class Neighbourhood:
    """The nodes and edges that were reached from some roots."""

    nodes: np.ndarray  # IDs: the roots, then the rest in the order reached. Distinct unless they differ in time
    hops: list[Hop]  # from the roots outward
    times: np.ndarray | None = None  # for each node, the time of the root that it was reached from

    @property
    def roots(self) -> np.ndarray:
        return self.nodes[: self.hops[0].num_dst] if self.hops else self.nodes


class Excluded:
    """Edges to remove from a sample, together with their reverses and repeats."""

    def __init__(self, manifest: Manifest, types: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        self.relation = manifest.relation_of_type
        self.codes = np.sort(_pair_codes(self.relation[types], src, dst))

    def remove_from(self, edges: Neighbours, nodes: np.ndarray) -> Neighbours:
        """The sampled in-edges of `nodes`, without the excluded ones."""
        dst = np.repeat(np.arange(len(nodes)), edges.counts)
        codes = _pair_codes(self.relation[edges.columns[1]], edges.src, nodes[dst])
        nearest = self.codes[np.searchsorted(self.codes[:-1], codes)]
        keep = nearest != codes
        counts = np.bincount(dst[keep], minlength=len(nodes))
        return Neighbours(counts, [column[keep] for column in edges.columns])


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
    """For each edge, 1 over the length of its run. Empty if the edges have no types."""
    if len(edges.columns) == 1:
        return np.empty(0)
    lengths = np.diff(run_starts(edges))
    return np.repeat(1 / lengths, lengths)


def add_hop(nodes: np.ndarray, edges: Neighbours, num_nodes: int, has_undrawn: bool = False) -> tuple[np.ndarray, Hop]:
    """Add the sources of `edges` to `nodes`. Returns the longer node list, and the edges as positions in it."""
    undrawn = None
    if has_undrawn:
        *columns, undrawn = edges.columns
        edges = Neighbours(edges.counts, columns)
    nodes, src = relabel(nodes, edges.src, num_nodes)
    indptr = np.zeros(len(edges.counts) + 1, np.int64)
    np.cumsum(edges.counts, out=indptr[1:])
    edge_type, edge_id = edges.columns[1:3] or (_EMPTY, _EMPTY)
    edge_time = edges.columns[3] if len(edges.columns) > 3 else _EMPTY
    return nodes, Hop(indptr, src, len(nodes), edge_type, edge_id, type_shares(edges), edge_time, undrawn)


def distinct(nodes: np.ndarray, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct IDs among `nodes` in the order first seen, and in the shape of `nodes` each one's position there."""
    found, positions = relabel(_EMPTY, nodes.ravel(), num_nodes)
    return found, positions.reshape(nodes.shape)
