"""Copies to the trainer's device, its free memory, and what it can compute."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graphshard.common.machine import free_memory

_CPU_INFO = Path("/proc/cpuinfo")
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device, through pinned memory. The host does not wait for it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.device.type != device.type else tensor


def free_memory_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()


def cpu_features() -> set[str]:
    """The words of Linux's description of the processor, among them its vendor and flags. Empty on other systems."""
    with suppress(OSError), _CPU_INFO.open() as lines:
        first_core = takewhile(str.strip, lines)
        return set(" ".join(first_core).split())
    return set()


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for matrix products in bfloat16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not _BF16_FLAGS.isdisjoint(cpu_features())


def finish_uploads(device: torch.device) -> None:
    """Wait for tensors that loader threads will read from other streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
