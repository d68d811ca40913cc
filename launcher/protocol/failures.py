"""The errors that end a job, and their conversion to and from messages."""

from graphshard.errors import STOPPED_EXIT_CODE, ClusterError, GraphshardError, InputError
from graphshard.launcher.protocol.messages import Failed

STOPPED = Failed(
    text="Stopped on request, at a checkpoint. Run the same command to go on.", exit_code=STOPPED_EXIT_CODE
)


class Crash(ClusterError):
    """A process died. Unlike an error in the user's code or input, this is worth a restart."""


class Failure(GraphshardError):
    """An error that another process reported."""

    def __init__(self, report: Failed) -> None:
        super().__init__(report.text)
        self.exit_code, self.may_be_an_effect = report.exit_code, report.may_be_an_effect


def report_of(error: GraphshardError, place: str = "") -> Failed:
    text = f"{place}: {error}" if place else str(error)
    return Failed(text=text, exit_code=error.exit_code, may_be_an_effect=not isinstance(error, InputError))


def describe_status(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit code {status}"
