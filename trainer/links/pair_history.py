"""What a pair's own past adds to its score. That is 0 without a past, so a ranking computes it for few candidates."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.trainer.links.known_edges import InEdges, KnownEdges, of_types, positions_among
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.times import history_reader

_WIDTH = 32
_PAIRS_AT_ONCE = 1 << 14


class PairTerm(nn.Module):
    """An MLP over a pair's scaled figures, with an output for each edge type."""

    def __init__(self, figures: int, edge_types: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(figures, _WIDTH)
        self.outputs = nn.Parameter(torch.randn(edge_types, _WIDTH) / _WIDTH)

    def forward(self, figures: Tensor, edge_types: Tensor) -> Tensor:
        """From figures as (seeds, pairs, figures), and each seed's edge type, to (seeds, pairs)."""
        terms = (self.hidden(figures).relu() * self.outputs.index_select(0, edge_types)[:, None]).sum(2)
        return terms * (figures != 0).any(2)


class PairScores:
    """A `PairTerm` at one time, for lists of best partners. Making it is a collective."""

    def __init__(self, term: PairTerm, target: Target, ranks: Ranks, time: int | None = None) -> None:
        """`time` is in ticks, and by default that of the target's queries."""
        reader = history_reader(target.seen, target.seen.evaluation_view, ranks)
        assert reader
        self._term = term
        self._reader = reader
        self._client = target.client
        self._target = target
        self._given_time = time

    @property
    def _time(self) -> int:
        """Looked up for each use, since new rows move the default."""
        times = self._target.seeds_at(np.zeros(1, np.int64), self._given_time).times
        assert times is not None
        return int(times[0])

    def of(self, src: np.ndarray, dst: np.ndarray, types: np.ndarray) -> Tensor:
        """The term of each pair. `types` are in the model's numbering."""
        like = self._term.outputs
        terms = []
        for rows in np.array_split(np.arange(len(src)), len(src) // _PAIRS_AT_ONCE + 1):
            found = self._reader.of_pairs(src[rows], dst[rows], np.full(len(rows), self._time))
            figures = torch.from_numpy(found).to(like.device, like.dtype)
            terms.append(self._term(figures[:, None], torch.from_numpy(types[rows]).to(like.device))[:, 0])
        return torch.cat(terms)

    def past_edges(self, nodes: np.ndarray) -> InEdges:
        """The in-edges of `nodes` that give their pairs a past."""
        query = replace(of_types(self._client, self._reader.pair_types()), timed=True)
        return InEdges.of(self._client.sample(nodes, query, np.full(len(nodes), self._time)))

    def against(self, candidates: np.ndarray) -> "CandidateScores":
        edges = self.past_edges(candidates)
        return CandidateScores(self, candidates, KnownEdges(edges.src, np.zeros_like(edges.src), edges.positions))


@dataclass(frozen=True)
class CandidateScores:
    """`PairScores` for fixed candidates. `reached` has the past edges that end at those."""

    pairs: PairScores
    candidates: np.ndarray
    reached: KnownEdges

    def add_to(self, scores: Tensor, sources: np.ndarray, types: np.ndarray, skipped: np.ndarray) -> None:
        """Add the terms to `scores`, which has a row of candidates for each source, except where `skipped` is true."""
        has_past = self.reached.mask(sources, np.zeros_like(sources), len(self.candidates))
        back = self.pairs.past_edges(sources)
        positions = positions_among(self.candidates, back.src)
        has_past[back.positions[positions >= 0], positions[positions >= 0]] = True
        rows, columns = np.nonzero(has_past & ~skipped)
        terms = self.pairs.of(sources[rows], self.candidates[columns], types[rows])
        places = torch.from_numpy(rows * len(self.candidates) + columns).to(scores.device)
        scores.view(-1).index_add_(0, places, terms)
