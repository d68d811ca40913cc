"""A linear map of several matrices side by side, with its bias, ReLU and dropout.

It works on chunks of rows that stay in the CPU's cache, so the joined and narrowed inputs, the products and their
gradients never go to memory. Chunks also have few shapes, and oneDNN compiles a kernel for each shape that it meets.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphshard.common.compiled.kernel import kernel
from graphshard.trainer.models.fused.dropout import Mask, masked, row_key, through_relu
from graphshard.trainer.models.fused.outputs import new_rows
from graphshard.trainer.models.fused.products import product, transposed_product
from graphshard.trainer.models.fused.threads import over_rows
from graphshard.trainer.models.fused.values import array_of, narrowed, wide_array, wide_dtype, widened, with_gaps

CHUNK_ROWS = 4096  # for each of torch's threads. A multiple of _SHAPES times `products.IMAGES`
_SHAPES = 8  # the last chunk is padded to one of this many sizes


@dataclass(frozen=True)
class Recipe:
    """What `ChunkedLinear` needs besides tensors that get gradients."""

    row_scales: Sequence[np.ndarray]  # for each matrix of inputs: a factor for each of its rows
    dtype: torch.dtype  # of the products and the result
    mask: Mask
    has_relu: bool


class ChunkedLinear(torch.autograd.Function):
    """`mask(cat(inputs * row_scales, 1) @ weight.T + bias)`."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        weight = weight.to(recipe.dtype).contiguous()
        biases = wide_array(bias, recipe.dtype)
        out = new_rows(len(inputs[0]), len(weight), recipe.dtype)
        for span, joined in _joined_chunks(inputs, recipe):
            products = array_of(product(joined, weight))
            rows = array_of(out[span])
            over_rows(_finish, rows.shape, products, biases, recipe.mask, span.start, rows)
        ctx.recipe = recipe
        ctx.save_for_backward(weight, out if recipe.has_relu else None, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, outputs, *inputs = ctx.saved_tensors
        recipe = ctx.recipe
        _, wants_weight, _, *wants_inputs = ctx.needs_input_grad
        of_weight = torch.zeros_like(weight, dtype=wide_dtype(weight.dtype))
        of_bias = of_weight.new_zeros(len(weight))
        of_inputs = [
            new_rows(len(rows), rows.shape[1], rows.dtype) if wants else None
            for rows, wants in zip(inputs, wants_inputs, strict=True)
        ]
        transposed = weight.T.contiguous()
        widths = [rows.shape[1] for rows in inputs]

        chunks = zip(_joined_chunks(inputs, recipe), _chunks(len(gradient), len(weight), weight.dtype), strict=True)
        for (span, joined), (_, of_products) in chunks:
            of_bias += _gradient_of_products(gradient, outputs, span, recipe.mask, of_products)
            if wants_weight:
                of_weight += transposed_product(of_products, joined)
            if any(wants_inputs):
                pieces = product(of_products, transposed).split(widths, 1)
                for piece, scales, of_rows in zip(pieces, recipe.row_scales, of_inputs, strict=True):
                    if of_rows is not None:
                        _copy_scaled(piece, scales[span], of_rows[span])
        return None, of_weight, of_bias, *of_inputs


def _chunks(count: int, width: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield spans that cover `count` rows, each with a buffer for its rows. Any further rows of that are zero."""
    size = CHUNK_ROWS * torch.get_num_threads()
    step = size // _SHAPES
    buffer = torch.empty((min(size, count + step), width), dtype=dtype)
    for start in range(0, count, size):
        rows = min(size, count - start)
        if rows < size:
            buffer = buffer[: rows + -rows % step]
            buffer[rows:] = 0
        yield slice(start, start + rows), buffer


def _joined_chunks(inputs: Sequence[Tensor], recipe: Recipe) -> Iterator[tuple[slice, Tensor]]:
    """As `_chunks`, with the span's inputs in the buffer: scaled, side by side and in the recipe's type."""
    widths = [rows.shape[1] for rows in inputs]
    for span, joined in _chunks(len(inputs[0]), sum(widths), recipe.dtype):
        for rows, scales, place in zip(inputs, recipe.row_scales, joined.split(widths, 1), strict=True):
            _copy_scaled(rows[span], scales[span], place)
        yield span, joined


def _copy_scaled(rows: Tensor, scales: np.ndarray, out: Tensor) -> None:
    """Write each of `rows`, times its scale, to the same row of `out`. Either may be some columns of a wider matrix."""
    shape = (len(scales), rows.shape[1])
    over_rows(_scale_rows, shape, with_gaps(rows), scales, rows.shape[1], with_gaps(out))


def _gradient_of_products(gradient: Tensor, outputs: Tensor | None, span: slice, mask: Mask, out: Tensor) -> Tensor:
    """Write the gradient of the span's products to the first rows of `out`, and return its sum over them."""
    rows = gradient[span].contiguous()
    if outputs is None:
        out[: len(rows)] = rows
        return out.sum(0, dtype=wide_dtype(out.dtype))
    sums = over_rows(_unmask, rows.shape, array_of(rows), array_of(outputs[span]), mask, array_of(out))
    return torch.from_numpy(np.sum(sums, axis=0))


@kernel
def _scale_rows(start: int, stop: int, rows: np.ndarray, scales: np.ndarray, width: int, out: np.ndarray) -> None:
    for row in range(start, stop):
        scale = scales[row]
        for column in range(width):
            out[row, column] = narrowed(widened(rows[row, column]) * scale, out.dtype)


@kernel
def _finish(
    start: int, stop: int, products: np.ndarray, bias: np.ndarray, mask: Mask, first_row: int, out: np.ndarray
) -> None:
    """Add the bias and apply the mask. The chunk begins at `first_row` of the whole result."""
    for row in range(start, stop):
        key = row_key(mask, first_row + row)
        for column in range(out.shape[1]):
            value = widened(products[row, column]) + bias[column]
            out[row, column] = narrowed(masked(value, column, key, mask), out.dtype)


@kernel
def _unmask(
    start: int, stop: int, gradient: np.ndarray, outputs: np.ndarray, mask: Mask, out: np.ndarray
) -> np.ndarray:
    """Fill `out` with the gradient from before the ReLU and dropout, and return its sum over the rows."""
    total = np.zeros(out.shape[1], type(mask.scale))
    for row in range(start, stop):
        for column in range(out.shape[1]):
            value = through_relu(gradient[row, column], outputs[row, column], mask)
            out[row, column] = narrowed(value, out.dtype)
            total[column] += value
    return total
