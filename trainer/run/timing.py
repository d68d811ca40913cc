"""Where an epoch's time goes, and which setting to try next."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from graphshard.server.sources import RowCounts

# The first three overlap the step, in loader threads. The rest add up to the main thread's time.
STAGES = ("sample", "fetch", "copy", "wait", "compute", "sync")
ROW_SOURCES = ("local", "cached", "remote")


@dataclass
class BatchCost:
    seconds: Counter[str] = field(default_factory=Counter)
    rows: RowCounts = field(default_factory=RowCounts)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]

    def add(self, other: "BatchCost") -> None:
        self.seconds.update(other.seconds)
        self.rows.update(other.rows)


class StepClock:
    """Splits steps into compute and gradient sync. On a GPU it uses events, so the host never waits."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._spans: list[tuple[str, Any, Any]] = []
        self._start = self._last_gradient = self._now()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _now(self) -> Any:
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _note_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient = self._now()

    def start(self) -> None:
        self._start = self._last_gradient = self._now()

    def end_backward(self) -> None:
        """Mark the end of `backward`. Time since the last gradient was computed counts as waiting for DDP."""
        self._spans.append(("compute", self._start, self._last_gradient))
        self._start = self._last_gradient
        self.end("sync")

    def end(self, stage: str) -> None:
        now = self._now()
        self._spans.append((stage, self._start, now))
        self._start = now

    def drain(self, cost: BatchCost) -> None:
        if self._is_gpu and self._spans:
            self._spans[-1][2].synchronize()
        for stage, start, end in self._spans:
            cost.seconds[stage] += start.elapsed_time(end) / 1000 if self._is_gpu else end - start
        self._spans.clear()


def bottleneck(seconds: Mapping[str, float], remote_share: float, hit_rate: float, on_gpu: bool) -> str:
    """One line on the largest share of the main thread's time."""
    largest = max(("wait", "compute", "sync"), key=lambda stage: seconds[stage])
    if largest == "compute":
        extra = "--precision bf16" if on_gpu else "a GPU"
        return f"The model is the bottleneck. Try {extra}, or a smaller --hidden or --fanout."
    if largest == "sync":
        return "Gradient sync is the bottleneck: a slow link, or uneven ranks. Try a larger --batch-size."
    idle = " The GPU mostly waits." if on_gpu else ""
    slowest = max(("sample", "fetch", "copy"), key=lambda stage: seconds[stage])
    if slowest == "sample":
        return f"Sampling is the bottleneck.{idle} Try a smaller --fanout, a larger --batch-size, or more cores."
    if slowest == "copy":
        setting = "a larger --gpu-cache" if on_gpu else "a smaller --fanout"
        return f"Copying to the device is the bottleneck.{idle} Try {setting}."
    if remote_share * (1 - hit_rate) > 0.05:
        return f"Fetching remote features is the bottleneck.{idle} Try a larger --cache."
    return f"Gathering features is the bottleneck.{idle} Try `partition --feature-dtype float16`, or more cores."
