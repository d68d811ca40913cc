"""A job's hosts as the coordinator sees them: it sends them orders, and gets their messages in one queue."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import graphshard
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import ClusterError, Crash, InputError
from graphshard.launcher.backends.config import Reach
from graphshard.launcher.protocol.channel import PATIENCE, Channel
from graphshard.launcher.protocol.failures import Failure, describe_status
from graphshard.launcher.protocol.messages import Closed, Describe, Described, Exit, Failed, Gone
from graphshard.server.rpc.peer import describe_parts

_POLL_SECONDS = 0.1
_SAME_VERSION = "Install the same version on all, or set --python."

Answer = TypeVar("Answer", bound=Message)
Listener = Callable[[int, Message], None]


class Fleet(ABC):
    """The hosts of one attempt, each known by its position. A subclass says how messages travel.

    Args:
        names: Each host's name.
        parts: The parts that each host owns.
        config: The job's flags.
        listener: Gets every message with its host, in the thread that polls.
    """

    can_carry_secrets = True  # whether the token and the TLS key may be sent to the hosts

    def __init__(self, names: list[str], parts: list[tuple[int, ...]], config: Reach, listener: Listener) -> None:
        self.names = names
        self.parts = parts
        self.exit_codes: dict[int, int] = {}  # of the ranks whose program has ended in good order
        self._config = config
        self._listener = listener
        self._inbox: Mailbox[tuple[int, Message]] = Mailbox()

    @abstractmethod
    def send(self, host: int, message: Message) -> threading.Event:
        """Queue an order for a host. Returns an event that is set once it is written."""

    @abstractmethod
    def _connect(self) -> None:
        """Open the channels to all hosts. Whatever arrives on them must be put in the inbox."""

    @abstractmethod
    def _check_channels(self, host: int, message: Message | None) -> None:
        """Raise if a channel has closed or fallen silent. `message` has just come from `host`."""

    def _may_resolve_name(self, host: int) -> bool:
        """Whether a host should ask DNS for its own name, as a hint to its best address."""
        return False

    def start(self, count_gpus: bool) -> list[Described]:
        """Connect to the hosts, and return each one's description of itself."""
        self._connect()
        for host, name in enumerate(self.names):
            order = Describe(
                name=name,
                timeout=self._config.timeout,
                resolve_name=self._may_resolve_name(host),
                count_gpus=count_gpus,
            )
            self.send(host, order)
        descriptions = self.gather(Described)
        for name, description in zip(self.names, descriptions, strict=True):
            if description.version != graphshard.__version__:
                raise InputError(
                    f"Host {name} has graphshard {description.version}, and the job was started with "
                    f"{graphshard.__version__}. {_SAME_VERSION}"
                )
        return descriptions

    def broadcast(self, message: Message) -> None:
        for host in range(len(self.names)):
            self.send(host, message)

    def gather(self, kind: type[Answer]) -> list[Answer]:
        """Wait for this answer from every host. Hosts time their own steps, and `poll` raises on silence."""
        answers: dict[int, Answer] = {}
        while len(answers) < len(self.names):
            host, message = self.poll()
            if isinstance(message, kind):
                answers[host] = message
        return [answers[host] for host in range(len(self.names))]

    def poll(self) -> tuple[int, Message | None]:
        """Return a host and its next message, or no message after a short wait. Raises if anything has failed."""
        try:
            host, message = self._inbox.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self._check_channels(0, None)
            return 0, None

        self._listener(host, message)
        match message:
            case Failed(is_crash=True):
                raise Crash(message.text)
            case Failed():
                raise Failure(message)
            case Closed(is_other_version=True):
                raise InputError(f"Host {self.names[host]} has another version of graphshard. {_SAME_VERSION}")
            case Exit():
                self.exit_codes[message.rank] = message.code
            case Gone() if message.rank not in self.exit_codes:
                raise self._death(host, message.rank, describe_status(message.status))
        self._check_channels(host, message)
        return host, message

    def describe(self, host: int) -> str:
        return f"host {self.names[host]} ({describe_parts(self.parts[host])})"

    def _death(self, host: int, rank: int, evidence: str) -> Crash:
        return Crash(
            f"Rank {rank} on {self.describe(host)} died ({evidence}): it was killed, ran out of memory, or crashed."
        )

    def _require_heartbeats(self, host: int, channel: Channel) -> None:
        silence = channel.silent_seconds
        if silence > PATIENCE * self._config.timeout:
            raise ClusterError(
                f"Lost {self.describe(host)}: nothing has come from it for {silence:.0f} seconds. Check that host "
                "and its link, then run the same command to go on."
            )
