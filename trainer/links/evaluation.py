"""Measures a link model on a split's edges."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np

from graphshard.trainer.config.link_metrics import link_metric_name
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.target import LINK_METRICS, recommendation_cutoffs
from graphshard.trainer.inference.base import Embed, Inference
from graphshard.trainer.links.decoder import Decoder
from graphshard.trainer.links.ranking import Ranked, Ranker, ranking_metrics
from graphshard.trainer.links.recommending import Recommender
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.base import Target


class LinkEvaluator:
    """Computes every candidate's embedding once, and ranks both ends of each edge among them."""

    def __init__(self, plan: RunPlan, target: Target, inference: Inference, decoder: Decoder, ranks: Ranks) -> None:
        self._plan = plan
        self._target = target
        self._client = target.client
        self._inference = inference
        self._decoder = decoder
        self._ranks = ranks
        self._cutoffs = recommendation_cutoffs(plan.graph, plan.config)
        self._reused_baseline: Metrics | None = None

    def measure(self, edges: SeedBatch, reuse: bool = False) -> Metrics:
        """A collective: a split's metrics, from this rank's share of its edges. `reuse` is as for `Inference`."""
        plan = self._plan
        ranking = plan.graph, plan.edge_types, plan.config.candidates, self._ranking_limit
        metrics = self._metrics(edges, reuse) | self._baseline(edges, reuse)
        return {link_metric_name(name, *ranking): value for name, value in metrics.items()}

    def description(self) -> str:
        """What the edges are ranked against, in words."""
        return self._ranker.description()

    @property
    def _ranking_limit(self) -> int:
        """The most nodes of a type among all of which an edge is ranked."""
        return self._plan.config.candidates

    def _metrics(self, edges: SeedBatch, reuse: bool) -> Metrics:
        with self._embeddings(edges, reuse) as embed:
            metrics = ranking_metrics(self._ranker.rank(edges, embed, self._decoder), self._ranks)
            if self._cutoffs:
                recommender = Recommender(self._client, self._ranks, self._ranker, self._cutoffs)
                metrics |= recommender.measure(edges, embed, self._decoder)
        return metrics

    def _baseline(self, edges: SeedBatch, reuse: bool) -> Metrics:
        """The run's metric if every node scored its number of edges. Lists come with a baseline of their own."""
        name = (self._plan.config.metric or "").removeprefix("sampled_")
        if name not in LINK_METRICS:
            return {}
        if reuse and self._reused_baseline is not None:
            return self._reused_baseline
        metrics = ranking_metrics(self._rank_by_popularity(edges), self._ranks)
        baseline = {f"popularity_{name}": metrics[name]} if name in metrics else {}
        if reuse:
            self._reused_baseline = baseline
        return baseline

    def _rank_by_popularity(self, edges: SeedBatch) -> Iterator[Ranked]:
        return self._ranker.rank_by_popularity(edges)

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self._client, self._plan.edge_types, self._plan.config.candidates)

    def _embeddings(self, edges: SeedBatch, reuse: bool, time: int | None = None) -> AbstractContextManager[Embed]:
        """Those of the edges' ends and of all candidates."""
        nodes = np.concatenate([edges.nodes.ravel(), *self._ranker.candidates.values()])
        return self._inference.published(nodes, self._decoder.width, reuse=reuse, time=time)
