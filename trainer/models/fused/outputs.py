"""Memory for the kernels' results. Within a training step, the large ones reuse that of the step before."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from graphshard.trainer.features.buffers import Workspace

LEAST_REUSED_BYTES = 4 << 20
_workspace: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


@contextmanager
def outputs_in(workspace: Workspace) -> Iterator[None]:
    """Within the context, this thread's `new_rows` come from `workspace`."""
    token = _workspace.set(workspace)
    try:
        yield
    finally:
        _workspace.reset(token)


def new_rows(count: int, width: int, dtype: torch.dtype) -> Tensor:
    """An uninitialised matrix on the CPU."""
    workspace = _workspace.get()
    if workspace is None or count * width * dtype.itemsize < LEAST_REUSED_BYTES:
        return torch.empty((count, width), dtype=dtype, device="cpu")
    return torch.from_numpy(workspace.array((count, width), np.dtype(f"i{dtype.itemsize}"))).view(dtype)
