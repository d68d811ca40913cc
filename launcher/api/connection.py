"""`graphshard.connect`."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from graphshard.common.files import scratch_folder
from graphshard.errors import InputError
from graphshard.launcher.api.commands import public_errors
from graphshard.launcher.api.keywords import ConnectKeywords, StrPath
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.run_lock import locked_run
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.torchrun import entry
from graphshard.launcher.workflows.checkpoints.place import CheckpointPlace
from graphshard.launcher.workflows.settings import settings_from
from graphshard.trainer.alone import open_alone
from graphshard.trainer.api.job import LAUNCHED, Job
from graphshard.trainer.components import Components
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor

# The places that this process has locked, each with a check that it still has the lock. Its jobs share them, so that a
# notebook can run a cell again without closing the last job.
_CLAIMED: dict[tuple[Path | None, str | None], Callable[[], None]] = {}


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
    unknown = sorted(settings.keys() - ConnectKeywords.__annotations__.keys())
    if unknown:
        raise InputError(f"connect has no setting {unknown[0]!r}. It has {', '.join(ConnectKeywords.__annotations__)}.")
    if LAUNCHED:
        return Job(LAUNCHED[0])
    if parts is None:
        raise InputError("Run this script with `graphshard launch parts/ -- script.py`, or call connect('parts/').")
    cluster = settings_from(JobConfig, settings)
    graph = Graph.at(Path(parts))
    run = None if out is None else Path(out).absolute()
    place = CheckpointPlace(run, cluster.checkpoints or None, cluster.timeout)
    rank = entry.own_rank(cluster)
    if not rank and place.shared:
        place.require_writable()
    if not rank and run:
        run.mkdir(parents=True, exist_ok=True)
    if rank is None:
        components, cleanup = _open_alone(graph, cluster, place)
    else:
        with public_errors():
            components, cleanup = entry.connect(graph, cluster, run)
    components.supervisor.before_save = lambda: _claim(place, cleanup)
    return Job(components, cleanup, is_alone=rank is None)


def _open_alone(graph: Graph, cluster: JobConfig, place: CheckpointPlace) -> tuple[Components, ExitStack]:
    """The components of a job of this process alone, and the stack that closes them."""
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(scratch_folder(cluster.scratch))
        shared = place.store if place.shared else None
        supervisor = Supervisor(FolderStore(place.folder), FolderStore(scratch), shared=shared)
        components = open_alone(graph.folder, scratch, supervisor, cleanup, cluster.device, cluster.gpu_cache)
        return components, cleanup.pop_all()


def _claim(place: CheckpointPlace, cleanup: ExitStack) -> None:
    """Lock the checkpoints until `cleanup` closes. This waits for the first save, so that any script may read them."""
    key = (place.folder, place.shared)
    if key not in _CLAIMED:
        with ExitStack() as stack:
            if place.folder:
                stack.enter_context(locked_run(place.folder))
            _CLAIMED[key] = stack.enter_context(place.claimed())
            stack.callback(_CLAIMED.pop, key)
            locks = stack.pop_all()
        cleanup.callback(locks.close)
        atexit.register(locks.close)  # for a script that never closes its job
    _CLAIMED[key]()
