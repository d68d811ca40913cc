"""Finds out whether torchrun started this process, and as which rank."""

import os
from dataclasses import dataclass

from graphshard.common.settings import flag
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.host.trainer_keeper import OWN_RUN_PREFIX

_OF_THE_LAUNCHER = {
    **dict.fromkeys(("hosts", "local_hosts", "ssh", "python", "servers"), "torchrun starts the hosts"),
    "trainers_per_host": "torchrun's --nproc-per-node sets that",
    "max_restarts": "give it to torchrun, before -m",
    "min_hosts": "torchrun's --nnodes MIN:MAX does that",
    "stage": "every host must have its parts already",
}
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class Seat:
    rank: int
    world_size: int
    trainers_per_host: int

    @property
    def host(self) -> int:
        return self.rank // self.trainers_per_host

    @property
    def local_rank(self) -> int:
        return self.rank % self.trainers_per_host


def torchrun_seat(cluster: JobConfig) -> Seat | None:
    """None if torchrun did not start this process, or started only this one and `cluster` asks for our launcher."""
    if not set(_VARIABLES) <= os.environ.keys() or os.environ["TORCHELASTIC_RUN_ID"].startswith(OWN_RUN_PREFIX):
        return None
    seat = Seat(*(int(os.environ[name]) for name in _VARIABLES[:3]))
    if seat.world_size == 1 and cluster.model_fields_set & _OF_THE_LAUNCHER.keys():
        return None
    require_no_launcher_flags(cluster)
    return seat


def require_no_launcher_flags(cluster: JobConfig) -> None:
    for name in sorted(cluster.model_fields_set & _OF_THE_LAUNCHER.keys()):
        raise InputError(f"{flag(name)} does not apply under torchrun: {_OF_THE_LAUNCHER[name]}. Drop it.")
