"""The task of link prediction."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from graphshard.partition.store.manifest import Split
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.links.factory import make_decoder, make_evaluator
from graphshard.trainer.models.factory import make_encoder
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.tasks.networks import Network
from graphshard.trainer.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa

    from graphshard.trainer.links.evaluation import LinkEvaluator
    from graphshard.trainer.links.predictor import LinkPredictor
    from graphshard.trainer.targets.queries import Queries


class LinkTask(Task):
    def _make_network(self) -> Network:
        self.decoder = make_decoder(self.plan)
        return Network(make_encoder(self.plan, self.decoder.encoder_width, self.features), self.decoder)

    def evaluate(self, split: Split) -> Metrics:
        return self._evaluator.measure(self._own_seeds(split), reuse=split == Split.VAL)

    def ranked_against(self) -> str:
        return self._evaluator.description()

    def predict(self, request: PredictConfig, asked: "pa.Table | None") -> Iterator["pa.Table"]:
        if not request.queries:
            return self._predictor.embeddings()
        queries = self._queries(request, asked)
        if request.embeddings:
            return self._node_embeddings(queries, self.decoder.width)
        if request.top_k:
            return self._best_partners(queries, request)
        return self._pair_scores(queries)

    @cached_property
    def _evaluator(self) -> "LinkEvaluator":
        return make_evaluator(self.plan, self.target, self.inference, self.decoder, self.ranks)

    @cached_property
    def _predictor(self) -> "LinkPredictor":
        from graphshard.trainer.links.predictor import LinkPredictor  # loads pyarrow

        return LinkPredictor(self.target, self.inference, self.decoder, self.alignment, self.ranks)

    def _best_partners(self, queries: "Queries", request: PredictConfig) -> Iterator["pa.Table"]:
        for rows, columns in self._predictor.top_k(queries.find("src"), queries.types, request):
            yield queries.answered(rows, columns)

    def _pair_scores(self, queries: "Queries") -> Iterator["pa.Table"]:
        types = queries.types
        for rows, outputs in self._query_outputs(queries, self.target.query_nodes(queries), self.decoder.width):
            yield queries.answered(rows, self._predictor.scores(outputs, types[rows]))
