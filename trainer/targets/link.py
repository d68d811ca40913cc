"""The target of link prediction: which pairs of nodes are joined. With it, the stages that only its batches have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.errors import InputError
from graphshard.partition.store.manifest import NEVER, Manifest, Split
from graphshard.server.client import GraphClient
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_time_table
from graphshard.trainer.config.settings import NegativeSource, TrainConfig
from graphshard.trainer.config.target import RECOMMENDATION_METRIC
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import LinkBatch
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.sampling.negatives import DESTINATION, SOURCE, NodeDistribution
from graphshard.trainer.sampling.neighbourhood import Neighbourhood, add_hop, distinct
from graphshard.trainer.sampling.sampler import SampleRequest
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seed_order import SeedSource
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.base import StoredSeeds, Target
from graphshard.trainer.targets.times import SeedTimes

if TYPE_CHECKING:
    from graphshard.trainer.targets.queries import Queries


@dataclass(frozen=True)
class PairSettings:
    """How seed edges become the pairs of a training batch."""

    negatives: int = 0  # for each edge, or if they are shared for each node type
    negatives_from: NegativeSource = "uniform"
    excludes_seeds: bool = True  # whether a step's own edges are kept out of its sample
    shared_ends: tuple[int, ...] = ()  # if all edges of a step share their negatives: the ends that those replace
    in_order: bool = False  # whether an edge's source sees only its own earlier edges

    @classmethod
    def of(cls, config: TrainConfig, in_order: bool) -> "PairSettings":
        shared_ends: tuple[int, ...] = ()
        if config.shared_negatives:
            only_lists = in_order or RECOMMENDATION_METRIC.fullmatch(config.metric or "")
            shared_ends = (DESTINATION,) if only_lists else (SOURCE, DESTINATION)
        return cls(config.negatives, config.negatives_from, config.exclude_targets != "none", shared_ends, in_order)


@dataclass(frozen=True)
class Rivals:
    """The shared negatives of one node type, for one end of the seed edges that have that type there."""

    are_destinations: bool
    edges: Tensor  # positions among the seeds
    rows: Tensor  # of the negatives, among the model's outputs
    log_weights: Tensor  # see `SharedNegatives`
    hits: Tensor  # the flat positions in (edges, negatives) where a negative is one of the edge's own ends
    anchor_is_rival: Tensor  # for each edge, whether its other end could stand at this one


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedLinkBatch(LinkBatch):
    """A `LinkBatch` whose pairs are the edges alone, since all of them have the same negatives."""

    rivals: list[Rivals]
    replaced_ends: int  # of each edge: 1 or 2


class LinkTarget(Target):
    """Each seed is an edge, and its label is its type."""

    def __init__(
        self, features: FeatureStack, types: tuple[int, ...], seen: SeenGraph, times: SeedTimes, pairs: PairSettings
    ) -> None:
        super().__init__(features, types, seen, times)
        self.pairs = pairs
        manifest = self.client.manifest
        first_key_of_set = np.cumsum([0] + [edge_set.rows for edge_set in manifest.edge_sets])
        self._first_key_of_type = first_key_of_set[manifest.set_of_type]

    def source(self, split: Split | None) -> SeedSource:
        # An edge's time is looked up by its ID.
        with_edge_ids = self.timed or self.pairs.in_order
        return StoredSeeds(self.client, Selection(self.types, split, edges=True, with_edge_ids=with_edge_ids))

    def labels(self, seeds: SeedBatch, assembler: Assembler) -> Tensor:
        return assembler.mover.move(seeds.types)

    def training_batch(self, batch: MiniBatch, assembler: Assembler) -> LinkBatch:
        seeds = batch.seeds
        y = self.labels(seeds, assembler)
        index = assembler.mover.move(seeds.keys - self._first_key_of_type[seeds.types])
        if self.pairs.shared_ends:
            src_rows, dst_rows = map(assembler.mover.move, batch.output_rows[: 2 * len(seeds)].reshape(2, -1, 1))
            fields = (y, index, batch.subgraph, batch.size, batch.scale, src_rows, dst_rows, None)
            rivals = list(self._rivals(batch, assembler))
            return SharedLinkBatch(*fields, rivals=rivals, replaced_ends=len(self.pairs.shared_ends))
        src_rows, dst_rows = map(assembler.mover.move, batch.output_rows)
        return LinkBatch(y, index, batch.subgraph, batch.size, batch.scale, src_rows, dst_rows, batch.seed_times)

    def query_nodes(self, queries: "Queries") -> np.ndarray:
        return np.stack([queries.find("src"), queries.find("dst")], axis=1)

    def add_shared_negatives(self, batch: MiniBatch, distribution: NodeDistribution) -> MiniBatch:
        """A stage. The needed nodes are the sources, then the destinations, then each node type's negatives."""
        seeds = batch.seeds
        node_types = np.unique(self.client.manifest.end_types[seeds.types][:, list(self.pairs.shared_ends)])
        shared = {}
        for node_type in node_types.tolist():
            state = stream(Purpose.NEGATIVES, *batch.random_key, node_type)
            shared[node_type] = distribution.shared(node_type, self.pairs.negatives, state, batch.step_edges)
        nodes = np.concatenate([seeds.src, seeds.dst, *(negatives.nodes for negatives in shared.values())])
        return replace(batch, nodes=nodes, shared_negatives=shared)

    def find_roots_in_order(self, batch: MiniBatch) -> MiniBatch:
        """A stage. Each seed's source is a root of its own, as of the seed's time. The others see all their edges."""
        seeds = batch.seeds
        assert seeds.edge_ids is not None
        manifest = self.client.manifest
        others, rows = distinct(batch.nodes[len(seeds) :], manifest.num_nodes)
        times = self.client.fetch(edge_time_table(manifest), seeds.edge_ids)
        return replace(
            batch,
            roots=np.concatenate([seeds.src, others]),
            root_times=np.concatenate([times, np.full(len(others), NEVER)]),
            output_rows=np.concatenate([np.arange(len(seeds)), len(seeds) + rows]),
        )

    def _rivals(self, batch: MiniBatch, assembler: Assembler) -> Iterator[Rivals]:
        move = assembler.mover.move
        seeds = batch.seeds
        end_types = self.client.manifest.end_types[seeds.types]
        could_be_loop = (end_types[:, SOURCE] == end_types[:, DESTINATION]) & (seeds.src != seeds.dst)
        first = 2 * len(seeds)
        for node_type, negatives in batch.shared_negatives.items():
            rows = move(batch.output_rows[first : first + len(negatives.nodes)])
            first += len(negatives.nodes)
            log_weights = move(negatives.log_weights).to(assembler.needs.dtype)
            for end in self.pairs.shared_ends:
                edges = np.flatnonzero(end_types[:, end] == node_type)
                if len(edges):
                    hits = move(_hits(seeds.nodes[edges], negatives.nodes))
                    yield Rivals(end == DESTINATION, move(edges), rows, log_weights, hits, move(could_be_loop[edges]))


def _hits(pairs: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """The flat positions in (pairs, negatives) where the negative is one of the pair's two nodes."""
    order = np.argsort(negatives)
    nearest = order[np.searchsorted(negatives[order[:-1]], pairs)]
    is_hit = negatives[nearest] == pairs
    return np.nonzero(is_hit)[0] * len(negatives) + nearest[is_hit]


@dataclass(frozen=True)
class SeenInOrder(SeenGraph):
    """The graph of a model that reads each node's latest edges. Evaluation takes as many of them as training does."""

    @classmethod
    def of(cls, seen: SeenGraph, manifest: Manifest) -> "SeenInOrder":
        if not (manifest.clock or any(edge_set.ordered for edge_set in manifest.edge_sets)):
            raise InputError(
                "The model reads each source's latest edges, and this graph's edges have no times. Partition it with "
                "the same `time` column."
            )
        return cls(seen.fanouts, seen.training_view, seen.evaluation_view)

    def training_queries(self) -> list[Query]:
        return [Query(fanout, self.training_view, latest=True) for fanout in self.fanouts]

    def evaluation_queries(self) -> list[Query]:
        return self.training_queries()


@dataclass(frozen=True)
class SamplerInOrder:
    """A `Sampler` of one hop: each root's latest edges before its time. Roots may repeat, and they share neighbours."""

    client: GraphClient
    query: Query

    def sample(self, request: SampleRequest) -> Neighbourhood:
        assert request.times is not None
        roots = request.roots
        edges = self.client.sample(roots, replace(self.query, timed=True, details=True), request.times)
        if request.excluded:
            edges = request.excluded.remove_from(edges, roots)
        num_nodes = self.client.manifest.num_nodes
        stand_ins = num_nodes + np.arange(len(roots))  # distinct, as `add_hop` needs
        nodes, hop = add_hop(stand_ins, edges, num_nodes + len(roots), self.query.undrawn)
        nodes[: len(roots)] = roots
        return Neighbourhood(nodes, [hop])
