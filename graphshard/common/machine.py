"""What this process may use of its machine."""

import ctypes
import math
import os
import platform
import resource
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from graphshard.common.settings import format_size
from graphshard.errors import InputError

# The numbers of mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _own_cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such controller, or no quota
                text = " ".join((group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def free_memory() -> int:
    """The bytes that this process can still take, on the machine and within each cgroup that it is in."""
    free = int(psutil.virtual_memory().available)
    for group in _own_cgroups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # no such controller, or no limit
                stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / limit).read_text()) - int(stats[used]))
    return free


def require_memory(size: int, what: str, remedy: str, free: int | None = None) -> None:
    """Refuse `size` bytes if they exceed `free`, which by default is this machine's free memory."""
    if free is None:
        free = free_memory()
    if size > free:
        raise InputError(f"{what} would take {format_size(size)} of memory, and {format_size(free)} is free. {remedy}.")


def _own_cgroups(controller: str) -> list[Path]:
    """This process's group and all above it, since SLURM sets its limits on the job, not on the step."""
    groups = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups += [_CGROUPS / controllers / folder for folder in (own, *own.parents)]
    return groups


def keep_freed_memory() -> None:
    """Make glibc keep freed buffers. Otherwise each is mapped afresh, and page faults cost more than the copy."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 2)  # each arena keeps its own freed memory


def allow_many_files() -> None:
    """Lift the soft limit on open files, often 1,024: a host has a few sockets for each trainer of the cluster."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def machine_id() -> str:
    """Text that is the same for all processes of this machine until it restarts."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()
