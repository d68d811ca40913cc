"""Decorators that compile a function with numba. It then runs without the GIL, and is cached on disk."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from numba import njit
from numba.core import environment
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])
_REBUILD = "_rebuild_env"


def _without_import(rebuild: Callable[..., Any], module: str, *rest: Any) -> Any:
    """numba imports each module that a kernel was made from, for globals that compiled code never reads."""
    return rebuild(module if module in sys.modules else __name__, *rest)


class _QuickCache(FunctionCache):
    """Loads a kernel without numba's whole compiler, which would cost every process half a second and 60 MB."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with ExitStack() as undo:  # numba holds its compiler's lock meanwhile
            context.refresh = partial(rtsys.initialize, context)  # compiled code needs only the allocator
            undo.callback(delattr, context, "refresh")
            if rebuild := getattr(environment, _REBUILD, None):
                setattr(environment, _REBUILD, partial(_without_import, rebuild))
                undo.callback(setattr, environment, _REBUILD, rebuild)
            return super().load_overload(signature, context)


def kernel(function: F, **options: Any) -> F:
    compiled = njit(cache=True, nogil=True, **options)(function)
    compiled._cache = _QuickCache(function)  # noqa: SLF001
    return compiled


def inlined_kernel(function: F) -> F:
    return kernel(function, inline="always")
