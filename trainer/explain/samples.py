"""Gives each seed its own copy of the neighbourhood that `predict` reads, within a bound on memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphshard.partition.store.layout import layout_of
from graphshard.server.kernels.sampling import ALL, UNTIMED, Neighbours, Query
from graphshard.trainer.history.layout import history_widths
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood, add_hop
from graphshard.trainer.sampling.sampler import SampleRequest
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.pipelines import queries_for
from graphshard.trainer.tasks.task import Task

_FIRST_HOP_CAPS = (4096, 1024, 256, 64, 16, 4, 1)  # each further hop gets half of the one before
_LEAST_WIDTH = 64
_TRIAL_VALUES = 1 << 22
_OVERDRAW = 8  # a hop is drawn, and then counted, if it has at most this many times the edges allowed


@dataclass(frozen=True)
class Sample:
    """Neighbourhoods that share no node, so that one backward pass gives each seed's own gradients."""

    seeds: SeedBatch
    neighbourhood: Neighbourhood  # its roots are the seeds' nodes, row after row
    seed_of_node: np.ndarray


class BoundedSampler:
    """A `budget` is the most values that a sample's nodes may have, and also the edges of each of its hops."""

    def __init__(self, task: Task, with_boundary: bool = False) -> None:
        """`with_boundary` adds one more hop, with the in-edges of the outermost nodes."""
        self._client = task.client
        self._assembler = task.assembler.without_stored_hop()
        self._with_boundary = with_boundary
        self._queries = _prediction_queries(task)
        graph = task.plan.graph
        history = history_widths(task.plan)
        node_widths = [
            (layout_of(kind.features).input_width if kind.features else task.embeddings.width)
            + history.get(kind.name, 0)
            for kind in graph.vertex_types
        ]
        edge_widths = [
            layout_of(edge_set.features).input_width
            for edge_set in graph.edge_sets
            if edge_set.features and task.needs.edge_features
        ]
        self._node_width = max(_LEAST_WIDTH, task.config.hidden, *node_widths)
        self._edge_width = max(_LEAST_WIDTH, task.config.hidden, *edge_widths)

    def whole(self, seeds: SeedBatch, budget: int) -> Sample | None:
        """All that the seeds' predictions read, or None if that is over the budget."""
        return self._draw(seeds, self._queries, budget)

    def largest(self, seeds: SeedBatch, budget: int) -> Sample:
        """The whole neighbourhoods if they fit. Otherwise a fixed sample of the edges of the nodes that have most."""
        for queries in self._ever_smaller_queries():
            sample = self._draw(seeds, queries, budget)
            if sample:
                return sample
        raise AssertionError("a sample without edges always fits")

    def smallest(self, seeds: SeedBatch) -> Sample:
        """A sample with an edge or two of each node, for a trial."""
        sample = self._draw(seeds, [_capped(query, 1) for query in self._queries], _TRIAL_VALUES)
        return sample or self.largest(seeds, _TRIAL_VALUES)

    def _ever_smaller_queries(self) -> Iterator[list[Query]]:
        yield self._queries
        for cap in _FIRST_HOP_CAPS:
            yield [_capped(query, max(cap >> depth, 1)) for depth, query in enumerate(self._queries)]
        for reach in reversed(range(len(self._queries))):
            yield [_capped(query, int(depth < reach)) for depth, query in enumerate(self._queries)]

    def _draw(self, seeds: SeedBatch, queries: list[Query], budget: int) -> Sample | None:
        roots = seeds.nodes.size
        ends = seeds.nodes.shape[1]
        most_nodes = max(budget // self._node_width, roots)
        most_edges = budget // self._edge_width
        root_times = None if seeds.times is None else np.repeat(seeds.times, ends)
        queries = queries_for(queries, self._assembler)
        boundary = len(queries)
        if self._with_boundary:
            queries += queries[-1:]

        codes = seeds.nodes.ravel() * roots + np.arange(roots)  # a node and its root, as one number
        hops: list[Hop] = []
        for depth, query in enumerate(queries):
            nodes, root = np.divmod(codes, roots)
            # In the boundary, the inner nodes have their edges already.
            inner = hops[-1].num_dst if depth == boundary else 0
            before = UNTIMED if root_times is None else root_times[root[inner:]]
            if self._is_far_too_large(nodes[inner:], query, before, _OVERDRAW * most_edges):
                return None
            drawn = self._client.sample(nodes[inner:], query, before)
            counts = np.pad(drawn.counts, (inner, 0))
            edges = Neighbours(counts, [drawn.src * roots + np.repeat(root, counts), *drawn.columns[1:]])
            codes, hop = add_hop(codes, edges, int(edges.src.max(initial=codes.max())) + 1, query.undrawn)
            if len(hop.src) > most_edges or len(codes) > most_nodes:
                return None
            hops.append(hop)
        nodes, root = np.divmod(codes, roots)
        times = None if root_times is None else root_times[root]
        return Sample(seeds, Neighbourhood(nodes, hops, times), root // ends)

    def _is_far_too_large(self, nodes: np.ndarray, query: Query, before: np.ndarray, limit: int) -> bool:
        """Whether the query could draw over `limit` edges. It asks for degrees, so no hub's edges are ever held."""
        most = query.most_edges(len(self._client.manifest.edge_types))
        if most is not None and most * len(nodes) <= limit:
            return False
        degrees = self._client.degrees(nodes, query, before)
        return bool(degrees.clip(0, most).sum() > limit)


def _prediction_queries(task: Task) -> list[Query]:
    """Each hop's query with the random state that `predict` gives it, which differs by batch and by layer."""
    queries = task.target.evaluation_queries
    if not (task.target.timed or task.plan.model.embeds_every_node):
        return queries
    request = SampleRequest(np.empty(0, np.int64), MiniBatch.random_key)
    return [request.query_at(depth, query) for depth, query in enumerate(queries)]


def _capped(query: Query, cap: int) -> Query:
    return replace(query, fanout=tuple(cap if count == ALL else min(count, cap) for count in query.fanout))
