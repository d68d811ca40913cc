"""Machine instructions that numba does not expose, for kernels that wait on memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphshard.common.compiled.kernel import inlined_kernel

LINE_BYTES = 64
_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Never faults, wherever that points."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.int64), generate


@inlined_kernel
def prefetch_row(rows: np.ndarray, indices: np.ndarray, at: int) -> None:
    """Start loading `rows[indices[at]]`, unless `at` is past the end."""
    if at < len(indices):
        prefetch(np.int64(rows.ctypes.data) + indices[at] * rows.strides[0])


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTES) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one line to an aligned `target`, past the CPU's caches, which saves reading it first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8)
        target, source = (builder.inttoptr(address, line.as_pointer()) for address in arguments)
        # An opaque pointer needs the type, and the llvmlite of numba 0.60 has neither such pointers nor the argument.
        typed = {"typ": line} if getattr(source.type, "is_opaque", False) else {}
        store = builder.store(builder.load(source, align=1, **typed), target, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def count_ones(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, third: Any) -> Any:
    """`first * second + third`, rounded once. All three have one float type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return first(first, first, first), generate
