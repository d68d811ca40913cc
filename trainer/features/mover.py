"""Gets batches onto the trainer's device without making the training step wait."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphshard.trainer.features.buffers import BufferPool

T = TypeVar("T")


@dataclass(frozen=True)
class InFlight(Generic[T]):
    """A value whose copies to the device have been queued."""

    value: T
    copied: Any = None  # a CUDA event

    def claim(self) -> T:
        """Return the value, after making this thread's CUDA stream wait for the copies. The host does not wait."""
        if self.copied is not None:
            stream = torch.cuda.current_stream(self.copied.device)
            stream.wait_event(self.copied)
            # Otherwise the allocator could reuse their memory while the step still reads it.
            map_tensors(self.value, lambda tensor: tensor.record_stream(stream))
        return self.value


class Mover:
    """Copies tensors to the device. On a GPU each loader thread has its own stream, and copies from pinned memory."""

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
        """Wrap `value` for the main thread. Call inside `side_stream`, after the last copy."""
        return InFlight(value, self._thread.stream.record_event() if self._is_gpu else None)


def map_tensors(value: T, change: Callable[[Tensor], Any]) -> T:
    """A copy of nested dataclasses, lists and dicts with `change` applied once to each tensor."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) not in done:
                done[id(item)] = change(item)
            return done[id(item)]
        if isinstance(item, list):
            return [visit(entry) for entry in item]
        if isinstance(item, dict):
            return {key: visit(entry) for key, entry in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return type(item)(**{field.name: visit(getattr(item, field.name)) for field in dataclasses.fields(item)})
        return item

    try:
        return visit(value)
    finally:
        done.clear()  # `visit` is in a reference cycle, which would keep every tensor until the next collection
