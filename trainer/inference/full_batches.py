"""Evaluation batches with every neighbour, for users' models, and the degrees that their layers may read.

A batch lacks the in-edges of its outermost nodes, and all edges that lead out of it. Layers such as PyG's `GCNConv`
and DGL's `GraphConv` count those edges. Supplying them is costly, so a small trial first shows whether they matter.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import shuffled_range
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Neighbours, Query
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood, add_hop

_FIRST_SEEDS, _TRIAL_SEEDS, _TRIAL_FANOUT = 1024, 128, 2


@dataclass(frozen=True)
class DegreeReads:
    outermost_in: bool
    out: bool


def full_batches(
    client: GraphClient, nodes: np.ndarray, queries: Sequence[Query], budget: int, with_rim: bool
) -> Iterator[Neighbourhood]:
    """Yield samples with all neighbours, each within `budget` edges a hop unless it has one seed.

    `with_rim` adds one more hop, the rim: the in-edges of the outermost nodes.
    """
    size = _FIRST_SEEDS
    while len(nodes):
        reached = nodes[:size]
        hops: list[Hop] = []
        size = len(reached)
        for depth, query in enumerate([*queries, queries[-1]] if with_rim else queries):
            inner = len(hops[-1].indptr) - 1 if depth == len(queries) else 0  # these have their edges already
            edges = client.sample(reached[inner:], query)
            edges = Neighbours(np.pad(edges.counts, (inner, 0)), edges.columns)
            reached, hop = add_hop(reached, edges, client.manifest.num_nodes)
            hops.append(hop)
            if len(hop.src) > budget and size > 1:
                size //= 2
                break
        else:
            yield Neighbourhood(reached, hops)
            nodes = nodes[size:]
            size *= 2 if 3 * max(len(hop.src) for hop in hops) < budget else 1


def split_off_rim(subgraph: Subgraph) -> Subgraph:
    """Move the outermost block to `rim`: it then counts in `dgl_graph()` and `to_pyg()`, but is not in `blocks`."""
    rim, outermost, *rest = subgraph.blocks
    return replace(subgraph, blocks=[replace(outermost, num_src=rim.num_src), *rest], rim=rim)


def with_out_degrees(subgraph: Subgraph, by_hop: Sequence[Tensor]) -> Subgraph:
    """Attach whole-graph out-degrees to each block. `by_hop` has a row for each node, for each hop from the seeds."""
    blocks = zip(subgraph.blocks, reversed(by_hop), strict=True)
    rim = subgraph.rim and replace(subgraph.rim, out_degree=by_hop[-1])
    return replace(subgraph, blocks=[replace(b, out_degree=rows[: b.num_src]) for b, rows in blocks], rim=rim)


def try_degree_reads(
    client: GraphClient,
    nodes: np.ndarray,
    queries: Sequence[Query],
    budget: int,
    assemble: Callable[[Neighbourhood], Subgraph],
    model: Callable[[Subgraph], Tensor],
) -> DegreeReads:
    """Run `model` on a small sample around some of `nodes`, with and without each kind of missing edge."""
    if not len(nodes):
        return DegreeReads(False, False)
    seeds = nodes[shuffled_range(0, len(nodes), 0, min(len(nodes), _TRIAL_SEEDS))]
    few = [replace(query, fanout=tuple(_TRIAL_FANOUT * bool(n) for n in query.fanout)) for query in queries]
    sample = next(full_batches(client, seeds, few, budget, with_rim=True))
    rimmed = split_off_rim(assemble(sample))
    plain = replace(rimmed, rim=None)
    expected = model(plain)

    def changes(subgraph: Subgraph) -> bool:
        return not torch.allclose(model(subgraph), expected, rtol=1e-5, atol=1e-7)

    shape = (len(sample.nodes), max(len(plain.manifest.edge_types), 1))
    made_up = torch.arange(shape[0], device=expected.device)[:, None].expand(shape) % 7 + 3
    # If the sample lacks no such edges, the trial says nothing. Then assume that they matter.
    return DegreeReads(
        not len(sample.hops[-1].src) or changes(rimmed),
        not len(sample.hops[0].src) or changes(with_out_degrees(plain, [made_up] * len(queries))),
    )
