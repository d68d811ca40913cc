"""Dropout whose mask is a hash of each value's position. It takes one pass each way, and saves no mask."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import mix, scramble
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.trainer.models.fused.outputs import new_rows
from graphshard.trainer.models.fused.threads import over_rows
from graphshard.trainer.models.fused.values import array_of, narrowed, widened


class Mask(NamedTuple):
    """Which values become zero. A resumed run depends on the choice, so it must not change."""

    state: int
    dropped: np.uint32  # a value whose hash is below this
    floor: np.floating  # and any value below this: 0 for a ReLU
    scale: np.floating  # of the values that stay


def draw_mask(rate: float, dtype: torch.dtype, with_relu: bool) -> Mask:
    """A mask for values of `dtype`. Unless `rate` is 0, it takes one number from torch's generator."""
    number = np.float64 if dtype == torch.float64 else np.float32
    state = int(torch.randint(2**62, (), device="cpu")) if rate else 0
    floor = 0 if with_relu else -np.inf
    return Mask(state, np.uint32(rate * 2**32), number(floor), number(1 / (1 - rate)))


@inlined_kernel
def row_key(mask: Mask, row: int) -> tuple[np.uint32, np.uint32]:
    bits = mix(mask.state, row)
    return np.uint32(bits), np.uint32(bits >> 31)


@inlined_kernel
def masked(value: Any, column: int, key: tuple[np.uint32, np.uint32], mask: Mask) -> Any:
    """Zero, or else `value` scaled up. `key` is the `row_key` of its row."""
    is_dropped = scramble(np.uint32(column), key[0], key[1]) < mask.dropped
    return np.float32(0) if is_dropped | (value < mask.floor) else value * mask.scale


@inlined_kernel
def through_relu(gradient: Any, output: Any, mask: Mask) -> Any:
    """The gradient of a value, from the gradient and the `output` of its ReLU and dropout. Both are array elements."""
    scaled = widened(gradient) * mask.scale
    return scaled if widened(output) > np.float32(0) else np.float32(0)


class Drop(torch.autograd.Function):
    """Applies a mask without a ReLU to a tensor of any shape. It overwrites neither its input nor its gradient."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        rows = h.contiguous().view(-1, h.shape[-1])
        out = new_rows(len(rows), rows.shape[1], h.dtype)
        over_rows(_copy_masked, rows.shape, array_of(rows), mask, array_of(out))
        return out.view(h.shape).detach()  # autograd would refuse changes in place to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Drop.apply(gradient, ctx.mask), None


class ReluDrop(torch.autograd.Function):
    """Applies a mask with a ReLU to a matrix. It overwrites its input, and the gradient of its result."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, mask: Mask) -> Tensor:
        over_rows(_mask_in_place, h.shape, array_of(h), mask)
        ctx.mask = mask
        ctx.mark_dirty(h)
        ctx.save_for_backward(h)
        return h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (outputs,) = ctx.saved_tensors
        gradient = gradient.contiguous()
        over_rows(_gradient_in_place, gradient.shape, array_of(gradient), array_of(outputs), ctx.mask)
        return gradient, None


@kernel
def _copy_masked(start: int, stop: int, rows: np.ndarray, mask: Mask, out: np.ndarray) -> None:
    for row in range(start, stop):
        key = row_key(mask, row)
        for column in range(rows.shape[1]):
            out[row, column] = narrowed(masked(widened(rows[row, column]), column, key, mask), out.dtype)


@kernel
def _mask_in_place(start: int, stop: int, rows: np.ndarray, mask: Mask) -> None:
    """Not `_copy_masked` with one array for both, which would fall back to its loop without vector instructions."""
    for row in range(start, stop):
        key = row_key(mask, row)
        for column in range(rows.shape[1]):
            rows[row, column] = narrowed(masked(widened(rows[row, column]), column, key, mask), rows.dtype)


@kernel
def _gradient_in_place(start: int, stop: int, gradient: np.ndarray, outputs: np.ndarray, mask: Mask) -> None:
    for row in range(start, stop):
        for column in range(gradient.shape[1]):
            value = through_relu(gradient[row, column], outputs[row, column], mask)
            gradient[row, column] = narrowed(value, gradient.dtype)
