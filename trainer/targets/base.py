"""`Target`: what a model predicts. It has the seeds of each split, their labels, and the seeds of a query."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from graphshard.common.files import fingerprint_of
from graphshard.partition.store.manifest import Split
from graphshard.server.client import GraphClient
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch, node_batch
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seed_order import SeedOrder, SeedSource
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.times import SeedTimes

if TYPE_CHECKING:  # it loads pyarrow, which training does without
    from graphshard.trainer.targets.queries import Queries


class Target(ABC):
    """The nodes, edges or small graphs to predict. Safe to use from several threads.

    Attributes:
        types: The stored node types or edge types of the seeds.
        seen: Which edges the model may see.
        times: Where the seeds' times come from, if they have some.
    """

    labels_by_node = False  # whether a seed is nothing but its one node, so that any rank may evaluate it

    def __init__(self, features: FeatureStack, types: tuple[int, ...], seen: SeenGraph, times: SeedTimes) -> None:
        self.client = features.client
        self.placement = features.placement
        self.types = types
        self.seen = seen
        self.times = times

    @abstractmethod
    def source(self, split: Split | None) -> SeedSource:
        """The seeds of a split, or all seeds."""

    @abstractmethod
    def labels(self, seeds: SeedBatch, assembler: Assembler) -> Tensor:
        """The labels of these seeds, on the device."""

    @abstractmethod
    def training_batch(self, batch: MiniBatch, assembler: Assembler) -> Batch:
        """What a loader yields: the subgraph of `batch`, with its seeds' labels."""

    @abstractmethod
    def query_nodes(self, queries: "Queries") -> np.ndarray:
        """A collective: the stored IDs that each of the user's queries is about, as in `SeedBatch.nodes`."""

    def evaluation_batch(self, batch: MiniBatch, assembler: Assembler) -> Batch:
        """What the model gets in evaluation and `predict`: the subgraph of `batch`, with no labels."""
        if assembler.needs.index:
            return node_batch(batch.subgraph)
        unread = assembler.mover.move(np.zeros(len(batch.roots), np.int64))  # spares a call to the other hosts
        return node_batch(replace(batch.subgraph, index=unread))

    @property
    def timed(self) -> bool:
        return self.times.timed

    @property
    def evaluation_queries(self) -> list[Query]:
        return self.seen.evaluation_queries()

    def size(self, split: Split) -> int:
        """The number of seeds in a split."""
        return sum(self.source(split).counts())

    def own_seeds(self, split: Split) -> SeedBatch:
        """This rank's even share of a split's seeds, with their times."""
        order = SeedOrder(self.source(split), self.placement, "local", 0)
        return self.times.of_seeds(order.even_share())

    def seeds_at(self, nodes: np.ndarray, time: np.ndarray | int | None = None) -> SeedBatch:
        """Seeds that ask for the outputs of `nodes`, at one time for all or one for each, or else at the default."""
        return self.times.of_queries(SeedBatch.of_nodes(nodes), time)


@dataclass(frozen=True)
class StoredSeeds:
    """A `SeedSource` of the nodes or edges that the parts mark as being in a split."""

    client: GraphClient
    selection: Selection

    @property
    def name(self) -> str:
        return fingerprint_of({"of": repr(self.selection)})[:16]

    def counts(self) -> list[int]:
        return list(self.client.seed_counts(self.selection).tolist())

    def take(self, part: int, indices: np.ndarray) -> SeedBatch:
        return self._named(self.client.seeds(part, self.selection, indices))

    def empty(self) -> SeedBatch:
        return self._named(np.empty((0, self.selection.row_width), np.int64))

    def _named(self, rows: np.ndarray) -> SeedBatch:
        """Name the columns that a server sends. See `Selection.row_width`."""
        edge_ids = rows[:, 4] if self.selection.with_edge_ids else None
        return SeedBatch(keys=rows[:, 0], types=rows[:, 1], nodes=rows[:, 2:4], edge_ids=edge_ids)
