"""Keeps a host's graph server running: one that dies or freezes is started again on the same port."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from graphshard.common.lifetime import module_command
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, InputError
from graphshard.launcher.protocol.channel import Channel
from graphshard.launcher.protocol.failures import Failure, describe_status
from graphshard.launcher.protocol.messages import Failed, Listening, Output, Process, Serve
from graphshard.launcher.protocol.spawn import Child, spawn
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.server.rpc.peer import Endpoint, Peer
from graphshard.trainer.run.events import Notice

_START_SECONDS = 600  # the first start on a host compiles the kernels
_CRASH_LOOP = (5, 60)  # this many restarts within this many seconds


class HealthWatch:
    """Asks a server for its health from a thread, over and over."""

    def __init__(self, peer: Peer, timeout: float) -> None:
        self.peer = peer
        self.has_answered = False
        self.reset()
        self._seconds, self._stopped = timeout / 8, threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def reset(self) -> None:
        self._last_answer = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_answer

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            if self.peer.is_healthy(2 * self._seconds):
                self.has_answered = True
                self.reset()
            self._stopped.wait(min(self._seconds, 2) if self.has_answered else 0.1)
        self.peer.close()


def reserve_port(ip: str, port: int = 0) -> socket.socket:
    """Holds a port for a server that will bind it too, and keeps it from others while that restarts."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind((ip, port))
    except OSError as error:
        holder.close()
        raise InputError(
            f"Cannot listen on {ip}:{port}: {error.strerror}. Choose another port or --interface."
        ) from None
    return holder


def check_parts(folder: Path | None, order: Serve) -> None:
    if not folder:
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is not there. Put it on a shared disk, or add --stage DIR to copy the parts.")
    manifest = read_manifest(folder, order.fingerprint)
    for part in order.parts:
        check_contents(folder, manifest, part)


class ServerKeeper:
    """Starts and restarts a server. Use it from one lasting thread: a child dies with the thread that started it."""

    def __init__(
        self,
        launcher: Channel,
        endpoint: Endpoint,
        order: Serve,
        watch: Callable[[Endpoint], HealthWatch],
        frozen_after: float,
    ) -> None:
        self._launcher, self.endpoint, self._order, self._frozen_after = (launcher, endpoint, order, frozen_after)
        self._restarts: deque[float] = deque(maxlen=_CRASH_LOOP[0])
        self._health = watch(endpoint)
        self._start()

    @property
    def is_listening(self) -> bool:
        return any(isinstance(message, Listening) for message in self._said)

    def _start(self) -> None:
        self._said: list[Message] = []
        self._started = time.monotonic()
        command = module_command("graphshard.launcher.host.server_main", os.getpid())
        self._child: Child = spawn(command, partial(self._hear, self._said))
        self._child.channel.send(self._order)
        self._launcher.send(Process(role="server", pid=self._child.process.pid))

    def _hear(self, said: list[Message], message: Message) -> None:
        self._launcher.send(message) if isinstance(message, Output) else said.append(message)

    def check(self) -> None:
        for message in self._said:
            if isinstance(message, Failed):
                raise Failure(message.model_copy(update={"text": f"Host {self.endpoint.host}: {message.text}"}))
        if not self.is_listening:
            self._health.reset()
        if (status := self._child.process.poll()) is not None:
            self._restart(f"died ({describe_status(status)})")
        elif self._health.silent_seconds > self._frozen_after:
            self._restart(f"gave no answer for {self._health.silent_seconds:.0f} seconds")
        elif not self.is_listening and time.monotonic() - self._started > _START_SECONDS:
            raise ClusterError(f"The server on {self.endpoint} did not start in {_START_SECONDS} seconds.")

    def stop(self) -> None:
        self._health.stop()
        self._end_child()

    def _end_child(self) -> None:
        self._child.process.kill()
        self._child.process.wait(60)
        self._child.channel.close()

    def _restart(self, reason: str) -> None:
        now = time.monotonic()
        if len(self._restarts) == _CRASH_LOOP[0] and now - self._restarts[0] < _CRASH_LOOP[1]:
            raise ClusterError(f"The server on {self.endpoint} {reason} again and again. See that host's log.")
        self._restarts.append(now)
        self._launcher.send(Notice(text=f"The server on {self.endpoint} {reason}. Restarting it."))
        self._end_child()
        self._start()
