"""The primitives that the built-in layers are made of."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.common.compiled.hashing import mix, scramble
from graphshard.common.compiled.kernel import kernel


def segment_sum(rows: Tensor, index: Tensor, indptr: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each segment of `indptr`, the weighted sum of `rows[index]`, without ever building those rows."""
    if weights is not None and weights.requires_grad and rows.dtype == torch.bfloat16:
        rows = rows.float()  # before torch 2.13, CUDA has no bf16 kernel for the weights' gradient
    if weights is not None:
        weights = weights.to(rows.dtype)
    return F.embedding_bag(index, rows.contiguous(), indptr[:-1], mode="sum", per_sample_weights=weights)


def mean_and_max(rows: Tensor, index: Tensor, indptr: Tensor) -> Tensor:
    """For each segment of `indptr`, the mean of `rows[index]` and then their maximum. Zeros for an empty segment."""
    if rows.dtype == torch.bfloat16:
        rows = rows.float()
    rows = rows.contiguous()
    if rows.is_cuda:
        return torch.cat([F.embedding_bag(index, rows, indptr[:-1], mode=mode) for mode in ("mean", "max")], 1)
    return _MeanAndMax.apply(rows, index, indptr)


class _MeanAndMax(torch.autograd.Function):
    """On a CPU, torch's maximum over segments takes one value at a time. This takes both results in one pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, indptr: Tensor) -> Tensor:
        segments = len(indptr) - 1
        out = rows.new_empty((segments, 2 * rows.shape[1]))
        winners = torch.empty((segments if ctx.needs_input_grad[0] else 0, rows.shape[1]), dtype=torch.int32)
        _mean_and_max(rows.detach().numpy(), index.numpy(), indptr.numpy(), out.numpy(), winners.numpy())
        ctx.save_for_backward(index, indptr, winners)
        ctx.shape = rows.shape
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, indptr, winners = (saved.numpy() for saved in ctx.saved_tensors)
        of_rows = gradient.new_zeros(ctx.shape)
        _spread_gradient(gradient.detach().contiguous().numpy(), index, indptr, winners, of_rows.numpy())
        return of_rows, None, None


@kernel
def _mean_and_max(
    rows: np.ndarray, index: np.ndarray, indptr: np.ndarray, out: np.ndarray, winners: np.ndarray
) -> None:
    """Fill `out`, and unless it is empty `winners`: the position in its segment of each maximum's first row."""
    width = rows.shape[1]
    total = np.empty(width, rows.dtype)
    largest = np.empty(width, rows.dtype)
    winner = np.empty(width, np.int32)
    for segment in range(len(out)):
        start = indptr[segment]
        size = indptr[segment + 1] - start
        total[:] = 0
        largest[:] = -np.inf if size else 0
        winner[:] = 0
        for nth in range(size):
            row = index[start + nth]
            for column in range(width):
                value = rows[row, column]
                is_larger = value > largest[column]
                total[column] += value
                largest[column] = value if is_larger else largest[column]
                winner[column] = np.int32(nth) if is_larger else winner[column]
        share = rows.dtype.type(1 / max(size, 1))
        means = out[segment, :width]
        maxima = out[segment, width:]
        for column in range(width):
            means[column] = total[column] * share
            maxima[column] = largest[column]
        if len(winners):
            for column in range(width):
                winners[segment, column] = winner[column]


@kernel
def _spread_gradient(
    gradient: np.ndarray, index: np.ndarray, indptr: np.ndarray, winners: np.ndarray, out: np.ndarray
) -> None:
    """Add to `out` the gradient of the rows that `_mean_and_max` read."""
    width = out.shape[1]
    zero = out.dtype.type(0)
    for segment in range(len(gradient)):
        start = indptr[segment]
        size = indptr[segment + 1] - start
        share = out.dtype.type(1 / max(size, 1))
        of_mean = gradient[segment, :width]
        of_maximum = gradient[segment, width:]
        for nth in range(size):
            row = index[start + nth]
            for column in range(width):
                if_largest = of_maximum[column]
                won = if_largest if winners[segment, column] == np.int32(nth) else zero
                out[row, column] += of_mean[column] * share + won


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two stacks of matrices.

    On CUDA, torch 2.13 sends a product of inner size 1 to Triton, which needs a C compiler. Each of the three sizes is
    the inner one, in the product or in one of its gradients.
    """
    if left.is_cuda and 1 in (*left.shape[1:], right.shape[2]):
        return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)
    return left @ right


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


def dropout(h: Tensor, rate: float) -> Tensor:
    """`F.dropout(h, rate)`, but several times as fast for fixed inputs on a CPU."""
    if h.is_cuda or h.requires_grad:
        return F.dropout(h, rate)
    dropped = h.clone(memory_format=torch.contiguous_format)
    _drop(dropped.numpy(), rate, floor=-np.inf)
    return dropped


def relu_dropout(h: Tensor, rate: float) -> Tensor:
    """`F.dropout(h.relu(), rate)`. It may overwrite `h`, and the gradient of its result."""
    if not rate:
        return h.relu_()
    if h.is_cuda:
        return F.dropout(h.relu_(), rate)
    return _ReluDropout.apply(h.float() if h.dtype == torch.bfloat16 else h, rate)


class _ReluDropout(torch.autograd.Function):
    """On a CPU, torch's dropout costs as much as the layer. This takes one pass each way, and saves no mask."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, rate: float) -> Tensor:
        ctx.scale = _drop(h.detach().numpy(), rate, floor=0)
        ctx.mark_dirty(h)
        ctx.save_for_backward(h)
        return h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.contiguous()
        _where_kept(gradient.detach().numpy(), ctx.saved_tensors[0].detach().numpy(), ctx.scale)
        return gradient, None


def _drop(rows: np.ndarray, rate: float, floor: float) -> np.floating:
    """Zero the values below `floor`, and a share `rate` of all. Scale up the rest, and return by how much."""
    scale = rows.dtype.type(1 / (1 - rate))
    _drop_values(rows, int(torch.randint(2**62, ())), np.uint32(rate * 2**32), scale, rows.dtype.type(floor))
    return scale


@kernel
def _drop_values(rows: np.ndarray, state: int, dropped: np.uint32, scale: np.floating, floor: np.floating) -> None:
    zero = rows.dtype.type(0)
    for row in range(len(rows)):
        bits = mix(state, row)
        first = np.uint32(bits)
        second = np.uint32(bits >> 31)
        for column in range(rows.shape[1]):
            is_dropped = scramble(np.uint32(column), first, second) < dropped
            rows[row, column] = zero if is_dropped | (rows[row, column] < floor) else rows[row, column] * scale


@kernel
def _where_kept(gradient: np.ndarray, outputs: np.ndarray, scale: np.floating) -> None:
    zero = gradient.dtype.type(0)
    for row in range(len(gradient)):
        for column in range(gradient.shape[1]):
            gradient[row, column] = gradient[row, column] * scale if outputs[row, column] > zero else zero
