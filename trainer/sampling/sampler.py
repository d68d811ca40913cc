"""From a step's seeds to their neighbourhood. A new way of sampling is a new `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.server.client import GraphClient
from graphshard.server.kernels.relabel import relabel
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.sampling.neighbourhood import Excluded, Neighbourhood, add_hop


@dataclass(frozen=True)
class SampleRequest:
    seeds: np.ndarray  # distinct node IDs
    key: tuple[int, int] = (0, 0)  # the run's random seed, and the step
    excluded: Excluded | None = None
    times: np.ndarray | None = None  # of each seed, for a timed sampler; a node may then come once for each time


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


@dataclass(frozen=True)
class TimedSampler:
    """A seed sees only nodes and edges from strictly before its time, at every hop.

    A node that is reached for two seed times is two nodes of the sample.
    """

    client: GraphClient
    queries: Sequence[Query]

    def sample(self, request: SampleRequest) -> Neighbourhood:
        assert request.times is not None and not request.excluded
        moments, moment = np.unique(request.times, return_inverse=True)
        count, hops = max(len(moments), 1), []
        pairs = request.seeds * count + moment  # a node and a time, as one number
        for depth, query in enumerate(self.queries):
            nodes, moment = np.divmod(pairs, count)
            query = replace(query, state=stream(Purpose.SAMPLE, *request.key, depth))
            edges = self.client.sample(nodes, query, moments[moment])
            edges.columns[0] = edges.src * count + np.repeat(moment, edges.counts)
            pairs, hop = add_hop(pairs, edges, self.client.manifest.num_nodes * count)
            hops.append(hop)
        nodes, moment = np.divmod(pairs, count)
        return Neighbourhood(nodes, hops, moments[moment])


def host_sampler(client: GraphClient, queries: Sequence[Query], timed: bool) -> Sampler:
    return (TimedSampler if timed else NeighbourSampler)(client, queries)


def distinct_seeds(
    nodes: np.ndarray, times: np.ndarray | None, num_nodes: int
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The distinct nodes, or pairs of node and time; their times; and the position of each of `nodes` among them."""
    if times is None:
        seeds, positions = relabel(np.empty(0, np.int64), nodes, num_nodes)
        return seeds, None, positions
    moments, moment = np.unique(times, return_inverse=True)
    count = max(len(moments), 1)
    pairs, positions = relabel(np.empty(0, np.int64), nodes * count + moment, num_nodes * count)
    return pairs // count, moments[pairs % count], positions
