"""Decorators that compile a function with numba. It then runs without the GIL, and is cached on disk."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])


class _QuickCache(FunctionCache):
    """Loads a kernel without numba's whole compiler, which would cost every process half a second and 60 MB."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh = partial(rtsys.initialize, context)  # compiled code needs only the allocator
        try:
            return super().load_overload(signature, context)
        finally:
            del context.refresh


def kernel(function: F, **options: Any) -> F:
    compiled = njit(cache=True, nogil=True, **options)(function)
    compiled._cache = _QuickCache(function)  # noqa: SLF001
    return compiled


def inlined_kernel(function: F) -> F:
    return kernel(function, inline="always")
