"""recall@k and ndcg@k: how many of a source's held-out partners are among its k best, averaged over the sources."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.manifest import View
from graphshard.server.client import GraphClient
from graphshard.server.tables import key_table
from graphshard.trainer.inference.base import Embed
from graphshard.trainer.links.decoder import Decoder
from graphshard.trainer.links.known_edges import KnownEdges, of_types
from graphshard.trainer.links.pair_history import PairScores
from graphshard.trainer.links.ranking import SCORES_AT_ONCE, TIE, Ranker
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seed_batch import SeedBatch

_NAMES = ("recall", "ndcg", "popularity_recall", "popularity_ndcg")


@dataclass(frozen=True)
class Recommender:
    """Ranks a source's held-out partners among the candidates that are no partner of it in any split."""

    client: GraphClient
    ranks: Ranks
    ranker: Ranker
    cutoffs: list[int]  # each k, in rising order
    past: PairScores | None = field(default=None, kw_only=True)  # for a model that reads each pair's history

    def measure(self, edges: SeedBatch, embed: Embed, decoder: Decoder) -> Metrics:
        """A collective: the model's metrics, and those of always listing the most popular nodes."""
        # A source's edges may be on several ranks, so the sources are shared out anew.
        all_types = self.ranks.concatenate(np.ascontiguousarray(edges.types))
        all_pairs = self.ranks.concatenate(np.ascontiguousarray(edges.nodes))
        totals = np.zeros((len(_NAMES), len(self.cutoffs)))
        sources = 0
        for edge_type in np.unique(all_types).tolist():
            pairs = np.unique(all_pairs[all_types == edge_type], axis=0)
            own_sources = np.unique(pairs[:, 0])[self.ranks.rank :: self.ranks.size]
            pairs = pairs[np.isin(pairs[:, 0], own_sources)]
            known = self.known_partners(pairs, edge_type)
            for by_source in self._lists(self.counted_pairs(pairs, edge_type), edge_type, known, embed, decoder):
                totals += by_source.sum(2)
                sources += by_source.shape[2]

        totals = self.ranks.sum(totals)
        sources = self.ranks.sum(np.array([sources]))[0]
        if not sources:
            return {}
        return {
            f"{name}@{k}": float(total / sources)
            for name, by_cutoff in zip(_NAMES, totals, strict=True)
            for k, total in zip(self.cutoffs, by_cutoff, strict=True)
        }

    def known_partners(self, pairs: np.ndarray, edge_type: int) -> KnownEdges:
        """The candidates that are no rivals of a source's partners. They include its held-out `pairs`."""
        return self.ranker.known_tails[self._partner_type(edge_type)]

    def counted_pairs(self, pairs: np.ndarray, edge_type: int) -> np.ndarray:
        """Those of the held-out (source, partner) pairs that a list could hold."""
        return pairs

    def can_be_listed(self, nodes: np.ndarray) -> np.ndarray:
        """For each node, whether a list may hold it."""
        return np.ones(len(nodes), np.bool_)

    def seen_in_degrees(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        """For each node, how many of its in-edges of this type the model sees."""
        return self.client.degrees(nodes, of_types(self.client, [edge_type], View.TRAIN))

    def _partner_type(self, edge_type: int) -> int:
        return int(self.client.manifest.end_types[edge_type, 1])

    def _popularity(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        """The baseline's score of each node. Of two with as many edges, the earlier in its table comes first."""
        manifest = self.client.manifest
        return (
            self.seen_in_degrees(nodes, edge_type) - self.client.fetch(key_table(manifest), nodes) / manifest.num_nodes
        )

    def _lists(
        self, pairs: np.ndarray, edge_type: int, known: KnownEdges, embed: Embed, decoder: Decoder
    ) -> Iterator[np.ndarray]:
        """For some sources at a time: their metrics, as (name, cutoff, source). `pairs` are sorted."""
        candidates = self.ranker.candidates[self._partner_type(edge_type)]
        table = embed(candidates)
        past = self.past.against(candidates) if self.past else None
        is_unlisted = ~self.can_be_listed(candidates)
        popularity = torch.from_numpy(self._popularity(candidates, edge_type))
        all_sources, source_of_pair = np.unique(pairs[:, 0], return_inverse=True)
        step = SCORES_AT_ONCE // len(candidates) + 1
        for first in range(0, len(all_sources), step):
            sources = all_sources[first : first + step]
            span = slice(*np.searchsorted(source_of_pair, [first, first + step]))
            owners = source_of_pair[span] - first
            partners = pairs[span, 1].copy()
            types = np.full(len(sources), edge_type)
            mask = known.mask(sources, types, len(candidates))
            mask |= (sources[:, None] == candidates) | is_unlisted

            queries = decoder.queries(embed(sources), torch.from_numpy(types).to(table.device))
            of_pairs = queries[torch.from_numpy(owners).to(table.device)]
            true_scores = (of_pairs * embed(partners)).sum(1).cpu().numpy()
            scores = queries @ table.T
            if past:
                true_scores = true_scores + past.pairs.of(sources[owners], partners, types[owners]).cpu().numpy()
                past.add_to(scores, sources, types, mask)
            true_scores = true_scores - TIE * abs(true_scores)  # a tie goes against the model
            of_model = self._metrics(scores, mask, true_scores, owners)
            true_popularity = self._popularity(partners, edge_type)
            of_baseline = self._metrics(popularity.expand(mask.shape), mask, true_popularity, owners)
            yield np.concatenate([of_model, of_baseline])

    def _metrics(self, scores: Tensor, mask: np.ndarray, true_scores: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Recall and NDCG as (2, cutoff, source).

        `scores` has a row of candidates for each source, of which `mask` hides some. `true_scores` are those of the
        held-out partners, and `owners` their sources.
        """
        longest = self.cutoffs[-1]
        scores = scores.masked_fill(torch.from_numpy(mask).to(scores.device), -torch.inf)
        rivals = scores.topk(min(longest, mask.shape[1])).values.cpu().numpy()
        partner_counts = np.bincount(owners)

        order = np.lexsort((-true_scores, owners))
        owners = owners[order]
        ideal_places = np.arange(len(owners)) - np.searchsorted(owners, owners)  # among the source's partners
        can_count = ideal_places < longest
        owners = owners[can_count]
        ideal_places = ideal_places[can_count]
        places = ideal_places + (rivals[owners] >= true_scores[order][can_count, None]).sum(1)

        recall = [np.bincount(owners, places < k) / partner_counts for k in self.cutoffs]
        ndcg = [_gain(owners, places, k) / _gain(owners, ideal_places, k) for k in self.cutoffs]
        return np.array([recall, ndcg])


def _gain(owners: np.ndarray, places: np.ndarray, k: int) -> np.ndarray:
    """Each source's discounted gain in its first k places."""
    return np.bincount(owners, (places < k) / np.log2(places + 2))
