"""What a job's trainers run, the files that they may use, and the order that starts them."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from graphshard.common.messages import Message
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.job.devices import Devices
from graphshard.launcher.job.servers import Graph, Servers
from graphshard.launcher.job.staging import code_beside
from graphshard.launcher.protocol import messages
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.url_store import is_url
from graphshard.trainer.runtime.placement import Placement


@dataclass(frozen=True)
class Source:
    """Where the checkpoints of a run to read are."""

    location: str  # a folder or a URL
    is_shared: bool  # the hosts can reach it too


@dataclass(frozen=True)
class Program:
    """What a job does.

    Attributes:
        order: What each trainer runs. None under torchrun, for a script that is already running.
        payload: The `data` of the order that starts them.
        user_file: The user's script or model, which --stage sends with the modules beside it.
        run: The run folder.
        keeps_logs: Whether the job's output is kept there.
        exchange: A temporary folder for files to and from the trainers.
        checkpoints: The place that --checkpoints names.
        source: The run to predict with, or to start from.
        before_attempt: Called before each attempt.
        on_message: Called with each event that the trainers report.
        on_success: Writes the result, once all trainers are done. No rank returns before it has.
        commit: For a cut: puts the manifest on this machine, once all hosts have their parts.
    """

    order: messages.Run | None
    user_file: Path | None = None
    payload: bytes = b""
    run: Path | None = None
    keeps_logs: bool = True
    exchange: Path | None = None
    checkpoints: str | None = None
    source: Source | None = None
    before_attempt: Callable[[], object] = field(default=lambda: None)
    on_message: Callable[[Message], object] = field(default=lambda message: None)
    on_success: Callable[[], object] = field(default=lambda: None)
    commit: Callable[[messages.CutPrepared], int | None] | None = None

    @property
    def log_folder(self) -> Path | None:
        return self.run if self.keeps_logs else None

    @property
    def is_script(self) -> bool:
        return self.order is None or isinstance(self.order, messages.RunScript)

    @property
    def is_cut(self) -> bool:
        return isinstance(self.order, messages.RunCut)

    def part_count(self, graph: Graph | None) -> int:
        """The parts that `graph` has or, with none yet, that this program cuts."""
        if graph:
            return len(graph.manifest.parts)
        assert isinstance(self.order, messages.RunCut)
        return self.order.parts

    @property
    def direct_stores(self) -> dict[str, str]:
        """The places that trainers go to themselves."""
        places = {}
        if self.checkpoints:
            places["checkpoints"] = self.checkpoints
        if self.source and self.source.is_shared:
            places["source"] = self.source.location
        return places

    @property
    def uses_urls(self) -> bool:
        """Whether the hosts may need this machine's credentials. A cut's graph.yaml can name a bucket."""
        return self.is_cut or any(map(is_url, self.direct_stores.values()))

    def local_stores(self) -> dict[str, FolderStore]:
        """The folders on this machine that trainers reach through their channel."""
        source = Path(self.source.location) if self.source and not self.source.is_shared else None
        return {"run": FolderStore(self.run), "exchange": FolderStore(self.exchange), "source": FolderStore(source)}

    def orders(
        self, graph: Graph | None, cluster: ClusterConfig, devices: Devices, servers: Servers
    ) -> Iterator[messages.Start]:
        """The order that starts the trainers, for each host in turn."""
        job = secrets.token_hex(8)
        code = code_beside(self.user_file) if cluster.stage and self.user_file else {}
        for host, (address, server) in enumerate(zip(servers.addresses, servers.reports, strict=True)):
            placement = Placement(
                parts_folder=server.parts_folder or Path(),
                scratch=server.scratch,
                job=job,
                fingerprint=graph.manifest.fingerprint if graph else "",
                endpoints=tuple(servers.endpoints),
                host=host,
                trainers_per_host=devices.trainers_per_host,
                cores=devices.cores[host],
                gpus=devices.gpus[host],
                credentials=servers.credentials,
                timeout=cluster.timeout,
                cache=cluster.cache,
                gpu_cache=cluster.gpu_cache,
            )
            # NCCL takes a name as a prefix unless it starts with "=".
            interfaces = {"GLOO_SOCKET_IFNAME": address.interface, "NCCL_SOCKET_IFNAME": f"={address.interface}"}
            forced = interfaces if cluster.interface else {}
            yield messages.Start(
                rendezvous=(servers.addresses[0].ip, servers.reports[0].store_port),
                placement=placement,
                program=self.order,
                environment=forced | cluster.env,
                default_environment=interfaces,
                code=code,
                direct_stores=self.direct_stores,
                has_source=bool(self.source),
                data=self.payload,
            )
