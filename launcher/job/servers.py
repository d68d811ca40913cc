"""Brings up a server on every host, or finds those that `serve` left running, and checks every link."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.launcher.backends.addresses import choose_addresses
from graphshard.launcher.backends.config import HostsConfig
from graphshard.launcher.job.credentials import new_credentials
from graphshard.launcher.job.devices import cores_of_hosts
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.job.staging import PartFiles, stage_parts
from graphshard.launcher.protocol.messages import Address, Described, Link, Linked, Serve, Serving
from graphshard.partition.store.holders import Holders, read_holders
from graphshard.partition.store.manifest import Manifest, manifest_lock, read_manifest
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials

# A host's server is several processes, because gRPC's share of a call holds the GIL.
_CORES_PER_PROCESS = 4
_MAX_PROCESSES = 16


@dataclass(frozen=True)
class Graph:
    folder: Path
    manifest: Manifest
    is_temporary: bool = False  # then only this machine has it, and hosts get a copy for the job
    holders: Holders | None = None  # if `folder` lacks parts that were cut on other disks

    @property
    def folders(self) -> list[Path]:
        """Where a host may have its parts."""
        return [self.folder, self.holders.folder] if self.holders else [self.folder]

    @classmethod
    def at(cls, folder: Path) -> "Graph":
        return cls(folder.absolute(), read_manifest(folder), holders=read_holders(folder))


def in_use(graph: Graph | None) -> AbstractContextManager[object]:
    """A context in which `partition --force` leaves the graph's parts."""
    return manifest_lock(graph.folder) if graph else nullcontext()


@dataclass(frozen=True)
class Servers:
    """A job's running servers. Each list has an entry for each host."""

    credentials: Credentials  # what a client needs: no key
    endpoints: list[Endpoint]
    addresses: list[Address]
    reports: list[Serving]

    def write(self, path: Path, graph: Graph) -> None:
        """Write the file that `--servers` reads. It holds the token, so only its owner may read it."""
        hosts = [
            {"host": endpoint.host, **report.model_dump(exclude={"certificate"})}
            for endpoint, report in zip(self.endpoints, self.reports, strict=True)
        ]
        content = {
            "graph": graph.manifest.fingerprint,
            "token": self.credentials.token,
            "certificate": self.credentials.certificate,
            "hosts": hosts,
            "endpoints": [asdict(endpoint) for endpoint in self.endpoints],
            "manifest": graph.manifest.model_dump(mode="json"),  # for a machine that has no parts
        }
        write_atomically(path, json.dumps(content, default=str), 0o600)


def read_running(path: Path, graph: Graph, hosts: int) -> tuple[Credentials, list[Serving]]:
    """The credentials and each host's server in a file of `serve --out`, which must fit `graph` and `hosts`."""
    try:
        content = json.loads(path.read_bytes())
        credentials = Credentials(content["token"], content["certificate"])
        fingerprint = content["graph"]
        running = [Serving(**{name: host[name] for name in host if name != "host"}) for host in content["hosts"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"Cannot read servers from {path}. It is there while `serve --out` runs.") from None
    if fingerprint != graph.manifest.fingerprint:
        raise InputError(f"The servers in {path} hold another graph than {graph.folder}.")
    if len(running) != hosts:
        raise InputError(f"{path} lists {len(running)} hosts, and this job has {hosts}. Give both the same hosts.")
    return credentials, running


def server_processes(cores: int, hosts: int) -> int:
    if hosts == 1:
        return 1
    return min(max(cores // _CORES_PER_PROCESS, 1), _MAX_PROCESSES)


def bring_up(
    fleet: Fleet,
    descriptions: list[Described],
    graph: Graph | None,
    config: HostsConfig,
    running_file: Path | None = None,
    first_port: int = 0,
) -> Servers:
    """Return once every host has a server, and has reached all the others.

    Args:
        fleet: The hosts.
        descriptions: What they said of themselves.
        graph: What to serve. Without it, the servers answer only health checks.
        config: The job's flags.
        running_file: The file of `serve --out`, whose servers are then used.
        first_port: Host i listens on this plus i. With 0, each takes any free port.
    """
    host_count = len(fleet.names)
    addresses = choose_addresses(fleet.names, [host.network for host in descriptions], config.interface)
    running: Sequence[Serving | None] = [None] * host_count
    if graph and running_file:
        credentials, running = read_running(running_file, graph, host_count)
    elif fleet.can_carry_secrets:
        credentials = new_credentials(config.tls)
    else:
        credentials = Credentials("")  # each host fills in its own
    if graph and (config.stage or graph.is_temporary):
        with PartFiles(graph.folders, graph.manifest, graph.holders, config) as files:
            stage_parts(fleet, files, config.stage, config.timeout)

    for host, cores in enumerate(cores_of_hosts(descriptions)):
        order = Serve(
            parts_folder=_parts_folder(graph, running[host]),
            fingerprint=graph.manifest.fingerprint if graph else "",
            parts=fleet.parts[host],
            scratch=config.scratch,
            credentials=credentials,
            ip=addresses[host].ip,
            port=first_port + host if first_port else 0,
            cores=cores,
            processes=server_processes(cores, host_count) if graph else 1,
            running=running[host],
            holders=graph.holders if graph else None,
        )
        fleet.send(host, order)
    reports = fleet.gather(Serving)

    endpoints = [Endpoint(fleet.names[host], reports[host].address, fleet.parts[host]) for host in range(host_count)]
    certificates = "".join(dict.fromkeys(report.certificate for report in reports))
    fleet.broadcast(Link(endpoints=endpoints, certificates=certificates))
    fleet.gather(Linked)
    return Servers(replace(credentials, certificate=certificates, key=""), endpoints, addresses, reports)


def _parts_folder(graph: Graph | None, running: Serving | None) -> Path | None:
    if running:
        return running.parts_folder
    return graph.folder if graph else None
