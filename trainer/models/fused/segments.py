"""Sums, means and maxima over segments of gathered rows.

A gradient is gathered too, over the edges sorted by row. So each of its rows is written once, by one thread.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphshard.common.compiled.intrinsics import LINE_BYTES, multiply_add, prefetch
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.trainer.models.fused.outputs import new_rows
from graphshard.trainer.models.fused.threads import over_rows
from graphshard.trainer.models.fused.values import array_of, narrowed, wide_array, wide_dtype, widened

_EDGES_AHEAD = 8
_PREFETCHED_BYTES = 1024  # of a row; the CPU follows a longer one by itself


class SegmentSum(torch.autograd.Function):
    """For each segment of `indptr`, the sum of `rows[index]`, each times its weight. The weights get no gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, indptr: Tensor, weights: Tensor | None) -> Tensor:
        factors = wide_array(rows.new_empty(0) if weights is None else weights, rows.dtype)
        out = new_rows(len(indptr) - 1, rows.shape[1], rows.dtype)
        over_rows(_sum, out.shape, array_of(rows), index.numpy(), indptr.numpy(), factors, array_of(out))
        ctx.save_for_backward(index, indptr)
        ctx.factors = factors
        ctx.shape = rows.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        index, indptr = (saved.numpy() for saved in ctx.saved_tensors)
        starts, edges, segments = _by_row(index, indptr, ctx.shape[0])
        factors = ctx.factors[edges] if len(ctx.factors) else ctx.factors
        out = new_rows(ctx.shape[0], ctx.shape[1], gradient.dtype)
        over_rows(_sum, out.shape, array_of(gradient.contiguous()), segments, starts, factors, array_of(out))
        return out, None, None, None


class MeanAndMax(torch.autograd.Function):
    """For each segment, the mean of `rows[index]` and then their maximum, in one pass. Of at least float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, indptr: Tensor) -> Tensor:
        segments = len(indptr) - 1
        out = new_rows(segments, 2 * rows.shape[1], wide_dtype(rows.dtype))
        winners = new_rows(segments if ctx.needs_input_grad[0] else 0, rows.shape[1], torch.int32)
        over_rows(_mean_and_max, out.shape, array_of(rows), index.numpy(), indptr.numpy(), out.numpy(), winners.numpy())
        ctx.save_for_backward(index, indptr, winners)
        ctx.shape = rows.shape
        ctx.dtype = rows.dtype
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, indptr, winners = (saved.numpy() for saved in ctx.saved_tensors)
        by_row = _by_row(index, indptr, ctx.shape[0])
        out = new_rows(ctx.shape[0], ctx.shape[1], ctx.dtype)
        of_summaries = array_of(gradient.contiguous())
        over_rows(_mean_and_max_gradient, out.shape, of_summaries, indptr, winners, *by_row, array_of(out))
        return out, None, None


@inlined_kernel
def _prefetch_row(first_address: np.int64, row_bytes: int, row: np.integer) -> None:
    for offset in range(0, min(row_bytes, _PREFETCHED_BYTES), LINE_BYTES):
        prefetch(first_address + int(row) * row_bytes + offset)


@kernel
def _by_row(index: np.ndarray, indptr: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the edges by the row that they read. Returns where each row's begin, their positions and their segments."""
    starts = np.zeros(rows + 1, np.int64)
    for edge in range(indptr[0], indptr[-1]):
        starts[index[edge] + 1] += 1
    starts = np.cumsum(starts)
    next_place = starts.copy()
    edges = np.empty(starts[-1], np.int64)
    segments = np.empty(starts[-1], np.int64)
    for segment in range(len(indptr) - 1):
        for edge in range(indptr[segment], indptr[segment + 1]):
            place = next_place[index[edge]]
            next_place[index[edge]] += 1
            edges[place] = edge
            segments[place] = segment
    return starts, edges, segments


@kernel
def _sum(
    start: int, stop: int, rows: np.ndarray, index: np.ndarray, indptr: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Adds in order and rounds as a server's `sum_runs` does, so a sum that another host began has the same bits."""
    width = rows.shape[1]
    address = np.int64(rows.ctypes.data)
    total = np.empty(width, weights.dtype)
    for segment in range(start, stop):
        for column in range(width):
            total[column] = 0
        for edge in range(indptr[segment], indptr[segment + 1]):
            _prefetch_row(address, rows.strides[0], index[min(edge + _EDGES_AHEAD, len(index) - 1)])
            row = index[edge]
            weight = weights[edge] if len(weights) else weights.dtype.type(1)
            for column in range(width):
                total[column] = multiply_add(weight, widened(rows[row, column]), total[column])
        for column in range(width):
            out[segment, column] = narrowed(total[column], out.dtype)


@kernel
def _mean_and_max(
    start: int, stop: int, rows: np.ndarray, index: np.ndarray, indptr: np.ndarray, out: np.ndarray, winners: np.ndarray
) -> None:
    """Fill `out`, and unless it is empty `winners`: the position in its segment of each maximum's first row."""
    width = rows.shape[1]
    address = np.int64(rows.ctypes.data)
    total = np.empty(width, out.dtype)
    largest = np.empty(width, out.dtype)
    winner = np.empty(width, np.int32)
    for segment in range(start, stop):
        first = indptr[segment]
        size = indptr[segment + 1] - first
        total[:] = 0
        largest[:] = -np.inf if size else 0
        winner[:] = 0
        for nth in range(size):
            _prefetch_row(address, rows.strides[0], index[min(first + nth + _EDGES_AHEAD, len(index) - 1)])
            row = index[first + nth]
            for column in range(width):
                value = widened(rows[row, column])
                is_larger = value > largest[column]
                total[column] += value
                largest[column] = value if is_larger else largest[column]
                winner[column] = np.int32(nth) if is_larger else winner[column]
        share = out.dtype.type(1 / max(size, 1))
        means = out[segment, :width]
        maxima = out[segment, width:]
        for column in range(width):
            means[column] = total[column] * share
            maxima[column] = largest[column]
        if len(winners):
            for column in range(width):
                winners[segment, column] = winner[column]


@kernel
def _mean_and_max_gradient(
    start: int,
    stop: int,
    gradient: np.ndarray,
    indptr: np.ndarray,
    winners: np.ndarray,
    starts: np.ndarray,
    edges: np.ndarray,
    segments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the gradient of the rows that `_mean_and_max` read. See `_by_row` for the three before it."""
    width = out.shape[1]
    zero = gradient.dtype.type(0)
    total = np.empty(width, gradient.dtype)
    for row in range(start, stop):
        total[:] = 0
        for place in range(starts[row], starts[row + 1]):
            segment = segments[place]
            nth = np.int32(edges[place] - indptr[segment])
            share = gradient.dtype.type(1 / (indptr[segment + 1] - indptr[segment]))
            of_mean = gradient[segment, :width]
            of_maximum = gradient[segment, width:]
            for column in range(width):
                if_largest = of_maximum[column]
                won = if_largest if winners[segment, column] == nth else zero
                total[column] += of_mean[column] * share + won
        for column in range(width):
            out[row, column] = narrowed(total[column], out.dtype)
