"""The ways into a job under torchrun: as rank 0, as another rank, or from a script that is already running."""

import atexit
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph, in_use
from graphshard.launcher.protocol.failures import Failure
from graphshard.launcher.torchrun.environment import rank_info
from graphshard.launcher.torchrun.leader import Leader
from graphshard.launcher.torchrun.member import Member, exit_at_once
from graphshard.partition.store.manifest import manifest_lock

if TYPE_CHECKING:
    from graphshard.trainer.components import Components


def own_rank(cluster: JobConfig) -> int | None:
    """This process's rank under torchrun, or None if the job is for our own launcher."""
    info = rank_info(cluster)
    return info.rank if info else None


def lead(graph: Graph | None, cluster: JobConfig, program: Program) -> None:
    """Run `program` as rank 0, which also coordinates the job. Returns once the result is written."""
    info = rank_info(cluster)
    assert info
    leader = Leader(graph, cluster, program)
    with in_use(graph), Member(info, cluster, graph.folder if graph else None, program.run, leader) as member:
        member.run()


def follow(cluster: JobConfig, parts: Path | None, run: Path | None, result: str | None = None) -> Any:
    """Run what rank 0 has planned, until its result is written. Returns the run's JSON file `result`, if named."""
    info = rank_info(cluster)
    assert info
    with Member(info, cluster, parts.absolute() if parts else None, run, leader=None) as member:
        member.run()
        return json.loads(member.components.supervisor.run.read(result)) if result else None


def connect(graph: Graph, cluster: JobConfig, run: Path | None) -> tuple["Components", ExitStack]:
    """Join the job from a script. Returns this rank's components, and the stack to close when it is done."""
    info = rank_info(cluster)
    assert info
    program = Program(None, run=run, keeps_logs=False, checkpoints=cluster.checkpoints)
    leader = Leader(graph, cluster, program) if info.rank == 0 else None
    with ExitStack() as stack:
        stack.enter_context(manifest_lock(graph.folder))
        member = stack.enter_context(Member(info, cluster, graph.folder, run, leader))
        cleanup = stack.pop_all()
    atexit.register(_close_at_exit, member, cleanup, cluster.timeout)
    return member.components, cleanup


def _close_at_exit(member: Member, cleanup: ExitStack, seconds: float) -> None:
    """Leave a job that its script has not closed.

    Python tells an exit handler of an uncaught exception, but not of `sys.exit(1)`. The other ranks may then be
    waiting for this one in a collective, so it waits for them only for `seconds`.
    """
    member.wait_limit = seconds
    error = getattr(sys, "last_value", None)
    try:
        cleanup.__exit__(type(error) if error else None, error, None)
    except Failure as failure:  # an exit handler's exception would not change the exit code
        exit_at_once(failure.report)
