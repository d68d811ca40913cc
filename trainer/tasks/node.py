"""Predicts a label for each node of one type."""

from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor, nn

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import labelled_type
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.inference.layer_wise import Plan
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.kinds import NodeBatches
from graphshard.trainer.loaders.maker import BatchMaker
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.sampling.seeds import NODE
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.task import Asked, Network, Rows, Task

if TYPE_CHECKING:
    import pyarrow as pa


class NodeHead(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.objective(outputs, batch.y)


class NodeTask(Task):
    def _build(self) -> tuple[Network, SeenGraph]:
        config, target = self.config, labelled_type(self.trained_on, self.config)
        self._type, labels = self.alignment.stored_node_type[target], self.trained_on.node_types[target].labels
        assert labels
        self._objective = Objective(labels)
        seen = SeenGraph.for_nodes(
            self.client.manifest, config.fanout, config.inductive, config.weighted, self.trained_on
        )
        return Network(self._encoder(len(labels.names)), self._head(self._objective)), seen

    def _head(self, objective: Objective) -> nn.Module:
        return NodeHead(objective)

    def selection(self, split: Split | None) -> Selection:
        return Selection((self._type,), split)

    def _batches(self, assembler: Assembler, selection: Selection) -> BatchMaker[Batch]:
        return NodeBatches(assembler, selection, self.seen)

    def _plan(self, split: Split | None) -> Plan:
        return self.inference.plan(self._own_seeds(split)[:, NODE])

    @cached_property
    def _validation_plan(self) -> Plan:
        return self._plan(Split.VAL)

    def evaluate(self, split: Split) -> Metrics:
        plan = self._validation_plan if split == Split.VAL else self._plan(split)
        results = ((out.rows, self.assembler.labels(self._type, out.nodes)) for out in self.inference.outputs(plan))
        return self._objective.measure(results, self.ranks)

    def predict(self, request: PredictConfig, asked: Asked) -> Rows:
        if request.embeddings and not self.encoder.shows_hidden(self.is_timed):
            raise InputError(
                "--embeddings needs a model with a hidden layer and a `layer_step` method; with times, a built-in one."
            )
        return self._for_queries(request, asked) if request.queries else self._for_all(request)

    def _columns(self, outputs: Tensor, hidden: Tensor | None) -> dict[str, "pa.Array"]:
        from graphshard.trainer.tasks.predictions import vectors

        columns = self._objective.columns(outputs)
        return columns if hidden is None else {**columns, "embedding": vectors(hidden.cpu().numpy())}

    def _for_all(self, request: PredictConfig) -> Rows:
        import pyarrow as pa

        from graphshard.trainer.tasks.predictions import UserIds

        ids = UserIds(self.client, self._type)
        for out in self.inference.outputs(self.inference.plan(ids.nodes())):
            hidden = out.hidden if request.embeddings else None
            yield pa.table({"id": ids.of(out.nodes), **self._columns(out.rows, hidden)})

    def _for_queries(self, request: PredictConfig, asked: Asked) -> Rows:
        from graphshard.trainer.tasks.queries import Queries

        queries, width = Queries(asked, request.queries, self.assembler, self.ranks), len(self._objective.names)
        nodes = queries.find("id", self._type)[:, None]
        for share, out in queries.outputs(self.inference, nodes, width, request.embeddings):
            hidden = out[:, 0, width:] if request.embeddings else None
            yield queries.answered(share, self._columns(out[:, 0, :width], hidden))
