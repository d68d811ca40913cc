"""Keeps a host's graph server running: one that dies or freezes is started again on the same port."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from graphshard.common.lifetime import module_command
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, InputError
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import Failure, describe_status
from graphshard.launcher.protocol.messages import Failed, Listening, Output, Process, Serve
from graphshard.launcher.protocol.spawn import Child, spawn
from graphshard.partition.store.holders import folder_with, where_to_find
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.server.rpc.peer import Endpoint, Peer, describe_parts
from graphshard.server.rpc.wire import Credentials
from graphshard.trainer.run.events import Notice

_START_SECONDS = 600  # the first start on a host compiles the kernels
# A server that needs more restarts than this, within this time, will not recover.
_CRASH_LOOP_RESTARTS = 5
_CRASH_LOOP_SECONDS = 60


class HealthWatch:
    """Asks a server for its health from a thread, several times within the job's `timeout`."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials, timeout: float) -> None:
        self.endpoint = endpoint
        self.has_answered = False
        self._peer = Peer(endpoint, credentials, "", timeout)
        self._interval = timeout / 8
        self._last_answer = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last_answer

    def reset(self) -> None:
        self._last_answer = time.monotonic()

    def stop(self) -> None:
        self._stopped.set()
        self._peer.close()  # which also ends a call that is waiting

    def _run(self) -> None:
        with suppress(ValueError):  # gRPC's error for a call on a closed channel
            while not self._stopped.is_set():
                if self._peer.is_healthy(2 * self._interval):
                    self.has_answered = True
                    self.reset()
                self._stopped.wait(min(self._interval, 2) if self.has_answered else 0.1)


def reserve_port(ip: str, port: int = 0) -> socket.socket:
    """Hold a port for a server that will bind it too. This keeps it from others while that server restarts."""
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


def with_checked_parts(order: Serve) -> Serve:
    """The order, with the folder in which this host has intact copies of its parts. Raises if it has none."""
    folder = order.parts_folder
    if not folder:
        return order
    if order.holders:
        folder = folder_with([folder, order.holders.folder], order.fingerprint, order.parts)
        if not folder:
            remedy = where_to_find(order.holders, order.parts) if order.parts else "Give --stage DIR."
            wanted = describe_parts(order.parts) if order.parts else "the manifest"
            raise InputError(f"It needs {wanted} of {order.parts_folder}. {remedy}")
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not there. Put it on a shared disk, or copy the parts; except under torchrun, --stage DIR "
            "copies them."
        )
    manifest = read_manifest(folder, order.fingerprint)
    for part in order.parts:
        check_contents(folder, manifest, part)
    return order.model_copy(update={"parts_folder": folder})


class ServerKeeper:
    """Starts and restarts a server. Use it from one lasting thread: a child dies with the thread that started it.

    Args:
        send: Sends the server's output, and notices of restarts, to the coordinator.
        endpoint: Where the server will listen.
        order: The server's settings.
        timeout: The job's --timeout.
    """

    def __init__(self, send: Callable[[Message], object], endpoint: Endpoint, order: Serve, timeout: float) -> None:
        self.endpoint = endpoint
        self._send = send
        self._order = order
        self._frozen_after = PATIENCE * timeout / 2
        self._restart_times: deque[float] = deque(maxlen=_CRASH_LOOP_RESTARTS)
        self._health = HealthWatch(endpoint, order.credentials, timeout)
        self._start()

    @property
    def is_listening(self) -> bool:
        return any(isinstance(message, Listening) for message in self._answers)

    def check(self) -> None:
        """Restart the server if it has died or frozen. Raises if it cannot run."""
        for message in self._answers:
            if isinstance(message, Failed):
                raise Failure(message.model_copy(update={"text": f"Host {self.endpoint.host}: {message.text}"}))
        if not self.is_listening:
            self._health.reset()
        status = self._child.process.poll()
        if status is not None:
            self._restart(f"died ({describe_status(status)})")
        elif self._health.silent_seconds > self._frozen_after:
            self._restart(f"gave no answer for {self._health.silent_seconds:.0f} seconds")
        elif not self.is_listening and time.monotonic() > self._start_deadline:
            raise ClusterError(f"The server on {self.endpoint} did not start in {_START_SECONDS} seconds.")

    def stop(self) -> None:
        self._health.stop()
        self._end_child()

    def _start(self) -> None:
        self._answers: list[Message] = []  # a new list, so that an earlier child's last words do not count
        self._start_deadline = time.monotonic() + _START_SECONDS
        command = module_command("graphshard.launcher.host.server_main", os.getpid())
        self._child: Child = spawn(command, partial(self._receive, self._answers))
        self._child.channel.send(self._order)
        self._send(Process(role="server", pid=self._child.process.pid))

    def _receive(self, answers: list[Message], message: Message) -> None:
        if isinstance(message, Output):
            self._send(message)
        else:
            answers.append(message)

    def _end_child(self) -> None:
        self._child.process.kill()
        self._child.process.wait(60)
        self._child.channel.close()

    def _restart(self, reason: str) -> None:
        now = time.monotonic()
        if len(self._restart_times) == _CRASH_LOOP_RESTARTS and now - self._restart_times[0] < _CRASH_LOOP_SECONDS:
            raise ClusterError(f"The server on {self.endpoint} {reason} again and again. See that host's log.")
        self._restart_times.append(now)
        self._send(Notice(text=f"The server on {self.endpoint} {reason}. Restarting it."))
        self._end_child()
        self._start()
