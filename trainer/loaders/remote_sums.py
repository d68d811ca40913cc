"""Has other hosts sum the outermost hop's features, so that one row travels for a node instead of one for each edge.

Only a node whose sampled neighbours are all on one other host is summed there. That host adds them in the order
that the layer would, so the result has the same bits on any cluster shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.common.kernel import kernel
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import last_not_above, sum_runs
from graphshard.server.rpc.bulk import LONGEST_RUN, Sums
from graphshard.server.tables import Table
from graphshard.trainer.sampling.neighbourhood import Neighbourhood

Scale = Callable[[Tensor], Tensor]  # from the sources' out-degrees to their weights


@dataclass(frozen=True)
class Folded:
    """The edges that were taken out of a hop, to be summed where their sources are."""

    dst: np.ndarray  # positions among the hop's destinations
    counts: np.ndarray  # the edges of each
    src: np.ndarray  # stored IDs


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
    is_summed = _choose(hop.indptr, hop.src, owner, is_free, least)
    nodes, indptr, src, *folded = _fold(sample.nodes, hop.indptr, hop.src, is_summed)
    hops = [*sample.hops[:-1], replace(hop, indptr=indptr, src=src, num_src=len(nodes))]
    return Neighbourhood(nodes, hops), Folded(*folded)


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
    """Which destinations to sum remotely. A row that is fetched anyway becomes free."""
    is_summed = np.zeros(len(indptr) - 1, np.bool_)
    is_free[: len(is_summed)] = True
    for node in range(len(is_summed)):
        low, high = indptr[node], indptr[node + 1]
        is_possible = least <= high - low <= LONGEST_RUN and owner[src[low]] >= 0
        for edge in range(low, high if is_possible else low):
            is_possible &= owner[src[edge]] == owner[src[low]] and src[edge] != node  # some layers treat loops apart
        is_summed[node] = is_possible
        for edge in range(low, low if is_possible else high):
            is_free[src[edge]] = True
    for node in range(len(is_summed)):
        if not is_summed[node]:
            continue
        spared = 0
        for edge in range(indptr[node], indptr[node + 1]):
            spared += not is_free[src[edge]]
        is_summed[node] = spared >= least
        for edge in range(indptr[node], indptr[node] if is_summed[node] else indptr[node + 1]):
            is_free[src[edge]] = True
    return is_summed


@kernel
def _fold(nodes: np.ndarray, indptr: np.ndarray, src: np.ndarray, is_summed: np.ndarray) -> tuple[np.ndarray, ...]:
    position = np.zeros(len(nodes), np.int32)
    num_dst = len(indptr) - 1
    dst, counts, ids = np.empty(num_dst, np.int64), np.empty(num_dst, np.int64), np.empty(len(src), np.int64)
    kept_indptr, kept, sums, summed, edges = np.zeros(num_dst + 1, np.int64), np.empty(len(src), np.int64), 0, 0, 0
    position[:num_dst] = 1
    for node in range(num_dst):
        low, high = indptr[node], indptr[node + 1]
        if is_summed[node]:
            dst[sums], counts[sums] = node, high - low
            sums += 1
            for edge in range(low, high):
                ids[summed] = nodes[src[edge]]
                summed += 1
        else:
            for edge in range(low, high):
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
