"""The stages for seeds that have times. A seed sees only what was known strictly before its time, at every hop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphshard.common.compiled.hashing import mix_each
from graphshard.partition.store.manifest import ALWAYS, NEVER, Clock
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import id_of_draw_key_table, node_time_table
from graphshard.trainer.history.reader import HistoryReader
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.sampling.negatives import (
    DESTINATION,
    NodeDistribution,
    Population,
    Uniform,
    random_bits,
    with_negatives,
)
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood, add_hop, distinct
from graphshard.trainer.sampling.sampler import SampleRequest
from graphshard.trainer.sampling.seed_batch import SeedBatch

_TRIES = 32  # to draw a node that exists at the edge's time


def add_times(batch: MiniBatch, with_times: Callable[[SeedBatch], SeedBatch]) -> MiniBatch:
    """Look up each seed's time."""
    return replace(batch, seeds=with_times(batch.seeds))


def find_roots_in_time(batch: MiniBatch, num_nodes: int) -> MiniBatch:
    """Take each needed node as a root, once for each time at which it is needed."""
    assert batch.seeds.times is not None
    times, time_of_seed = np.unique(batch.seeds.times, return_inverse=True)
    count = max(len(times), 1)
    codes, output_rows = distinct(batch.nodes * count + time_of_seed[:, None], num_nodes * count)
    roots, time_of_root = np.divmod(codes, count)
    return replace(batch, roots=roots, root_times=times[time_of_root], output_rows=output_rows)


@dataclass(frozen=True)
class TimedSampler:
    """A `Sampler` for roots with times. Roots of one time form a group, and each group has its own copy of a node."""

    client: GraphClient
    queries: Sequence[Query]  # from the roots outward
    disjoint: bool = False  # each root is a group of its own, so that no other root changes its subgraph

    def sample(self, request: SampleRequest) -> Neighbourhood:
        assert request.times is not None and not request.excluded
        if self.disjoint:
            group_times = request.times
            group = np.arange(len(group_times))
        else:
            group_times, group = np.unique(request.times, return_inverse=True)
        groups = max(len(group_times), 1)
        codes = request.roots * groups + group  # a node and its group, as one number
        hops = []
        for depth, query in enumerate(self.queries):
            nodes, group = np.divmod(codes, groups)
            edges = request.draw(self.client, nodes, depth, query, group_times[group])
            edges.columns[0] = edges.src * groups + np.repeat(group, edges.counts)
            codes, hop = add_hop(codes, edges, self.client.manifest.num_nodes * groups, query.undrawn)
            hops.append(hop)
        nodes, group = np.divmod(codes, groups)
        return Neighbourhood(nodes, hops, group_times[group])


@dataclass(frozen=True)
class DegreesInTime:
    """A `DegreeSource` that counts the edges before each node's time.

    Out-edges are not stored by time, so the in-degree stands for both degrees.
    """

    client: GraphClient
    query: Query

    def of(self, sample: Neighbourhood, rows: np.ndarray | slice) -> np.ndarray:
        assert sample.times is not None
        in_degrees = self.client.degrees(sample.nodes[rows], self.query, sample.times[rows])
        return np.repeat(in_degrees[:, None], 2, axis=1)


def add_ages(batch: MiniBatch, assembler: Assembler) -> MiniBatch:
    """Move the times of the seeds and roots to the device, and give each edge its age at the time of its root."""
    clock = assembler.features.client.manifest.clock
    times = batch.sample.times
    assert clock and times is not None and batch.root_times is not None and batch.seeds.times is not None
    blocks = []
    for block, hop in zip(batch.subgraph.blocks, reversed(batch.sample.hops), strict=True):
        ages = assembler.mover.move(_ages(hop, times, clock)).to(assembler.needs.dtype)
        blocks.append(replace(block, edge_data={"age": ages}))
    root_times = assembler.mover.move(_in_units(batch.root_times, clock))
    seed_times = assembler.mover.move(_in_units(batch.seeds.times, clock))
    subgraph = replace(batch.subgraph, blocks=blocks, seed_times=root_times)
    return replace(batch, subgraph=subgraph, seed_times=seed_times)


def add_history(batch: MiniBatch, reader: HistoryReader, assembler: Assembler) -> MiniBatch:
    """Give each node of the sample the figures of its past, at the time of its root."""
    assert batch.sample.times is not None
    with batch.cost.timing("fetch"):
        by_type = reader.of_nodes(batch.sample.nodes, batch.sample.times)
    history = {name: assembler.mover.move(rows).to(assembler.needs.dtype) for name, rows in by_type.items()}
    return replace(batch, subgraph=replace(batch.subgraph, history=history))


def add_pair_history(batch: MiniBatch, reader: HistoryReader, assembler: Assembler) -> MiniBatch:
    """Give each pair the figures of its past. Outside training, a seed's first node pairs with each of its others."""
    assert batch.seeds.times is not None
    if batch.nodes.ndim == 3:
        src, dst = batch.nodes
    else:
        src, dst = np.broadcast_arrays(batch.nodes[:, :1], batch.nodes[:, 1:])
    with batch.cost.timing("fetch"):
        rows = reader.of_pairs(src.ravel(), dst.ravel(), np.repeat(batch.seeds.times, src.shape[1]))
    figures = assembler.mover.move(rows.reshape(*src.shape, rows.shape[1])).to(assembler.needs.dtype)
    return replace(batch, subgraph=replace(batch.subgraph, pair_history=figures))


def _ages(hop: Hop, node_times: np.ndarray, clock: Clock) -> np.ndarray:
    """How long before its destination's time each edge came. An edge without a time is infinitely old."""
    elapsed = np.repeat(node_times[: hop.num_dst], np.diff(hop.indptr)) - hop.edge_time
    return np.where(hop.edge_time == ALWAYS, np.inf, _in_units(elapsed, clock))


def _in_units(ticks: np.ndarray, clock: Clock) -> np.ndarray:
    """Stored times as seconds, or in the user's own unit. What has no time is at minus infinity."""
    return np.where(ticks == ALWAYS, -np.inf, ticks / 10**clock.decimals)


class TimedNegativeSampler:
    """Makes each negative by replacing the destination, since the question is whom the source picks at that time.

    An edge from before the test period draws among the nodes from before it, so that not even their number tells of it.
    """

    def __init__(self, client: GraphClient, count: int, distribution: Callable[[Population], NodeDistribution]) -> None:
        manifest = client.manifest
        assert manifest.clock
        before_test = Population(client, id_of_draw_key_table(manifest), manifest.draw_key_starts)
        self._client = client
        self._count = count
        self._test_from = NEVER if manifest.clock.test_from is None else manifest.clock.test_from
        self._has_early_nodes = np.diff(before_test.starts)[manifest.end_types[:, DESTINATION]] > 0  # by edge type
        self._early = distribution(before_test)
        self._late = distribution(Population.everyone(client))

    def pairs(self, edges: SeedBatch, step_edges: SeedBatch, state: int) -> np.ndarray:
        """As `NegativeSampler.pairs`."""
        nodes = self.destinations(edges, step_edges, state)
        return with_negatives(edges, np.full_like(nodes, DESTINATION), nodes)

    def destinations(self, edges: SeedBatch, step_edges: SeedBatch, state: int) -> np.ndarray:
        """Node IDs of shape (edges, count). A node that does not exist before its edge's time is drawn again.

        If no other is found, the edge's own destination stands in.
        """
        assert edges.times is not None and edges.draw_keys is not None
        times = np.maximum(edges.times, ALWAYS + 1)
        bits = random_bits(state, edges.draw_keys, self._count) >> 1
        nodes = self._draw(edges, bits, step_edges)
        edge, column = np.indices(bits.shape).reshape(2, -1)  # of the draws that are not yet accepted
        for turn in range(_TRIES):
            is_late = self._client.fetch(node_time_table(), nodes[edge, column]) >= times[edge]
            edge = edge[is_late]
            column = column[is_late]
            if not len(edge):
                break
            new_bits = mix_each(turn, bits[edge, column])
            nodes[edge, column] = self._draw(edges[edge], new_bits[:, None], step_edges)[:, 0]
        nodes[edge, column] = edges.dst[edge]
        return nodes

    def _draw(self, edges: SeedBatch, bits: np.ndarray, step_edges: SeedBatch) -> np.ndarray:
        assert edges.times is not None
        is_early = (edges.times < self._test_from) & self._has_early_nodes[edges.types]
        ends = np.full_like(bits, DESTINATION)
        nodes = np.empty_like(bits)
        for distribution, rows in ((self._early, is_early), (self._late, ~is_early)):
            if rows.any():
                nodes[rows] = distribution.draw(edges[rows], ends[rows], bits[rows], step_edges)
        return nodes


def draw_destinations(client: GraphClient, seeds: SeedBatch, count: int, state: int) -> np.ndarray:
    """For each seed edge, `count` uniformly drawn destinations that exist before its time."""
    return TimedNegativeSampler(client, count, Uniform).destinations(seeds, seeds, state)
