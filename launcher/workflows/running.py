"""Runs a program under our launcher or, if torchrun started this process, as one of its ranks."""

import json
from pathlib import Path
from typing import Any

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.runner import run_job
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.torchrun.hub import Hub
from graphshard.launcher.torchrun.member import Member
from graphshard.launcher.torchrun.seat import torchrun_seat
from graphshard.partition.store.manifest import manifest_lock


def is_follower(cluster: JobConfig) -> bool:
    """Whether this is one of torchrun's ranks other than 0. Those read no run folder, and call `follow`."""
    return bool((seat := torchrun_seat(cluster)) and seat.rank)


def lead(graph: Graph, cluster: JobConfig, program: Program) -> None:
    if not (seat := torchrun_seat(cluster)):
        run_job(graph, cluster, program)
        return
    hub = Hub(graph, cluster, program)
    with manifest_lock(graph.folder), Member(seat, cluster, graph.folder, program.run, hub) as member:
        member.run()


def follow(cluster: JobConfig, parts: Path | None, run: Path | None, result: str | None = None) -> Any:
    """Run what rank 0 has planned. Returns the content of the run's JSON file `result`, if one is named."""
    seat = torchrun_seat(cluster)
    assert seat
    with Member(seat, cluster, parts and parts.absolute(), run, None) as member:
        member.run()
        return json.loads(member.components.supervisor.run.read(result)) if result else None
