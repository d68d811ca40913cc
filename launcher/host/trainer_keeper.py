"""Starts a host's trainers under torchrun, and relays between them and the launcher."""

import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from graphshard.common.lifetime import module_command
from graphshard.common.messages import Message
from graphshard.launcher.protocol.channel import Channel, pump
from graphshard.launcher.protocol.messages import Closed, Finished, Gone, Output, Process, Start, Stop, StoreReply
from graphshard.trainer.run.events import Notice

# Huge pages spare a CPU step most of its page faults.
_TORCH_DEFAULTS = {"TORCH_CPP_LOG_LEVEL": "ERROR", "THP_MEM_ALLOC_ENABLE": "1"}
_GREETING_SECONDS = 60
STREAMS = {b"c": "control", b"1": "stdout", b"2": "stderr"}  # a trainer's connections, by their first byte


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A name for the agent's socket in `folder`, short enough for a Unix socket however deep that is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        short = f"/proc/self/fd/{descriptor}"
        yield f"{short if os.path.exists(short) else folder}/agent.sock"
    finally:
        os.close(descriptor)


class TrainerKeeper:
    def __init__(self, launcher: Channel, folder: Path, order: Start, store: socket.socket | None) -> None:
        """Start torchrun. The trainers' socket is in `folder`, which only the job's user can open."""
        self._launcher, self._order = launcher, order
        self._channels: dict[int, Channel] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._stopped_since: dict[int, float] = {}
        self._pumps: list[threading.Thread] = []
        self._stop_requested = self._has_finished = False
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_path(folder) as path:
            self._listener.bind(path)
        self._listener.listen(1024)
        threading.Thread(target=self._accept_all, daemon=True).start()

        listener = store.fileno() if store else -1
        if store:
            store.listen(4096)
        output, writer = os.pipe()
        self._torchrun = subprocess.Popen(
            module_command("graphshard.launcher.host.torchrun_main", os.getpid(), listener, folder, *order.torchrun),
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            env={**_TORCH_DEFAULTS, "OMP_NUM_THREADS": str(order.placement.cores), **os.environ},
            pass_fds=[listener] if store else [],
        )
        os.close(writer)
        self._pumps.append(pump(output, lambda data: launcher.send(Output(data=data))))

    def reply(self, message: StoreReply) -> None:
        self._channels[message.rank].send(message)

    def request_stop(self) -> None:
        self._stop_requested = True
        for channel in list(self._channels.values()):
            channel.send(Stop())

    def check(self, frozen_after: float) -> None:
        if not self._has_finished and (status := self._torchrun.poll()) is not None:
            self._has_finished = True
            self.drain(1)
            self._launcher.send(Finished(status=status))
        now = time.monotonic()
        for rank, process in list(self._processes.items()):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_STOPPED:
                    self._stopped_since.pop(rank, None)
                elif now - self._stopped_since.setdefault(rank, now) > frozen_after:
                    self._launcher.send(Notice(text=f"Rank {rank} is stopped by a signal, so it is ended."))
                    process.kill()

    def drain(self, seconds: float) -> None:
        """Wait for the last of the output."""
        deadline = time.monotonic() + seconds
        for thread in list(self._pumps):
            thread.join(max(0, deadline - time.monotonic()))

    def _accept_all(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            with connection:
                if not select.select([connection], [], [], _GREETING_SECONDS)[0]:
                    continue
                greeting = connection.recv(9, socket.MSG_WAITALL)
                if len(greeting) == 9:
                    self._attach(STREAMS[greeting[:1]], int(greeting[1:]), connection.fileno())

    def _attach(self, stream: str, rank: int, descriptor: int) -> None:
        if stream != "control":
            output = partial(Output, rank=rank, is_stdout=stream == "stdout")
            self._pumps.append(pump(os.dup(descriptor), lambda data: self._launcher.send(output(data=data))))
            return

        def relay(message: Message) -> None:
            if isinstance(message, Process):
                with suppress(psutil.Error):
                    self._processes[rank] = psutil.Process(message.pid)
            self._launcher.send(Gone(rank=rank) if isinstance(message, Closed) else message)

        self._channels[rank] = channel = Channel(os.dup(descriptor), os.dup(descriptor), relay)
        channel.send(self._order)
        if self._stop_requested:
            channel.send(Stop())
