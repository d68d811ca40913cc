"""Scores pairs of nodes, and turns a batch's scores into losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.links.pair_history import PairTerm
from graphshard.trainer.links.softmax import LogSumExp
from graphshard.trainer.loaders.batch import LinkBatch, pairs_of
from graphshard.trainer.models.ops import batched_product
from graphshard.trainer.targets.link import Rivals, SharedLinkBatch

Loss = Callable[[Tensor], Tensor]  # from each edge's score and then its negatives' scores, to the edge's loss
_TINY = 1e-12  # keeps the gradient of a square root finite


def softmax_loss(scores: Tensor) -> Tensor:
    return -scores.log_softmax(1)[:, 0]


def logistic_loss(scores: Tensor) -> Tensor:
    """Each edge weighs as much as all its negatives together."""
    return (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).mean(1)) / 2


class Decoder(nn.Module):
    """DistMult, or without `edge_types` the dot product.

    Attributes:
        width: Of the embeddings that it scores.
        encoder_width: Of the outputs that it needs from the encoder. The embeddings are their first columns.
        pair_term: With history, what a pair's own past adds to its score.
    """

    def __init__(self, width: int, edge_types: int | None, loss: Loss = softmax_loss, penalty: float = 0) -> None:
        """`penalty` is the weight in an edge's loss of the cubes of its ends' and its relation's entries."""
        super().__init__()
        self.width = width
        self.encoder_width = width
        self._loss = loss
        self._penalty = penalty
        self.pair_term: PairTerm | None = None
        self.relations = None if edge_types is None else nn.Parameter(torch.randn(edge_types, width) / width**0.5)

    def queries(self, rows: Tensor, edge_types: Tensor, are_sources: bool = True) -> Tensor:
        """For each anchor node, the vector whose dot product with a candidate's embedding is the pair's score."""
        if self.relations is None:
            return rows
        return rows * self.relations.index_select(0, edge_types)

    def pair_scores(self, rows: Tensor, edge_types: Tensor) -> Tensor:
        """The score of each seed's first node with each of its others, from what `Inference.outputs` gives."""
        queries = self.queries(rows[:, 0, : self.width], edge_types)
        scores = (rows[:, 1:, : self.width] * queries[:, None]).sum(2)
        return scores + self.pair_term(rows[:, 1:, self.width :], edge_types) if self.pair_term else scores

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        """The loss of each seed edge."""
        if isinstance(batch, SharedLinkBatch):
            return self._shared_losses(outputs.to(batch.rivals[0].log_weights.dtype), batch)
        losses = self._loss(self._with_pair_term(self._scores(outputs, batch), batch))
        return self._penalised(losses, *_ends(outputs, batch), batch.y) if self._penalty else losses

    def _with_pair_term(self, scores: Tensor, batch: LinkBatch) -> Tensor:
        return scores + self.pair_term(batch.pair_history, batch.y) if self.pair_term else scores

    def _shared_losses(self, rows: Tensor, batch: SharedLinkBatch) -> Tensor:
        """Each edge's softmax loss among the step's negatives, as the mean over the ends that they replace."""
        src, dst = _ends(rows, batch)
        losses = rows.new_zeros(len(src))
        for rivals in batch.rivals:
            anchors, answers = (src, dst) if rivals.are_destinations else (dst, src)
            anchors, answers, types = (values.index_select(0, rivals.edges) for values in (anchors, answers, batch.y))
            of_end = self._end_losses(anchors, answers, types, rows.index_select(0, rivals.rows), rivals)
            losses = losses.index_add(0, rivals.edges, of_end / batch.replaced_ends)
        return self._penalised(losses, src, dst, batch.y) if self._penalty else losses

    def _end_losses(self, anchors: Tensor, answers: Tensor, types: Tensor, negatives: Tensor, rivals: Rivals) -> Tensor:
        """The loss of telling each anchor's answer from `negatives`."""
        queries = self.queries(anchors, types, rivals.are_destinations).to(anchors.dtype)
        true_scores = (queries * answers).sum(1)
        own = true_scores
        if self.relations is not None:
            # Under a symmetric relation the anchor itself scores highest, and a draw would seldom hold it.
            with_anchor = torch.logaddexp(true_scores, (queries * anchors).sum(1))
            own = torch.where(rivals.anchor_is_rival, with_anchor, true_scores)
        return LogSumExp.apply(own, queries, negatives, rivals.log_weights, rivals.hits) - true_scores

    def _penalised(self, losses: Tensor, src: Tensor, dst: Tensor, edge_types: Tensor) -> Tensor:
        """`losses` with the N3 penalty of Lacroix, Usunier and Obozinski (ICML 2018)."""
        cubes = self._cubes(src) + self._cubes(dst)
        if self.relations is not None:
            cubes = cubes + self._relation_cubes(edge_types)
        return losses + self._penalty * cubes

    def _cubes(self, rows: Tensor) -> Tensor:
        """For each row, the sum of its entries' cubed magnitudes."""
        return (rows.square() * rows.abs()).sum(1)

    def _relation_cubes(self, edge_types: Tensor) -> Tensor:
        assert self.relations is not None
        return self._cubes(self.relations).index_select(0, edge_types)

    def _scores(self, rows: Tensor, batch: LinkBatch) -> Tensor:
        """The scores of each edge and its negatives.

        A negative shares one end with its edge, so only the other is gathered.
        """
        src, dst = pairs_of(batch)
        has_new_src = src != src[:, :1]
        ends = F.embedding(torch.stack([src[:, 0], dst[:, 0]], 1), rows)
        others = F.embedding(torch.where(has_new_src, src, dst), rows)
        of_src = self.queries(ends[:, 0], batch.y)
        of_dst = self.queries(ends[:, 1], batch.y, are_sources=False)
        with_src, with_dst = batched_product(torch.stack([of_src, of_dst], 1), others.transpose(1, 2)).unbind(1)
        return torch.where(has_new_src, with_dst, with_src)


class DirectedDecoder(Decoder):
    """As its base, after a learned linear map of the source. So a to b may score differently from b to a."""

    def __init__(self, width: int, edge_types: int | None, loss: Loss = softmax_loss, penalty: float = 0) -> None:
        super().__init__(width, edge_types, loss, penalty)
        self.source = nn.Parameter(torch.eye(width) + torch.randn(width, width) / width)

    def queries(self, rows: Tensor, edge_types: Tensor, are_sources: bool = True) -> Tensor:
        if are_sources:
            return super().queries(rows @ self.source, edge_types)
        return super().queries(rows, edge_types) @ self.source.T


class ComplexDecoder(Decoder):
    """ComplEx: the real part of the sum of source * relation * conjugate destination.

    A row holds its real parts, and then its imaginary ones. Sources are ranked through a reciprocal relation, which
    has a vector of its own: `relations` has a row for each edge type, and then one for each reciprocal.
    """

    relations: nn.Parameter

    def __init__(self, width: int, edge_types: int, loss: Loss = softmax_loss, penalty: float = 0) -> None:
        super().__init__(width, 2 * edge_types, loss, penalty)
        self._edge_types = edge_types

    def queries(self, rows: Tensor, edge_types: Tensor, are_sources: bool = True) -> Tensor:
        relations = self.relations.index_select(0, edge_types if are_sources else edge_types + self._edge_types)
        real, imaginary = rows.chunk(2, 1)
        cosine, sine = relations.chunk(2, 1)
        return torch.cat([real * cosine - imaginary * sine, real * sine + imaginary * cosine], 1)

    def _cubes(self, rows: Tensor) -> Tensor:
        real, imaginary = rows.square().chunk(2, 1)
        squares = real + imaginary
        return (squares * (squares + _TINY).sqrt()).sum(1)

    def _relation_cubes(self, edge_types: Tensor) -> Tensor:
        return self._cubes(self.relations).view(2, -1).mean(0).index_select(0, edge_types)

    def _scores(self, rows: Tensor, batch: LinkBatch) -> Tensor:
        """A negative with a new source is compared with the edge's own score under the reciprocal."""
        scores = super()._scores(rows, batch)
        src, dst = _ends(rows, batch)
        reciprocal_scores = (self.queries(dst, batch.y, are_sources=False) * src).sum(1, keepdim=True)
        sources, _ = pairs_of(batch)
        return torch.where(sources != sources[:, :1], scores - reciprocal_scores + scores[:, :1], scores)


class VariationalDecoder(Decoder):
    """Kipf and Welling's autoencoder: outputs are a mean and a log deviation, and the loss is the ELBO."""

    def __init__(self, width: int, edge_types: int | None, nodes: int) -> None:
        super().__init__(width, edge_types, logistic_loss)
        self.encoder_width = 2 * width
        self._nodes = nodes

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        mean = outputs[:, : self.width]
        log_deviation = outputs[:, self.width :].clamp(max=10)
        scores = self._scores(mean + torch.randn_like(mean) * log_deviation.exp(), batch)
        divergence = (mean.square() + (2 * log_deviation).exp() - 1 - 2 * log_deviation).sum(1, keepdim=True) / 2
        reconstruction = self._loss(self._with_pair_term(scores, batch))
        of_src, of_dst = batch.endpoints(divergence)
        # The paper averages over all N x N pairs, so each node's divergence weighs 1 / N.
        return reconstruction + (of_src + of_dst).mean((1, 2)) / (2 * self._nodes)


def _ends(rows: Tensor, batch: LinkBatch) -> tuple[Tensor, Tensor]:
    """The rows of each seed edge's source, and those of its destination."""
    src, dst = pairs_of(batch)
    return rows.index_select(0, src[:, 0]), rows.index_select(0, dst[:, 0])
