"""What an agent tells the launcher about its host."""

import ctypes
import os
import platform
import socket
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

import graphshard
from graphshard.common.lifetime import module_command
from graphshard.common.machine import usable_cores
from graphshard.errors import InputError
from graphshard.launcher.protocol.messages import Address, Described, Diagnosed, Gpu

_IMPORT_SECONDS = 300
_DRIVER = "libcuda.so.1"


def describe_host(resolve_name: bool, count_gpus: bool) -> Described:
    machine, network = socket.gethostname(), ""
    with suppress(OSError):
        machine, network = (Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net"))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    has_quota = usable_cores() < len(cores)  # which is its own container's, where a machine has several
    found = libraries(with_dgl=False) if count_gpus and _has_cuda_driver() else None
    return Described(
        version=graphshard.__version__,
        python=platform.python_version(),
        addresses=_own_addresses(resolve_name),
        cores=usable_cores(),
        gpus=found.gpus if found else [],
        idle_driver=found.no_gpu_reason if found else None,
        loopback_id=machine + network,
        cores_id=f"{machine}{cores}{socket.gethostname() if has_quota else ''}",
    )


def _own_addresses(resolve_name: bool) -> list[Address]:
    """This host's addresses, best first: the one that ssh came to, its name's, the default route's."""
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    addresses = [
        Address(name, entry.address, entry.netmask or "32")
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and is_up.get(name.partition(":")[0], True)
    ]
    reached_at, named, routed = os.environ.get("SSH_CONNECTION", "").split()[2:3], "", []
    if resolve_name and not reached_at:
        with suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        routed = [route[0] for route in routes if route[1] == "00000000"]
    return sorted(addresses, key=lambda a: (a.ip not in reached_at, a.ip != named, a.interface not in routed))


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def libraries(with_dgl: bool = True) -> Diagnosed:
    """The versions of torch and DGL, and the GPUs. A child process imports them, so that the agent stays small."""
    command = module_command(__name__, *["dgl"] * with_dgl)
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(
            f"torch did not load in {_IMPORT_SECONDS} seconds. Check the disk and the GPU driver."
        ) from None
    if child.returncode:
        raise InputError(f"torch does not load in {sys.executable}: {child.stderr.strip()[-300:]}")
    return Diagnosed.model_validate_json(child.stdout.splitlines()[-1])


def _uuid_of(index: int) -> str:
    """From the driver, since torch 2.4 does not give it. Each MIG instance has its own."""
    driver, device, uuid = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.pointer(device), index)
    if status := status or driver.cuDeviceGetUuid_v2(uuid, device):
        sys.exit(f"the NVIDIA driver gives error {status} for GPU {index}")
    return uuid.raw.hex()


def _find_gpus() -> tuple[list[Gpu], str | None]:
    """The GPUs that torch can use or, if there are none, the reason and the remedy."""
    import torch

    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason, such as an old driver, as a warning
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count:
        return [Gpu(_uuid_of(index), torch.cuda.get_device_name(index)) for index in range(count)], None
    if not torch.version.cuda:
        return [], f"its torch {torch.__version__} is a CPU-only build. Install a CUDA build to use the GPUs"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    reasons = [str(warning.message) for warning in caught] + [f"CUDA_VISIBLE_DEVICES={visible}"] * (visible is not None)
    return [], f"torch finds no GPU there ({'; '.join(reasons) or 'none is given to this job or container'})"


def _print_libraries(with_dgl: bool) -> None:
    import torch

    from graphshard.common.dgl_import import dgl_for

    (gpus, reason), dgl, problem = _find_gpus(), None, None
    try:
        dgl = dgl_for(torch.device("cuda" if gpus else "cpu")).__version__ if with_dgl else None
    except InputError as error:
        problem = str(error)
    found = Diagnosed(torch=torch.__version__, gpus=gpus, no_gpu_reason=reason, dgl=dgl, dgl_problem=problem)
    print(found.model_dump_json())


if __name__ == "__main__":
    _print_libraries("dgl" in sys.argv[1:])
