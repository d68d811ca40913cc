"""Gives the model its work in one thread. Questions that wait together are scored as one batch."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from graphshard.errors import ClusterError, GraphshardError
from graphshard.launcher.api.model import Model
from graphshard.launcher.api.scoring.questions import Answer, Question
from graphshard.launcher.endpoint.bodies import write_answer
from graphshard.launcher.endpoint.metrics import Metrics

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A model, and the run folder that it came from."""

    model: Model
    run: Path


@dataclass(frozen=True)
class Scored:
    """A question's answer as JSON, and the run that gave it."""

    json: bytes
    run: Path


@dataclass(frozen=True, eq=False)
class _Waiting:
    question: Question
    outcome: asyncio.Future[Scored | Exception]

    @property
    def size(self) -> int:
        ids = self.question.src if self.question.ids is None else self.question.ids
        return len(ids or ())


class Scorer:
    """Use it from the event loop. No question waits for company: a batch is whatever came while the model was busy.

    Attributes:
        loaded: The model that answers. Only work that is given to `run` may replace it, or call it.
    """

    def __init__(self, loaded: Loaded, batch_ids: int, metrics: Metrics) -> None:
        """A batch takes no further question once that would give it more than `batch_ids` IDs or pairs."""
        self.loaded = loaded
        self._batch_ids = batch_ids
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "graphshard-scorer")
        self._waiting: deque[_Waiting] = deque()
        self._scoring: asyncio.Task[None] | None = None
        self._busy_since: float | None = None

    @property
    def busy_seconds(self) -> float:
        """For how long the model has been at its current piece of work."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    async def answer(self, question: Question) -> Scored:
        """Raises the question's own InputError, or a ClusterError if the graph cannot be read."""
        waiting = _Waiting(question, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if not self._scoring or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_waiting())
        try:
            outcome = await waiting.outcome
        except asyncio.CancelledError:
            if waiting in self._waiting:
                self._waiting.remove(waiting)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def run(self, work: Callable[[], T]) -> T:
        """Do `work` in the model's thread, between two batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._watched, work)

    def _watched(self, work: Callable[[], T]) -> T:
        self._busy_since = time.monotonic()
        try:
            return work()
        finally:
            self._busy_since = None

    async def _score_waiting(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            self._metrics.batch_size.observe(len(batch))
            outcomes = await self.run(partial(self._score, [waiting.question for waiting in batch]))
            for waiting, outcome in zip(batch, outcomes, strict=True):
                if not waiting.outcome.cancelled():
                    waiting.outcome.set_result(outcome)

    def _next_batch(self) -> list[_Waiting]:
        batch = [self._waiting.popleft()]
        room = self._batch_ids - batch[0].size
        while self._waiting and self._waiting[0].size <= room:
            batch.append(self._waiting.popleft())
            room -= batch[-1].size
        return batch

    def _score(self, questions: list[Question]) -> list[Scored | Exception]:
        """Each question's answer or error. This never raises."""
        try:
            answers = self.loaded.model.answer_all(questions)
            return [answer if isinstance(answer, Exception) else self._written(answer) for answer in answers]
        except GraphshardError as error:  # the graph's servers or files have failed, which is no question's fault
            _log.error("%s", error)
            return [ClusterError(str(error)) for _ in questions]
        except Exception as error:
            if len(questions) == 1:
                return [error]
        # Something unforeseen, as in a user's own model. Only the question that causes it should fail.
        return [outcome for question in questions for outcome in self._score([question])]

    def _written(self, answer: Answer) -> Scored:
        self._metrics.predictions.inc(len(answer.table))
        self._metrics.skipped.inc(len(answer.skipped))
        return Scored(write_answer(answer), self.loaded.run)
