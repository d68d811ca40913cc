"""Measures a link model whose edges have times. A node's embedding then depends on when it is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName, node_time_table
from graphshard.trainer.links.evaluation import LinkEvaluator
from graphshard.trainer.links.known_edges import InEdges, KnownEdges, of_types, positions_among
from graphshard.trainer.links.pair_history import PairScores
from graphshard.trainer.links.ranking import Ranked, rank_among, ranking_metrics
from graphshard.trainer.links.recommending import Recommender
from graphshard.trainer.loaders.time_stages import draw_destinations
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.sampling.seed_batch import SeedBatch

TIMED_CANDIDATES = 10  # each needs a sample of its own
_EDGES_AT_ONCE = 1 << 15
# The time by which samples find an edge. For a date that is the day's end, whereas as a seed it has the day's start.
_KNOWN_FROM = Table(TableName("edge_time"), np.dtype(np.int64), ())


class TimedLinkEvaluator(LinkEvaluator):
    """Ranks each edge among a few random destinations at its own time. Lists are made when the split begins."""

    def description(self) -> str:
        return f"{self._candidate_count} random destinations"

    @property
    def _ranking_limit(self) -> int:
        return 0

    @property
    def _candidate_count(self) -> int:
        return min(self._plan.config.candidates, TIMED_CANDIDATES)

    def _metrics(self, edges: SeedBatch, reuse: bool) -> Metrics:
        metrics = ranking_metrics(self._rank(edges), self._ranks)
        if not self._cutoffs:
            return metrics
        assert edges.times is not None
        earliest = edges.times[edges.times != ALWAYS].min(initial=MAX_TICKS)
        start = -self._ranks.largest(-earliest)
        term = self._decoder.pair_term
        past = PairScores(term, self._target, self._ranks, start) if term else None
        recommender = TimedRecommender(self._client, self._ranks, self._ranker, self._cutoffs, start, past=past)
        with self._embeddings(edges, reuse, start) as embed:
            return metrics | recommender.measure(edges, embed, self._decoder)

    def _rank(self, edges: SeedBatch) -> Iterator[Ranked]:
        candidates = self._candidates(edges)
        assert edges.draw_keys is not None
        asked = replace(edges, nodes=np.concatenate([edges.nodes, candidates], 1))
        for span, rows in self._inference.outputs(asked, self._decoder.width):
            some = edges[span]
            scores = self._decoder.pair_scores(rows, torch.tensor(some.types, device=rows.device))
            mask = self._are_true_too(some, candidates[span])
            if self._decoder.relations is None:  # a dot product always favours the node itself
                mask |= candidates[span] == some.src[:, None]
            yield rank_among(scores[:, 1:], scores[:, :1], mask, edges.draw_keys[span])

    def _rank_by_popularity(self, edges: SeedBatch) -> Iterator[Ranked]:
        """A node's score is its number of in-edges of the target's types, from before the edge's time."""
        query = replace(of_types(self._client, self._plan.edge_types), timed=True)
        for start in range(0, len(edges), _EDGES_AT_ONCE):
            some = edges[start : start + _EDGES_AT_ONCE]
            assert some.times is not None and some.draw_keys is not None
            candidates = self._candidates(some)
            nodes = np.column_stack([some.dst, candidates])
            degrees = self._client.degrees(nodes.ravel(), query, np.repeat(some.times, nodes.shape[1]))
            scores = torch.from_numpy(degrees.reshape(nodes.shape)).float()
            yield rank_among(scores[:, 1:], scores[:, :1], self._are_true_too(some, candidates), some.draw_keys)

    def _candidates(self, edges: SeedBatch) -> np.ndarray:
        return draw_destinations(self._client, edges, self._candidate_count, stream(Purpose.CANDIDATES, 0))

    def _are_true_too(self, edges: SeedBatch, candidates: np.ndarray) -> np.ndarray:
        """For each edge and each of its candidates: whether the source has such an edge to it at that very time."""
        assert edges.edge_ids is not None
        times = self._client.fetch(_KNOWN_FROM, edges.edge_ids)
        edge_of_candidate = np.repeat(np.arange(len(edges)), candidates.shape[1])
        at_one_tick = replace(of_types(self._client, np.unique(edges.types)), timed=True, window=1)
        found = InEdges.of(self._client.sample(candidates.ravel(), at_one_tick, times[edge_of_candidate] + 1))
        asked = edge_of_candidate[found.positions]
        is_same = (found.src == edges.src[asked]) & (found.types == edges.types[asked])
        mask = candidates == edges.dst[:, None]
        mask.flat[found.positions[is_same]] = True
        return mask


@dataclass(frozen=True)
class TimedRecommender(Recommender):
    """All lists are made at one time. Only nodes from before it count, and only partners that are new."""

    time: int

    def known_partners(self, pairs: np.ndarray, edge_type: int) -> KnownEdges:
        """Those from before the lists' time, and those of this split. A later split's must not change its metrics."""
        candidates = self.ranker.candidates[self._partner_type(edge_type)]
        times = np.full(len(candidates), self.time)
        earlier = InEdges.of(self.client.sample(candidates, self._query(edge_type), times))
        positions = positions_among(candidates, pairs[:, 1])
        is_candidate = positions >= 0
        sources = np.concatenate([earlier.src, pairs[is_candidate, 0]])
        partners = np.concatenate([earlier.positions, positions[is_candidate]])
        return KnownEdges(sources, np.full(len(sources), edge_type), partners)

    def counted_pairs(self, pairs: np.ndarray, edge_type: int) -> np.ndarray:
        src, dst = np.ascontiguousarray(pairs.T)
        partners = np.unique(dst)
        times = np.full(len(partners), self.time)
        earlier = InEdges.of(self.client.sample(partners, self._query(edge_type), times))
        count = self.client.manifest.num_nodes
        is_new = ~np.isin(src * count + dst, earlier.src * count + partners[earlier.positions])
        return pairs[is_new & self.can_be_listed(src) & self.can_be_listed(dst)]

    def can_be_listed(self, nodes: np.ndarray) -> np.ndarray:
        return self.client.fetch(node_time_table(), nodes) < self.time

    def seen_in_degrees(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        return self.client.degrees(nodes, self._query(edge_type), np.full(len(nodes), self.time))

    def _query(self, edge_type: int) -> Query:
        return replace(of_types(self.client, [edge_type]), timed=True)
