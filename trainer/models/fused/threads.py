"""Shares a kernel's rows among as many threads as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch

T = TypeVar("T")
LEAST_VALUES = 1 << 18  # for one thread: fewer take less time than waking it
_MOST_THREADS = 16  # more would only wait for memory


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "graphshard-kernel")


def over_rows(kernel: Callable[..., T], shape: tuple[int, ...], *arguments: Any) -> list[T]:
    """Call `kernel(start, stop, *arguments)` on ranges that cover the rows of `shape`. Returns each call's result."""
    rows, width = shape
    threads = max(1, min(torch.get_num_threads(), _MOST_THREADS, rows * width // LEAST_VALUES))
    first, *others = pairwise(rows * thread // threads for thread in range(threads + 1))
    pending = [_pool(os.getpid()).submit(kernel, start, stop, *arguments) for start, stop in others]
    return [kernel(*first, *arguments), *(future.result() for future in pending)]
