"""The errors that end a job, and their conversion to and from messages."""

from graphshard.errors import STOPPED_EXIT_CODE, ClusterError, Crash, GraphshardError, InputError
from graphshard.launcher.protocol.messages import Failed

STOPPED = Failed(
    text="Stopped on request, at a checkpoint. Run the same command to go on.", exit_code=STOPPED_EXIT_CODE
)
CUT_STOPPED = Failed(
    text="Stopped on request. Run the same command to go on from the last finished stage.", exit_code=STOPPED_EXIT_CODE
)


class Failure(ClusterError):
    """An error that another process reported."""

    def __init__(self, report: Failed) -> None:
        super().__init__(report.text)
        self.report = report
        self.exit_code = report.exit_code


def report_of(error: GraphshardError, place: str = "") -> Failed:
    """The message that tells other processes of `error`, which happened at `place`."""
    text = f"{place}: {error}" if place else str(error)
    if isinstance(error, Failure):
        return error.report.model_copy(update={"text": text})
    return Failed(
        text=text,
        exit_code=error.exit_code,
        may_be_an_effect=not isinstance(error, InputError),
        is_crash=isinstance(error, Crash),
    )


def describe_status(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit code {status}"
