"""recall@k and ndcg@k: how many of a source's held-out partners are among its k best, averaged over the sources."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from graphshard.partition.store.manifest import View
from graphshard.server.client import GraphClient
from graphshard.server.tables import key_table, node_time_table
from graphshard.trainer.inference.layer_wise import Embed
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seeds import DST, EDGE, SRC, TYPE
from graphshard.trainer.tasks.links.decoder import Decoder
from graphshard.trainer.tasks.links.known_edges import in_edges, of_types
from graphshard.trainer.tasks.links.ranking import SCORES_AT_ONCE, TIE, Ranker

_NAMES = ("recall", "ndcg", "popularity_recall", "popularity_ndcg")


@dataclass(frozen=True)
class Recommender:
    """Ranks a source's held-out partners among the candidates that are no partner of it in any split."""

    client: GraphClient
    ranks: Ranks
    ranker: Ranker
    cutoffs: list[int]
    time: int | None = None  # with times: when all lists are made. Only nodes from before, and new partners, count

    def measure(self, rows: np.ndarray, embed: Embed, decoder: Decoder) -> Metrics:
        """The model's metrics, and those of always listing the most popular nodes. A collective over a split's rows."""
        rows = self.ranks.concatenate(np.ascontiguousarray(rows[:, :EDGE]))
        totals, sources = np.zeros((len(_NAMES), len(self.cutoffs))), 0
        for kind in np.unique(rows[:, TYPE]).tolist():
            pairs = np.unique(rows[rows[:, TYPE] == kind][:, [SRC, DST]], axis=0)
            mine = np.unique(pairs[:, 0])[self.ranks.rank :: self.ranks.size]
            for found in self._lists(self._new(pairs[np.isin(pairs[:, 0], mine)], kind), kind, embed, decoder):
                totals, sources = totals + found.sum(2), sources + found.shape[2]
        totals, sources = self.ranks.sum(totals), self.ranks.sum(np.array([sources]))[0]
        return {
            f"{name}@{k}": float(total / sources)
            for name, by_cutoff in zip(_NAMES, totals if sources else (), strict=False)
            for k, total in zip(self.cutoffs, by_cutoff, strict=True)
        }

    def _exist(self, nodes: np.ndarray) -> np.ndarray:
        if self.time is None or not any(kind.timed for kind in self.client.manifest.node_types):
            return np.ones(len(nodes), np.bool_)
        return self.client.fetch(node_time_table(), np.ascontiguousarray(nodes)) < self.time

    def _new(self, pairs: np.ndarray, kind: int) -> np.ndarray:
        if self.time is None:
            return pairs
        partners, count = np.unique(pairs[:, 1]), self.client.manifest.num_nodes
        src, _, at = in_edges(self.client, partners, np.array([kind]), before=self.time)
        is_new = ~np.isin(pairs[:, 0] * count + pairs[:, 1], src * count + partners[at])
        return pairs[is_new & self._exist(pairs[:, 0]) & self._exist(pairs[:, 1])]

    def _popularity(self, nodes: np.ndarray, kind: int) -> np.ndarray:
        """Each node's in-edges that the model sees. Of two with as many, the earlier in its table comes first."""
        client, timed = self.client, self.time is not None
        query = of_types(client, np.array([kind]), View.ALL if timed else View.TRAIN, timed)
        counts = client.degrees(nodes, query, np.full(len(nodes), self.time or 0))
        return counts - client.fetch(key_table(client.manifest), nodes) / client.manifest.num_nodes

    def _lists(self, pairs: np.ndarray, kind: int, embed: Embed, decoder: Decoder) -> Iterator[np.ndarray]:
        """For some sources at a time: their metrics, by name and cutoff. `pairs` are sorted."""
        node_type = int(self.client.manifest.end_types[kind, 1])
        candidates, known = self.ranker.candidates[node_type], self.ranker.known_tails[node_type]
        table, is_absent = embed(candidates), ~self._exist(candidates)
        popular = torch.from_numpy(self._popularity(candidates, kind))
        everyone, owners = np.unique(pairs[:, 0], return_inverse=True)
        step, longest = SCORES_AT_ONCE // len(candidates) + 1, min(self.cutoffs[-1], len(candidates))
        for first in range(0, len(everyone), step):
            sources, span = everyone[first : first + step], slice(*np.searchsorted(owners, [first, first + step]))
            owner, partners, kinds = owners[span] - first, pairs[span, 1].copy(), np.full(len(sources), kind)
            mask = known.mask(sources, kinds, len(candidates)) | (sources[:, None] == candidates) | is_absent
            queries = decoder.queries(embed(sources), torch.from_numpy(kinds).to(table.device))
            true = (queries[torch.from_numpy(owner).to(table.device)] * embed(partners)).sum(1).cpu().numpy()
            scorers = [
                (queries @ table.T, true - TIE * abs(true)),  # a tie goes against the model
                (popular.expand(mask.shape), self._popularity(partners, kind)),
            ]
            found = []
            for scores, held_out in scorers:
                best = scores.masked_fill(torch.from_numpy(mask).to(scores.device), -torch.inf).topk(longest).values
                found += _recall_and_ndcg(best.cpu().numpy(), held_out, owner, self.cutoffs)
            yield np.array(found)


def _recall_and_ndcg(others: np.ndarray, true: np.ndarray, owner: np.ndarray, cutoffs: list[int]) -> list[np.ndarray]:
    """Both as (cutoff, source), from each source's best other scores, and the scores and sources of its partners."""
    order = np.lexsort((-true, owner))
    true, owner = true[order], owner[order]
    ideal = np.arange(len(owner)) - np.searchsorted(owner, owner)  # its place among the source's partners
    near = np.flatnonzero(ideal < cutoffs[-1])
    partners, owner, ideal = np.bincount(owner), owner[near], ideal[near]
    place = ideal + (others[owner] >= true[near, None]).sum(1)

    def gain(places: np.ndarray, k: int) -> np.ndarray:
        return np.bincount(owner, (places < k) / np.log2(places + 2))

    recall = [np.bincount(owner, place < k) / partners for k in cutoffs]
    return [np.array(recall), np.array([gain(place, k) / gain(ideal, k) for k in cutoffs])]
