"""What the training loop and `predict` need of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Optional

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.common.machine import require_memory
from graphshard.partition.store.manifest import Manifest, Split
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_time_table
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.choices import has_timed_labels, has_timed_seeds
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.config.settings import BUILT_IN_MODELS, PredictConfig, TrainConfig
from graphshard.trainer.features.degrees import Degrees
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.inference.layer_wise import Inference
from graphshard.trainer.inference.timed import TimedInference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch, subgraph_of
from graphshard.trainer.loaders.loader import Loader
from graphshard.trainer.loaders.maker import BatchMaker
from graphshard.trainer.models.custom import Custom
from graphshard.trainer.models.encoder import Encoder, Inputs, Stack, least_parameters
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import free_memory_on
from graphshard.trainer.sampling.labor_codes import publish_labor_codes
from graphshard.trainer.sampling.seeds import EDGE, NODE, Seeds, Step, seed_counts
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.objective import Objective

if TYPE_CHECKING:
    import pyarrow as pa

Rows = Iterator["pa.Table"]  # pyarrow is imported only to predict, which saves memory in training
Asked = Optional["pa.Table"]
_LABEL_CELLS = 1 << 24  # read at once
_BYTES_PER_WEIGHT = 16  # with its gradient and Adam's two moments


class Network(nn.Module):
    """The module that DDP wraps: an encoder, and a head that turns its outputs into a loss for each seed."""

    def __init__(self, encoder: Encoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        return self.head(self.encoder(batch, inputs), batch)


class Task(ABC):
    def __init__(self, features: FeatureStack, scratch: Scratch, config: TrainConfig, trained_on: Manifest) -> None:
        """Build the model for `trained_on`, which is the job's own graph except in `predict --graph`."""
        self.features, self._scratch, self.config, self.trained_on = features, scratch, config, trained_on
        self.client, self.ranks = scratch.client, scratch.ranks
        dtype = torch.float64 if config.precision == "float64" else torch.float32
        self.alignment = align(trained_on, self.client.manifest, config)
        torch.manual_seed(config.seed)
        self.is_timed = has_timed_seeds(trained_on, config)
        self.network, seen = self._build()
        self.seen = seen.in_time(self.client.manifest, self.is_timed, config.sampling, config.window)
        self.encoder = self.network.to(features.device, dtype).encoder
        learns, bare = config.featureless != "degree", self.client.manifest.featureless_types
        self.needs = replace(
            self.encoder.needs,
            dtype=dtype,
            normalize_features=config.normalize_features,
            degree_inputs=config.hidden if bare and not learns else 0,
            alignment=self.alignment,
        )
        settings = bare if learns else [], config.hidden, config.lr, config.seed, dtype, features.device
        self.embeddings = EmbeddingTable(self.client, self.ranks, *settings)
        queries = self.seen.evaluation_queries()
        self.assembler = self._assembler(queries)
        parts = self.assembler, scratch, self.encoder, self.embeddings, queries
        at_own_times = config.task == "node" and not has_timed_labels(trained_on, config)
        self.inference = TimedInference(*parts, config.batch_size, at_own_times) if self.is_timed else Inference(*parts)

    @abstractmethod
    def _build(self) -> tuple[Network, SeenGraph]:
        """The model, and the graph that it sees."""

    @abstractmethod
    def selection(self, split: Split | None) -> Selection: ...

    @abstractmethod
    def _batches(self, assembler: Assembler, selection: Selection) -> BatchMaker[Any]: ...

    @abstractmethod
    def evaluate(self, split: Split) -> Metrics:
        """The metrics of a split that is not empty. A collective."""

    @abstractmethod
    def predict(self, request: PredictConfig, asked: Asked) -> Rows:
        """A collective: this rank's share of the rows. `asked` holds the user's queries, if there are any."""

    def ranked_against(self) -> str | None:
        """For links: the candidates that the metrics rank each edge among."""
        return None

    def loader(self, on_step: Callable[[Step, BatchCost], None] | None = None) -> Loader[Any]:
        """A loader of the training split. A collective."""
        if (weights := self.config.class_weights) and self.objective:
            self.objective.weigh_classes(self._balanced() if weights == "balanced" else np.array(weights))
        batches = self._batches(self._assembler(self.seen.training_queries()), self.selection(Split.TRAIN))
        if self.config.sample_on == "device":
            batches.sample_on_device()
        if self.config.sampling == "labor":
            batches.sample_by_labor(publish_labor_codes(self.client, self.ranks))
        return Loader(batches, self.config.batch_size, self.config.shuffle, self.config.seed, on_step)

    def inputs(self, batch: Batch) -> Inputs:
        """A collective: the batch's features, and learned rows for the types that have none."""
        return {**batch.features, **self.embeddings.look_up(subgraph_of(batch).nodes)}

    def size(self, split: Split) -> int:
        return int(seed_counts(self.client, self.selection(split)).sum())

    def labels_of(self, rows: np.ndarray) -> Tensor:
        """The labels of these seeds."""
        return self.assembler.labels(self.selection(None).types[0], rows[:, NODE].copy())

    @property
    def objective(self) -> Objective | None:
        """None for links, which have no labels."""
        return next((module for module in self.network.modules() if isinstance(module, Objective)), None)

    def breakdown(self) -> dict[str, Any]:
        """A collective: each class's scores and the baseline's, on the split that was evaluated last."""
        assert self.objective
        return self.objective.tally.summary(self._training_frequencies(), self.ranks)

    def _training_frequencies(self) -> np.ndarray:
        assert self.objective
        rows, width = self._own_seeds(Split.TRAIN), len(self.objective.names)
        pieces = np.array_split(rows, len(rows) * width // _LABEL_CELLS + 1)
        counts = [self.objective.tally.frequencies(self.labels_of(some).cpu().numpy()) for some in pieces]
        return self.ranks.sum(np.sum(counts, axis=0))

    def _balanced(self) -> np.ndarray:
        """Weights under which each class of the training split counts the same, and the mean seed counts 1."""
        counts = self._training_frequencies()[0]
        return counts.sum() / np.count_nonzero(counts) / counts.clip(1)

    def times_of(self, rows: np.ndarray) -> np.ndarray | None:
        """The times of these edge seeds, if they have some."""
        return self.client.fetch(edge_time_table(self.client.manifest), rows[:, EDGE].copy()) if self.is_timed else None

    def _assembler(self, queries: list[Query]) -> Assembler:
        if self.is_timed:
            return Assembler(self.features, self.needs, queries)
        degrees = Degrees(self._scratch).in_and_out(queries) if self.needs.degree_tables else ()
        return Assembler(self.features, self.needs, degrees)

    def _encoder(self, outputs: int) -> Encoder:
        schema, device = schema_of(self.trained_on), self.features.device
        widths = {name: schema.feature_widths.get(name, self.config.hidden) for name in schema.num_nodes}
        if self.config.model in BUILT_IN_MODELS:
            require_memory(
                _BYTES_PER_WEIGHT * least_parameters(self.config, min(widths.values()), len(schema.edge_types)),
                f"A model of --hidden {self.config.hidden}",
                "Lower --hidden" + (" or --bases" if self.config.model == "rgcn" else ""),
                free_memory_on(device),
            )
            return Stack(self.config, widths, outputs, self.trained_on, self.is_timed)
        custom = Custom(self.config, self.ranks.placement, schema, widths, outputs)
        custom.require_support(device)
        return custom

    def _own_seeds(self, split: Split | None) -> np.ndarray:
        """This rank's even share of a split's seeds, from its own host as far as possible."""
        seeds = Seeds(self.client, self.ranks.placement, self.selection(split), "local", 0)
        step = next(seeds.steps(seeds.epoch_start(0, 0), len(seeds)), None)
        return seeds.rows(0, step.shares[self.ranks.rank] if step else [])
