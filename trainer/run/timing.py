"""Where an epoch's time goes, and which setting to try next."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from graphshard.server.sources import RowCounts

# The first three overlap the step, in loader threads. The rest add up to the epoch's time on the device.
STAGES = ("sample", "fetch", "copy", "wait", "compute", "sync")
ROW_SOURCES = ("local", "cached", "remote")
_HOST = torch.device("cpu")
_BUS_IS_FULL = 0.8  # as a share of the epoch


def _now(device: torch.device) -> Any:
    """The host's time or, on a GPU, an event that takes the time when the current stream gets here."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


@dataclass
class BatchCost:
    """The seconds in each stage and the rows from each source, of one batch or of many."""

    seconds: Counter[str] = field(default_factory=Counter)
    rows: RowCounts = field(default_factory=RowCounts)
    input_nodes: int = 0
    queued: list[tuple[str, Any, Any]] = field(default_factory=list)  # stages on a GPU, each between two events

    @contextmanager
    def timing(self, stage: str, device: torch.device = _HOST) -> Iterator[None]:
        start = _now(device)
        yield
        self.add_span(stage, start, _now(device))

    def add_span(self, stage: str, start: Any, end: Any) -> None:
        if isinstance(start, float):
            self.seconds[stage] += end - start
        else:
            self.queued.append((stage, start, end))

    def add(self, other: "BatchCost") -> None:
        self.seconds.update(other.seconds)
        self.rows.update(other.rows)
        self.input_nodes += other.input_nodes
        self.queued += other.queued

    def read_events(self, device: torch.device) -> None:
        """Add the GPU's stages to `seconds`. The host waits for them to end."""
        if self.queued:
            torch.cuda.synchronize(device)
        for stage, start, end in self.queued:
            self.seconds[stage] += start.elapsed_time(end) / 1000
        self.queued.clear()


class StepClock:
    """Splits the device's time into waiting for a batch, compute and gradient sync. The host never waits for it."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._device = device
        self.start_epoch()
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._has_weights = bool(weights)
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._note_gradient)

    def start_epoch(self) -> None:
        self.cost = BatchCost()
        self._start = _now(self._device)
        self._last_gradient = self._start

    def end(self, stage: str) -> None:
        """Count the time since the last mark as `stage`."""
        now = _now(self._device)
        self.cost.add_span(stage, self._start, now)
        self._start = now
        self._last_gradient = now

    def end_backward(self) -> None:
        """Mark the end of `backward`. Time since the last gradient was computed counts as waiting for DDP."""
        if not self._has_weights:
            self.end("compute")
            return
        self.cost.add_span("compute", self._start, self._last_gradient)
        self._start = self._last_gradient
        self.end("sync")

    def _note_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient = _now(self._device)


def bottleneck(
    seconds: Mapping[str, float], remote_share: float, hit_rate: float, on_gpu: bool, precision: str | None = None
) -> str:
    """One line on the largest share of the epoch's time. `precision` is one that would make the model much faster."""
    largest = max(("wait", "compute", "sync"), key=lambda stage: seconds[stage])
    if largest == "compute" and precision:
        return f"The model is the bottleneck. Try --precision {precision}, which is much faster on this machine."
    if largest == "compute":
        extra = "" if on_gpu else "a GPU, or "
        return f"The model is the bottleneck. Try {extra}a smaller --hidden or --fanout."
    if largest == "sync":
        return "Gradient sync is the bottleneck: a slow link, or uneven ranks. Try a larger --batch-size."
    idle = " The GPU mostly waits." if on_gpu else ""
    slowest = max(("sample", "fetch", "copy"), key=lambda stage: seconds[stage])
    # Threads sample and fetch side by side, so those sums may be larger although all wait for the one bus.
    if on_gpu and seconds["copy"] > _BUS_IS_FULL * (seconds["wait"] + seconds["compute"] + seconds["sync"]):
        slowest = "copy"
    if slowest == "sample":
        return f"Sampling is the bottleneck.{idle} Try a smaller --fanout, a larger --batch-size, or more cores."
    if slowest == "copy":
        setting = "a larger --gpu-cache, or `partition --feature-dtype float16`" if on_gpu else "a smaller --fanout"
        return f"Copying to the device is the bottleneck.{idle} Try {setting}."
    if remote_share * (1 - hit_rate) > 0.05:
        return f"Fetching remote features is the bottleneck.{idle} Try a larger --cache."
    return f"Gathering features is the bottleneck.{idle} Try `partition --feature-dtype float16`, or more cores."
