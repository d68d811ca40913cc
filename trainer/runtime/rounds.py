"""A round is a few consecutive steps that are sampled side by side, so that one call to a host serves them all."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from graphshard.trainer.runtime.host_calls import Answer, Arrays, Call, HostCalls

A = TypeVar("A")
B = TypeVar("B")

SHORT_ROUND = 4  # steps
LONG_ROUND = 8
_MANY_HOSTS = 8


def steps_in_a_round(other_hosts: int) -> int:
    """More hosts make more and smaller calls. A longer round then spares more than its memory costs."""
    return LONG_ROUND if other_hosts >= _MANY_HOSTS else SHORT_ROUND


class Round:
    """Each step runs the same stages in a thread of its own. They meet wherever a stage calls `together`."""

    def __init__(self, number: int, size: int, host_calls: HostCalls, patience: float) -> None:
        """`number` is the same on all trainers. `size` is the number of steps."""
        self.size = size
        self._number = number
        self._host_calls = host_calls
        self._barrier = threading.Barrier(size, self._answer_all, patience)
        self._requests: dict[int, Any] = {}  # these two are by thread
        self._replies: dict[int, Any] = {}
        self._answer: Callable[[list[Any]], Sequence[Any]] = list
        self._failure: BaseException | None = None

    def start(self, steps: Sequence[Callable[[], B]]) -> list[Future[B]]:
        """Run the round's steps. If one fails, those that wait for it fail with its error."""
        assert len(steps) == self.size
        pool = ThreadPoolExecutor(self.size, "graphshard-round")
        results = [pool.submit(self._run, step) for step in steps]
        pool.shutdown(wait=False)
        return results

    def together(self, request: A, answer: Callable[[list[A]], Sequence[B]]) -> B:
        """This step's reply. Once all steps have come, one thread calls `answer`, which gives one for each request."""
        self._requests[threading.get_ident()] = request
        self._answer = answer
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError as broken:
            raise self._failure or broken from None
        reply: B = self._replies.pop(threading.get_ident())
        return reply

    def with_host(self, kind: str, detail: str, request: Arrays, answer: Answer) -> tuple[Arrays, int]:
        """As `HostCalls.share`, with the same round of the host's other trainers. For the `answer` of `together`."""
        return self._host_calls.share(Call(kind, self._number, detail), request, answer)

    def _answer_all(self) -> None:
        requests = self._requests
        answer = self._answer
        self._requests = {}
        self._answer = list  # it may refer to this round, and a cycle would keep its arrays
        try:
            self._replies = dict(zip(requests, answer(list(requests.values())), strict=True))
        except BaseException as error:
            self._failure = error
            raise

    def _run(self, step: Callable[[], B]) -> B:
        try:
            return step()
        except BaseException as error:
            self._failure = self._failure or error
            self._barrier.abort()
            raise
