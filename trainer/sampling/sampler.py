"""From a step's seeds to their neighbourhood. A new way of sampling is a new `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from graphshard.common.hashing import Purpose, stream
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.sampling.neighbourhood import Excluded, Neighbourhood, add_hop


@dataclass(frozen=True)
class SampleRequest:
    seeds: np.ndarray  # distinct node IDs
    key: tuple[int, int] = (0, 0)  # the run's random seed, and the step
    excluded: Excluded | None = None


class Sampler(Protocol):
    def sample(self, request: SampleRequest) -> Neighbourhood:
        """The result must depend only on the request and the graph, not on the cut. Called from several threads."""


@dataclass(frozen=True)
class NeighbourSampler:
    """Draws in-edges hop by hop, uniformly or by weight. As in DGL, each hop samples every node reached so far."""

    client: GraphClient
    queries: Sequence[Query]  # from the seeds outward

    def sample(self, request: SampleRequest) -> Neighbourhood:
        nodes, hops = np.ascontiguousarray(request.seeds), []
        for depth, query in enumerate(self.queries):
            edges = self.client.sample(nodes, replace(query, state=stream(Purpose.SAMPLE, *request.key, depth)))
            edges = request.excluded.remove_from(edges, nodes) if request.excluded else edges
            nodes, hop = add_hop(nodes, edges, self.client.manifest.num_nodes)
            hops.append(hop)
        return Neighbourhood(nodes, hops)
