"""Samples the neighbourhood of some nodes. A new way of sampling is a new `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import UNTIMED, Neighbours, Query
from graphshard.trainer.runtime.rounds import Round
from graphshard.trainer.sampling.joint import sample_jointly
from graphshard.trainer.sampling.neighbourhood import Excluded, Neighbourhood, add_hop

RandomKey = tuple[int, int]  # the run's random seed, and the step


@dataclass(frozen=True)
class SampleRequest:
    """What to sample from, and what to leave out."""

    roots: np.ndarray  # node IDs, distinct unless they differ in time
    random_key: RandomKey = (0, 0)
    excluded: Excluded | None = None
    times: np.ndarray | None = None  # of each root, for a sampler that reads them
    round: Round | None = None  # the steps that share their calls with this one. It changes no result

    def query_at(self, depth: int, query: Query) -> Query:
        """`query` with the random state of the hop that is `depth` hops from the roots."""
        return replace(query, state=stream(Purpose.SAMPLE, *self.random_key, depth))

    def draw(
        self, client: GraphClient, nodes: np.ndarray, depth: int, query: Query, before: np.ndarray = UNTIMED
    ) -> Neighbours:
        """The in-edges of `nodes` at one hop. The steps of a round must all draw the same hops."""
        query = self.query_at(depth, query)
        if self.round is None:
            return client.sample(nodes, query, before)
        return sample_jointly(client, self.round, nodes, query, before)


class Sampler(Protocol):
    def sample(self, request: SampleRequest) -> Neighbourhood:
        """The result must depend only on the request and the graph, not on the cut. Called from several threads."""


@dataclass(frozen=True)
class NeighbourSampler:
    """Draws in-edges hop by hop: uniformly, by weight or by LABOR, as the queries say.

    As in DGL, each hop samples every node reached so far.
    """

    client: GraphClient
    queries: Sequence[Query]  # from the roots outward

    def sample(self, request: SampleRequest) -> Neighbourhood:
        nodes = np.ascontiguousarray(request.roots)
        hops = []
        for depth, query in enumerate(self.queries):
            edges = request.draw(self.client, nodes, depth, query)
            if request.excluded:
                edges = request.excluded.remove_from(edges, nodes)
            nodes, hop = add_hop(nodes, edges, self.client.manifest.num_nodes, query.undrawn)
            hops.append(hop)
        return Neighbourhood(nodes, hops)
