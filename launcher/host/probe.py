"""What an agent tells the launcher about its host."""

import ctypes
import json
import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import graphshard
from graphshard.common.lifetime import module_command
from graphshard.common.machine import usable_cores
from graphshard.errors import InputError
from graphshard.launcher.job.addresses import own_addresses

_IMPORT_SECONDS = 300


def describe_host(resolve_name: bool, count_gpus: bool) -> dict[str, Any]:
    machine, network = socket.gethostname(), ""
    with suppress(OSError):
        machine, network = (Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net"))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {
        "version": graphshard.__version__,
        "python": platform.python_version(),
        "addresses": own_addresses(resolve_name),
        "cores": usable_cores(),
        "gpus": len(libraries()["gpus"]) if count_gpus and _has_cuda_driver() else 0,
        # Hosts that agree on one of these share that thing.
        "loopback_id": machine + network,
        "cores_id": f"{machine}{cores}",
        "gpus_id": machine + os.environ.get("CUDA_VISIBLE_DEVICES", ""),
    }


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def libraries() -> dict[str, Any]:
    """Asked of a child process, so that the agent stays small."""
    try:
        child = subprocess.run(module_command(__name__), capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(
            f"torch did not load in {_IMPORT_SECONDS} seconds. Check the disk and the GPU driver."
        ) from None
    if child.returncode:
        raise InputError(f"torch does not load in {sys.executable}: {child.stderr.strip()[-300:]}")
    return dict(json.loads(child.stdout.splitlines()[-1]))


def _print_libraries() -> None:
    import torch

    from graphshard.common.dgl_import import dgl_for

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    try:
        dgl, problem = dgl_for(torch.device("cuda" if gpus else "cpu")).__version__, None
    except InputError as error:
        dgl, problem = None, str(error)
    print(json.dumps({"torch": torch.__version__, "gpus": gpus, "dgl": dgl, "dgl_problem": problem}))


if __name__ == "__main__":
    _print_libraries()
