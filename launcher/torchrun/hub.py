"""Rank 0's thread that does the launcher's work: it plans the job, keeps the run folder, and notices a lost rank."""

import hmac
import os
import queue
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.launcher.backends.choice import share_parts
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.addresses import choose_addresses
from graphshard.launcher.job.devices import plan_devices
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph, Servers, server_processes
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE, Channel
from graphshard.launcher.protocol.failures import Failure, report_of
from graphshard.launcher.protocol.remote_store import answer
from graphshard.launcher.report.display import Display
from graphshard.launcher.torchrun.meeting import TOKEN_VARIABLE, Hello, Welcome, given_token, proof
from graphshard.server.rpc.peer import Endpoint, describe_parts
from graphshard.server.rpc.wire import Credentials

_TICKET_SECONDS = 5
_NO_TOKEN = Credentials("")  # each rank fills in its own, so that the token never crosses these sockets


def ticket(token: str, attempt: str, rank: int) -> bytes:
    """The first bytes on a rank's connection."""
    return f"{rank:08d}{proof(token, f'{attempt}/{rank}')}".encode()


def channel_on(connection: socket.socket, receive: Callable[[Message], None]) -> Channel:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(os.dup(connection.fileno()), os.dup(connection.fileno()), receive, heartbeats=True)


class Hub:
    def __init__(self, graph: Graph, cluster: JobConfig, program: Program) -> None:
        self._graph, self._cluster, self._program, self._stores = graph, cluster, program, program.local_stores()
        self._inbox: Mailbox[tuple[int, Message]] = Mailbox()
        self._channels: dict[int, Channel] = {}
        self._serving: dict[int, messages.Serving] = {}
        self._left: set[int] = set()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def plan(self, attempt: str, hellos: list[Hello]) -> Welcome:
        """Check the ranks and start the thread, or else say what is wrong."""
        try:
            self._plan(hellos)
        except GraphshardError as error:
            return Welcome(attempt=attempt, failed=report_of(error))
        made = "" if given_token() else secrets.token_urlsafe(32)
        self._ticket = partial(ticket, given_token() or made, attempt)
        self._listener = socket.create_server((self._addresses[0].ip, 0), backlog=4096)
        self._thread.start()
        return Welcome(attempt=attempt, hub=self._listener.getsockname(), names=self._names, token=made)

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _plan(self, hellos: list[Hello]) -> None:
        cluster, first = self._cluster, hellos[0]
        for rank, hello in enumerate(hellos):
            _require_agreement(first, hello, f"Rank {rank} on host {hello.name}", bool(self._program.checkpoints))
        if cluster.tls and not given_token():
            raise InputError(f"Under torchrun, --tls needs {TOKEN_VARIABLE} on every host, to keep the token secret.")
        self._size, self._per_host = len(hellos), first.trainers_per_host
        self._hosts = [hello.host for hello in hellos if hello.host]
        names = [hello.name for hello in hellos if hello.host]
        self._names = [name if names.count(name) == 1 else f"{name}-{at}" for at, name in enumerate(names)]
        self._parts = share_parts(len(self._graph.manifest.parts), len(names))
        one_machine = len({host.loopback_id for host in self._hosts}) == 1
        offers = [host.addresses for host in self._hosts]
        self._addresses = choose_addresses(self._names, offers, cluster.interface, one_machine)
        counted = cluster.model_copy(update={"trainers_per_host": self._per_host})
        self._devices = plan_devices(self._names, self._hosts, counted, "--nproc-per-node")

    def _run(self) -> None:
        last: Message = messages.Failed(text="Rank 0 could not keep the job going.", exit_code=1)
        try:
            with Display(self._names, self._program.log_folder) as display:
                display.say(self._devices.summary, is_warning=self._program.is_script)
                for remark in self._devices.remarks:
                    display.say(remark, is_warning=True)
                self._admit_all()
                self._order_servers()
                while len(self._left) < self._size:
                    with suppress(queue.Empty):
                        rank, message = self._inbox.get(timeout=0.1)
                        display.hear(rank // self._per_host, message)
                        self._handle(rank, message)
                    self._check_silence()
            last = messages.Exit(rank=0, code=0)
        except GraphshardError as error:
            last = report_of(error)
        finally:
            deadline = time.monotonic() + 1
            for written in [channel.send(last) for rank, channel in self._channels.items() if rank]:
                written.wait(max(0, deadline - time.monotonic()))
            if 0 in self._channels:  # last, since it may end this process
                self._channels[0].send(last).wait(1)
            for channel in self._channels.values():
                channel.close()

    def _admit_all(self) -> None:
        deadline = time.monotonic() + self._cluster.timeout
        with self._listener:
            self._listener.settimeout(0.5)
            while missing := set(range(self._size)) - self._channels.keys():
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{self._describe(min(missing))} cannot reach rank 0 at {self._addresses[0].ip}. Check "
                        "firewalls, or set --interface."
                    )
                with suppress(OSError, ValueError), self._listener.accept()[0] as connection:
                    connection.settimeout(_TICKET_SECONDS)
                    shown = b""
                    while len(shown) < (size := len(self._ticket(0))) and (more := connection.recv(size - len(shown))):
                        shown += more
                    if (rank := int(shown[:8])) in missing and hmac.compare_digest(shown, self._ticket(rank)):
                        self._channels[rank] = channel_on(connection, partial(self._deliver, rank))

    def _deliver(self, rank: int, message: Message) -> None:
        self._inbox.put((rank, message))

    def _order_servers(self) -> None:
        sharing_cores = Counter(host.cores_id for host in self._hosts)
        for at, host in enumerate(self._hosts):
            order = messages.Serve(
                parts_folder=self._graph.folder,
                fingerprint=self._graph.manifest.fingerprint,
                parts=self._parts[at],
                scratch=self._cluster.scratch,
                credentials=_NO_TOKEN,
                ip=self._addresses[at].ip,
                port=0,
                cores=(cores := host.cores // sharing_cores[host.cores_id]),
                processes=server_processes(cores, len(self._hosts)),
                running=None,
            )
            self._channels[at * self._per_host].send(order)

    def _start_trainers(self) -> None:
        facts = [self._serving[at] for at in range(len(self._hosts))]
        endpoints = [Endpoint(n, f.address, p) for n, f, p in zip(self._names, facts, self._parts, strict=True)]
        trusted = Credentials("", "".join(each.data.decode() for each in facts))  # each host has its own certificate
        servers, cluster = Servers(trusted, endpoints, self._addresses, facts), self._cluster
        orders = list(self._program.orders(self._graph, cluster.model_copy(update={"env": {}}), self._devices, servers))
        for rank, channel in self._channels.items():
            channel.send(orders[rank // self._per_host])

    def _handle(self, rank: int, message: Message) -> None:
        match message:
            case messages.StoreRequest():
                self._channels[rank].send(answer(self._stores[message.store], message))
            case messages.Serving():
                self._serving[rank // self._per_host] = message
                if len(self._serving) == len(self._hosts):
                    self._start_trainers()
            case messages.Exit():
                self._left.add(rank)
            case messages.Failed():
                raise Failure(message)
            case messages.Closed():
                raise ClusterError(f"{self._describe(rank)} died: it was killed, ran out of memory, or crashed.")
            case _:
                self._program.on_message(message)

    def _check_silence(self) -> None:
        for rank, channel in self._channels.items():
            if (silence := channel.silent_seconds) > PATIENCE * self._cluster.timeout:
                raise ClusterError(
                    f"{self._describe(rank)} is lost: nothing has come from it for {silence:.0f} seconds. Check that "
                    "host and its link."
                )

    def _describe(self, rank: int) -> str:
        host = rank // self._per_host
        return f"Rank {rank} on host {self._names[host]} ({describe_parts(self._parts[host])})"


def _require_agreement(first: Hello, other: Hello, place: str, shares_checkpoints: bool) -> None:
    if other.version != first.version:
        raise InputError(f"{place} has graphshard {other.version}, and rank 0 has {first.version}. Install the same.")
    if other.trainers_per_host != first.trainers_per_host:
        raise InputError(
            f"{place} is one of {other.trainers_per_host} there, and rank 0 one of {first.trainers_per_host}. Give "
            "every host the same --nproc-per-node."
        )
    if not hmac.compare_digest(other.token_proof, proof(given_token(), other.nonce)):
        raise InputError(f"{place} has another {TOKEN_VARIABLE} than rank 0. Set the same on all hosts, or on none.")
    if other.newest_checkpoint > first.newest_checkpoint and not shares_checkpoints:
        raise InputError(
            f"{place} has a newer checkpoint in its run folder than rank 0, which keeps the run. Give that host "
            "--node-rank 0, or put the run on a shared disk."
        )
