"""Predicts a label for each node of one type."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from graphshard.errors import InputError
from graphshard.partition.manifest import Split
from graphshard.server.host import Selection
from graphshard.server.tables import labels_table
from graphshard.trainer.batch import Batch
from graphshard.trainer.choices import labelled_type
from graphshard.trainer.config import PredictConfig
from graphshard.trainer.inference import Plan
from graphshard.trainer.metrics import Metrics
from graphshard.trainer.node_loader import NodeLoader
from graphshard.trainer.seeds import NODE
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.task import Network, Task

if TYPE_CHECKING:
    import pyarrow as pa


class _Head(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.objective(outputs, batch.y)


class NodeTask(Task):
    def _build(self) -> Network:
        self._type = labelled_type(self.trained_on, self.config)
        labels = self.trained_on.node_types[self._type].labels
        assert labels
        self._objective = Objective(labels)
        return Network(self._encoder(len(labels.names)), _Head(self._objective))

    def selection(self, split: Split | None) -> Selection:
        return Selection((self._type,), split)

    def loader(self) -> NodeLoader:
        config = self.config
        return NodeLoader(
            self.job,
            fanout=config.fanout,
            node_type=self.trained_on.node_types[self._type].name,
            inductive=config.inductive,
            weighted=config.weighted,
            **self._loader_settings(),
        )

    def _plan(self, split: Split | None) -> Plan:
        return self.inference.plan(self._own_seeds(self.selection(split))[:, NODE])

    @cached_property
    def _validation_plan(self) -> Plan:
        return self._plan(Split.VAL)

    def evaluate(self, split: Split) -> Metrics:
        plan = self._validation_plan if split == Split.VAL else self._plan(split)
        table = labels_table(self.runtime.manifest, self._type)
        dtype = torch.int64 if self._objective.kind == "class" else self.needs.dtype
        results = (
            (out.rows, torch.from_numpy(self.runtime.client.fetch(table, out.nodes)).to(self.runtime.device, dtype))
            for out in self.inference.outputs(plan)
        )
        return self._objective.measure(results, self.runtime.ranks)

    def predict(self, request: PredictConfig) -> Iterator["pa.Table"]:
        import pyarrow as pa

        from graphshard.trainer.tasks.predictions import UserIds, vectors

        ids = UserIds(self.runtime, self._type)
        for out in self.inference.outputs(self.inference.plan(ids.nodes())):
            columns = {"id": ids.of(out.nodes), **self._objective.columns(out.rows)}
            if request.embeddings:
                if out.hidden is None:
                    raise InputError("--embeddings needs a model with a hidden layer and a `layer_step` method.")
                columns["embedding"] = vectors(out.hidden.cpu().numpy())
            yield pa.table(columns)
