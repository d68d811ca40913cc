"""Ranks each held-out edge among the edges that replace one of its ends, leaving out those that exist."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose, mix_each, shuffled_range, stream
from graphshard.server.client import GraphClient
from graphshard.server.tables import id_table
from graphshard.trainer.inference.layer_wise import Embed, Inference
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.metrics import average_precision, roc_auc
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.negatives import existing, uniformly
from graphshard.trainer.sampling.seeds import DST, KEY, SRC, TYPE
from graphshard.trainer.tasks.links.decoder import Decoder
from graphshard.trainer.tasks.links.known_edges import KnownEdges, in_edges

SCORES_AT_ONCE = 1 << 23
SAMPLED_CANDIDATES = 1000
TIMED_CANDIDATES = 10  # each needs a sample of its own
_HITS = (1, 3, 10)
_TRIES = 16  # to draw a negative that is not an existing edge
TIE = 1e-5  # scores that differ by less than this share are a tie: rounding can cause as much


class Ranker:
    def __init__(self, client: GraphClient, ranks: Ranks, edge_types: tuple[int, ...], limit: int) -> None:
        """The candidates are all nodes of a type or, if it has more than `limit`, a fixed sample of them."""
        self._client, self._ranks, manifest = client, ranks, client.manifest
        self._end_types, self._targets = manifest.end_types, np.array(edge_types, np.int64)
        self.candidates: dict[int, np.ndarray] = {}  # by node type, in an order that does not depend on the cut
        for node_type in np.unique(self._end_types[self._targets]).tolist():
            count = manifest.node_types[node_type].count
            size = count if count <= limit else min(limit, SAMPLED_CANDIDATES)
            keys = (
                shuffled_range(stream(Purpose.CANDIDATES, node_type), count, 0, size) + manifest.key_starts[node_type]
            )
            self.candidates[node_type] = client.fetch(id_table(manifest), keys).astype(np.int64)
        self.known_tails = {
            node_type: KnownEdges(*in_edges(client, nodes, self._targets))
            for node_type, nodes in self.candidates.items()
        }

    def description(self) -> str:
        counts = [(len(nodes), self._client.manifest.node_types[kind].count) for kind, nodes in self.candidates.items()]
        sampled = [size for size, count in counts if size < count]
        return f"{sampled[0]} sampled candidates" if sampled else "all candidates"

    def measure(self, rows: np.ndarray, embed: Embed, decoder: Decoder) -> Metrics:
        """The ranking metrics over all ranks. A collective; `rows` are this rank's share of the held-out edges."""
        return summarise(self._rank_all(rows, embed, decoder), self._ranks)

    def _rank_all(self, rows: np.ndarray, embed: Embed, decoder: Decoder) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ranks, and (true score, a negative's score) pairs, for both ends of every edge."""
        for node_type, candidates in self.candidates.items():
            table, step = embed(candidates), SCORES_AT_ONCE // max(len(candidates), 1) + 1
            for end, (replaced, kept) in enumerate([(SRC, DST), (DST, SRC)]):
                chosen = rows[self._end_types[rows[:, TYPE], end] == node_type]
                for start in range(0, len(chosen), step):
                    edges = np.ascontiguousarray(chosen[start : start + step].T)
                    known = self.known_tails[node_type] if replaced == DST else self._known_heads(edges, candidates)
                    mask = known.mask(edges[kept], edges[TYPE], len(candidates))
                    if decoder.relations is None:  # a dot product always favours the node itself
                        mask |= edges[kept][:, None] == candidates
                    queries = decoder.queries(
                        embed(edges[kept]), torch.from_numpy(edges[TYPE]).to(table.device), kept == SRC
                    )
                    true = (queries * embed(edges[replaced])).sum(1, keepdim=True)
                    yield _rank(queries @ table.T, true, mask, 2 * edges[KEY] + end)

    def _known_heads(self, edges: np.ndarray, candidates: np.ndarray) -> KnownEdges:
        tails, order = np.unique(edges[DST]), np.argsort(candidates)
        src, types, position = in_edges(self._client, tails, np.unique(edges[TYPE]))
        slots = order[np.searchsorted(candidates[order[:-1]], src)]
        found = candidates[slots] == src
        return KnownEdges(tails[position[found]], types[found], slots[found])


def rank_in_time(
    client: GraphClient, inference: Inference, decoder: Decoder, rows: np.ndarray, times: np.ndarray, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ranks each edge among `count` random destinations, all at the edge's time. A collective."""
    bits = np.stack([mix_each(stream(Purpose.CANDIDATES, turn), rows[:, KEY].copy()) for turn in range(count)], 1)
    others = existing(client, partial(uniformly, client), rows, np.ones_like(bits), bits, times)
    nodes = np.concatenate([rows[:, SRC : DST + 1], others], 1)
    for span, out in inference.rows_at(nodes, times, decoder.width):
        queries = decoder.queries(out[:, 0], torch.tensor(rows[span, TYPE], device=out.device))
        scores = (out[:, 1:] * queries[:, None]).sum(2)
        yield _rank(scores[:, 1:], scores[:, :1], nodes[span, 2:] == nodes[span, 1:2], rows[span, KEY].copy())


def summarise(results: Iterator[tuple[np.ndarray, np.ndarray]], ranks: Ranks) -> Metrics:
    """The metrics of every trainer's ranks and score pairs. A collective."""
    sums, pairs = np.zeros(2 + len(_HITS)), [np.empty((0, 2))]
    for rank, pair in results:
        sums += len(rank), (1 / rank).sum(), *((rank <= k).sum() for k in _HITS)
        pairs.append(pair)
    count, reciprocal, *hits = ranks.sum(sums)
    scores = ranks.concatenate(np.concatenate(pairs))
    truth = np.tile([1, 0], len(scores))
    metrics = {
        "mrr": reciprocal / count,
        **{f"hits@{k}": hit / count for k, hit in zip(_HITS, hits, strict=True)},
        "roc_auc": roc_auc(scores.ravel(), truth),
        "average_precision": average_precision(scores.ravel(), truth),
    }
    return {name: float(value) for name, value in metrics.items() if value is not None}


def _rank(scores: Tensor, true: Tensor, mask: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores.masked_fill_(torch.from_numpy(mask).to(scores.device), -torch.inf)
    margin = TIE * true.abs()
    # A tie counts half, or a model that scores everything alike would rank first.
    rank = 1 + ((scores > true + margin).sum(1) + (scores >= true - margin).sum(1)).cpu().numpy() / 2
    tries = np.stack([mix_each(stream(Purpose.NEGATIVES, turn), keys) for turn in range(_TRIES)], 1) % mask.shape[1]
    is_free = ~np.take_along_axis(mask, tries, 1)
    pick = torch.from_numpy(np.take_along_axis(tries, is_free.argmax(1)[:, None], 1)).to(scores.device)
    pairs = torch.cat([true, scores.gather(1, pick)], 1).float().cpu().numpy()  # rounded, so that ties stay ties
    return rank, pairs[is_free.any(1)]
