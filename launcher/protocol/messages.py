"""Every message between launcher, agent, server and trainer. Training events are in trainer/run/events.py.

A job is these orders from the launcher, each with the agent's answer:
Describe, Described; [Offer, Missing, FileChunk..., Staged]; Serve, Serving; Link, Linked; Start, Finished.
"""

from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any, Literal, NamedTuple

from graphshard.common.messages import Message
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials
from graphshard.trainer.config.settings import PredictConfig, TrainConfig
from graphshard.trainer.runtime.placement import Placement


class Address(NamedTuple):
    interface: str
    ip: str
    netmask: str

    @property
    def parsed(self) -> IPv4Interface:
        return IPv4Interface(f"{self.ip}/{self.netmask}")


class Describe(Message):
    name: str
    timeout: float
    environment: dict[str, str]
    cwd: Path
    resolve_name: bool
    count_gpus: bool


class Described(Message):
    """Hosts with the same `loopback_id` share a loopback interface; likewise `cores_id` and `gpus_id`."""

    version: str
    python: str
    addresses: list[Address]
    cores: int
    gpus: int
    loopback_id: str
    cores_id: str
    gpus_id: str


class Diagnose(Message):
    """Asks which libraries load, for `doctor`."""


class Diagnosed(Message):
    torch: str
    gpus: list[str]
    dgl: str | None
    dgl_problem: str | None


class Offer(Message):
    folder: Path
    files: dict[str, tuple[int, str]]  # relative name -> (size, SHA-256)


class Missing(Message):
    names: list[str]


class FileChunk(Message):
    name: str


class Staged(Message):
    """Every missing file has arrived."""


class Serving(Message):
    parts_folder: Path | None
    scratch: Path
    store_port: int  # reserved for torchrun's rendezvous
    address: str


class Serve(Message):
    """The agent fills in the folders and the port, and passes it on to its server."""

    parts_folder: Path | None  # None: only answer health checks, for `doctor`
    fingerprint: str
    parts: tuple[int, ...]
    scratch: Path | None
    credentials: Credentials
    ip: str
    port: int
    cores: int
    running: Serving | None  # a server that `serve` started, to use instead


class Listening(Message):
    """From a server to its agent."""


class Link(Message):
    endpoints: list[Endpoint]


class Linked(Message):
    """Every other host's server has answered this host."""


class RunScript(Message):
    script: Path
    arguments: list[str]


class RunTraining(Message):
    config: TrainConfig


class RunPrediction(Message):
    config: TrainConfig
    request: PredictConfig


class Start(Message):
    """The agent starts torchrun, and passes this on to each trainer that connects."""

    program: RunScript | RunTraining | RunPrediction
    placement: Placement
    torchrun: list[str]
    environment: dict[str, str]
    code: dict[str, str]  # the user's Python files, with --stage


class Stop(Message):
    """Write a checkpoint, then exit."""


class Process(Message):
    """A process has started."""

    role: Literal["agent", "server", "trainer"]
    pid: int
    rank: int | None = None


class Output(Message):
    """`data` is what a process printed. Without a rank, it is from ssh, torchrun or a server."""

    rank: int | None = None
    is_stdout: bool = False


class StoreRequest(Message):
    """A trainer calls a method of one of the launcher's `FolderStore`s."""

    rank: int
    store: Literal["run", "exchange"]
    method: Literal["write", "read", "append", "truncate", "sizes", "checksum", "unzips", "remove"]
    arguments: list[Any]


class StoreReply(Message):
    rank: int
    value: Any = None
    error: str | None = None


class Failed(Message):
    text: str
    exit_code: int
    may_be_an_effect: bool = False  # of a death elsewhere that is not yet known
    rank: int | None = None


class Exit(Message):
    """A trainer is about to exit in good order."""

    rank: int
    code: int


class Gone(Message):
    """A trainer's connection to its agent has closed."""

    rank: int


class Finished(Message):
    """A host's torchrun has exited."""

    status: int


class Closed(Message):
    """A channel's last message."""

    is_other_version: bool = False  # the other end sent something that this version cannot read
