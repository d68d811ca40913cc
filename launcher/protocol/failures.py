"""The ways in which a job ends badly, and how they cross from one process to another."""

from typing import Any

from graphshard.errors import ClusterError, GraphshardError, InputError


class Crash(ClusterError):
    """A process died. Unlike an error in the user's code or input, this is worth a restart."""


class Failure(GraphshardError):
    """An error that another process reported."""

    def __init__(self, message: str, exit_code: int, may_be_an_effect: bool = False) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.may_be_an_effect = may_be_an_effect  # of a death elsewhere that is not yet known


def failure_fields(error: GraphshardError, place: str = "") -> dict[str, Any]:
    return {
        "message": f"{place}: {error}" if place else str(error),
        "exit_code": error.exit_code,
        "may_be_an_effect": not isinstance(error, InputError),
    }
