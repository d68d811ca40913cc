"""Predicts which pairs of nodes are joined."""

from functools import cached_property

import numpy as np

from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import choose_edge_types, recommendation_cutoffs
from graphshard.trainer.config.settings import PredictConfig
from graphshard.trainer.inference.layer_wise import Plan
from graphshard.trainer.inference.timed import TimedInference
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.kinds import LinkBatches
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.sampling.seeds import EDGE, SRC
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.links.decoder import Decoder, DirectedDecoder, VariationalDecoder
from graphshard.trainer.tasks.links.ranking import TIMED_CANDIDATES, Ranker, rank_in_time, summarise
from graphshard.trainer.tasks.links.recommending import Recommender
from graphshard.trainer.tasks.task import Asked, Network, Rows, Task


class LinkTask(Task):
    def _build(self) -> tuple[Network, SeenGraph]:
        config, trained_on = self.config, self.trained_on
        self._types = choose_edge_types(trained_on, config.target)
        seen = SeenGraph.for_links(self.client.manifest, config.fanout, config.weighted, trained_on)
        is_directed = config.decoder == "directed"
        relations = (
            len(trained_on.edge_types)
            if config.decoder == "distmult" or (is_directed and len(self._types) > 1)
            else None
        )
        if config.model == "vgae":
            latent = -(-config.hidden // 2)
            self.decoder: Decoder = VariationalDecoder(latent, relations, int(trained_on.key_starts[-1]))
            return Network(self._encoder(2 * latent), self.decoder), seen
        self.decoder = (DirectedDecoder if is_directed else Decoder)(config.hidden, relations)
        return Network(self._encoder(config.hidden), self.decoder), seen

    def selection(self, split: Split | None) -> Selection:
        return Selection(self._types, split, edges=True, with_edge_ids=self.is_timed)

    def _batches(self, assembler: Assembler, selection: Selection) -> LinkBatches:
        config = self.config
        excludes = config.exclude_targets != "none"
        return LinkBatches(assembler, selection, self.seen, config.negatives, excludes, config.negatives_from)

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self.client, self.ranks, self._types, self.config.candidates)

    def _plan(self, split: Split) -> tuple[np.ndarray, Plan]:
        rows = self._own_seeds(split)
        return rows, self.inference.plan(np.concatenate([rows[:, SRC:EDGE].ravel(), *self._ranker.candidates.values()]))

    @cached_property
    def _validation_plan(self) -> tuple[np.ndarray, Plan]:
        return self._plan(Split.VAL)

    def evaluate(self, split: Split) -> Metrics:
        cutoffs = recommendation_cutoffs(self.trained_on, self.config)
        metrics, inference, start = {}, self.inference, None
        if isinstance(inference, TimedInference):
            times = self.times_of(rows := self._own_seeds(split))
            assert times is not None
            count = min(self.config.candidates, TIMED_CANDIDATES)
            metrics = summarise(rank_in_time(self.client, inference, self.decoder, rows, times, count), self.ranks)
            if not cutoffs:
                return metrics
            start = -self.ranks.largest(-times[times != ALWAYS].min(initial=MAX_TICKS))
            inference = inference.at(start)
        rows, plan = self._validation_plan if split == Split.VAL else self._plan(split)
        with inference.published(plan, self.decoder.width) as embed:
            metrics = metrics or self._ranker.measure(rows, embed, self.decoder)
            if cutoffs:
                recommender = Recommender(self.client, self.ranks, self._ranker, cutoffs, start)
                metrics |= recommender.measure(rows, embed, self.decoder)
        return metrics

    def ranked_against(self) -> str:
        if self.is_timed:
            return f"{min(self.config.candidates, TIMED_CANDIDATES)} random destinations"
        return self._ranker.description()

    def predict(self, request: PredictConfig, asked: Asked) -> Rows:
        from graphshard.trainer.tasks.links.predictor import LinkPredictor

        return LinkPredictor(self.inference, self.decoder, self.assembler, self.ranks).rows(request, asked)
