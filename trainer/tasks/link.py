"""Predicts which pairs of nodes are joined."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import choose_edge_types
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.inference.layer_wise import Plan
from graphshard.trainer.loaders.links import LinkLoader
from graphshard.trainer.run.metrics import Metrics
from graphshard.trainer.sampling.seeds import SRC
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.decoder import Decoder, VariationalDecoder
from graphshard.trainer.tasks.ranking import Embed, Ranker
from graphshard.trainer.tasks.task import Network, Task

if TYPE_CHECKING:
    import pyarrow as pa


class LinkTask(Task):
    def _build(self) -> Network:
        config, trained_on = self.config, self.trained_on
        self._types = choose_edge_types(trained_on, config.target)
        relations = len(trained_on.edge_types) if config.decoder == "distmult" else None
        if config.model == "vgae":
            latent = -(-config.hidden // 2)
            self.decoder: Decoder = VariationalDecoder(latent, relations, int(trained_on.key_starts[-1]))
            return Network(self._encoder(2 * latent), self.decoder)
        self.decoder = Decoder(config.hidden, relations)
        return Network(self._encoder(config.hidden), self.decoder)

    def _seen(self) -> SeenGraph:
        return SeenGraph.for_links(self.runtime.manifest, self.config.fanout, self.config.weighted, self.trained_on)

    def selection(self, split: Split | None) -> Selection:
        return Selection(self._types, split, edges=True)

    def loader(self) -> LinkLoader:
        config = self.config
        return LinkLoader(
            self.job,
            fanout=config.fanout,
            edge_types=config.target,
            negatives=config.negatives,
            exclude_targets=config.exclude_targets or "batch",
            weighted=config.weighted,
            **self._loader_settings(),
        )

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self.runtime, self._types, self.config.candidates)

    def _plan(self, split: Split) -> tuple[np.ndarray, Plan]:
        rows = self._own_seeds(self.selection(split))
        return rows, self.inference.plan(np.concatenate([rows[:, SRC:].ravel(), *self._ranker.candidates.values()]))

    @cached_property
    def _validation_plan(self) -> tuple[np.ndarray, Plan]:
        return self._plan(Split.VAL)

    @contextmanager
    def embedder(self, plan: Plan) -> Iterator[Embed]:
        """A collective. Gives a function from any planned nodes to their embeddings."""
        with self.inference.published(plan) as table:
            client, device = self.runtime.client, self.runtime.device
            yield lambda nodes: torch.from_numpy(client.fetch(table, nodes))[:, : self.decoder.width].to(device)

    def evaluate(self, split: Split) -> Metrics:
        rows, plan = self._validation_plan if split == Split.VAL else self._plan(split)
        with self.embedder(plan) as embed:
            return self._ranker.measure(rows, embed, self.decoder)

    def notes(self) -> dict[str, Any]:
        return {"ranked_against": self._ranker.description()}

    def predict(self, request: PredictConfig) -> Iterator["pa.Table"]:
        from graphshard.trainer.tasks.link_predictions import predict_links

        return predict_links(self, request)
