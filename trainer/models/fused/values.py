"""Lets one kernel take float32, float64 and bfloat16. NumPy has no bfloat16, so a kernel sees its bits as int16."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

DTYPES = (torch.float32, torch.float64, torch.bfloat16)
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_QUIET_NAN = 0x7FC0


def array_of(tensor: Tensor) -> np.ndarray:
    """The tensor's memory, as a kernel takes it."""
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy()


def with_gaps(columns: Tensor) -> np.ndarray:
    """Some columns of a wider matrix, each row with the gap that follows it. Only so are a kernel's loops vectorised.

    A matrix with any other layout is copied.
    """
    if columns.stride(1) != 1 or columns.stride(0) < columns.shape[1]:
        columns = columns.clone(memory_format=torch.contiguous_format)
    return as_strided(array_of(columns), (len(columns), columns.stride(0)))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which kernels compute on values of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def wide_array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    """The tensor's values, contiguous, to compute with values of `dtype`."""
    return array_of(tensor.detach().to(wide_dtype(dtype)).contiguous())


@intrinsic
def widened(_: Any, element: Any) -> Any:
    """The number that an array's element stands for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if element != types.int16:
            return arguments[0]
        bits = builder.shl(builder.zext(arguments[0], _INT32), _INT32(16))
        return builder.bitcast(bits, ir.FloatType())

    number = types.float32 if element == types.int16 else element
    return number(element), generate


@intrinsic
def narrowed(_: Any, number: Any, dtype: Any) -> Any:
    """`number` as an element of an array of `dtype`. It rounds to the nearest bfloat16, and ties to even, as torch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if dtype.dtype != types.int16:
            return context.cast(builder, arguments[0], number, dtype.dtype)
        value = context.cast(builder, arguments[0], number, types.float32)
        bits = builder.bitcast(value, _INT32)
        is_odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
        rounded = builder.lshr(builder.add(bits, builder.add(is_odd, _INT32(0x7FFF))), _INT32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _INT32(_QUIET_NAN), rounded), _INT16)

    return dtype.dtype(number, dtype), generate
