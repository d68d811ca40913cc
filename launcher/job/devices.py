"""Decides how many trainers each host runs, and on which GPUs and cores."""

from collections import Counter
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.protocol.messages import Described


@dataclass(frozen=True)
class Devices:
    trainers_per_host: int
    gpus: list[tuple[int, ...]]  # for each host: its trainers' CUDA indices, or none on CPUs
    cores: list[int]  # for each trainer of each host
    summary: str
    remarks: list[str]


def plan_devices(
    names: list[str], hosts: list[Described], config: ClusterConfig, count_flag: str = "--trainers-per-host"
) -> Devices:
    """Assign GPUs and cores to trainers. Hosts that see the same GPUs or cores divide them."""
    fewest = 0
    while (poorest := _first_short(hosts, fewest + 1)) is None:
        fewest += 1
    on_gpus = config.device == "cuda" or (config.device == "auto" and fewest > 0)
    trainers = config.trainers_per_host or (max(fewest, 1) if on_gpus else 1)
    remarks = [
        f"Host {name} has an NVIDIA driver, but {host.idle_driver}."
        for name, host in zip(names, hosts, strict=True)
        if host.idle_driver
    ][:1]
    if on_gpus and trainers > fewest:
        raise InputError(
            f"Each of {trainers} trainer(s) a host needs its own GPU, and host {names[poorest]} has {fewest} for "
            f"itself. {''.join(f'{remark} ' for remark in remarks)}Lower {count_flag}, or use --device cpu."
        )
    if not on_gpus and any(host.gpus for host in hosts):
        remarks.append(f"Training on CPUs, because host {names[poorest]} has no GPU of its own.")
    elif (
        on_gpus
        and not config.trainers_per_host
        and len({gpu.uuid for host in hosts for gpu in host.gpus}) > fewest * len(hosts)
    ):
        remarks.append(f"Using {fewest} GPU(s) on every host, because host {names[poorest]} has no more.")
    gpus, sharing_cores = _share_gpus(hosts, trainers if on_gpus else 0), Counter(host.cores_id for host in hosts)
    cores = [max(1, host.cores // (sharing_cores[host.cores_id] * trainers)) for host in hosts]
    models = Counter(host.gpus[index].name for host, share in zip(hosts, gpus, strict=True) for index in share)
    devices = ", ".join(f"{count} x {name}" for name, count in models.items()) or "CPUs"
    summary = f"{len(hosts)} host(s) with {trainers} trainer(s) each, on {devices}."
    return Devices(trainers, gpus, cores, summary, remarks)


def _share_gpus(hosts: list[Described], count: int) -> list[tuple[int, ...]]:
    """Up to `count` GPUs for each host, with no GPU given twice. A host with little choice chooses first."""
    seen_by = Counter(gpu.uuid for host in hosts for gpu in host.gpus)
    taken: set[str] = set()
    shares: list[tuple[int, ...]] = [()] * len(hosts)
    for at in sorted(range(len(hosts)), key=lambda at: len(hosts[at].gpus)):
        free = sorted((seen_by[gpu.uuid], i) for i, gpu in enumerate(hosts[at].gpus) if gpu.uuid not in taken)
        shares[at] = tuple(sorted(index for _, index in free[:count]))
        taken.update(hosts[at].gpus[index].uuid for index in shares[at])
    return shares


def _first_short(hosts: list[Described], count: int) -> int | None:
    """The first host that cannot have `count` GPUs, if all take that many."""
    return next((at for at, share in enumerate(_share_gpus(hosts, count)) if len(share) < count), None)
