"""Gets batches onto the trainer's device without making the training step wait."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphshard.trainer.features.buffers import BufferPool
from graphshard.trainer.runtime.device import to_device

T = TypeVar("T")
# torch hands out 32 streams in turn, NCCL's among them, and each stream has its own pool of cached memory.
_SIDE_STREAMS = 4


@cache
def _side_streams(device: torch.device) -> Iterator[Any]:
    """The streams that all of this process's loaders take turns on. Their short kernels go before the model's."""
    return itertools.cycle([torch.cuda.Stream(device, priority=-1) for _ in range(_SIDE_STREAMS)])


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
    """Copies tensors to the device. On a GPU it copies from pinned memory, on other streams than the model's."""

    def __init__(self, device: torch.device, buffers_kept: int) -> None:
        self.device = device
        self._is_gpu = device.type == "cuda"
        self.keeps_spare = True  # a second large buffer, to fill while the first is in use
        self._keep = buffers_kept
        self._pools: dict[object, BufferPool] = {}
        self._streams = _side_streams(device) if self._is_gpu else None

    @contextmanager
    def staging(self, purpose: object, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[Tensor]:
        """Host memory to fill inside the context. It is reused once it is freed and any copy from it has ended."""
        if self._is_gpu:  # torch's allocator of pinned memory is such a pool already
            yield torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
            return
        with self._pools.setdefault(purpose, BufferPool(self._keep)).filling(shape, dtype, self.keeps_spare) as array:
            yield torch.from_numpy(array)

    def empty(self, purpose: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor on the device. On a CPU its memory is reused once it is freed."""
        if self._is_gpu or dtype == torch.bfloat16:  # NumPy lacks that type
            return torch.empty(shape, dtype=dtype, device=self.device)
        with self.staging(("empty", purpose), shape, torch.empty(0, dtype=dtype).numpy().dtype) as tensor:
            return tensor

    def move(self, values: np.ndarray | Tensor) -> Tensor:
        """Queue a copy to the device."""
        return to_device(values, self.device)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """On a GPU, the copies and kernels in this context run beside the model's."""
        if not self._streams:
            yield
            return
        torch.cuda.set_device(self.device)  # a new thread starts on GPU 0
        with torch.cuda.stream(next(self._streams)):
            yield

    def finish(self, value: T) -> InFlight[T]:
        """Wrap `value` for the main thread. Call inside `side_stream`, after the last copy."""
        return InFlight(value, torch.cuda.current_stream(self.device).record_event() if self._is_gpu else None)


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
