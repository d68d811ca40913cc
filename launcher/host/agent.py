"""The agent: one process on each host that runs the server and trainers there, and leaves nothing behind.

It takes orders on standard input. When that closes or falls silent, the launcher is gone, and so is the job.
"""

import os
import shutil
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from graphshard.common.lifetime import adopt_orphans
from graphshard.common.messages import Message
from graphshard.errors import InputError
from graphshard.launcher.host.host_server import HostServer
from graphshard.launcher.host.trainer_keeper import TrainerKeeper
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.spawn import parent_channel
from graphshard.partition.store.holders import folder_with
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import REMEDY, check_contents, read_range
from graphshard.server.rpc.peer import describe_parts

_KILL_SECONDS = 10


class Agent(HostServer):
    """A host server that also starts the host's trainers, and relays their messages."""

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(lambda message: self.launcher.send(message), cleanup)
        self._trainers: TrainerKeeper | None = None
        self.launcher = parent_channel(self.receive, heartbeats=True)

    def end_processes(self) -> None:
        """Kill all descendants with SIGKILL. None holds state that a restart needs."""
        deadline = time.monotonic() + _KILL_SECONDS
        while time.monotonic() < deadline:
            descendants = psutil.Process().children(recursive=True)
            if not descendants:
                break
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(descendants, 0.1)
        if self._trainers:
            self._trainers.drain(1)

    def _has_lost_coordinator(self) -> bool:
        return self.launcher.silent_seconds > PATIENCE * self._timeout

    def _handle(self, order: Message | None) -> None:
        match order:
            case messages.Setup():
                os.environ.update(order.environment)
                with suppress(OSError):  # without a shared disk, the launcher's folder may not be here
                    os.chdir(order.cwd)
            case messages.Start():
                self._start_trainers(order)
            case messages.Locate():
                self._in_background(partial(_locate, order), self._send)
            case messages.Fetch():
                self._send(
                    messages.FileChunk(name=order.path.name, data=read_range(order.path, order.offset, order.size))
                )
            case messages.StoreReply() if self._trainers:
                self._trainers.reply(order)
            case messages.Stop() if self._trainers:
                self._trainers.request_stop()
            case _:
                super()._handle(order)

    def _check(self) -> None:
        super()._check()
        if self._trainers:
            self._trainers.check(frozen_after=PATIENCE * self._timeout / 2)

    def _start_trainers(self, order: messages.Start) -> None:
        placement = order.placement
        self._cleanup.callback(shutil.rmtree, placement.scratch / placement.job, ignore_errors=True)
        if order.code:
            placement = replace(placement, staged_code=self._write_code(order.code))
            order = order.model_copy(update={"placement": placement, "code": {}})
        self._trainers = TrainerKeeper(self.launcher, order, self._store_socket)

    def _write_code(self, files: dict[str, str]) -> Path:
        folder = self._scratch / "code"
        folder.mkdir()
        for name, text in files.items():
            (folder / Path(name).name).write_bytes(text.encode("latin-1"))
        return folder


def _locate(order: messages.Locate) -> messages.Located:
    folder = folder_with(order.folders, order.fingerprint, order.parts)
    if not folder:
        raise InputError(f"{order.folders[-1]} lacks {describe_parts(order.parts)} of this graph. {REMEDY}")
    if order.verify:
        manifest = read_manifest(folder, order.fingerprint)
        for part in order.parts:
            check_contents(folder, manifest, part, reread=True)
    return messages.Located(folder=folder)


def main() -> None:
    adopt_orphans()
    status = 0
    with ExitStack() as cleanup:
        agent = Agent(cleanup)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: agent.receive(messages.Closed()))
        signal.signal(signal.SIGUSR1, lambda *_: agent.receive(messages.Stop()))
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
