"""Runs one program on all hosts, and starts it again from its checkpoint when a process dies."""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE, ClusterError
from graphshard.launcher.backends.choice import find_hosts, share_parts
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.job.devices import plan_devices
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.job.servers import Graph, Servers, bring_up
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.job.staging import code_beside
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.failures import Crash, Failure, describe_status
from graphshard.launcher.protocol.remote_store import answer
from graphshard.launcher.report.display import Display
from graphshard.partition.store.manifest import manifest_lock
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.runtime.placement import Placement

_CAUSE_SECONDS = 3  # how long to wait for a process's death to show, after an error that it may have caused
_JOIN_SECONDS = 600


@dataclass(frozen=True)
class Program:
    """What the trainers run, and the folders on this machine that they may use."""

    order: messages.Run
    user_file: Path | None = None
    run: Path | None = None
    keeps_logs: bool = True
    exchange: Path | None = None
    before_attempt: Callable[[], object] = field(default=lambda: None)
    on_message: Callable[[Message], object] = field(default=lambda message: None)


def run_job(graph: Graph, cluster: ClusterConfig, program: Program) -> None:
    hosts = find_hosts(cluster)
    parts = share_parts(len(graph.manifest.parts), len(hosts))
    names = [host.name for host in hosts]
    logs = program.run if program.keeps_logs else None
    with manifest_lock(graph.folder), handling_signals() as stop, Display(names, logs) as display:
        for restarts in range(cluster.max_restarts + 1):
            program.before_attempt()
            try:
                with Fleet(hosts, parts, cluster, display.hear) as fleet:
                    _Attempt(fleet, cluster, program, display, stop).run(graph)
                return
            except Crash as crash:
                if restarts == cluster.max_restarts:
                    raise ClusterError(f"{crash}\nGave up after {restarts} restart(s); see --max-restarts.") from None
                display.say(f"{crash}\nRestarting the job ({restarts + 1} of {cluster.max_restarts}).", is_warning=True)
                display.forget_processes()


class _Attempt:
    def __init__(
        self, fleet: Fleet, cluster: ClusterConfig, program: Program, display: Display, stop: threading.Event
    ) -> None:
        self._fleet, self._cluster, self._program, self._display, self._stop = (fleet, cluster, program, display, stop)
        self._stores = {"run": FolderStore(program.run), "exchange": FolderStore(program.exchange)}
        self._joined: set[int] = set()
        self._exit_codes: dict[int, int] = {}
        self._gone: set[int] = set()

    def run(self, graph: Graph) -> None:
        fleet, cluster = self._fleet, self._cluster
        descriptions = fleet.start(count_gpus=cluster.device != "cpu")
        self._devices = plan_devices([host.name for host in fleet.hosts], descriptions, cluster)
        # A script's standard output stays its own.
        self._display.say(self._devices.summary, is_warning=isinstance(self._program.order, messages.RunScript))
        for remark in self._devices.remarks:
            self._display.say(remark, is_warning=True)
        self._start_trainers(bring_up(fleet, descriptions, graph, cluster, cluster.servers), graph)
        try:
            self._watch()
        except Failure as failure:
            if failure.may_be_an_effect:
                self._await_cause()
            raise
        if STOPPED_EXIT_CODE in self._exit_codes.values():
            text = "Stopped on request, at a checkpoint. Run the same command to go on."
            raise Failure(messages.Failed(text=text, exit_code=STOPPED_EXIT_CODE))

    def _start_trainers(self, servers: Servers, graph: Graph) -> None:
        cluster, devices, program = self._cluster, self._devices, self._program
        job = secrets.token_hex(8)
        code = code_beside(program.user_file) if cluster.stage and program.user_file else {}
        for index, (address, facts) in enumerate(zip(servers.addresses, servers.facts, strict=True)):
            placement = Placement(
                parts_folder=facts.parts_folder or graph.folder,
                scratch=facts.scratch,
                job=job,
                fingerprint=graph.manifest.fingerprint,
                endpoints=tuple(servers.endpoints),
                host=index,
                trainers_per_host=devices.trainers_per_host,
                cores=devices.cores[index],
                gpus=devices.gpus[index],
                credentials=replace(servers.credentials, key=""),
                **cluster.model_dump(include={"timeout", "cache", "gpu_cache"}),
            )
            # NCCL takes a name as a prefix unless it starts with "=".
            interfaces = {"GLOO_SOCKET_IFNAME": address.interface, "NCCL_SOCKET_IFNAME": f"={address.interface}"}
            order = messages.Start(
                rendezvous=(servers.addresses[0].ip, servers.facts[0].store_port),
                placement=placement,
                program=program.order,
                environment={**(interfaces if cluster.interface else {}), **cluster.env},
                default_environment=interfaces,
                code=code,
            )
            self._fleet.send(index, order)

    def _watch(self) -> None:
        hosts, has_asked = len(self._fleet.hosts), False
        join_by = time.monotonic() + max(_JOIN_SECONDS, self._cluster.timeout)
        while len(self._gone) < (trainers := hosts * self._devices.trainers_per_host):
            self._handle(*self._fleet.poll())
            if self._stop.is_set() and not has_asked:
                has_asked = True
                for index in range(hosts):
                    self._fleet.send(index, messages.Stop())
                self._display.say("Stopping at the next checkpoint, on request.")
            if len(self._joined) < trainers and time.monotonic() > join_by:
                raise ClusterError("The trainers did not all start. Run `graphshard doctor` with the same hosts.")

    def _await_cause(self) -> None:
        """A broken collective usually means that another process died. Wait briefly, to report that instead."""
        deadline = time.monotonic() + min(_CAUSE_SECONDS, self._cluster.timeout / 10)
        while time.monotonic() < deadline:
            try:
                self._handle(*self._fleet.poll())
            except Failure as later:
                if not later.may_be_an_effect:
                    raise

    def _handle(self, host: int, message: Message | None) -> None:
        match message:
            case messages.StoreRequest():
                self._fleet.send(host, answer(self._stores[message.store], message))
            case messages.Joined():
                self._joined.add(message.rank)
            case messages.Exit():
                self._exit_codes[message.rank] = message.code
            case messages.Gone() if message.rank not in self._exit_codes:
                place = f"Rank {message.rank} on {self._fleet.describe(host)}"
                status = describe_status(message.status)
                raise Crash(f"{place} died ({status}): it was killed, ran out of memory, or crashed.")
            case messages.Gone():
                self._gone.add(message.rank)
            case Message():
                self._program.on_message(message)
