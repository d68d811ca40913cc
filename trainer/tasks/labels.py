"""The task of learning labels: of nodes, of a list, of edges or of small graphs."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.objectives.base import Results
from graphshard.trainer.objectives.registry import make_objective
from graphshard.trainer.run.events import Baseline, Metrics
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.tasks.baseline import OwnColumns
from graphshard.trainer.tasks.networks import EdgeNetwork, GraphNetwork, LabelNetwork, NodeNetwork
from graphshard.trainer.tasks.population import applies_now
from graphshard.trainer.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa

    from graphshard.trainer.targets.queries import Queries

_NETWORKS: dict[str, Callable[..., LabelNetwork]] = {"node": NodeNetwork, "edge": EdgeNetwork, "graph": GraphNetwork}
_LABEL_CELLS = 1 << 24  # read at once


class LabelTask(Task):
    network: LabelNetwork

    def _make_network(self) -> LabelNetwork:
        assert self.plan.labels and self.config.task
        self.objective = make_objective(self.plan.labels, self.config)
        return _NETWORKS[self.config.task](self.plan, self.objective, self.features)

    def fit(self) -> None:
        super().fit()
        self.objective.fit(self._training_labels, self.ranks)

    def weigh_classes(self) -> None:
        """A collective, for a trained model: give its loss the --class-weights, and keep what its run has fitted."""
        if self.config.class_weights:
            fitted = self.objective.state_dict()
            self.objective.fit(self._training_labels, self.ranks)
            self.objective.load_state_dict(fitted)

    def remark(self) -> str | None:
        question = self.objective.labels.question
        asked = f"The label is {question.describe()}." if question else None
        return " ".join(filter(None, [asked, self.objective.remark()])) or None

    def baseline(self) -> Baseline | None:
        objective = make_objective(self.objective.labels, self.config)
        objective.fit(self._training_labels, self.ranks)
        objective.load_state_dict(self.objective.state_dict())  # for the positive class and the targets' scale
        return OwnColumns(self, objective.train(), self._own_seeds).baseline()

    def breakdown(self) -> dict[str, Any]:
        return self.objective.breakdown(self._training_labels, self.ranks)

    def exported(self) -> dict[str, Any]:
        return {**super().exported(), "labels": self.objective.exported()}

    def evaluate(self, split: Split) -> Metrics:
        return self.objective.measure(self.results(split), self.ranks, is_validation=split == Split.VAL)

    def results(self, split: Split) -> Results:
        """A collective: yield the model's answers for some of a split's seeds at a time, with their labels."""
        for seeds, outputs in self._split_outputs(split):
            yield self.network.answers(outputs), self.target.labels(seeds, self.assembler)

    def predict(self, request: PredictConfig, asked: "pa.Table | None") -> Iterator["pa.Table"]:
        if request.embeddings and self.plan.seeds_are_edges:
            return self._node_embeddings(self._queries(request, asked), self.network.width)
        if request.embeddings and not self.inference.shows_hidden:
            raise InputError(
                "--embeddings needs a model with a hidden layer and a `layer_step` method; with times or small graphs, "
                "a built-in one."
            )
        if request.queries:
            return self._predict_queries(self._queries(request, asked), request.embeddings)
        return self._predict_all(request.embeddings)

    def _split_outputs(self, split: Split) -> Iterator[tuple[SeedBatch, Tensor]]:
        """Yield some seeds at a time with the encoder's outputs. Each seed of the split comes on one rank."""
        seeds = self._own_seeds(split)
        reuse = split == Split.VAL
        if self.target.labels_by_node:
            for nodes, outputs in self.inference.outputs_by_owner(seeds, self.network.width, reuse=reuse):
                yield SeedBatch.of_nodes(nodes), outputs[:, None]
        else:
            for span, outputs in self.inference.outputs(seeds, self.network.width, reuse=reuse):
                yield seeds[span], outputs

    def _training_labels(self) -> Iterator[Tensor]:
        """Yield the labels of this rank's share of the train split, some at a time."""
        seeds = self.target.own_seeds(Split.TRAIN)
        pieces = len(seeds) * len(self.objective.names) // _LABEL_CELLS + 1
        for rows in np.array_split(np.arange(len(seeds)), pieces):
            yield self.target.labels(seeds[rows], self.assembler)

    def _predict_queries(self, queries: "Queries", with_hidden: bool) -> Iterator["pa.Table"]:
        nodes = self.target.query_nodes(queries)
        for rows, outputs in self._query_outputs(queries, nodes, self.network.width, with_hidden):
            yield queries.answered(rows, self._columns(outputs, with_hidden))

    def _predict_all(self, with_hidden: bool) -> Iterator["pa.Table"]:
        """Every node of the target's type that its question, if it has one, applies to now. Or every small graph."""
        import pyarrow as pa

        from graphshard.trainer.targets.user_ids import UserIds

        placement = self.ranks.placement
        ids = UserIds(self.client, self.target.types[0])
        asked = ids.nodes()
        question = self.objective.labels.question
        if question:
            asked = asked[applies_now(question, self.client, self.ranks)[asked]]
        seeds = self.target.seeds_at(asked[placement.local_rank :: placement.trainers_per_host])
        for nodes, outputs in self.inference.outputs_by_owner(seeds, self.network.width, with_hidden):
            yield pa.table({"id": ids.of(nodes), **self._columns(outputs[:, None], with_hidden)})

    def _columns(self, outputs: Tensor, with_hidden: bool) -> dict[str, "pa.Array"]:
        """The columns of the predictions, from the outputs as `Inference.outputs` gives them."""
        from graphshard.trainer.objectives.columns import vectors

        width = self.network.width
        columns = self.objective.columns(self.network.answers(outputs[:, :, :width]))
        if with_hidden:
            columns["embedding"] = vectors(outputs[:, 0, width:].cpu().numpy())
        return columns
