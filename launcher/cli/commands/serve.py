"""`graphshard serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.errors import InputError
from graphshard.launcher.backends.choice import find_hosts, share_parts
from graphshard.launcher.backends.config import HostsConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.workflows.settings import settings_from


@with_flags(cluster=HostsConfig)
def serve(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    out: Annotated[Path, typer.Option(help="Holds the addresses and token while they run.")] = Path("servers.json"),
    port: Annotated[int, typer.Option(min=0, max=65_000, help="Host i listens on this plus i. 0: any.")] = 0,
    **flags: Any,
) -> None:
    """Keep graph servers running until Ctrl-C, for jobs that pass --servers."""
    from graphshard.launcher.job.agents import AgentFleet
    from graphshard.launcher.job.servers import Graph, bring_up
    from graphshard.launcher.job.signals import Interrupted, handling_signals
    from graphshard.launcher.report.display import Display
    from graphshard.partition.store.manifest import manifest_lock

    config = settings_from(HostsConfig, flags)
    graph = Graph.at(parts)
    if out.exists():
        raise InputError(f"{out} already exists. Delete it if its servers are gone, or choose another --out.")
    hosts = find_hosts(config, graph.holders)
    display = Display([host.name for host in hosts], None)
    with (
        manifest_lock(graph.folder),
        handling_signals(),
        AgentFleet(hosts, share_parts(len(graph.manifest.parts), len(hosts)), config, display.hear) as fleet,
    ):
        descriptions = fleet.start(count_gpus=False)
        servers = bring_up(fleet, descriptions, graph, config, first_port=port)
        try:
            servers.write(out, graph)
            for endpoint in servers.endpoints:
                display.say(f"Serving on {endpoint}")
            display.say(f"Train with the same host flags and --servers {out}. Ctrl-C stops the servers.")
            while True:
                fleet.poll()
        except Interrupted:
            pass
        finally:
            out.unlink(missing_ok=True)
