"""The primitives that the built-in layers are made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def segment_sum(rows: Tensor, index: Tensor, indptr: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each segment of `indptr`, the weighted sum of `rows[index]`, without ever building those rows."""
    if weights is not None and weights.requires_grad and rows.dtype == torch.bfloat16:
        rows = rows.float()  # before torch 2.13, CUDA has no bf16 kernel for the weights' gradient
    weights = None if weights is None else weights.to(rows.dtype)
    return F.embedding_bag(index, rows.contiguous(), indptr[:-1], mode="sum", per_sample_weights=weights)


class WithLeadingRows(torch.autograd.Function):
    """Returns `h` and `h[:count]`. Unlike a plain slice, it needs no second gradient the size of `h`.

    It adds into the gradient of the first output, so no other tensor may share that gradient.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return h[:], h[:count]

    @staticmethod
    def backward(ctx: Any, whole: Tensor, leading: Tensor) -> tuple[Tensor, None]:
        whole[: len(leading)] += leading
        return whole, None


def relu_dropout(h: Tensor, rate: float) -> Tensor:
    """`F.dropout(h.relu(), rate)`. It may overwrite `h`, and the gradient of its result."""
    if not rate:
        return h.relu_()
    if h.is_cuda:
        return F.dropout(h.relu_(), rate)
    return _ReluDropout.apply(h, rate)


class _ReluDropout(torch.autograd.Function):
    """On a CPU, torch's dropout costs as much as the layer. This draws 16 bits an entry and saves no mask."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, rate: float) -> Tensor:
        dropped = min(round(rate * 2**16), 2**16 - 1)
        ctx.scale = 2**16 / (2**16 - dropped)
        words = torch.empty(h.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        keep = (words.view(torch.int16)[: h.numel()].view(h.shape) >= dropped - 2**15).view(torch.uint8)
        step = max(1, 2**16 // max(h.shape[-1], 1))  # rows that stay in the CPU's cache through all three passes
        for rows, mask in zip(h.split(step), keep.split(step), strict=True):
            rows.relu_().mul_(mask).mul_(ctx.scale)
        ctx.mark_dirty(h)
        ctx.save_for_backward(h)
        return h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        torch.ops.aten.threshold_backward.grad_input(gradient, ctx.saved_tensors[0], 0, grad_input=gradient)
        return gradient.mul_(ctx.scale), None
