"""Runs a function ahead of its consumer, in threads, and keeps the order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Generic, TypeVar

from graphshard.trainer.runtime.overlap import Overlap

A = TypeVar("A")
B = TypeVar("B")


def run_ahead(make: Callable[[A], B], items: Iterable[A], threads: int, overlap: Overlap | None = None) -> Iterator[B]:
    """Like `map`, in `threads` threads. At most `threads` results exist at once, counting the one last yielded.

    While `overlap` is off, a result is made only when it is asked for.
    """
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(threads, "graphshard-loader")

    def oldest() -> B:
        with overlap.waiting() if overlap else nullcontext():
            return pending.popleft().result()

    def most_pending() -> int:
        return 1 if overlap and not overlap.is_on else threads

    try:
        for item in items:
            pending.append(pool.submit(make, item))
            while len(pending) >= most_pending():
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Once(Generic[B]):
    """A result that is made by the first thread to ask for it."""

    def __init__(self, make: Callable[[], B]) -> None:
        self._make: Callable[[], B] | None = make
        self._lock = threading.Lock()

    def result(self) -> B:
        with self._lock:
            if self._make:
                self._made = self._make()
                self._make = None  # dropped, since it may refer to this one's owner
            return self._made
