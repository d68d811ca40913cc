"""The launcher's fleet: an agent on each host, reached over its standard streams."""

import subprocess
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from pathlib import Path

from graphshard.common.messages import Message
from graphshard.errors import ClusterError, Crash
from graphshard.launcher.backends.config import Host, HostsConfig, Reach
from graphshard.launcher.job.fleet import Fleet, Listener
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.messages import Closed, Output, Process, Setup, Unreachable
from graphshard.launcher.protocol.spawn import Child, spawn

_START_SECONDS = 120  # at least; a cold network disk makes the first import slow
_EXIT_SECONDS = 15
_DEAD_LINK_SECONDS = 3
_KEPT_LINES = 20


def hosts_to_drop(unreachable: dict[int, list[int]], lost: set[int]) -> set[int]:
    """Choose few hosts, besides the `lost` ones, without which no broken link is left.

    `unreachable` has, for each host, the hosts that it cannot reach.
    """
    links = {frozenset((host, other)) for host, others in unreachable.items() for other in others}
    broken = {link for link in links if not link & lost}
    dropped = set()
    while broken:
        counts = Counter(host for link in broken for host in link)
        worst = max(counts, key=lambda host: (counts[host], host))
        dropped.add(worst)
        broken = {link for link in broken if worst not in link}
    return dropped


class AgentFleet(Fleet):
    """Starts an agent on each of `hosts`. Leaving the context ends them."""

    def __init__(self, hosts: list[Host], parts: list[tuple[int, ...]], config: Reach, listener: Listener) -> None:
        super().__init__([host.name for host in hosts], parts, config, listener)
        self.lost: set[int] = set()  # once it has ended: the hosts without which the others can reach each other
        self._hosts = hosts
        self._agents: list[Child] = []
        self._last_output: list[deque[bytes]] = [deque(maxlen=_KEPT_LINES) for _ in hosts]
        self._running: set[int] = set()  # the hosts whose agent has said that it runs
        self._unreachable: dict[int, list[int]] = {}
        self._start_deadline = time.monotonic() + max(config.timeout, _START_SECONDS)

    def __enter__(self) -> "AgentFleet":
        return self

    def __exit__(self, *exception: object) -> None:
        self._find_lost_hosts()
        for agent in self._agents:
            agent.channel.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for host, agent in enumerate(self._agents):
            if host in self._running:
                _await_exit(agent, deadline)
            _end(agent)
        while self._inbox:
            host, message = self._inbox.get()
            if isinstance(message, Output):
                self._listener(host, message)

    def send(self, host: int, message: Message) -> threading.Event:
        return self._agents[host].channel.send(message)

    def _connect(self) -> None:
        setup = Setup(environment=self._config.environment(), cwd=Path.cwd())
        for index, host in enumerate(self._hosts):
            agent = spawn(host.command, partial(self._deliver, index), heartbeats=True)
            self._agents.append(agent)
            agent.channel.send(setup)

    def _may_resolve_name(self, host: int) -> bool:
        has_interface = isinstance(self._config, HostsConfig) and self._config.interface
        return len(self._hosts) > 1 and not self._hosts[host].is_local and not has_interface

    def _deliver(self, host: int, message: Message) -> None:
        if isinstance(message, Output) and message.rank is None:
            self._last_output[host].append(message.data)
        self._inbox.put((host, message))

    def _check_channels(self, host: int, message: Message | None) -> None:
        match message:
            case Process():
                self._running.add(host)
            case Unreachable():
                self._unreachable[host] = message.hosts
            case Closed():
                raise self._loss(host)
        for other, agent in enumerate(self._agents):
            if other in self._running:
                self._require_heartbeats(other, agent.channel)
            elif time.monotonic() > self._start_deadline:
                self.lost.add(other)
                raise ClusterError(f"The agent on {self.describe(other)} did not start.{self._output_of(other)}")

    def _loss(self, host: int) -> ClusterError:
        self._agents[host].errors.join(1)
        output = self._output_of(host)
        if host in self._running:
            return Crash(f"The agent on {self.describe(host)} died, or its connection closed.{output}")
        self.lost.add(host)
        return ClusterError(
            f"Cannot start graphshard on host {self.names[host]}. Check that it can be reached without a "
            f"password, and has graphshard at the same path as here, or set --python.{output}"
        )

    def _output_of(self, host: int) -> str:
        """The last lines that ssh, the agent or the server printed, each after a newline."""
        text = b"".join(self._last_output[host]).decode(errors="replace").strip()
        return "".join(f"\n{line}" for line in text.splitlines()[-_KEPT_LINES:])

    def _find_lost_hosts(self) -> None:
        limit = PATIENCE * self._config.timeout / 2
        self.lost |= {host for host in self._running if self._agents[host].channel.silent_seconds > limit}
        self.lost |= hosts_to_drop(self._unreachable, self.lost)


def _await_exit(agent: Child, deadline: float) -> None:
    # An agent behind a dead link cannot answer. It times out too, and cleans up by itself.
    while time.monotonic() < deadline and agent.channel.silent_seconds < _DEAD_LINK_SECONDS:
        with suppress(subprocess.TimeoutExpired):
            agent.process.wait(0.05)
            return


def _end(agent: Child) -> None:
    if agent.process.poll() is None:
        agent.process.terminate()  # so that srun can end its step
        with suppress(subprocess.TimeoutExpired):
            agent.process.wait(0.5)
        agent.process.kill()
    agent.process.wait(_EXIT_SECONDS)
    agent.errors.join(0.5)
