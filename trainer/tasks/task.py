"""`Task`: a target, the network that learns it, and inference. It is all that the training loop and `predict` use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphshard.partition.store.manifest import Split
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.features.embedded_types import embeddings_for
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.inference.factory import make_inference
from graphshard.trainer.loaders.batch import Batch, subgraph_of
from graphshard.trainer.loaders.loader import Loader, OnStep
from graphshard.trainer.models.encoder import Inputs
from graphshard.trainer.run.events import Baseline, Metrics
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seed_order import SeedOrder
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.pipelines import LoaderSettings, make_assembler, training_pipeline
from graphshard.trainer.targets.times import given_times
from graphshard.trainer.tasks.networks import Network

if TYPE_CHECKING:  # pyarrow is imported only to predict, which saves memory in training
    import numpy as np
    import pyarrow as pa

    from graphshard.trainer.targets.queries import Queries


class Task(ABC):
    """Making a task is a collective, and so is every method. `make_task` picks the subclass."""

    def __init__(
        self,
        plan: RunPlan,
        target: Target,
        alignment: Alignment,
        features: FeatureStack,
        scratch: Scratch,
        maps_embeddings: bool = False,
    ) -> None:
        """Build the model for `plan.graph`, which is the job's own graph except in `predict --graph`.

        With `maps_embeddings`, `embeddings` stays empty, and the caller gives the assembler tables in their place.
        """
        config = plan.config
        self.plan = plan
        self.config = config
        self.target = target
        self.alignment = alignment
        self.features = features
        self.client = scratch.client
        self.ranks = scratch.ranks
        self._scratch = scratch

        dtype = torch.float64 if config.precision == "float64" else torch.float32
        torch.manual_seed(config.seed)
        self.network = self._make_network().to(features.device, dtype)
        self.encoder = self.network.encoder

        self.embeddings = embeddings_for(plan, self.client, self.ranks, dtype, features.device, maps_embeddings)
        reads_degrees = config.featureless == "degree" and self.client.manifest.featureless_types
        self.needs = replace(
            self.encoder.needs,
            dtype=dtype,
            normalize_features=config.normalize_features,
            degree_inputs=config.hidden if reads_degrees else 0,
            alignment=alignment,
        )
        queries = target.evaluation_queries
        self.assembler = make_assembler(target, queries, self.needs, features, scratch, for_evaluation=True)
        self.inference = make_inference(target, self.assembler, scratch, self.encoder, self.embeddings, plan)

    @abstractmethod
    def _make_network(self) -> Network:
        """A fresh network, whose weights come from torch's generator."""

    @abstractmethod
    def evaluate(self, split: Split) -> Metrics:
        """The metrics of a split that is not empty."""

    @abstractmethod
    def predict(self, request: PredictConfig, asked: "pa.Table | None") -> Iterator["pa.Table"]:
        """This rank's share of the predictions. `asked` holds the user's queries, if there are any."""

    def fit(self) -> None:
        """Settle whatever depends on the training edges and labels, before the first step."""
        if self.config.featureless == "spectral" and self.embeddings.types:
            from graphshard.trainer.tasks.spectral import fill_with_spectral_vectors  # loads scipy

            fill_with_spectral_vectors(self.embeddings, self._scratch, self.target.seen, self.config.seed)

    def remark(self) -> str | None:
        """What the user must know in order to read the metrics and predictions."""
        return None

    def ranked_against(self) -> str | None:
        """The candidates that the metrics rank each edge among, if they rank edges."""
        return None

    def baseline(self) -> Baseline | None:
        """What a cheap method without the graph scores on the validation and test splits."""
        return None

    def breakdown(self) -> dict[str, Any]:
        """Each class's scores and the baseline's on the split that was evaluated last, if the task has labels."""
        return {}

    def exported(self) -> dict[str, Any]:
        """The content of model.pt."""
        head = {name: weight.detach() for name, weight in self.network.head.named_parameters()}
        return {"model": self.encoder.own_module().state_dict(), "head": head}

    def loader(self, on_step: OnStep | None = None, on_first_rank: bool = False) -> Loader[Any]:
        """A loader of the train split. With `on_first_rank`, rank 0 gets all the seeds of each step."""
        config = self.config
        queries = self.target.seen.training_queries()
        assembler = make_assembler(self.target, queries, self.needs, self.features, self._scratch)
        trainers = 1 if on_first_rank else self.ranks.size
        step_size = config.global_batch_size
        batch_size = math.ceil(step_size / trainers) if step_size else config.batch_size
        source = self.target.source(Split.TRAIN)
        order = SeedOrder(source, self.ranks.placement, config.shuffle, config.seed, step_size, trainers)
        settings = LoaderSettings(
            batch_size, config.sampling, on_device=config.sample_on == "device", is_training=not on_first_rank
        )
        pipeline = training_pipeline(self.target, order, assembler, self.ranks, settings)
        return Loader(order, pipeline, self.features, batch_size, self.needs.least_seeds, on_step)

    def inputs(self, batch: Batch) -> Inputs:
        """The batch's features, and in their place the learned rows of the node types that have some."""
        return {**batch.features, **self.embeddings.look_up(subgraph_of(batch).nodes)}

    def limit_validation(self, most: int) -> None:
        """Validate on a sample of at most `most` seeds, the same on any cluster shape. Call it before `evaluate`."""
        order = SeedOrder(self.target.source(Split.VAL), self.ranks.placement, "global", self.config.seed, most)
        self._validation_seeds = self.target.times.of_seeds(order.even_share())

    def _own_seeds(self, split: Split) -> SeedBatch:
        return self._validation_seeds if split == Split.VAL else self.target.own_seeds(split)

    @cached_property
    def _validation_seeds(self) -> SeedBatch:
        return self.target.own_seeds(Split.VAL)

    def _queries(self, request: PredictConfig, asked: "pa.Table | None") -> "Queries":
        from graphshard.trainer.targets.queries import Queries

        assert asked is not None and request.queries
        return Queries(asked, request.queries, self.client, self.alignment, self.ranks)

    def _query_outputs(
        self, queries: "Queries", nodes: "np.ndarray", width: int, with_hidden: bool = False
    ) -> Iterator[tuple["np.ndarray", Tensor]]:
        """Yield the positions of some of this rank's queries, with the outputs for their rows of `nodes`."""
        own_rows = queries.own_rows()
        seeds = self.target.seeds_at(nodes, given_times(queries.table))[own_rows]
        for span, outputs in self.inference.outputs(seeds, width, with_hidden):
            yield own_rows[span], outputs

    def _node_embeddings(self, queries: "Queries", width: int) -> Iterator["pa.Table"]:
        """For a model of pairs: the encoder's outputs for the queried nodes, which all have one type."""
        from graphshard.trainer.objectives.columns import vectors

        node_type = self.alignment.stored_node_type[queries.types[0]]
        for rows, outputs in self._query_outputs(queries, queries.find("id", node_type), width):
            yield queries.answered(rows, {"embedding": vectors(outputs[:, 0].cpu().numpy())})
