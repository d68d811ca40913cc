"""Layer norm, ReLU and dropout in one pass each way."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphshard.common.compiled.kernel import kernel
from graphshard.trainer.models.fused.dropout import Mask, masked, row_key, through_relu
from graphshard.trainer.models.fused.outputs import new_rows
from graphshard.trainer.models.fused.threads import over_rows
from graphshard.trainer.models.fused.values import array_of, narrowed, wide_array, widened

_summing_kernel = partial(kernel, fastmath={"reassoc"})  # a sum along a row is vectorised only in another order


class NormReluDrop(torch.autograd.Function):
    """The layer norm of each row of `h`, and then a mask with a ReLU."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor, epsilon: float, mask: Mask) -> Tensor:
        weights = wide_array(weight, h.dtype)
        biases = wide_array(bias, h.dtype)
        moments = np.empty((len(h), 2), weights.dtype)
        out = new_rows(len(h), h.shape[1], h.dtype)
        over_rows(_normalise, h.shape, array_of(h), weights, biases, epsilon, mask, moments, array_of(out))
        ctx.save_for_backward(h, weight, out)
        ctx.moments = moments
        ctx.mask = mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        h, weight, outputs = ctx.saved_tensors
        out = new_rows(len(h), h.shape[1], h.dtype)
        arrays = (array_of(gradient.contiguous()), array_of(h), array_of(outputs), wide_array(weight, h.dtype))
        sums = over_rows(_gradient, h.shape, *arrays, ctx.moments, ctx.mask, array_of(out))
        of_weight, of_bias = torch.from_numpy(np.sum(sums, axis=0))
        return out, of_weight, of_bias, None, None


@_summing_kernel
def _normalise(
    start: int,
    stop: int,
    rows: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    epsilon: float,
    mask: Mask,
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out`, and `moments` with each row's mean and the inverse of its standard deviation."""
    width = rows.shape[1]
    number = weight.dtype.type
    centred = np.empty(width, weight.dtype)
    for row in range(start, stop):
        total = number(0)
        for column in range(width):
            total += widened(rows[row, column])
        mean = number(total / width)
        squares = number(0)
        for column in range(width):
            centred[column] = widened(rows[row, column]) - mean
            squares += centred[column] * centred[column]
        inverse = number(1 / np.sqrt(squares / width + epsilon))
        moments[row, 0] = mean
        moments[row, 1] = inverse

        key = row_key(mask, row)
        for column in range(width):
            value = centred[column] * inverse * weight[column] + bias[column]
            out[row, column] = narrowed(masked(value, column, key, mask), out.dtype)


@_summing_kernel
def _gradient(
    start: int,
    stop: int,
    gradient: np.ndarray,
    rows: np.ndarray,
    outputs: np.ndarray,
    weight: np.ndarray,
    moments: np.ndarray,
    mask: Mask,
    out: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `out` with the gradient of `rows`. Returns these rows' share in those of the weight and the bias."""
    width = rows.shape[1]
    number = weight.dtype.type
    of_weight = np.zeros(width, weight.dtype)
    of_bias = np.zeros(width, weight.dtype)
    standard = np.empty(width, weight.dtype)
    of_standard = np.empty(width, weight.dtype)
    for row in range(start, stop):
        mean = moments[row, 0]
        inverse = moments[row, 1]
        total = number(0)
        along_row = number(0)
        for column in range(width):
            value = (widened(rows[row, column]) - mean) * inverse
            of_output = through_relu(gradient[row, column], outputs[row, column], mask)
            of_value = of_output * weight[column]
            of_weight[column] += of_output * value
            of_bias[column] += of_output
            total += of_value
            along_row += of_value * value
            standard[column] = value
            of_standard[column] = of_value
        shift = number(total / width)
        slope = number(along_row / width)
        for column in range(width):
            out[row, column] = narrowed((of_standard[column] - shift - standard[column] * slope) * inverse, out.dtype)
    return of_weight, of_bias
