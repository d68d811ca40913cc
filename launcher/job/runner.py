"""Runs a job over agents, and starts it again from its checkpoint when a process dies or a host is lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from graphshard.common.messages import Message
from graphshard.errors import ClusterError, Crash, InputError
from graphshard.launcher.backends.choice import find_hosts, share_parts
from graphshard.launcher.backends.config import HostsConfig, JobConfig
from graphshard.launcher.job.agents import AgentFleet
from graphshard.launcher.job.coordinator import Coordinator
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph, Servers, bring_up, in_use
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.protocol.failures import Failure
from graphshard.launcher.report.display import Display


def run_job(graph: Graph | None, cluster: JobConfig, program: Program) -> None:
    """Run `program` on the hosts that `cluster` names. Returns once its result is written. A cut has no `graph`."""
    if program.uses_urls:
        cluster = cluster.with_storage_variables()
    hosts = find_hosts(cluster, graph.holders if graph else None)
    if cluster.min_hosts and cluster.min_hosts > len(hosts):
        raise InputError(f"--min-hosts is {cluster.min_hosts}, and the job has {len(hosts)} host(s). Lower it.")

    remaining = list(range(len(hosts)))  # the positions of the hosts that are not lost
    restarts = 0
    display = Display([host.name for host in hosts], program.log_folder)
    with in_use(graph), handling_signals() as stop_requested, display:
        while True:
            parts = share_parts(program.part_count(graph), len(remaining))
            listener = partial(_show, display, remaining)
            fleet = AgentFleet([hosts[position] for position in remaining], parts, cluster, listener)
            try:
                with fleet:
                    Coordinator(fleet, cluster, program, display, stop_requested).run(graph)
                return
            except Crash as crash:
                if restarts == cluster.max_restarts:
                    raise ClusterError(f"{crash}\nGave up after {restarts} restart(s); see --max-restarts.") from None
                restarts += 1
                display.say(f"{crash}\nRestarting the job ({restarts} of {cluster.max_restarts}).", is_warning=True)
            except ClusterError as error:
                if not (cluster.min_hosts and fleet.lost and _may_be_due_to_a_lost_host(error)):
                    raise
                remaining = [position for host, position in enumerate(remaining) if host not in fleet.lost]
                lost = ", ".join(fleet.names[host] for host in sorted(fleet.lost))
                summary = f"{error}\nWithout {lost}, {len(remaining)} host(s) are left"
                if len(remaining) < cluster.min_hosts:
                    raise ClusterError(f"{summary}, and --min-hosts is {cluster.min_hosts}.") from None
                display.say(f"{summary}. Going on with those.", is_warning=True)
            display.forget_processes()


@contextmanager
def serving(graph: Graph, config: HostsConfig, out: Path, port: int = 0) -> Iterator[tuple[AgentFleet, Servers]]:
    """Keep servers up for jobs that give `out` as --servers. The hosts keep them running even if nobody polls."""
    hosts = find_hosts(config, graph.holders)
    display = Display([host.name for host in hosts], None)
    parts = share_parts(len(graph.manifest.parts), len(hosts))
    with in_use(graph), AgentFleet(hosts, parts, config, display.hear) as fleet:
        servers = bring_up(fleet, fleet.start(count_gpus=False), graph, config, first_port=port)
        try:
            servers.write(out, graph)
            yield fleet, servers
        finally:
            out.unlink(missing_ok=True)


def _show(display: Display, positions: list[int], host: int, message: Message) -> None:
    """Log under the host's position in the first attempt, so that its log keeps its name."""
    display.hear(positions[host], message)


def _may_be_due_to_a_lost_host(error: ClusterError) -> bool:
    return not isinstance(error, Failure) or error.report.may_be_an_effect
