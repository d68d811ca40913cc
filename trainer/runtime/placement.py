"""A trainer's rank, host, folders, servers and limits."""

from dataclasses import dataclass
from pathlib import Path

from graphshard.server.rpc.peer import Endpoint
from graphshard.server.rpc.wire import Credentials


@dataclass(frozen=True)
class Placement:
    parts_folder: Path
    scratch: Path  # the folder that this host's server serves jobs' tables from
    job: str  # this job's subfolder there; new for each attempt
    fingerprint: str  # of the graph that the job was started on
    endpoints: tuple[Endpoint, ...]  # one for each host
    host: int = 0
    trainers_per_host: int = 1
    local_rank: int = 0
    cores: int = 1
    gpus: tuple[int, ...] = ()  # the CUDA index for each of the host's trainers; empty on CPUs
    credentials: Credentials = Credentials("")  # noqa: RUF009 - it is frozen
    timeout: float = 60
    cache: str = "0"
    gpu_cache: str = "50%"
    staged_code: Path | None = None  # where --stage put the user's Python files

    def user_file(self, path: Path) -> Path:
        return self.staged_code / path.name if self.staged_code else path

    @property
    def patience(self) -> float:
        """The seconds to wait for a host's shared files. Making them takes many calls, each with its own timeout."""
        return 60 * self.timeout

    @property
    def rank(self) -> int:
        return self.host * self.trainers_per_host + self.local_rank

    @property
    def world_size(self) -> int:
        return len(self.endpoints) * self.trainers_per_host
