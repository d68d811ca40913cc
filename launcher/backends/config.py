"""The CLUSTER flags, and the command that starts an agent on each host: local, ssh or SLURM."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from graphshard.common.lifetime import module_command
from graphshard.common.settings import Settings, budget_bytes
from graphshard.errors import InputError
from graphshard.launcher.backends.ssh import read_hosts

_AGENT = "graphshard.launcher.host.agent"
_FORWARDED = ("NCCL_", "TORCH_", "PYTORCH_", "DGL", "OMP_NUM_THREADS", "PYTHONPATH")


def _check_budget(text: str) -> str:
    budget_bytes(text, 0)
    return text


Budget = Annotated[str, AfterValidator(_check_budget)]


class HostsConfig(Settings):
    """How to reach the hosts, and what their servers need."""

    local_hosts: int | None = Field(None, ge=1, le=256, description="Run this many hosts on this machine.")
    hosts: Path | None = Field(None, description="A file of ssh hosts, one [user@]host[:port] a line.")
    interface: str | None = Field(None, description="The network interface for gRPC, gloo and NCCL.")
    stage: Path | None = Field(None, description="Copy each host's own parts into this folder on it.")
    scratch: Path | None = Field(None, description="A folder on each host for the cache and layer outputs.")
    timeout: float = Field(60, ge=1, le=86_400, description="Seconds within which a lost host or link is named.")
    tls: bool = Field(False, description="Encrypt gRPC traffic, with a certificate made for the job.")
    ssh: str = Field("ssh", description="The ssh command, with any options of its own.")
    python: str | None = Field(None, description="The Python on the hosts. By default, this one's path.")
    env: dict[str, str] = Field({}, description="NAME=VALUE for the servers and trainers.")

    @model_validator(mode="after")
    def _check(self) -> "HostsConfig":
        if self.local_hosts and self.hosts:
            raise ValueError("Give --local-hosts or --hosts, not both")
        if "ssh" in self.model_fields_set and not self.hosts:
            raise ValueError("--ssh needs --hosts")
        return self

    def environment(self) -> dict[str, str]:
        """What the hosts' processes get besides their own environment, which ssh leaves nearly empty."""
        return {**{name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}, **self.env}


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


@dataclass(frozen=True)
class Host:
    name: str
    command: list[str]  # starts its agent
    is_local: bool = False


def find_hosts(config: HostsConfig) -> list[Host]:
    agent = module_command(_AGENT, python=config.python or sys.executable)
    if config.hosts:
        return _ssh_hosts(config, config.hosts, agent)
    if not config.local_hosts and "SLURM_JOB_ID" in os.environ and "SLURM_JOB_NODELIST" in os.environ:
        return _slurm_hosts(agent)
    return [Host(f"local-{index}", agent, is_local=True) for index in range(config.local_hosts or 1)]


def _ssh_hosts(config: HostsConfig, path: Path, agent: list[str]) -> list[Host]:
    try:
        ssh = shlex.split(config.ssh)
    except ValueError as error:
        raise InputError(f"--ssh: {error}.") from None
    if not ssh or not shutil.which(ssh[0]):
        raise InputError(f"--hosts needs an ssh client, and {config.ssh!r} was not found. Install one, or set --ssh.")
    if search_path := config.environment().get("PYTHONPATH"):
        agent = ["env", f"PYTHONPATH={search_path}", *agent]
    # No terminal, no prompts and no escapes: the connection carries messages.
    ssh += ["-T", "-e", "none", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={max(1, int(config.timeout / 2))}"]
    return [
        Host(entry.name, [*ssh, *entry.ssh_options(), "--", entry.host, "exec " + shlex.join(agent)])
        for entry in read_hosts(path)
    ]


def _slurm_hosts(agent: list[str]) -> list[Host]:
    import hostlist  # not scontrol, which containers lack

    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise InputError("Run graphshard once in the batch script, without srun. It starts itself on every node.")
    nodes = hostlist.expand_hostlist(os.environ["SLURM_JOB_NODELIST"])
    if not shutil.which("srun"):
        if len(nodes) > 1:
            raise InputError(f"The allocation has {len(nodes)} nodes, and srun is not on PATH. Add it, or use --hosts.")
        return [Host(nodes[0], agent, is_local=True)]
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [count for count, repeats in counts for _ in range(int(repeats or 1))]
    srun = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--kill-on-bad-exit=1", "--export=ALL", "--quiet"]
    # Some versions of srun do not inherit the allocation's CPUs.
    extras = [[f"--cpus-per-task={count}"] for count in cpus] if len(cpus) == len(nodes) else [[]] * len(nodes)
    return [
        Host(node, [*srun, f"--nodelist={node}", *extra, *agent]) for node, extra in zip(nodes, extras, strict=True)
    ]


def share_parts(parts: int, hosts: int) -> list[tuple[int, ...]]:
    """Consecutive parts for each host. With more hosts than parts, the last ones only train."""
    bounds = [host * (parts // hosts) + min(host, parts % hosts) for host in range(hosts + 1)]
    return [tuple(range(bounds[host], bounds[host + 1])) for host in range(hosts)]
