"""Every message between coordinator, hosts, servers and trainers. Training events are in trainer/run/events.py.

A job is these orders from the coordinator, each with the host's answer:
Describe, Described; [Offer, Missing, FileChunk..., Staged]; Serve, Serving; Link, Linked; Start, Gone...
"""

from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from graphshard.common.messages import Message
from graphshard.partition.store.holders import Holders
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials
from graphshard.trainer.config.rules.record import Choices
from graphshard.trainer.config.settings import ExplainConfig, PredictConfig, TrainConfig
from graphshard.trainer.runtime.placement import Placement


class Address(NamedTuple):
    interface: str
    ip: str
    netmask: str

    @property
    def parsed(self) -> IPv4Interface:
        return IPv4Interface(f"{self.ip}/{self.netmask}")


class Gpu(NamedTuple):
    uuid: str
    name: str


class Network(pydantic.BaseModel):
    addresses: list[Address]  # best first
    loopback_id: str  # the same on hosts that share a loopback interface


class Setup(Message):
    """An agent's first order: what it would have inherited from the launcher on the same machine."""

    environment: dict[str, str]
    cwd: Path


class Describe(Message):
    name: str
    timeout: float
    resolve_name: bool
    count_gpus: bool


class Described(Message):
    """What a host has. The fields about GPUs are filled in only if the order asked to count them."""

    version: str
    python: str
    network: Network
    cores: int
    cores_id: str  # the same on hosts that share their cores
    gpus: list[Gpu] = pydantic.Field(default_factory=list)  # those that torch can use, by CUDA index
    gpu_request: str | None = None  # what shows that GPUs were asked for there
    has_driver: bool = False
    no_gpu_reason: str | None = None
    gpu_warning: str | None = None  # from torch, about GPUs that do work


class Diagnose(Message):
    """Asks which libraries load, for `doctor`."""


class Diagnosed(Message):
    torch: str
    gpus: list[Gpu]
    no_gpu_reason: str | None
    gpu_warning: str | None
    dgl: str | None
    dgl_problem: str | None


class Offer(Message):
    folder: Path | None  # None: a temporary folder, which goes with the job
    files: dict[str, tuple[int, str]]  # relative name -> (size, SHA-256)
    nearby: list[Path] = pydantic.Field(default_factory=list)  # folders in which the host may have some of them


class Missing(Message):
    names: list[str]


class FileChunk(Message):
    name: str


class Staged(Message):
    """Every missing file has arrived."""


class Locate(Message):
    """Asks an agent which of `folders` has these parts. With `verify`, it first reads them all."""

    folders: list[Path]
    fingerprint: str
    parts: tuple[int, ...]
    verify: bool = False


class Located(Message):
    folder: Path


class Fetch(Message):
    """Asks an agent for a `FileChunk` of a part that another host needs."""

    path: Path
    offset: int
    size: int


class Serving(Message):
    parts_folder: Path | None
    scratch: Path
    store_port: int  # reserved for torch's store
    address: str
    certificate: str = ""  # with --tls


class Serve(Message):
    """The host fills in the folders and the port, and passes it on to its server."""

    parts_folder: Path | None  # None: only answer health checks, for `doctor` and `partition`
    fingerprint: str
    parts: tuple[int, ...]
    scratch: Path | None
    credentials: Credentials
    ip: str
    port: int
    cores: int
    processes: int
    running: Serving | None  # a server that `serve` started, to use instead
    holders: Holders | None = None  # of parts that were cut on several disks


class Listening(Message):
    """From a graph server to the process that started it."""


class Link(Message):
    endpoints: list[Endpoint]
    certificates: str  # of all servers, with --tls


class Linked(Message):
    """Every other host's server has answered this host."""


class Unreachable(Message):
    """The positions of the hosts whose servers have stopped answering this host. Sent whenever that changes."""

    hosts: list[int]


class RunScript(Message):
    script: Path
    arguments: list[str]


class RunTraining(Message):
    config: TrainConfig
    choices: Choices | None = None  # what the rules propose; the trainers then use the best candidate's settings


class RunPrediction(Message):
    config: TrainConfig
    request: PredictConfig


class RunEvaluation(Message):
    config: TrainConfig
    epoch: int  # that of the run's best weights
    has_label_file: bool  # the labels to score are in the exchange folder, and not in the parts


class RunExplanation(Message):
    config: TrainConfig
    request: ExplainConfig


class RunSelfTest(Message):
    cases: dict[str, TrainConfig]


class RunCut(Message):
    """The graph and the options are packed in the `data` of `Start`."""

    parts: int
    out: Path
    cwd: Path | None = None  # the launcher's, if agents run the workers
    stage: Path | None = None
    logins: dict[str, str] = pydantic.Field(default_factory=dict)  # by host name: its line in the hosts file


Run = RunScript | RunTraining | RunPrediction | RunEvaluation | RunExplanation | RunSelfTest | RunCut


class Start(Message):
    """For each trainer of a host. An agent first starts them."""

    program: Run | None  # None under torchrun, for a script that is already running
    placement: Placement
    rendezvous: tuple[str, int]  # the address of torch's store
    environment: dict[str, str]
    default_environment: dict[str, str]  # for the variables that the host does not set
    code: dict[str, str]  # the user's Python files, with --stage
    direct_stores: dict[str, str]  # the path or URL of `checkpoints` and `source`, if trainers go there themselves
    has_source: bool

    @property
    def is_script(self) -> bool:
        return self.program is None or isinstance(self.program, RunScript)


class Stop(Message):
    """Write a checkpoint, then exit."""


class Process(Message):
    """A process has started."""

    role: Literal["agent", "server", "trainer"]
    pid: int
    rank: int | None = None


class Joined(Message):
    """A trainer has met all the others."""

    rank: int


class Output(Message):
    """`data` is what a process printed. Without a rank, it is from ssh, an agent or a server."""

    rank: int | None = None
    is_stdout: bool = False


class StoreRequest(Message):
    """A trainer calls a method of one of the coordinator's `FolderStore`s."""

    rank: int
    store: Literal["run", "exchange", "source"]
    method: Literal["write", "read", "append", "truncate", "sizes", "checksum", "unzips", "remove"]
    arguments: list[Any]


class CutStage(Message):
    name: str
    total: int


class CutAdvanced(Message):
    stage: str
    amount: int


class CutResumed(Message):
    name: str


class CutEstimate(Message):
    """The bytes that a host needs."""

    memory: int
    out: int
    scratch: int


class CutPrepared(Message):
    """From rank 0 of a cut. `data` is its `Prepared`, and the answer's `value` is what `publishing.commit` returns."""


class CutDone(Message):
    remarks: list[str]
    bytes_sent: int


class StoreReply(Message):
    """The answer to a `StoreRequest`, or to `CutPrepared`."""

    rank: int
    value: Any = None
    error: str | None = None


class Failed(Message):
    text: str
    exit_code: int
    may_be_an_effect: bool = False  # of a death elsewhere that is not yet known
    is_crash: bool = False  # worth a restart
    rank: int | None = None


class Exit(Message):
    """A trainer is about to exit in good order."""

    rank: int
    code: int


class Gone(Message):
    """A trainer's process has ended."""

    rank: int
    status: int


class Leaving(Message):
    """Under torchrun: a rank whose script has ended will not wait for the others any longer."""

    rank: int


class Finished(Message):
    """Under torchrun: the coordinator's last message if nothing failed. Otherwise that is `Failed`."""


class Closed(Message):
    """A channel's last message."""

    is_other_version: bool = False  # the other end sent something that this version cannot read
