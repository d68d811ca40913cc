"""`Overlap`: whether a loader fetches the next batch during the step, which takes the memory of a second batch."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from graphshard.common.machine import free_memory
from graphshard.trainer.runtime.placement import Placement

LARGE_BATCH_BYTES = 32 << 20  # a smaller second batch costs too little to matter
_BATCHES_OF_ROOM = 8  # a step's activations and gradients take several times its inputs
_IDLE_SHARE = 0.1
_LOADING_SHARE = 0.5
_LEAST_STEPS = 3
_RECENT_STEPS = 5


class Overlap:
    """It changes when a batch is made, and never what is in it.

    On a CPU, a large batch is fetched between the steps if memory is tight. So it is on one core, where overlap could
    only hide the waits for other hosts, unless those are a tenth of the time. A loop that spends most of its time on
    loading runs no large model, and gains more from reusing two buffers than from the memory.

    Attributes:
        batch_bytes: The size of the latest batch's inputs, which the loader sets.
        is_on: Whether the next batch is to be made during the step.
    """

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.batch_bytes = 0
        self._is_on_gpu = device.type != "cpu"
        self.is_on = self._is_on_gpu
        self._placement = placement
        self._loading_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)  # of batches that were made between steps
        self._idle_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)  # the part of that without work to do
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)  # from one batch to the next
        self._last_arrival: float | None = None

    @property
    def has_core_for_loader(self) -> bool:
        """Whether the step runs on a CPU, and a loader thread meanwhile on another of its cores."""
        return self.is_on and not self._is_on_gpu and self._placement.cores > 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The context in which the loop waits for a batch. At its end, `is_on` is decided anew."""
        start = time.perf_counter()
        cpu_before = time.process_time()
        yield
        arrival = time.perf_counter()
        if not self.is_on:
            self._loading_seconds.append(arrival - start)
            self._idle_seconds.append(arrival - start - (time.process_time() - cpu_before))
        if self._last_arrival is not None:
            self._step_seconds.append(arrival - self._last_arrival)
        self._last_arrival = arrival
        self.is_on = self._is_on_gpu or self._pays()

    def _pays(self) -> bool:
        if self.batch_bytes < LARGE_BATCH_BYTES:
            return True
        if free_memory() < _BATCHES_OF_ROOM * self.batch_bytes * self._placement.trainers_per_host:
            return False
        if self._placement.cores > 1:
            return True
        if len(self._idle_seconds) < _LEAST_STEPS:
            return False
        step = median(self._step_seconds)
        return median(self._idle_seconds) > _IDLE_SHARE * step or median(self._loading_seconds) > _LOADING_SHARE * step
