"""The agent: one process on each host that runs the server and trainers there, and leaves nothing behind.

It takes orders on standard input. When that closes or falls silent, the launcher is gone, and so is the job.
"""

import os
import queue
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from graphshard.common.files import needing_room, scratch_folder
from graphshard.common.lifetime import adopt_orphans
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.launcher.host import probe
from graphshard.launcher.host.server_keeper import HealthWatch, ServerKeeper, check_parts, reserve_port
from graphshard.launcher.host.staged_folder import StagedFolder
from graphshard.launcher.host.trainer_keeper import TrainerKeeper
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.spawn import parent_channel
from graphshard.server.rpc.peer import Endpoint, Peer

_TICK_SECONDS = 0.05


class Agent:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._inbox: Mailbox[Message] = Mailbox()
        self._name, self._timeout = socket.gethostname(), 60.0
        self._staged: StagedFolder | None = None
        self._server: ServerKeeper | None = None
        self._trainers: TrainerKeeper | None = None
        self._peers: dict[int, HealthWatch] = {}  # by the host's position
        self._unreachable: list[int] = []
        self._owed: Message | None = None  # the answer to send once its condition holds
        self._has_failed = False
        self._slow_step: tuple[Future[Any], Callable[[Any], None]] | None = None
        self.launcher = parent_channel(self._receive, heartbeats=True)

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._inbox.put(messages.Closed()))
        signal.signal(signal.SIGUSR1, lambda *_: self._inbox.put(messages.Stop()))
        while self.launcher.silent_seconds < PATIENCE * self._timeout:
            message = None
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=_TICK_SECONDS)
            if isinstance(message, messages.Closed):
                return
            try:
                if not self._has_failed:
                    with needing_room("in its --scratch folder"):
                        self._handle(message)
                        self._check()
            except GraphshardError as error:
                self._fail(error)

    def end_processes(self) -> None:
        """Kill all descendants with SIGKILL. None holds state that a restart needs."""
        deadline = time.monotonic() + 10
        while (children := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            psutil.wait_procs(children, 0.1)
        if self._trainers:
            self._trainers.drain(1)

    def _fail(self, error: GraphshardError) -> None:
        self._has_failed = True
        self.launcher.send(report_of(error, f"Host {self._name}" if isinstance(error, InputError) else ""))

    def _receive(self, message: Message) -> None:
        """Files are written in the channel's thread, so that a slow disk holds the sender back."""
        if not isinstance(message, messages.FileChunk):
            self._inbox.put(message)
        elif self._staged and not self._has_failed:
            try:
                self._staged.receive(message)
            except InputError as error:
                self._fail(error)

    def _handle(self, order: Message | None) -> None:
        match order:
            case messages.Describe():
                self._name, self._timeout = order.name, order.timeout
                os.environ.update(order.environment)
                with suppress(OSError):  # without a shared disk, the launcher's folder may not be here
                    os.chdir(order.cwd)
                self.launcher.send(probe.describe_host(order.resolve_name, order.count_gpus))
            case messages.Diagnose():
                self.launcher.send(probe.libraries())
            case messages.Offer():
                target = order.folder or self._temporary_folder(None)
                self._in_background(partial(StagedFolder, target, order.files), self._ask_for_missing)
            case messages.Serve():
                folder = self._staged.root if self._staged else order.parts_folder
                self._in_background(partial(check_parts, folder, order), lambda _: self._serve(order, folder))
            case messages.Link():  # a trainer that is stuck in a collective would not notice a lost host
                own = self._server and self._server.endpoint
                self._peers = {at: self._watch(other) for at, other in enumerate(order.endpoints) if other != own}
                self._owed = messages.Linked()
            case messages.Start():
                self._start_trainers(order)
            case messages.StoreReply() if self._trainers:
                self._trainers.reply(order)
            case messages.Stop() if self._trainers:
                self._trainers.request_stop()

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Run `work` in a thread, and later `then` on its result.

        Checksums take minutes, and the agent must stay alert.
        """
        self._slow_step = ThreadPoolExecutor(1).submit(work), then

    def _ask_for_missing(self, staged: StagedFolder) -> None:
        self._staged, self._owed = staged, messages.Staged()
        self._cleanup.callback(staged.discard_partial)
        self.launcher.send(messages.Missing(names=list(staged.missing)))

    def _temporary_folder(self, within: Path | None) -> Path:
        return self._cleanup.enter_context(scratch_folder(within))

    def _serve(self, order: messages.Serve, folder: Path | None) -> None:
        self._folder = self._temporary_folder(order.scratch)
        self._watch = lambda endpoint: HealthWatch(Peer(endpoint, order.credentials, "", self._timeout), self._timeout)
        self._store = reserve_port(order.ip)
        if order.running:
            address, scratch = order.running.address, order.running.scratch
            if not scratch.is_dir():
                raise InputError(
                    "The server in --servers is not running here. Run `serve` on the same hosts, in order."
                )
        else:
            self._port = reserve_port(order.ip, order.port)
            address, scratch = f"{order.ip}:{(port := self._port.getsockname()[1])}", self._folder
            order = order.model_copy(update={"parts_folder": folder, "scratch": scratch, "port": port})
            endpoint = Endpoint(self._name, address, order.parts)
            self._server = ServerKeeper(self.launcher, endpoint, order, self._watch, PATIENCE * self._timeout / 2)
        self._owed = messages.Serving(
            parts_folder=folder, scratch=scratch, store_port=self._store.getsockname()[1], address=address
        )

    def _start_trainers(self, order: messages.Start) -> None:
        placement = order.placement
        self._cleanup.callback(shutil.rmtree, placement.scratch / placement.job, ignore_errors=True)
        if order.code:
            (code := self._folder / "code").mkdir()
            for name, text in order.code.items():
                (code / Path(name).name).write_bytes(text.encode("latin-1"))
            order = order.model_copy(update={"placement": replace(placement, staged_code=code), "code": {}})
        self._trainers = TrainerKeeper(self.launcher, order, self._store)

    def _check(self) -> None:
        if self._slow_step and self._slow_step[0].done():
            (work, then), self._slow_step = self._slow_step, None
            then(work.result())
        if self._server:
            self._server.check()
        if self._trainers:
            self._trainers.check(PATIENCE * self._timeout / 2)
        # Half as patient as below, so that the launcher has every host's view before the first gives up.
        unreachable = [at for at, watch in self._peers.items() if watch.silent_seconds > PATIENCE * self._timeout / 2]
        if unreachable != self._unreachable:
            self._unreachable = unreachable
            self.launcher.send(messages.Unreachable(hosts=unreachable))
        for watch in self._peers.values():
            if watch.silent_seconds > PATIENCE * self._timeout:
                remedy = "Check that host and its link" if watch.has_answered else "Check firewalls, or set --interface"
                raise ClusterError(
                    f"Host {self._name} has had no answer from the server on {watch.peer.endpoint} for "
                    f"{watch.silent_seconds:.0f} seconds. {remedy}."
                )
        is_ready = (
            not (self._staged and self._staged.missing)
            and (not self._server or self._server.is_listening)
            and all(watch.has_answered for watch in self._peers.values())
        )
        if self._owed and is_ready:
            self.launcher.send(self._owed)
            self._owed = None


def main() -> None:
    adopt_orphans()
    status = 0
    with ExitStack() as cleanup:
        agent = Agent(cleanup)
        agent.launcher.send(messages.Process(role="agent", pid=os.getpid()))
        try:
            agent.run()
        except Exception:
            traceback.print_exc()
            status = 1
        finally:
            agent.end_processes()
    agent.launcher.close(wait=1)
    sys.stderr.flush()
    os._exit(status)  # gRPC's threads would delay a normal exit


if __name__ == "__main__":
    main()
