"""Brings up a server on every host, or finds those that `serve` left running, and checks every link."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.launcher.backends.config import HostsConfig
from graphshard.launcher.job.addresses import choose_addresses
from graphshard.launcher.job.credentials import new_credentials
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.job.staging import stage_parts
from graphshard.launcher.protocol.messages import Address, Described, Link, Linked, Serve, Serving
from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials

_CORES_PER_PROCESS, _MOST_PROCESSES = 4, 16  # of a host's server; gRPC's share of a call holds the GIL


@dataclass(frozen=True)
class Graph:
    folder: Path
    manifest: Manifest
    is_temporary: bool = False  # then only this machine has it, and hosts get a copy for the job

    @classmethod
    def at(cls, folder: Path) -> "Graph":
        return cls(folder.absolute(), read_manifest(folder))


@dataclass(frozen=True)
class Servers:
    credentials: Credentials
    endpoints: list[Endpoint]
    addresses: list[Address]
    facts: list[Serving]  # from each agent

    def write(self, path: Path, graph: Graph) -> None:
        """Write the file that `--servers` reads. It holds the token, so only its owner may read it."""
        hosts = [{"host": e.host, **facts.model_dump()} for e, facts in zip(self.endpoints, self.facts, strict=True)]
        secrets = {"token": self.credentials.token, "certificate": self.credentials.certificate}
        write_atomically(
            path, json.dumps({"graph": graph.manifest.fingerprint, **secrets, "hosts": hosts}, default=str), 0o600
        )


def read_running(path: Path, graph: Graph, hosts: int) -> tuple[Credentials, list[Serving]]:
    try:
        content = json.loads(path.read_bytes())
        credentials, fingerprint = Credentials(content["token"], content["certificate"]), content["graph"]
        running = [Serving(**{name: host[name] for name in host if name != "host"}) for host in content["hosts"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"Cannot read servers from {path}. It is there while `serve --out` runs.") from None
    if fingerprint != graph.manifest.fingerprint:
        raise InputError(f"The servers in {path} hold another graph than {graph.folder}.")
    if len(running) != hosts:
        raise InputError(f"{path} lists {len(running)} hosts, and this job has {hosts}. Give both the same hosts.")
    return credentials, running


def server_processes(cores: int, hosts: int) -> int:
    return min(max(cores // _CORES_PER_PROCESS, 1), _MOST_PROCESSES) if hosts > 1 else 1


def bring_up(
    fleet: Fleet,
    descriptions: list[Described],
    graph: Graph | None,
    config: HostsConfig,
    running_file: Path | None = None,
    first_port: int = 0,
) -> Servers:
    names = [host.name for host in fleet.hosts]
    offers = [description.addresses for description in descriptions]
    one_machine = len({description.loopback_id for description in descriptions}) == 1
    addresses = choose_addresses(names, offers, config.interface, one_machine)
    sharing_cores = Counter(description.cores_id for description in descriptions)
    running: Sequence[Serving | None] = [None] * len(names)
    if graph and running_file:
        credentials, running = read_running(running_file, graph, len(names))
    else:
        credentials = new_credentials(config.tls)
    if graph and (config.stage or graph.is_temporary):
        stage_parts(fleet, graph.folder, graph.manifest, config.stage, config.timeout)

    for index, (address, server) in enumerate(zip(addresses, running, strict=True)):
        order = Serve(
            parts_folder=server.parts_folder if server else graph.folder if graph else None,
            fingerprint=graph.manifest.fingerprint if graph else "",
            parts=fleet.parts[index],
            scratch=config.scratch,
            credentials=credentials,
            ip=address.ip,
            port=first_port and first_port + index,
            cores=(cores := descriptions[index].cores // sharing_cores[descriptions[index].cores_id]),
            processes=server_processes(cores, len(names)) if graph else 1,
            running=server,
        )
        fleet.send(index, order)
    facts = fleet.gather(Serving)
    endpoints = [Endpoint(name, f.address, parts) for name, f, parts in zip(names, facts, fleet.parts, strict=True)]
    for index in range(len(names)):
        fleet.send(index, Link(endpoints=endpoints))
    fleet.gather(Linked)
    return Servers(credentials, endpoints, addresses, facts)
