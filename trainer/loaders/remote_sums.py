"""Has other hosts sum the outermost hop's features, so that one row travels for a node instead of one for each edge.

A node's leading neighbours are summed there, as far as they are all on one other host. That host adds them in the
order that the layer would, and the layer goes on from that sum, so the result has the same bits on any cluster shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.common.compiled.kernel import kernel
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import last_not_above, sum_runs
from graphshard.server.kernels.sampling import concatenated_ranges
from graphshard.server.rpc.bulk import LONGEST_RUN, Sums
from graphshard.server.tables import Table
from graphshard.trainer.sampling.neighbourhood import Neighbourhood

Scale = Callable[[Tensor], Tensor]  # from the sources' out-degrees to their weights
_PASSES = 2  # dropping a sum fetches its rows, which may make an earlier sum needless


@dataclass(frozen=True)
class Folded:
    """The edges that were taken out of a hop, to be summed where their sources are."""

    dst: np.ndarray  # positions among the hop's destinations
    counts: np.ndarray  # how many leading edges of each
    src: np.ndarray  # stored IDs
    rest: np.ndarray  # these three are as in `Summed`
    order: np.ndarray
    indptr: np.ndarray


def fold(
    sample: Neighbourhood, client: GraphClient, least: int, is_near: Callable[[np.ndarray], np.ndarray]
) -> tuple[Neighbourhood, Folded]:
    """The sample without such edges, and without the nodes that only they reach.

    A sum must spare at least `least` rows. `is_near` says which remote nodes' rows this host has already.
    """
    hop, starts = sample.hops[-1], client.manifest.part_starts
    assert isinstance(hop.indptr, np.ndarray) and isinstance(hop.src, np.ndarray)
    owner = _owners(sample.nodes, starts[:-1], client.remote_owners)
    is_free, remote = np.zeros(len(owner), np.bool_), np.flatnonzero(owner >= 0)
    is_free[remote] = is_near(sample.nodes[remote])
    leading = _choose(hop.indptr, hop.src, owner, is_free, least)
    nodes, indptr, src, *folded = _fold(sample.nodes, hop.indptr, hop.src, leading)
    hops = [*sample.hops[:-1], replace(hop, indptr=indptr, src=src, num_src=len(nodes))]
    dst, counts, ids = folded
    return Neighbourhood(nodes, hops), Folded(dst, counts, ids, *_continuation(indptr, dst))


def _continuation(indptr: np.ndarray, dst: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`rest`, `order` and `indptr`, as in `Summed`."""
    rest = concatenated_ranges(indptr[dst], indptr[dst + 1])
    before = np.append(0, np.cumsum(indptr[dst + 1] - indptr[dst]))
    order = np.insert(len(dst) + np.arange(len(rest)), before[:-1], np.arange(len(dst)))
    return rest, order, before + np.arange(len(before))


def fetch_sums(client: GraphClient, table: Table, folded: Folded, weights: Tensor) -> np.ndarray:
    return client.sums(table, folded.src, Sums(folded.counts, weights.numpy()))


def gives_same_bits(scale: Scale | None, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a server's sum equals this device's. With weights, that depends on how this torch rounds."""
    random, count = np.random.default_rng(0), 64
    rows, degrees = torch.tensor(random.standard_normal((count, width))).to(dtype), torch.arange(count, dtype=dtype)
    scale = scale or torch.ones_like
    theirs = sum_runs(rows.numpy(), np.array([count]), scale(degrees).numpy())
    index, weights = torch.arange(count, device=device), scale(degrees.to(device))
    ours = F.embedding_bag(index, rows.to(device), index[:1], mode="sum", per_sample_weights=weights)
    return np.array_equal(ours.cpu().numpy(), theirs)


@kernel
def _owners(nodes: np.ndarray, starts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    owner = np.empty(len(nodes), np.int16)
    for i in range(len(nodes)):
        owner[i] = owners[last_not_above(starts, nodes[i])]
    return owner


@kernel
def _choose(indptr: np.ndarray, src: np.ndarray, owner: np.ndarray, is_free: np.ndarray, least: int) -> np.ndarray:
    """How many of each destination's leading edges to sum remotely. A row that is fetched anyway becomes free."""
    leading = np.zeros(len(indptr) - 1, np.int64)
    is_free[: len(leading)] = True
    for node in range(len(leading)):
        low, high = indptr[node], indptr[node + 1]
        end, last = low, min(high, low + LONGEST_RUN)
        while end < last and 0 <= owner[src[end]] == owner[src[low]] and src[end] != node:  # layers treat loops apart
            end += 1
        leading[node] = end - low if end - low >= least else 0
        for edge in range(low + leading[node], high):
            is_free[src[edge]] = True
    for _ in range(_PASSES):
        for node in range(len(leading)):
            spared = 0
            for edge in range(indptr[node], indptr[node] + leading[node]):
                spared += not is_free[src[edge]]
            if leading[node] and spared < least:
                for edge in range(indptr[node], indptr[node] + leading[node]):
                    is_free[src[edge]] = True
                leading[node] = 0
    return leading


@kernel
def _fold(nodes: np.ndarray, indptr: np.ndarray, src: np.ndarray, leading: np.ndarray) -> tuple[np.ndarray, ...]:
    position = np.zeros(len(nodes), np.int32)
    num_dst = len(indptr) - 1
    dst, counts, ids = np.empty(num_dst, np.int64), np.empty(num_dst, np.int64), np.empty(len(src), np.int64)
    kept_indptr, kept, sums, summed, edges = np.zeros(num_dst + 1, np.int64), np.empty(len(src), np.int64), 0, 0, 0
    position[:num_dst] = 1
    for node in range(num_dst):
        low, middle, high = indptr[node], indptr[node] + leading[node], indptr[node + 1]
        if leading[node]:
            dst[sums], counts[sums] = node, leading[node]
            sums += 1
            for edge in range(low, middle):
                ids[summed] = nodes[src[edge]]
                summed += 1
        for edge in range(middle, high):
            kept[edges], position[src[edge]] = src[edge], 1
            edges += 1
        kept_indptr[node + 1] = edges
    kept_nodes, count = np.empty(len(nodes) + 1, np.int64), 0
    for i in range(len(nodes)):
        is_kept, kept_nodes[count], position[i] = position[i], nodes[i], count
        count += is_kept
    for edge in range(edges):
        kept[edge] = position[kept[edge]]
    return kept_nodes[:count], kept_indptr, kept[:edges], dst[:sums].copy(), counts[:sums].copy(), ids[:summed].copy()
