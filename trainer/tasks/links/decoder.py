"""Scores pairs of nodes, and turns a batch's scores into losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.loaders.batch import LinkBatch, pairs_of


class Decoder(nn.Module):
    """DistMult, or without `edge_types` the dot product. The loss is a softmax over the negatives.

    With times it is logistic, because a softmax leaves the scores of different times on different scales.
    """

    def __init__(self, width: int, edge_types: int | None) -> None:
        super().__init__()
        self.width = width
        self.relations = None if edge_types is None else nn.Parameter(torch.randn(edge_types, width) / width**0.5)

    def queries(self, rows: Tensor, edge_types: Tensor, are_sources: bool = True) -> Tensor:
        """For each anchor node, the vector whose dot product with a candidate's embedding is the pair's score."""
        if self.relations is None:
            return rows
        return rows * self.relations.index_select(0, edge_types)

    def _scores(self, rows: Tensor, batch: LinkBatch) -> Tensor:
        """The scores of each edge and its negatives.

        A negative shares one end with its edge, so only the other is gathered.
        """
        src, dst = pairs_of(batch)
        has_new_src = src != src[:, :1]
        kept = F.embedding(torch.stack([src[:, 0], dst[:, 0]], 1), rows)
        others = F.embedding(torch.where(has_new_src, src, dst), rows)
        anchors = torch.stack([self.queries(kept[:, end], batch.y, not end) for end in (0, 1)], 1)
        with_src, with_dst = (anchors @ others.transpose(1, 2)).unbind(1)
        return torch.where(has_new_src, with_dst, with_src)

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        scores = self._scores(outputs, batch)
        return -scores.log_softmax(1)[:, 0] if batch.time is None else _logistic(scores)


def _logistic(scores: Tensor) -> Tensor:
    """Each edge weighs as much as all its negatives together."""
    return (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).mean(1)) / 2


class DirectedDecoder(Decoder):
    """As its base, after a learned linear map of the source. So a to b may score differently from b to a."""

    def __init__(self, width: int, edge_types: int | None) -> None:
        super().__init__(width, edge_types)
        self.source = nn.Parameter(torch.eye(width) + torch.randn(width, width) / width)

    def queries(self, rows: Tensor, edge_types: Tensor, are_sources: bool = True) -> Tensor:
        if are_sources:
            return super().queries(rows @ self.source, edge_types)
        return super().queries(rows, edge_types) @ self.source.T


class VariationalDecoder(Decoder):
    """Kipf and Welling's autoencoder: outputs are a mean and a log deviation, and the loss is the ELBO."""

    def __init__(self, width: int, edge_types: int | None, nodes: int) -> None:
        super().__init__(width, edge_types)
        self._nodes = nodes

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        mean, log_deviation = outputs[:, : self.width], outputs[:, self.width :].clamp(max=10)
        scores = self._scores(mean + torch.randn_like(mean) * log_deviation.exp(), batch)
        divergence = (mean.square() + (2 * log_deviation).exp() - 1 - 2 * log_deviation).sum(1, keepdim=True) / 2
        # The paper averages over all N x N pairs, so each node's divergence weighs 1 / N.
        return _logistic(scores) + sum(batch.endpoints(divergence)).mean((1, 2)) / (2 * self._nodes)  # type: ignore[union-attr]
