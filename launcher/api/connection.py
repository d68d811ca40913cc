"""`graphshard.connect`."""

import atexit
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn, Unpack

from graphshard.common.files import scratch_folder
from graphshard.errors import InputError
from graphshard.launcher.api.commands import public_errors
from graphshard.launcher.api.keywords import ConnectKeywords, StrPath
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.torchrun.hub import Hub
from graphshard.launcher.torchrun.member import Member
from graphshard.launcher.torchrun.seat import Seat, torchrun_seat
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.store.manifest import manifest_lock
from graphshard.trainer.alone import open_alone
from graphshard.trainer.api.job import LAUNCHED, Job
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.url_store import open_store


def connect(parts: StrPath | None = None, *, out: StrPath | None = None, **settings: Unpack[ConnectKeywords]) -> Job:
    """Join the job that `graphshard launch` or torchrun started, or else open a graph in this process alone.

    Under `launch`, its own parts and flags apply, so that one script can run in all three ways.

    Args:
        parts: The folder that `partition` wrote.
        out: The folder for `job.save` and `job.restore`. Under torchrun, only rank 0's is used.
        **settings: `device`, `cache`, `gpu_cache`, `scratch`, `checkpoints`, `interface`, `timeout` and `tls`, as the
            flags of `launch`.

    Example:
        with gs.connect("parts/") as job:
            print(job.schema.num_nodes)
    """
    if unknown := sorted(settings.keys() - ConnectKeywords.__annotations__.keys()):
        raise InputError(f"connect has no setting {unknown[0]!r}. It has {', '.join(ConnectKeywords.__annotations__)}.")
    if LAUNCHED:
        return Job(LAUNCHED[0])
    if parts is None:
        raise InputError("Run this script with `graphshard launch parts/ -- script.py`, or call connect('parts/').")
    cluster, graph = settings_from(JobConfig, settings), Graph.at(Path(parts))
    run, seat = None if out is None else Path(out).absolute(), torchrun_seat(cluster)
    if run and not (seat and seat.rank):
        run.mkdir(parents=True, exist_ok=True)
    if seat:
        return _join(seat, cluster, graph, run)
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(scratch_folder(cluster.scratch))
        shared = open_store(cluster.checkpoints) if cluster.checkpoints else None
        supervisor = Supervisor(FolderStore(run), FolderStore(scratch), shared=shared)
        components = open_alone(graph.folder, scratch, supervisor, cleanup, cluster.device, cluster.gpu_cache)
        return Job(components, cleanup.pop_all(), is_alone=True)


def _join(seat: Seat, cluster: JobConfig, graph: Graph, run: Path | None) -> Job:
    program = Program(None, run=run, keeps_logs=False, checkpoints=cluster.checkpoints)
    hub = None if seat.rank else Hub(graph, cluster, program)
    with public_errors(), ExitStack() as stack:
        stack.enter_context(manifest_lock(graph.folder))
        member = stack.enter_context(Member(seat, cluster, graph.folder, run, hub))
        cleanup = stack.pop_all()

    _leave_at_exit(cleanup)
    return Job(member.components, cleanup)


def _leave_at_exit(cleanup: ExitStack) -> None:
    """For a script that never closes its job: other ranks may need this host's server until they are done."""
    exits, exit_now = [], sys.exit

    def noting_exit(status: str | int | None = None, /) -> NoReturn:  # Python tells no exit handler the status
        exits.append(SystemExit(status))
        exit_now(status)

    def leave() -> None:
        error = getattr(sys, "last_value", None) or (exits[-1] if exits else None)
        cleanup.__exit__(type(error) if error else None, error, None)

    sys.exit = noting_exit
    atexit.register(leave)
