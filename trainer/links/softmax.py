"""The softmax's normaliser over negatives that many edges share, which is most of the work of such a step."""

from typing import Any

import torch
from torch import Tensor

_FLOOR = -60  # the exponential of less adds nothing, and would be a subnormal number, on which CPUs are slow


class LogSumExp(torch.autograd.Function):
    """For each query, the logsumexp of its `own` score and its scores against all of `negatives`.

    Each negative's score is raised by its entry of `log_weights`. `hits` are the flat positions of the scores to leave
    out. Autograd would keep several matrices of (queries, negatives), and this keeps one.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, queries: Tensor, negatives: Tensor, log_weights: Tensor, hits: Tensor) -> Tensor:
        scores = torch.addmm(log_weights, queries, negatives.T).to(own.dtype)
        scores.view(-1).index_fill_(0, hits, -torch.inf)
        top = torch.maximum(scores.amax(1), own)
        odds = scores.sub_(top[:, None]).clamp_(min=_FLOOR).exp_()
        own_odds = (own - top).exp()
        total = odds.sum(1) + own_odds
        ctx.save_for_backward(queries, negatives, odds, own_odds, total)
        return top + total.log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, negatives, odds, own_odds, total = ctx.saved_tensors
        scale = gradient / total
        of_queries = (odds @ negatives).mul_(scale[:, None])
        of_negatives = odds.T @ (queries * scale[:, None])
        return own_odds * scale, of_queries, of_negatives, None, None
