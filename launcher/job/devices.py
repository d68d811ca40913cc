"""Decides how many trainers each host runs, and on which GPUs and cores."""

from collections import Counter
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.protocol.messages import Described


@dataclass(frozen=True)
class Devices:
    trainers_per_host: int
    first_gpu: list[int | None]  # for each host; None on CPUs
    cores: list[int]  # for each trainer of each host
    remark: str | None


def plan_devices(names: list[str], hosts: list[Described], config: ClusterConfig) -> Devices:
    """Assign GPUs and cores to trainers. Hosts that are on the same machine divide its cores and GPUs."""
    sharing_gpus, sharing_cores = Counter(host.gpus_id for host in hosts), Counter(host.cores_id for host in hosts)
    gpus = [host.gpus // sharing_gpus[host.gpus_id] for host in hosts]
    fewest, poorest = min(gpus), names[gpus.index(min(gpus))]
    on_gpus = config.device == "cuda" or (config.device == "auto" and fewest > 0)
    trainers = config.trainers_per_host or (max(fewest, 1) if on_gpus else 1)
    if on_gpus and trainers > fewest:
        raise InputError(
            f"Each of {trainers} trainer(s) a host needs its own GPU, and host {poorest} sees {fewest}. Lower "
            "--trainers-per-host, or use --device cpu. Under SLURM, ask for --gpus-per-node, not --gpus-per-task."
        )
    remark = None
    if not on_gpus and any(host.gpus for host in hosts):
        remark = f"Training on CPUs, because host {poorest} has no GPU of its own."
    elif on_gpus and not config.trainers_per_host and max(gpus) > fewest:
        remark = f"Using {fewest} GPU(s) on every host, because host {poorest} has no more."
    before = [[other.gpus_id for other in hosts[:index]].count(host.gpus_id) for index, host in enumerate(hosts)]
    cores = [max(1, host.cores // (sharing_cores[host.cores_id] * trainers)) for host in hosts]
    return Devices(trainers, [count * trainers if on_gpus else None for count in before], cores, remark)
