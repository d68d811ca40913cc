"""The agent: one process on each host that runs the server and trainers there, and leaves nothing behind.

It takes orders on standard input. When that closes or falls silent, the launcher is gone, and so is the job.
"""

import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from graphshard.common.disk import needing_room
from graphshard.common.lifetime import adopt_orphans
from graphshard.common.mailbox import Mailbox
from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.launcher.host import probe
from graphshard.launcher.host.server_keeper import HealthWatch, ServerKeeper, reserve_port
from graphshard.launcher.host.trainer_keeper import TrainerKeeper
from graphshard.launcher.job.staging import StagedFolder
from graphshard.launcher.protocol.channel import CLOSED, PATIENCE, Message
from graphshard.launcher.protocol.failures import failure_fields
from graphshard.launcher.protocol.spawn import parent_channel
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.partition.write.output import locked_folder
from graphshard.server.rpc.peer import Endpoint, Peer
from graphshard.server.rpc.wire import Credentials

_TICK_SECONDS = 0.05


class Agent:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._inbox: Mailbox[Message] = Mailbox()
        self._name, self._timeout = socket.gethostname(), 60.0
        self._staged: StagedFolder | None = None
        self._server: ServerKeeper | None = None
        self._trainers: TrainerKeeper | None = None
        self._peers: list[HealthWatch] = []
        self._owed: str | None = None  # the answer that the launcher is waiting for
        self._has_failed = False
        self._slow_step: tuple[Future[Any], Callable[[Any], None]] | None = None
        self.launcher = parent_channel(self._receive, heartbeats=True)

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._inbox.put(Message(CLOSED)))
        signal.signal(signal.SIGUSR1, lambda *_: self._inbox.put(Message("stop")))
        while self.launcher.silent_seconds < PATIENCE * self._timeout:
            try:
                message = self._inbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                message = Message("tick")
            if message.kind == CLOSED:
                return
            try:
                if not self._has_failed:
                    with needing_room("in its --scratch folder"):
                        getattr(self, f"_on_{message.kind}", lambda _: None)(message)
                        self._check()
            except GraphshardError as error:
                self._fail(error)

    def end_processes(self) -> None:
        """SIGKILL at once: nothing here holds state, and torchrun alone would wait 30 seconds."""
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
        self.launcher.send(
            "failure", **failure_fields(error, f"Host {self._name}" if isinstance(error, InputError) else "")
        )

    def _receive(self, message: Message) -> None:
        """Files are written in the channel's thread, so that a slow disk holds the sender back."""
        if message.kind != "file":
            self._inbox.put(message)
        elif self._staged and not self._has_failed:
            try:
                self._staged.receive(message)
            except InputError as error:
                self._fail(error)

    def _on_describe(self, order: Message) -> None:
        self._name, self._timeout = order["name"], order["timeout"]
        os.environ.update(order["environment"])
        with suppress(OSError):  # without a shared disk, the launcher's folder may not be here
            os.chdir(order["cwd"])
        self.launcher.send("described", **probe.describe_host(order["resolve_name"], order["count_gpus"]))

    def _on_diagnose(self, order: Message) -> None:
        self.launcher.send("diagnosed", **probe.libraries())

    def _in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Checksums can take minutes, and the agent must still notice if the launcher goes."""
        self._slow_step = ThreadPoolExecutor(1).submit(work), then

    def _on_offer(self, order: Message) -> None:
        root = Path(order["folder"]).expanduser().absolute()
        self._in_background(lambda: StagedFolder(root, order["files"]), self._ask_for_missing)

    def _ask_for_missing(self, staged: StagedFolder) -> None:
        self._staged = staged
        self._cleanup.callback(staged.discard_partial)
        self.launcher.send("wanted", names=list(staged.missing))
        self._owed = "staged"

    def _on_serve(self, order: Message) -> None:
        folder = self._staged.root if self._staged else order["parts_folder"] and Path(order["parts_folder"])
        if folder:
            check = partial(_check_parts, folder, order["fingerprint"], order["parts"])
            self._in_background(check, lambda _: self._serve(order, folder))
        else:
            self._serve(order, None)

    def _serve(self, order: Message, folder: Path | None) -> None:
        root = Path(order["scratch"] or tempfile.gettempdir()).expanduser().absolute()
        self._folder = self._cleanup.enter_context(locked_folder(root, f"graphshard-{socket.gethostname()}-"))
        credentials = Credentials(**order["credentials"])
        self._watch = lambda endpoint: HealthWatch(Peer(endpoint, credentials, "", self._timeout), self._timeout)
        self._store = reserve_port(order["ip"])
        running = order["running"]  # a server that `serve` started
        self._facts = {
            "parts_folder": str(folder) if folder else None,
            "scratch": running["scratch"] if running else str(self._folder),
            "store_port": self._store.getsockname()[1],
        }
        if running:
            if not Path(running["scratch"]).is_dir():
                raise InputError(
                    "The server in --servers is not running here. Run `serve` on the same hosts, in order."
                )
            self._facts["address"] = running["address"]
        else:
            self._port = reserve_port(order["ip"], order["port"])
            self._facts["address"] = f"{order['ip']}:{self._port.getsockname()[1]}"
            settings = {**self._facts, "credentials": order["credentials"], "threads": max(2, min(16, order["cores"]))}
            settings["fingerprint"] = order["fingerprint"]
            endpoint = Endpoint(self._name, settings.pop("address"), tuple(order["parts"]))
            self._server = ServerKeeper(self.launcher, endpoint, settings, self._watch, PATIENCE * self._timeout / 2)
        self._owed = "serving"

    def _on_link(self, order: Message) -> None:
        """Watch the other hosts from here on: a trainer that is stuck in a collective would not notice."""
        endpoints = [Endpoint(host, address, tuple(parts)) for host, address, parts in order["endpoints"]]
        is_own = lambda endpoint: self._server and endpoint.address == self._facts["address"]  # noqa: E731
        self._peers = [self._watch(endpoint) for endpoint in endpoints if not is_own(endpoint)]
        self._owed = "linked"

    def _on_train(self, order: Message) -> None:
        placement = {
            **order["placement"],
            "parts_folder": self._facts["parts_folder"],
            "scratch": self._facts["scratch"],
        }
        self._cleanup.callback(shutil.rmtree, Path(placement["scratch"]) / placement["job"], ignore_errors=True)
        if order["code"]:
            (code := self._folder / "code").mkdir()
            for name, text in order["code"].items():
                (code / Path(name).name).write_bytes(text.encode("latin-1"))
            placement["staged_code"] = str(code)
        os.environ.update(order["environment"])
        store = self._store if placement["host"] == 0 else None
        self._trainers = TrainerKeeper(self.launcher, self._folder, {**order.fields, "placement": placement}, store)

    def _on_reply(self, message: Message) -> None:
        assert self._trainers
        self._trainers.reply(message)

    def _on_stop(self, order: Message) -> None:
        if self._trainers:
            self._trainers.request_stop()

    def _check(self) -> None:
        if self._slow_step and self._slow_step[0].done():
            (work, then), self._slow_step = self._slow_step, None
            then(work.result())
        if self._server:
            self._server.check()
        if self._trainers:
            self._trainers.check(PATIENCE * self._timeout / 2)
        for watch in self._peers:
            if watch.silent_seconds > PATIENCE * self._timeout:
                remedy = "Check that host and its link" if watch.has_answered else "Check firewalls, or set --interface"
                raise ClusterError(
                    f"Host {self._name} has had no answer from the server on {watch.peer.endpoint} for "
                    f"{watch.silent_seconds:.0f} seconds. {remedy}."
                )
        if self._owed == "staged" and self._staged and not self._staged.missing:
            self._answer()
        elif self._owed == "serving" and (not self._server or self._server.is_listening):
            self._answer(**self._facts)
        elif self._owed == "linked" and all(watch.has_answered for watch in self._peers):
            self._answer()

    def _answer(self, **fields: object) -> None:
        self.launcher.send(self._owed or "", **fields)
        self._owed = None


def _check_parts(folder: Path, fingerprint: str, parts: list[int]) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not there. Put it on a shared disk, or add --stage DIR to copy the parts.")
    manifest = read_manifest(folder, fingerprint)
    for part in parts:
        check_contents(folder, manifest, part)


def main() -> None:
    adopt_orphans()
    status = 0
    with ExitStack() as cleanup:
        agent = Agent(cleanup)
        agent.launcher.send("process", role="agent", pid=os.getpid())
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
