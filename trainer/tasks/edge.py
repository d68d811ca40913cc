"""Predicts an edge's label from its two ends."""

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import choose_edge_types, labelled_edge_set
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import LinkBatch
from graphshard.trainer.loaders.kinds import EdgeBatches
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.sampling.seeds import EDGE, SRC
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.task import Asked, Network, Rows, Task


class _Head(nn.Module):
    """An MLP over the source's row, the destination's, and their product. It tells a to b from b to a."""

    def __init__(self, width: int, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.mlp = nn.Sequential(nn.Linear(3 * width, width), nn.ReLU(), nn.Linear(width, len(objective.names)))

    def outputs(self, src: Tensor, dst: Tensor) -> Tensor:
        return self.mlp(torch.cat([src, dst, src * dst], 1))

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        src, dst = batch.endpoints(outputs)
        return self.objective(self.outputs(src[:, 0], dst[:, 0]), batch.y)


class EdgeTask(Task):
    def _build(self) -> tuple[Network, SeenGraph]:
        config, trained_on = self.config, self.trained_on
        self._set, self._types = labelled_edge_set(trained_on, config), choose_edge_types(trained_on, config.target)
        labels = trained_on.edge_sets[self._set].labels
        assert labels
        self._head = _Head(config.hidden, Objective(labels))
        seen = SeenGraph.for_links(self.client.manifest, config.fanout, config.weighted, trained_on)
        return Network(self._encoder(config.hidden), self._head), seen

    def selection(self, split: Split | None) -> Selection:
        return Selection(self._types, split, edges=True, with_edge_ids=True)

    def _batches(self, assembler: Assembler, selection: Selection) -> EdgeBatches:
        return EdgeBatches(assembler, selection, self.seen)

    def labels_of(self, rows: np.ndarray) -> Tensor:
        return self.assembler.edge_labels(self._set, rows[:, EDGE].copy())

    def evaluate(self, split: Split) -> Metrics:
        rows = self._own_seeds(split)
        ends = self.inference.rows_at(rows[:, SRC:EDGE], self.times_of(rows), self.config.hidden)
        results = ((self._head.outputs(out[:, 0], out[:, 1]), self.labels_of(rows[span])) for span, out in ends)
        return self._head.objective.measure(results, self.ranks)

    def predict(self, request: PredictConfig, asked: Asked) -> Rows:
        from graphshard.trainer.tasks.queries import Queries

        head, queries = self._head, Queries(asked, request.queries, self.assembler, self.ranks)
        if request.embeddings:
            return queries.embeddings(self.inference, self.config.hidden)
        return queries.answer_pairs(
            self.inference, self.config.hidden, lambda src, dst, _: head.objective.columns(head.outputs(src, dst))
        )
