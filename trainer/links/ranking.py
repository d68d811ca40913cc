"""Ranks each held-out edge among the edges that replace one of its ends, leaving out those that exist."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose, mix_each, shuffled_range, stream
from graphshard.partition.store.manifest import View
from graphshard.server.client import GraphClient
from graphshard.server.tables import degree_table, id_table
from graphshard.trainer.inference.base import Embed
from graphshard.trainer.links.decoder import Decoder
from graphshard.trainer.links.known_edges import KnownEdges, in_edges, positions_among
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.metrics import average_precision, roc_auc
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seed_batch import SeedBatch

SCORES_AT_ONCE = 1 << 22
SAMPLED_CANDIDATES = 1000
TIE = 1e-5  # scores that differ by less than this share are a tie: rounding can cause as much
_HITS = (1, 3, 10)
_TRIES = 16  # to draw a negative that is not an existing edge
_SRC = 0
_DST = 1


class Ranked(NamedTuple):
    """The results for some held-out edges."""

    ranks: np.ndarray
    pairs: np.ndarray  # rows of an edge's score and that of one random negative, for edges that have a negative


class _Questions(NamedTuple):
    """Some held-out edges, with the one end that the candidates replace."""

    end: int
    anchors: np.ndarray  # the nodes at the other end
    answers: np.ndarray
    types: np.ndarray
    known: np.ndarray  # for each edge and candidate, whether the edge with that candidate exists too
    keys: np.ndarray


class Ranker:
    """Ranks edges among fixed candidates: all nodes of a type or, if it has more than `limit`, a sample of them.

    Attributes:
        candidates: By node type, in an order that does not depend on the cut.
        known_tails: By node type, the edges that end at its candidates.
    """

    def __init__(self, client: GraphClient, edge_types: Sequence[int], limit: int) -> None:
        self._client = client
        self._end_types = client.manifest.end_types
        node_types = np.unique(self._end_types[list(edge_types)]).tolist()
        self.candidates = {node_type: _candidates(client, node_type, limit) for node_type in node_types}
        self.known_tails = {
            node_type: KnownEdges(*in_edges(client, nodes, edge_types)) for node_type, nodes in self.candidates.items()
        }

    def description(self) -> str:
        """What the edges are ranked against, in words."""
        for node_type, nodes in self.candidates.items():
            if len(nodes) < self._client.manifest.node_types[node_type].count:
                return f"{len(nodes)} sampled candidates"
        return "all candidates"

    def rank(self, edges: SeedBatch, embed: Embed, decoder: Decoder) -> Iterator[Ranked]:
        """Rank both ends of every edge, some edges at a time."""
        for node_type, candidates in self.candidates.items():
            table = embed(candidates)
            for asked in self._questions(edges, node_type):
                mask = asked.known
                if decoder.relations is None:  # a dot product always favours the node itself
                    mask |= asked.anchors[:, None] == candidates
                types = torch.tensor(asked.types, device=table.device)
                queries = decoder.queries(embed(asked.anchors), types, are_sources=asked.end == _DST)
                true_scores = (queries * embed(asked.answers)).sum(1, keepdim=True)
                yield rank_among(queries @ table.T, true_scores, mask, asked.keys)

    def rank_by_popularity(self, edges: SeedBatch) -> Iterator[Ranked]:
        """As `rank`, where a destination's score is its number of training edges in, and a source's its number out."""
        for node_type, candidates in self.candidates.items():
            table = self._degrees(candidates)
            for asked in self._questions(edges, node_type):
                column = 0 if asked.end == _DST else 1
                scores = table[:, column].repeat(len(asked.keys), 1)
                yield rank_among(scores, self._degrees(asked.answers)[:, column, None], asked.known, asked.keys)

    def _degrees(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(self._client.fetch(degree_table(View.TRAIN), nodes)).float()

    def _questions(self, edges: SeedBatch, node_type: int) -> Iterator[_Questions]:
        """Each end of `edges` that has this node type, as many at a time as can be scored against its candidates."""
        candidates = self.candidates[node_type]
        step = SCORES_AT_ONCE // max(len(candidates), 1) + 1
        for end in (_SRC, _DST):
            chosen = edges[self._end_types[edges.types, end] == node_type]
            for start in range(0, len(chosen), step):
                some = chosen[start : start + step]
                anchors, answers = (some.src, some.dst) if end == _DST else (some.dst, some.src)
                known = self.known_tails[node_type] if end == _DST else self._known_heads(some, candidates)
                mask = known.mask(anchors, some.types, len(candidates))
                yield _Questions(end, anchors, answers, some.types, mask, 2 * some.keys + end)

    def _known_heads(self, edges: SeedBatch, candidates: np.ndarray) -> KnownEdges:
        """The edges from a candidate to the destination of one of `edges`."""
        tails = np.unique(edges.dst)
        found = in_edges(self._client, tails, np.unique(edges.types))
        heads = positions_among(candidates, found.src)
        is_candidate = heads >= 0
        return KnownEdges(tails[found.positions[is_candidate]], found.types[is_candidate], heads[is_candidate])


def rank_among(scores: Tensor, true_scores: Tensor, mask: np.ndarray, keys: np.ndarray) -> Ranked:
    """Rank each of `true_scores` among its row of `scores`, except where `mask` is true. `keys` draw the negatives."""
    scores.masked_fill_(torch.from_numpy(mask).to(scores.device), -torch.inf)
    margin = TIE * true_scores.abs()
    flags = torch.empty_like(scores)  # of floats, which are summed several times faster than booleans
    better = torch.gt(scores, true_scores + margin, out=flags).sum(1)
    no_worse = torch.ge(scores, true_scores - margin, out=flags).sum(1)
    # A tie counts half, or a model that scores everything alike would rank first.
    ranks = 1 + (better + no_worse).cpu().numpy().astype(np.float64) / 2

    bits = np.stack([mix_each(stream(Purpose.NEGATIVES, turn), keys) for turn in range(_TRIES)], 1)
    tries = bits % mask.shape[1]
    is_negative = ~np.take_along_axis(mask, tries, 1)
    negatives = np.take_along_axis(tries, is_negative.argmax(1)[:, None], 1)
    negative_scores = scores.gather(1, torch.from_numpy(negatives).to(scores.device))
    pairs = torch.cat([true_scores, negative_scores], 1).float().cpu().numpy()  # rounded, so that ties stay ties
    return Ranked(ranks, pairs[is_negative.any(1)])


def ranking_metrics(results: Iterable[Ranked], ranks: Ranks) -> Metrics:
    """A collective: the metrics of every trainer's results."""
    sums = np.zeros(2 + len(_HITS))
    pairs = [np.empty((0, 2))]
    for ranked in results:
        hits = [(ranked.ranks <= k).sum() for k in _HITS]
        sums += [len(ranked.ranks), (1 / ranked.ranks).sum(), *hits]
        pairs.append(ranked.pairs)
    count, reciprocals, *hits = ranks.sum(sums)
    scores = ranks.concatenate(np.concatenate(pairs))
    truth = np.tile([1, 0], len(scores))
    metrics = {
        "mrr": reciprocals / count,
        **{f"hits@{k}": total / count for k, total in zip(_HITS, hits, strict=True)},
        "roc_auc": roc_auc(scores.ravel(), truth),
        "average_precision": average_precision(scores.ravel(), truth),
    }
    return {name: float(value) for name, value in metrics.items() if value is not None}


def _candidates(client: GraphClient, node_type: int, limit: int) -> np.ndarray:
    manifest = client.manifest
    count = manifest.node_types[node_type].count
    size = count if count <= limit else min(limit, SAMPLED_CANDIDATES)
    rows = shuffled_range(stream(Purpose.CANDIDATES, node_type), count, 0, size)
    return client.fetch(id_table(manifest), manifest.key_starts[node_type] + rows).astype(np.int64)
