"""`inspect`: checks each part where it is, on this machine or on the host that has it."""

from pathlib import Path

from graphshard.common.settings import flag
from graphshard.errors import InputError
from graphshard.launcher.backends.choice import find_hosts, host_of
from graphshard.launcher.backends.config import Host, InspectConfig
from graphshard.launcher.job.agents import AgentFleet
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.protocol.messages import Locate, Located
from graphshard.partition.store.holders import folder_with, share_parts, staged_folder
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.store.verify import check_contents, check_sizes

Shares = list[tuple[Host, tuple[int, ...]]]


def inspect(folder: Path, verify: bool, config: InspectConfig) -> Manifest:
    """The manifest, after a check of the files: with `verify` all checksums, and else the sizes of those here."""
    graph = Graph.at(folder)
    manifest = graph.manifest
    if not verify:
        if config.model_fields_set:
            raise InputError(f"{flag(min(config.model_fields_set))} is for --verify. Give both, or neither.")
        for index, info in enumerate(manifest.parts):
            if (folder / info.folder).exists():  # a host may hold only its own
                check_sizes(folder, manifest, index)
    elif config.stage:
        _verify_on_hosts(_shares_in_a_job(graph, config), [staged_folder(config.stage, manifest)], graph, config)
    elif graph.holders:
        _verify_on_hosts(_verify_here_first(graph, config), graph.folders, graph, config)
    elif config.hosts or config.local_hosts:
        _verify_on_hosts(_shares_in_a_job(graph, config), graph.folders, graph, config)
    else:
        for part in range(len(manifest.parts)):
            check_contents(folder, manifest, part, reread=True)
    return manifest


def _shares_in_a_job(graph: Graph, config: InspectConfig) -> Shares:
    hosts = find_hosts(config, graph.holders)
    return list(zip(hosts, share_parts(len(graph.manifest.parts), len(hosts)), strict=True))


def _verify_here_first(graph: Graph, config: InspectConfig) -> Shares:
    """Check the parts that this machine has. Returns the hosts that have the rest."""
    assert graph.holders
    if sorted(part for host in graph.holders.hosts for part in host.parts) != list(range(len(graph.manifest.parts))):
        raise InputError(f"The hosts.json in {graph.folder} belongs to another graph. Delete it, and give --hosts.")
    hosts = find_hosts(config)
    shares = []
    for holder in graph.holders.hosts:
        here = folder_with(graph.folders, graph.manifest.fingerprint, holder.parts)
        if here is None:
            shares.append((host_of(holder, hosts, config), holder.parts))
            continue
        for part in holder.parts:
            check_contents(here, graph.manifest, part, reread=True)
    return shares


def _verify_on_hosts(shares: Shares, folders: list[Path], graph: Graph, config: InspectConfig) -> None:
    hosts = [host for host, own in shares if own]
    parts = [own for _, own in shares if own]
    with handling_signals(), AgentFleet(hosts, parts, config, lambda *_: None) as fleet:
        fleet.start(count_gpus=False)
        for host, own in enumerate(parts):
            fleet.send(host, Locate(folders=folders, fingerprint=graph.manifest.fingerprint, parts=own, verify=True))
        fleet.gather(Located)
