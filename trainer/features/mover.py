"""Gets batches onto the trainer's device without making the training step wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphshard.trainer.features.buffers import BufferPool
from graphshard.trainer.loaders.subgraph import map_tensors

T = TypeVar("T")


@dataclass(frozen=True)
class InFlight(Generic[T]):
    """A value whose copies to the device have been queued."""

    value: T
    copied: Any = None  # a CUDA event

    def claim(self) -> T:
        """Queue the calling thread's stream behind the copies. The host does not wait."""
        if self.copied is not None:
            stream = torch.cuda.current_stream(self.copied.device)
            stream.wait_event(self.copied)
            # Or the allocator would reuse their memory for the next copy while the step still reads it.
            map_tensors(self.value, lambda tensor: tensor.record_stream(stream))
        return self.value


class Mover:
    """Used by loader threads. On a GPU each has its own stream, and copies from pinned memory."""

    def __init__(self, device: torch.device, buffers_kept: int) -> None:
        self.device = device
        self._is_gpu = device.type == "cuda"
        self._keep = buffers_kept
        self._pools: dict[object, BufferPool] = {}
        self._thread = threading.local()

    @contextmanager
    def staging(self, purpose: object, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[Tensor]:
        """Host memory to fill inside the context. It is reused once it is freed and any copy from it has ended."""
        if self._is_gpu:  # torch's allocator of pinned memory is such a pool already
            yield torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
            return
        with self._pools.setdefault(purpose, BufferPool(self._keep)).filling(shape, dtype) as array:
            yield torch.from_numpy(array)

    def move(self, values: np.ndarray | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._is_gpu else tensor

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        if not self._is_gpu:
            yield
            return
        if not hasattr(self._thread, "stream"):
            torch.cuda.set_device(self.device)
            self._thread.stream = torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._thread.stream):
            yield

    def finish(self, value: T) -> InFlight[T]:
        """Call inside `side_stream`, after the last copy."""
        return InFlight(value, self._thread.stream.record_event() if self._is_gpu else None)
