"""Scales and shifts the columns of a model's inputs, in one pass and into reused memory."""

import numpy as np
from torch import Tensor

from graphshard.common.compiled.intrinsics import multiply_add
from graphshard.common.compiled.kernel import kernel
from graphshard.trainer.models.fused.outputs import new_rows
from graphshard.trainer.models.fused.threads import over_rows
from graphshard.trainer.models.fused.values import array_of, narrowed, wide_array, widened, with_gaps


def scaled_columns(rows: Tensor, scale: Tensor, shift: Tensor, times: Tensor) -> Tensor:
    """`rows * scale + times[:, None] * shift`, without gradients."""
    out = new_rows(len(rows), rows.shape[1], rows.dtype)
    factors = [wide_array(values, rows.dtype) for values in (scale, shift, times)]
    over_rows(_scale_and_shift, out.shape, with_gaps(rows), *factors, array_of(out))
    return out


@kernel
def _scale_and_shift(
    start: int, stop: int, rows: np.ndarray, scale: np.ndarray, shift: np.ndarray, times: np.ndarray, out: np.ndarray
) -> None:
    for row in range(start, stop):
        count = times[row]
        for column in range(out.shape[1]):
            value = multiply_add(widened(rows[row, column]), scale[column], count * shift[column])
            out[row, column] = narrowed(value, out.dtype)
