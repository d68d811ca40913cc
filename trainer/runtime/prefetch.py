"""Runs a function ahead of its consumer, in threads, and keeps the order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def run_ahead(make: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """Like `map`, in `threads` threads. At most `threads` results exist at once, counting the one last yielded."""
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(threads, "graphshard-loader")
    try:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) >= threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
