"""`graphshard serve`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.errors import InputError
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
    """Keep graph servers running until Ctrl-C, for the jobs and endpoints that pass --servers."""
    from graphshard.launcher.job.runner import serving
    from graphshard.launcher.job.servers import Graph
    from graphshard.launcher.job.signals import Interrupted, handling_signals

    config = settings_from(HostsConfig, flags)
    graph = Graph.at(parts)
    if out.exists():
        raise InputError(f"{out} already exists. Delete it if its servers are gone, or choose another --out.")
    with handling_signals(), serving(graph, config, out, port) as (fleet, servers), suppress(Interrupted):
        for endpoint in servers.endpoints:
            print(f"Serving on {endpoint}")
        print(f"Give --servers {out} to `endpoint`, or with the same host flags to `train`.")
        print("Ctrl-C stops the servers.", flush=True)
        while True:
            fleet.poll()
