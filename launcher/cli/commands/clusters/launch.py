"""`graphshard launch`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.workflows.settings import settings_from


@with_flags(cluster=JobConfig)
def launch(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    script: Annotated[list[str], typer.Argument(metavar="-- SCRIPT.py ARGS...", help="Run by every trainer.")],
    out: Annotated[Path | None, typer.Option(help="A run folder, for logs and `job.save`.")] = None,
    **flags: Any,
) -> None:
    """Run your own script on every trainer, with the graph served."""
    from graphshard.launcher.job.program import Program
    from graphshard.launcher.job.run_lock import claimed_run
    from graphshard.launcher.job.servers import Graph
    from graphshard.launcher.protocol.messages import RunScript
    from graphshard.launcher.workflows.checkpoints.place import CheckpointPlace
    from graphshard.launcher.workflows.running import follow, is_follower, lead

    cluster = settings_from(JobConfig, flags)
    graph = Graph.at(parts)
    path = Path(script[0]).absolute()
    if not path.is_file():
        raise InputError(f"There is no script {script[0]}. Write: graphshard launch parts/ -- script.py ARGS")
    if is_follower(cluster):
        follow(cluster, parts, out)
        return
    with claimed_run(out) if out else nullcontext() as run:
        place = CheckpointPlace(run, cluster.checkpoints or None, cluster.timeout)
        with place.claimed() as require_lock:
            program = Program(
                RunScript(script=path, arguments=script[1:]),
                user_file=path,
                run=run,
                checkpoints=cluster.checkpoints,
                before_attempt=require_lock,
                on_message=lambda message: require_lock(),
            )
            lead(graph, cluster, program)
