"""Turns int8 rows into floats on the device that has them, so that only bytes cross the bus."""

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.scales import Scales
from graphshard.trainer.runtime.device import to_device


def widen(rows: Tensor, scales: Scales, out: Tensor) -> Tensor:
    """Write the values of int8 `rows` into `out`, and return it. Either may be a slice of a wider tensor's columns.

    The bits are those of `Scales.widen`, in the dtype of `out`.
    """
    assert rows.dtype == torch.int8 and rows.shape == out.shape
    assert rows.shape[1] == len(scales.steps)
    if not rows.numel():
        return out
    if rows.device.type == "cpu" and out.dtype in (torch.float32, torch.float64):
        _widen_rows(_flat(rows), rows.stride(0), scales.steps, scales.shifts, _flat(out), out.stride(0), len(rows))
        return out
    steps, shifts = to_device(np.stack([scales.steps, scales.shifts]), rows.device)
    if out.dtype == torch.float32:
        return torch.add(rows, shifts, out=out).mul_(steps)
    return out.copy_((rows + shifts).mul_(steps))


def _flat(rows: Tensor) -> np.ndarray:
    """The memory from the first value of `rows` to the last. A kernel's loop over a strided array is not vectorised."""
    count, width = rows.shape
    assert rows.stride(1) == 1 or width == 1
    return rows.as_strided(((count - 1) * rows.stride(0) + width,), (1,)).numpy()


@kernel
def _widen_rows(
    source: np.ndarray,
    source_stride: int,
    steps: np.ndarray,
    shifts: np.ndarray,
    target: np.ndarray,
    target_stride: int,
    count: int,
) -> None:
    for row in range(count):
        source_start = np.uint64(row * source_stride)
        target_start = np.uint64(row * target_stride)
        for column in range(np.uint64(len(steps))):
            level = np.float32(source[source_start + column]) + shifts[column]
            target[target_start + column] = level * steps[column]
