"""Carries out the coordinator's orders to one host. An agent runs it, or under torchrun the host's first trainer."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphshard.common.files import needing_room, scratch_folder
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.launcher.host import probe
from graphshard.launcher.host.server_keeper import HealthWatch, ServerKeeper, reserve_port, with_checked_parts
from graphshard.launcher.host.staged_folder import StagedFolder
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import report_of
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.served.files import OtherHosts

_TICK_SECONDS = 0.05


class HostServer:
    """Describes its host, receives its parts, keeps its graph server running, and watches the other hosts' servers.

    Args:
        send: Sends a message to the coordinator.
        cleanup: Takes the folders, ports and processes that must go when the job ends.
    """

    def __init__(self, send: Callable[[Message], object], cleanup: ExitStack) -> None:
        self._send = send
        self._cleanup = cleanup
        self._orders: Mailbox[Message] = Mailbox()
        self._name = ""
        self._timeout = 60.0
        self._staged: StagedFolder | None = None
        self._graph_server: ServerKeeper | None = None
        self._peers: dict[int, HealthWatch] = {}  # by the other host's position
        self._unreachable: list[int] = []
        self._background: tuple[Future[Any], Callable[[Any], object]] | None = None
        self._pending_answer: Message | None = None  # sent once the host is ready
        self._has_failed = False

    def receive(self, message: Message) -> None:
        """Take an order, from any thread. `Closed` makes `run` return."""
        if not isinstance(message, messages.FileChunk):
            self._orders.put(message)
        elif self._staged and not self._has_failed:
            try:
                self._staged.receive(message)  # in the channel's thread, so that a slow disk holds the sender back
            except InputError as error:
                self._fail(error)

    def run(self) -> None:
        """Work until the job ends. The calling thread must last that long, as the graph server dies with it."""
        while True:
            try:
                order = self._orders.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                order = None
            if isinstance(order, messages.Closed) or self._has_lost_coordinator():
                return
            if self._has_failed:
                continue
            try:
                with needing_room("in its --scratch folder"):
                    self._handle(order)
                    self._check()
            except GraphshardError as error:
                self._fail(error)

    def _has_lost_coordinator(self) -> bool:
        return False

    def _fail(self, error: GraphshardError) -> None:
        self._has_failed = True
        place = f"Host {self._name}" if isinstance(error, InputError) else ""
        self._send(report_of(error, place))

    def _handle(self, order: Message | None) -> None:
        match order:
            case messages.Describe():
                self._name = order.name
                self._timeout = order.timeout
                self._send(probe.describe_host(order.resolve_name, order.count_gpus))
            case messages.Diagnose():
                self._send(probe.libraries())
            case messages.Offer():
                folder = order.folder or self._temporary_folder(None)
                open_folder = partial(StagedFolder, folder, order.files, order.nearby)
                self._in_background(open_folder, self._ask_for_missing_files)
            case messages.Serve():
                parts_folder = self._staged.root if self._staged else order.parts_folder
                serve = order.model_copy(update={"parts_folder": parts_folder})
                self._in_background(partial(with_checked_parts, serve), self._serve)
            case messages.Link():
                self._watch_peers(order)

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Run `work` in a thread, and later `then` on its result. Checksums take minutes, and orders must not wait."""
        result: Future[Any] = Future()

        def run_work() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run_work, daemon=True).start()
        self._background = (result, then)

    def _temporary_folder(self, within: Path | None) -> Path:
        return self._cleanup.enter_context(scratch_folder(within))

    def _ask_for_missing_files(self, staged: StagedFolder) -> None:
        self._staged = staged
        self._cleanup.callback(staged.discard_partial)
        self._pending_answer = messages.Staged()
        self._send(messages.Missing(names=list(staged.missing)))

    def _serve(self, order: messages.Serve) -> None:
        self._credentials = order.credentials
        self._scratch = self._temporary_folder(order.scratch)
        self._store_socket = self._cleanup.enter_context(reserve_port(order.ip))
        if order.running and not order.running.scratch.is_dir():
            raise InputError("The server in --servers is not running here. Run `serve` on the same hosts, in order.")
        self._pending_answer = messages.Serving(
            parts_folder=order.parts_folder,
            scratch=order.running.scratch if order.running else self._scratch,
            store_port=self._store_socket.getsockname()[1],
            address=order.running.address if order.running else self._start_graph_server(order),
            certificate=order.credentials.certificate,
        )

    def _start_graph_server(self, order: messages.Serve) -> str:
        """Returns the address on which it will listen."""
        holder = self._cleanup.enter_context(reserve_port(order.ip, order.port))
        port = holder.getsockname()[1]
        endpoint = Endpoint(self._name, f"{order.ip}:{port}", order.parts)
        completed = order.model_copy(update={"scratch": self._scratch, "port": port})
        self._graph_server = ServerKeeper(self._send, endpoint, completed, self._timeout)
        self._cleanup.callback(self._graph_server.stop)
        return endpoint.address

    def _watch_peers(self, order: messages.Link) -> None:
        """A trainer that is stuck in a collective would not notice a lost host, so its host does."""
        credentials = replace(self._credentials, certificate=order.certificates)
        own = self._graph_server.endpoint if self._graph_server else None
        for host, endpoint in enumerate(order.endpoints):
            if endpoint != own:
                self._peers[host] = HealthWatch(endpoint, credentials, self._timeout)
                self._cleanup.callback(self._peers[host].stop)
        if own:
            others = [peer.endpoint for peer in self._peers.values()]
            OtherHosts(endpoints=others, certificates=order.certificates, timeout=self._timeout).write(self._scratch)
        self._pending_answer = messages.Linked()

    def _check(self) -> None:
        if self._background and self._background[0].done():
            result, then = self._background
            self._background = None
            then(result.result())
        if self._graph_server:
            self._graph_server.check()
        self._check_peers()
        if self._pending_answer and self._is_ready():
            self._send(self._pending_answer)
            self._pending_answer = None

    def _check_peers(self) -> None:
        limit = PATIENCE * self._timeout
        # Reported at half the limit, so that the coordinator has every host's view before the first gives up.
        unreachable = [host for host, peer in self._peers.items() if peer.silent_seconds > limit / 2]
        if unreachable != self._unreachable:
            self._unreachable = unreachable
            self._send(messages.Unreachable(hosts=unreachable))
        for peer in self._peers.values():
            if peer.silent_seconds > limit:
                remedy = "Check that host and its link" if peer.has_answered else "Check firewalls, or set --interface"
                raise ClusterError(
                    f"Host {self._name} has had no answer from the server on {peer.endpoint} for "
                    f"{peer.silent_seconds:.0f} seconds. {remedy}."
                )

    def _is_ready(self) -> bool:
        if self._staged and self._staged.missing:
            return False
        if self._graph_server and not self._graph_server.is_listening:
            return False
        return all(peer.has_answered for peer in self._peers.values())
