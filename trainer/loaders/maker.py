"""The two stages of making a batch: drawing its sample, and then fetching its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np

from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.remote_sums import Folded
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.sampling.device_sampler import DeviceSampler
from graphshard.trainer.sampling.neighbourhood import Neighbourhood
from graphshard.trainer.sampling.sampler import NeighbourSampler, host_sampler
from graphshard.trainer.sampling.seeds import Seeds
from graphshard.trainer.sampling.seen_graph import SeenGraph

B = TypeVar("B", bound=Batch)
Sampled = tuple[Neighbourhood, Callable[[Subgraph], B]]  # a sample, and what makes the batch of its subgraph


@dataclass(frozen=True)
class Share:
    """One rank's seeds for one step, and what is needed to make their batch."""

    rows: np.ndarray
    size: int  # how many of the rows count; 0 for a placeholder
    scale: float = 1
    cost: BatchCost = field(default_factory=BatchCost)
    key: tuple[int, int] = (0, 0)  # the random seed, and the step
    whole_batch: Callable[[], np.ndarray] | None = None  # under global shuffling: the rows of all ranks


@dataclass(frozen=True)
class Drawn(Generic[B]):
    share: Share
    sample: InFlight[Neighbourhood]
    finish: Callable[[Subgraph], B]
    folded: Folded | None
    announced: list[Callable[[], object]]


class BatchMaker(ABC, Generic[B]):
    """Samples and fetches one kind of batch. After `get_ready`, it is safe to use from several threads."""

    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph, details: bool = False) -> None:
        self.assembler, self.selection, self._client = assembler, selection, assembler.features.client
        self._queries = [
            replace(q, details=details or q.details or assembler.wants_details) for q in seen.training_queries()
        ]
        self._sampler, self._is_timed = host_sampler(self._client, self._queries, seen.timed), seen.timed
        self.announces = self._folds = False

    def sample_on_device(self) -> None:
        """Copy this host's edges to the device, and draw the same samples there."""
        self._sampler = DeviceSampler(self._client, self._queries, self.assembler.mover.device)

    def sample_by_labor(self, job: str) -> None:
        """`job` has published its codes."""
        self._sampler = host_sampler(self._client, [replace(q, labor=job) for q in self._queries], self._is_timed)

    def get_ready(self, seeds: Seeds, batch_size: int) -> None:
        """Called once, before the first batch."""
        if self.selection.split == Split.TRAIN:
            self.assembler.features.warm_up(seeds, batch_size, self._queries)
            self.announces = bool(self.assembler.features.cache)
            self._folds = isinstance(self._sampler, NeighbourSampler) and self.assembler.gains_from_sums()

    @abstractmethod
    def _sample(self, share: Share) -> Sampled[B]: ...

    def draw(self, share: Share) -> Drawn[B]:
        assembler, folded = self.assembler, None
        with assembler.mover.side_stream(), share.cost.timing("sample"):
            sample, finish = self._sample(share)
            if self._folds:
                sample, folded = assembler.fold(sample)
            announced = assembler.features.announce(sample.nodes, share.key[1]) if self.announces else []
            return Drawn(share, assembler.mover.finish(sample), finish, folded, announced)

    def fetch(self, drawn: Drawn[B]) -> InFlight[B]:
        assembler, cost = self.assembler, drawn.share.cost
        for take_back in drawn.announced:
            take_back()
        with assembler.mover.side_stream():
            subgraph = assembler.subgraph(drawn.sample.claim(), cost, step=drawn.share.key[1] if self.announces else -1)
            if drawn.folded:
                subgraph = assembler.with_sums(subgraph, drawn.folded, cost)
            cost.input_nodes += len(subgraph.nodes)
            with cost.timing("fetch"):
                return assembler.mover.finish(drawn.finish(subgraph))

    def make(self, share: Share) -> InFlight[B]:
        return self.fetch(self.draw(share))
