"""Brings up a server on every host, or finds those that `serve` left running, and checks every link."""

import json
import threading
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.launcher.backends.config import HostsConfig
from graphshard.launcher.job import staging
from graphshard.launcher.job.addresses import Address, choose_addresses
from graphshard.launcher.job.credentials import new_credentials
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.protocol.channel import Message
from graphshard.partition.store.manifest import Manifest, read_manifest
from graphshard.partition.store.verify import check_sizes
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials


@dataclass(frozen=True)
class Graph:
    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: Path) -> "Graph":
        return cls(folder.absolute(), read_manifest(folder))


@dataclass(frozen=True)
class Servers:
    credentials: Credentials
    endpoints: list[Endpoint]
    addresses: list[Address]
    facts: list[dict[str, Any]]  # from each agent

    def write(self, path: Path, graph: Graph) -> None:
        """The file holds the token, so only its owner may read it."""
        hosts = [{"host": e.host, **facts} for e, facts in zip(self.endpoints, self.facts, strict=True)]
        secrets = {"token": self.credentials.token, "certificate": self.credentials.certificate}
        write_atomically(path, json.dumps({"graph": graph.manifest.fingerprint, **secrets, "hosts": hosts}), 0o600)


def read_running(path: Path, graph: Graph, hosts: int) -> tuple[Credentials, list[dict[str, Any]]]:
    try:
        content = json.loads(path.read_bytes())
        credentials, fingerprint, running = (
            Credentials(content["token"], content["certificate"]),
            content["graph"],
            content["hosts"],
        )
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"Cannot read servers from {path}. It is there while `serve --out` runs.") from None
    if fingerprint != graph.manifest.fingerprint:
        raise InputError(f"The servers in {path} hold another graph than {graph.folder}.")
    if len(running) != hosts:
        raise InputError(f"{path} lists {len(running)} hosts, and this job has {hosts}. Give both the same hosts.")
    return credentials, running


def bring_up(
    fleet: Fleet,
    descriptions: list[Message],
    graph: Graph | None,
    config: HostsConfig,
    running_file: Path | None = None,
    first_port: int = 0,
) -> Servers:
    names = [host.name for host in fleet.hosts]
    offers = [[Address(*entry) for entry in description["addresses"]] for description in descriptions]
    one_machine = len({description["loopback_id"] for description in descriptions}) == 1
    addresses = choose_addresses(names, offers, config.interface, one_machine)
    running: list[Any] = [None] * len(names)
    if graph and running_file:
        credentials, running = read_running(running_file, graph, len(names))
    else:
        credentials = new_credentials(config.tls)
    if graph and config.stage:
        _stage(fleet, graph, config.stage, config.timeout)

    for index, address in enumerate(addresses):
        fleet.send(
            index,
            "serve",
            parts_folder=running[index]["parts_folder"] if running[index] else graph and str(graph.folder),
            fingerprint=graph and graph.manifest.fingerprint,
            parts=fleet.parts[index],
            scratch=config.scratch and str(config.scratch),
            credentials=asdict(credentials),
            ip=address.ip,
            port=first_port and first_port + index,
            cores=descriptions[index]["cores"],
            running=running[index],
        )
    facts = [answer.fields for answer in fleet.gather("serving")]
    endpoints = [Endpoint(name, f["address"], parts) for name, f, parts in zip(names, facts, fleet.parts, strict=True)]
    for index in range(len(names)):
        fleet.send(index, "link", endpoints=[astuple(endpoint) for endpoint in endpoints])
    fleet.gather("linked")
    return Servers(credentials, endpoints, addresses, facts)


def _stage(fleet: Fleet, graph: Graph, folder: Path, timeout: float) -> None:
    for index, parts in enumerate(fleet.parts):
        for part in parts:
            check_sizes(graph.folder, graph.manifest, part)
        offer = staging.offer_of(graph.folder, graph.manifest, parts)
        fleet.send(index, "offer", folder=str(folder / graph.manifest.fingerprint[:16]), files=offer)
    errors: list[OSError] = []

    def send(index: int, names: list[str]) -> None:
        try:
            staging.send_files(fleet.channel(index), graph.folder, names, 10 * timeout)
        except OSError as error:
            errors.append(error)

    staged = 0
    while staged < len(fleet.hosts):
        index, message = fleet.poll()
        if errors:
            raise InputError(f"Cannot stage the parts: {errors[0]}.")
        if message.kind == "wanted":
            threading.Thread(target=send, args=(index, message["names"]), daemon=True).start()
        staged += message.kind == "staged"
