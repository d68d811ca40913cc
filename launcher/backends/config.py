"""The CLUSTER flags, and the `Backend` seam that turns them into hosts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from graphshard.common.settings import Settings, budget_bytes

_FORWARDED = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "DGL", "OMP_NUM_THREADS", "PYTHONPATH")
_STORAGE_VARIABLES = ("AWS_", "AZURE_STORAGE_", "GOOGLE_APPLICATION_CREDENTIALS", "FSSPEC_")


def _check_budget(text: str) -> str:
    budget_bytes(text, 0)
    return text


Budget = Annotated[str, AfterValidator(_check_budget)]


class Reach(Settings):
    """How to reach the hosts."""

    local_hosts: int | None = Field(None, ge=1, le=256, description="Run this many hosts on this machine.")
    hosts: Path | None = Field(None, description="A file of ssh hosts, one [user@]host[:port] a line.")
    timeout: float = Field(60, ge=1, le=86_400, description="Seconds within which a lost host or link is named.")
    ssh: str = Field("ssh", description="The ssh command, with any options of its own.")
    python: str | None = Field(None, description="The Python on the hosts. By default, this one's path.")
    env: dict[str, str] = Field({}, description="NAME=VALUE for the processes on the hosts.")

    @model_validator(mode="after")
    def _check(self) -> "Reach":
        if self.local_hosts and self.hosts:
            raise ValueError("Give --local-hosts or --hosts, not both")
        if "ssh" in self.model_fields_set and not self.hosts:
            raise ValueError("--ssh needs --hosts")
        return self

    def environment(self) -> dict[str, str]:
        """The variables to set on the hosts: --env, and the libraries' own, which ssh would not pass on."""
        return {**{name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}, **self.env}


class HostsConfig(Reach):
    """How to reach the hosts, and what their servers need."""

    interface: str | None = Field(None, description="The network interface for gRPC, gloo and NCCL.")
    stage: Path | None = Field(None, description="Copy each host's own parts into this folder on it.")
    scratch: Path | None = Field(None, description="A folder on each host for the cache and layer outputs.")
    tls: bool = Field(False, description="Encrypt gRPC traffic, with a certificate made for the job.")


class ClusterConfig(HostsConfig):
    trainers_per_host: int | None = Field(None, ge=1, le=256, description="By default one a GPU, or one on the CPU.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the model runs.")
    cache: Budget = Field("15%", description="Remote features kept on each host: a size, or a share of its own.")
    gpu_cache: Budget = Field("50%", description="Features kept on each GPU: a size, or a share of its free memory.")
    max_restarts: int = Field(3, ge=0, description="Restarts from a checkpoint after a trainer or agent dies.")
    servers: Path | None = Field(None, description="Use the servers that `serve --out` wrote to this file.")

    @model_validator(mode="after")
    def _check_servers(self) -> "ClusterConfig":
        if self.servers and (self.tls or self.scratch):
            raise ValueError("With --servers, give --tls and --scratch to `serve` instead")
        return self


def _check_location(text: str) -> str:
    if "://" not in text:
        return "" if text == "none" else str(Path(text).expanduser().absolute())
    if not re.fullmatch(r"[a-z][a-z0-9+]*://[^*?\[\]#]+", text) or "::" in text:
        raise ValueError("give a folder, or a URL like s3://bucket/run-1, without any of * ? [ ] # ::")
    if urlsplit(text).password:
        raise ValueError("the URL is written in the run's files, so give its password in the environment instead")
    return _check_location(text.removeprefix("file://")) if text.startswith("file://") else text.rstrip("/")


class JobConfig(ClusterConfig):
    """The CLUSTER flags of `train`, `predict` and `launch`."""

    min_hosts: int | None = Field(None, ge=1, description="If a host is lost for good, go on with at least this many.")
    checkpoints: Annotated[str, AfterValidator(_check_location)] | None = Field(
        None, description="A shared folder or a URL, where each rank writes its own. By default in the run folder."
    )

    @model_validator(mode="after")
    def _check_min_hosts(self) -> "JobConfig":
        if self.min_hosts and self.servers:
            raise ValueError("--min-hosts moves parts between hosts, which the servers of --servers cannot. Drop one")
        return self

    def with_storage_variables(self) -> "JobConfig":
        """These settings, with this machine's variables for object stores passed on to the hosts."""
        found = {name: value for name, value in os.environ.items() if name.startswith(_STORAGE_VARIABLES)}
        return self.model_copy(update={"env": {**found, **self.env}})


class CutConfig(Reach):
    """The CLUSTER flags of `partition`."""

    interface: str | None = Field(None, description="The network interface for gloo.")
    stage: Path | None = Field(None, description="Each host writes its parts here, and --out gets the manifest.")
    max_restarts: int = Field(0, ge=0, description="Restarts from the last finished stage after a process dies.")

    @property
    def needs_an_agent(self) -> bool:
        """Whether the flags ask for something that the launcher's own process cannot do, even on one host."""
        return bool(self.stage or self.python or self.env or self.max_restarts)

    def as_job(self) -> JobConfig:
        return JobConfig(**self.model_dump(exclude_unset=True), device="cpu")


class InspectConfig(Reach):
    """The CLUSTER flags of `inspect`."""

    stage: Path | None = Field(None, description="Check the hosts' copies in this folder.")


@dataclass(frozen=True)
class Host:
    name: str
    command: list[str]  # starts its agent
    is_local: bool = False
    login: str | None = None  # its line in a hosts file


class Backend(Protocol):
    def __call__(self, config: Reach, agent: list[str]) -> list[Host]:
        """Return the job's hosts, each with a command that runs `agent` there; [] if another back end is meant.

        The command must connect its standard input and output to the agent's, with no terminal between.
        """
