"""What the training loop and `predict` need of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.common.machine import require_memory
from graphshard.partition.store.manifest import Manifest, Split
from graphshard.server.host import Selection
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.config.settings import BUILT_IN_MODELS, PredictConfig, TrainConfig
from graphshard.trainer.features.embeddings import Embeddings
from graphshard.trainer.inference.layer_wise import Inference
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.loader import Loader
from graphshard.trainer.models.custom import Custom
from graphshard.trainer.models.encoder import Encoder, Inputs, Stack, least_parameters
from graphshard.trainer.run.metrics import Metrics
from graphshard.trainer.sampling.seeds import Seeds
from graphshard.trainer.sampling.seen_graph import SeenGraph

if TYPE_CHECKING:
    import pyarrow as pa

_BYTES_PER_WEIGHT = 16  # with its gradient and Adam's two moments


class Network(nn.Module):
    """All that DDP wraps: an encoder, and a head that turns its outputs into a loss for each seed."""

    def __init__(self, encoder: Encoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        return self.head(self.encoder(batch, inputs), batch)


class Task(ABC):
    def __init__(self, job: Job, config: TrainConfig, trained_on: Manifest) -> None:
        """`trained_on` shapes the model. It is the job's own graph, except when predicting on a new one."""
        self.job, self.config, self.trained_on = job, config, trained_on
        self.runtime = runtime = job._runtime
        dtype = torch.float64 if config.precision == "float64" else torch.float32
        self.alignment = align(trained_on, runtime.manifest, config)
        torch.manual_seed(config.seed)
        self.network = self._build().to(runtime.device, dtype)
        self.encoder = self.network.encoder
        learns = config.featureless != "degree"
        has_bare_nodes = not all(kind.features for kind in trained_on.vertex_types)
        self.needs = replace(
            self.encoder.needs,
            dtype=dtype,
            normalize_features=config.normalize_features,
            degree_inputs=config.hidden if has_bare_nodes and not learns else 0,
            alignment=self.alignment,
        )
        self.embeddings = Embeddings(job, config.hidden, lr=config.lr, seed=config.seed, _dtype=dtype, _learns=learns)
        self.inference = Inference(runtime, self.encoder, self.embeddings, self.needs, self._seen(), config.hidden)

    @abstractmethod
    def _build(self) -> Network: ...

    @abstractmethod
    def _seen(self) -> SeenGraph:
        """The graph that `loader` samples from."""

    @abstractmethod
    def selection(self, split: Split | None) -> Selection: ...

    @abstractmethod
    def loader(self) -> Loader[Any]:
        """Of the training split."""

    @abstractmethod
    def evaluate(self, split: Split) -> Metrics:
        """A collective, for a split that is not empty."""

    @abstractmethod
    def predict(self, request: PredictConfig) -> Iterator["pa.Table"]:
        """A collective: this rank's share of the rows."""

    def notes(self) -> dict[str, Any]:
        """What a reader of the metrics must know besides their values."""
        return {}

    def size(self, split: Split) -> int:
        return int(self.runtime.client.seed_counts(self.selection(split)).sum())

    def _encoder(self, outputs: int) -> Encoder:
        schema = schema_of(self.trained_on)
        widths = {name: schema.feature_widths.get(name, self.config.hidden) for name in schema.num_nodes}
        if self.config.model in BUILT_IN_MODELS:
            device = self.runtime.device
            require_memory(
                _BYTES_PER_WEIGHT * least_parameters(self.config, min(widths.values()), len(schema.edge_types)),
                f"A model of --hidden {self.config.hidden}",
                "Lower --hidden" + (" or --bases" if self.config.model == "rgcn" else ""),
                torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None,
            )
            return Stack(self.config, widths, outputs, len(schema.edge_types))
        return Custom(self.config, self.runtime.placement, schema, widths, outputs)

    def _loader_settings(self) -> dict[str, Any]:
        config = self.config
        return {"batch_size": config.batch_size, "shuffle": config.shuffle, "seed": config.seed, "_needs": self.needs}

    def _own_seeds(self, selection: Selection) -> np.ndarray:
        """This rank's even share of all the selected seeds, from its own host as far as possible."""
        seeds = Seeds(self.runtime, selection, "local", 0)
        for step in seeds.steps(seeds.epoch_start(0, 0), len(seeds)):
            if runs := step.shares[self.runtime.ranks.rank]:
                return seeds.rows(0, runs)
        return np.empty((0, selection.row_width), np.int64)
