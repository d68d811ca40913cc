"""Starts all agents, receives their messages, and notices when one is lost."""

import queue
import subprocess
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import graphshard
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, InputError
from graphshard.launcher.backends.config import Host, HostsConfig
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import Crash, Failure
from graphshard.launcher.protocol.messages import Closed, Describe, Described, Failed, Output, Process, Unreachable
from graphshard.launcher.protocol.spawn import Child, spawn
from graphshard.server.rpc.peer import describe_parts

_START_SECONDS = 120  # at least; a cold network disk makes the first import slow
_LEAVE_SECONDS = 15
_SAME_VERSION = "Install the same version on all, or set --python."
Answer = TypeVar("Answer", bound=Message)
Listener = Callable[[int, Message], None]


def hosts_to_drop(unreachable: dict[int, list[int]], lost: set[int]) -> set[int]:
    """Few hosts, beyond the `lost` ones, that leave no broken link. `unreachable` has what each host cannot reach."""
    broken = {frozenset((host, other)) for host, others in unreachable.items() for other in others}
    dropped: set[int] = set()
    while broken := {link for link in broken if not link & (lost | dropped)}:
        links = Counter(host for link in broken for host in link)
        dropped.add(max(links, key=lambda host: (links[host], host)))
    return dropped


class Fleet:
    """The agents of one attempt.

    `listener` gets every message, in the polling thread. Leaving the context ends them.
    """

    def __init__(
        self, hosts: list[Host], parts: list[tuple[int, ...]], config: HostsConfig, listener: Listener
    ) -> None:
        self.hosts, self.parts, self._config, self._listener = hosts, parts, config, listener
        self._inbox: Mailbox[tuple[int, Message]] = Mailbox()
        self._children: list[Child] = []
        self._last_output: list[deque[bytes]] = [deque(maxlen=20) for _ in hosts]
        self._has_spoken: set[int] = set()
        self._started = time.monotonic()
        self._unreachable: dict[int, list[int]] = {}
        self.lost: set[int] = set()  # once it has ended: the hosts without which the others can reach each other

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *exception: object) -> None:
        quiet = PATIENCE * self._config.timeout / 2
        self.lost |= {at for at in self._has_spoken if self._children[at].channel.silent_seconds > quiet}
        self.lost |= hosts_to_drop(self._unreachable, self.lost)
        for child in self._children:
            child.channel.close()
        deadline = time.monotonic() + _LEAVE_SECONDS
        for index, child in enumerate(self._children):
            # An agent behind a dead link cannot answer. It times out too, and cleans up by itself.
            while index in self._has_spoken and time.monotonic() < deadline and child.channel.silent_seconds < 3:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(0.05)
                    break
            if child.process.poll() is None:
                child.process.terminate()  # so that srun can end its step
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(0.5)
                child.process.kill()
            child.process.wait(_LEAVE_SECONDS)
            child.errors.join(0.5)
        while self._inbox:
            index, message = self._inbox.get()
            if isinstance(message, Output):
                self._listener(index, message)

    def start(self, count_gpus: bool) -> list[Described]:
        """Start the agents, and return each one's description of its host."""
        for index, host in enumerate(self.hosts):
            receive = partial(self._deliver, index)
            self._children.append(spawn(host.command, receive, heartbeats=True))
            order = Describe(
                name=host.name,
                timeout=self._config.timeout,
                environment=self._config.environment(),
                cwd=Path.cwd(),
                resolve_name=len(self.hosts) > 1 and not host.is_local and not self._config.interface,
                count_gpus=count_gpus,
            )
            self.send(index, order)
        descriptions = self.gather(Described)
        for host, description in zip(self.hosts, descriptions, strict=True):
            if description.version != graphshard.__version__:
                raise InputError(
                    f"Host {host.name} has graphshard {description.version}, and this machine has "
                    f"{graphshard.__version__}. {_SAME_VERSION}"
                )
        return descriptions

    def send(self, index: int, message: Message) -> threading.Event:
        return self._children[index].channel.send(message)

    def gather(self, kind: type[Answer]) -> list[Answer]:
        """Wait for this answer from every agent. Agents time their own steps, and `poll` raises on silence."""
        answers: dict[int, Answer] = {}
        while len(answers) < len(self.hosts):
            index, message = self.poll()
            if isinstance(message, kind):
                answers[index] = message
        return [answers[index] for index in range(len(self.hosts))]

    def poll(self) -> tuple[int, Message | None]:
        """The next message and its host, or None after a short wait. Raises if a host is lost or has failed."""
        index, message = 0, None
        with suppress(queue.Empty):
            index, message = self._inbox.get(timeout=0.1)
        if message:
            self._listener(index, message)
        match message:
            case Process():
                self._has_spoken.add(index)
            case Unreachable():
                self._unreachable[index] = message.hosts
            case Failed():
                raise Failure(message)
            case Closed(is_other_version=True):
                raise InputError(f"Host {self.hosts[index].name} has another version of graphshard. {_SAME_VERSION}")
            case Closed():
                raise self._loss(index)
        self._check_silence()
        return index, message

    def describe(self, index: int) -> str:
        return f"host {self.hosts[index].name} ({describe_parts(self.parts[index])})"

    def last_output(self, index: int) -> str:
        text = b"".join(self._last_output[index]).decode(errors="replace").strip()
        return "\n" + "\n".join(text.splitlines()[-20:]) if text else ""

    def _deliver(self, index: int, message: Message) -> None:
        if isinstance(message, Output) and message.rank is None:
            self._last_output[index].append(message.data)
        self._inbox.put((index, message))

    def _loss(self, index: int) -> ClusterError:
        self._children[index].errors.join(1)
        if index in self._has_spoken:
            return Crash(
                f"The agent on {self.describe(index)} died, or its connection closed.{self.last_output(index)}"
            )
        self.lost.add(index)
        return ClusterError(
            f"Cannot start graphshard on host {self.hosts[index].name}. Check that it can be reached without a "
            f"password, and has graphshard at the same path as here, or set --python.{self.last_output(index)}"
        )

    def _check_silence(self) -> None:
        timeout = self._config.timeout
        for index, child in enumerate(self._children):
            silence = child.channel.silent_seconds
            if index in self._has_spoken and silence > PATIENCE * timeout:
                raise ClusterError(
                    f"Lost {self.describe(index)}: nothing has come from it for {silence:.0f} seconds. Check that "
                    "host and its link, then run the same command to go on from the last checkpoint."
                )
            if index not in self._has_spoken and time.monotonic() - self._started > max(timeout, _START_SECONDS):
                self.lost.add(index)
                raise ClusterError(f"The agent on {self.describe(index)} did not start.{self.last_output(index)}")
