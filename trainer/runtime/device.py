"""Copies to the trainer's device, and its free memory."""

import numpy as np
import torch
from torch import Tensor

from graphshard.common.machine import free_memory


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device, through pinned memory. The host does not wait for it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.device.type != device.type else tensor


def free_memory_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()


def finish_uploads(device: torch.device) -> None:
    """Wait for tensors that loader threads will read from other streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
