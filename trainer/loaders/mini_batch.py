"""`MiniBatch`, which holds one batch on its way from seeds to tensors, and the `Pipeline` of stages that fills it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose
from graphshard.server.sources import HeldRows
from graphshard.trainer.features.mover import InFlight, Mover
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.remote_sums import RemoteSums
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.rounds import Round
from graphshard.trainer.sampling.negatives import SharedNegatives
from graphshard.trainer.sampling.neighbourhood import Excluded, Neighbourhood
from graphshard.trainer.sampling.sampler import RandomKey
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seed_order import Step

NO_STEP = -1
_EVALUATION_KEY = (int(Purpose.EVALUATION), NO_STEP)  # the same in every pass, and unlike any training step's
_UNSET: Any = None  # until a stage fills the field


@dataclass(frozen=True)
class MiniBatch:
    """One rank's batch. It starts with its seeds, and each stage returns a copy with more fields filled."""

    seeds: SeedBatch
    nodes: np.ndarray  # whose outputs the seeds need: (seeds, columns), or with negatives (2, seeds, pairs)
    size: int  # how many of the seeds count; the rest only pad the batch
    scale: float = 1  # of the summed loss
    random_key: RandomKey = _EVALUATION_KEY
    step: Step = _UNSET  # only in training
    cost: BatchCost = field(default_factory=BatchCost)
    round: Round | None = None  # the steps that are sampled beside this one, and share its calls

    # Filled on the host, up to several steps ahead.
    step_edges: SeedBatch = _UNSET  # the seed edges that count as this step's; see `add_step_edges`
    shared_negatives: dict[int, SharedNegatives] = _UNSET  # by node type, if all seed edges have the same
    excluded: Excluded | None = None  # edges to leave out of the sample
    roots: np.ndarray = _UNSET  # the distinct nodes to sample from
    root_times: np.ndarray | None = None
    output_rows: np.ndarray = _UNSET  # for each of `nodes`, its row among the model's outputs
    graph_of_root: np.ndarray = _UNSET  # for small graphs: the seed that each root belongs to
    sample: Neighbourhood = _UNSET
    remote_sums: RemoteSums = _UNSET  # edges that were taken out of the sample, for other hosts to sum
    summed_rows: np.ndarray | None = None  # their sums, if those came with the round's
    held_rows: Sequence[HeldRows] = ()  # the round's remote rows, which fetches find for as long as this keeps them
    cache_step: int = NO_STEP  # the step under which the cache was told of the sample
    cache_releases: Sequence[Callable[[], object]] = ()  # each ends the cache's hold on the announced rows

    # Filled when the step is near, with tensors on the device.
    subgraph: Subgraph = _UNSET
    seed_times: Tensor | None = None  # as `Batch.time` gives them
    batch: Batch = _UNSET
    positions: Tensor = _UNSET  # `output_rows`, for evaluation


Stage = Callable[[MiniBatch], MiniBatch]


@dataclass(frozen=True)
class Pipeline:
    """Passes a `MiniBatch` through a list of stages. Safe to use from several threads.

    The stages before `first_fetch` only sample, so they can run far ahead of the step and hold little memory.
    """

    stages: Sequence[Stage]
    first_fetch: int
    mover: Mover
    steps_ahead: int = 0  # how far sampling runs ahead of fetching
    may_share_calls: bool = False  # whether its steps may be sampled in rounds

    def sample(self, mini_batch: MiniBatch) -> InFlight[MiniBatch]:
        """Run the stages that sample."""
        with self.mover.side_stream(), mini_batch.cost.timing("sample"):
            for stage in self.stages[: self.first_fetch]:
                mini_batch = stage(mini_batch)
            return self.mover.finish(mini_batch)

    def fetch(self, sampled: InFlight[MiniBatch]) -> InFlight[MiniBatch]:
        """Run the other stages, on a result of `sample`."""
        with self.mover.side_stream():
            mini_batch = sampled.claim()
            for stage in self.stages[self.first_fetch :]:
                mini_batch = stage(mini_batch)
            return self.mover.finish(mini_batch)

    def run(self, seeds: SeedBatch) -> InFlight[MiniBatch]:
        """Run all stages for these seeds, outside training."""
        return self.fetch(self.sample(MiniBatch(seeds, seeds.nodes, len(seeds))))
