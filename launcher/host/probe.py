"""What a host tells the coordinator about itself."""

import ctypes
import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import graphshard
from graphshard.common.lifetime import module_command
from graphshard.common.machine import machine_id, usable_cores
from graphshard.errors import InputError
from graphshard.launcher.protocol.messages import Address, Described, Diagnosed, Gpu, Network
from graphshard.trainer.runtime import gpus

_IMPORT_SECONDS = 300


def describe_host(resolve_name: bool, count_gpus: bool) -> Described:
    description = Described(
        version=graphshard.__version__,
        python=platform.python_version(),
        network=describe_network(resolve_name),
        cores=usable_cores(),
        cores_id=_cores_id(),
    )
    return description.model_copy(update=_gpu_fields()) if count_gpus else description


def _gpu_fields() -> dict[str, object]:
    request = gpus.gpu_request()
    if not gpus.has_driver_library():
        return {"gpu_request": request, "has_driver": gpus.has_device_files(), "no_gpu_reason": gpus.NO_DRIVER_LIBRARY}
    found = libraries(with_dgl=False)
    return {
        "gpu_request": request,
        "has_driver": True,
        "gpus": found.gpus,
        "no_gpu_reason": found.no_gpu_reason,
        "gpu_warning": found.gpu_warning,
    }


def _cores_id() -> str:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    has_quota = usable_cores() < len(cores)
    container = socket.gethostname() if has_quota else ""  # a quota is one container's own
    return f"{machine_id()}{cores}{container}"


def describe_network(resolve_name: bool) -> Network:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    return Network(addresses=_own_addresses(resolve_name), loopback_id=machine_id() + namespace)


def _own_addresses(resolve_name: bool) -> list[Address]:
    """This host's addresses, best first: the one that ssh came to, its name's, the default route's."""
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    addresses = [
        Address(name, entry.address, entry.netmask or "32")
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and is_up.get(name.partition(":")[0], True)
    ]
    ssh_target = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    named = ""
    if resolve_name and not ssh_target:
        with suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
    routed = _default_interfaces()
    return sorted(addresses, key=lambda own: (own.ip not in ssh_target, own.ip != named, own.interface not in routed))


def _default_interfaces() -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    except OSError:
        return []
    return [interface for interface, destination, *_ in routes if destination == "00000000"]


def libraries(with_dgl: bool = True) -> Diagnosed:
    """The versions of torch and DGL, and the GPUs. A child process imports them, so that the agent stays small."""
    command = module_command(__name__, "dgl") if with_dgl else module_command(__name__)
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
    """Ask the driver, since torch 2.4 does not give it. Each MIG instance has its own."""
    driver = ctypes.CDLL(gpus.DRIVER_LIBRARY)
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    status = (
        driver.cuInit(0) or driver.cuDeviceGet(ctypes.pointer(device), index) or driver.cuDeviceGetUuid_v2(uuid, device)
    )
    if status:
        sys.exit(f"the NVIDIA driver gives error {status} for GPU {index}")
    return uuid.raw.hex()


def _diagnose(with_dgl: bool) -> Diagnosed:
    import torch

    from graphshard.common.dgl_import import dgl_for

    found = gpus.usable_gpus()
    dgl_version = None
    dgl_problem = None
    if with_dgl:
        try:
            dgl_version = dgl_for(torch.device("cuda" if found.names else "cpu")).__version__
        except InputError as error:
            dgl_problem = str(error)
    return Diagnosed(
        torch=torch.__version__,
        gpus=[Gpu(_uuid_of(index), name) for index, name in enumerate(found.names)],
        no_gpu_reason=found.problem,
        gpu_warning=found.warning,
        dgl=dgl_version,
        dgl_problem=dgl_problem,
    )


if __name__ == "__main__":
    print(_diagnose(with_dgl="dgl" in sys.argv[1:]).model_dump_json())
