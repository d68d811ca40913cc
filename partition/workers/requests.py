"""Lets each worker put questions to the others as often as it needs, while it goes through its own rows."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.workers.group import Group

Service = Callable[[Any], Any]  # a worker's answer to a question. It raises no InputError.


class _State(IntEnum):
    ASKING = 0
    DONE = 1
    FAILED = 2


class Requests:
    """A `with` block in which the workers call `ask` any number of times each, and make no other exchange.

    A worker that leaves the block goes on answering until all have left. It does so after an InputError too, since a
    lower rank may yet meet an error in an earlier row, and that is the one that one machine would report.
    """

    def __init__(self, group: Group, services: Sequence[Service]) -> None:
        """`services` are the same on every worker, in the same order."""
        self._group = group
        self._services = list(services)

    def __enter__(self) -> "Requests":
        self._group.barrier()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, InputError):
            return
        state = _State.DONE if error is None else _State.FAILED
        is_needed = True
        while is_needed:
            states, _ = self._round(state, 0, [None] * self._group.size)
            is_needed = _State.ASKING in states
        if error is None:
            self._group.barrier()  # which raises the others' first error

    def ask(self, service: Service, questions: Sequence[Any]) -> list[Any]:
        """The answer of each rank's `service` to its entry of `questions`."""
        states, answers = self._round(_State.ASKING, self._services.index(service), questions)
        if _State.FAILED in states[: self._group.rank]:
            raise InputError("An earlier row has a mistake.")  # the lower rank's error is reported in its place
        return answers

    def _round(self, state: _State, service: int, questions: Sequence[Any]) -> tuple[list[_State], list[Any]]:
        """Send the questions, and answer those that come. Returns each rank's state, and its answer."""
        received = self._group.all_to_all([(state, service, question) for question in questions])
        answers = [
            self._services[number](question) if theirs == _State.ASKING else None
            for theirs, number, question in received
        ]
        return [theirs for theirs, _, _ in received], self._group.all_to_all(answers)
