"""The epochs that both systems' trainers time. It imports in either system's environment."""

import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import dgl.nn
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

FEATURES = 128
CLASSES = 40
Epoch = Callable[[], Iterator[tuple]]  # yields each step's DGL blocks, features and labels


class DglSage(torch.nn.Module):
    def __init__(self, hidden: int, dropout: torch.nn.Module) -> None:
        super().__init__()
        widths = [FEATURES, hidden, hidden, CLASSES]
        self.convs = torch.nn.ModuleList(dgl.nn.SAGEConv(*widths[i : i + 2], "mean") for i in range(3))
        self.dropout = dropout

    def forward(self, blocks: list, h: torch.Tensor) -> torch.Tensor:
        for conv, block in zip(self.convs[:-1], blocks, strict=False):
            h = self.dropout(F.relu(conv(block, h)))
        return self.convs[-1](blocks[-1], h)


def bytes_received() -> int:
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_recv


def results_folder() -> Path:
    return Path(os.environ["BENCHMARK_RESULTS"])


def emit(phase: str, **figures: float) -> None:
    with open(results_folder() / "results.jsonl", "a") as file:
        file.write(json.dumps({"phase": phase, "rank": dist.get_rank(), "at": time.time(), **figures}) + "\n")


def ready() -> None:
    """Mark the end of start-up."""
    dist.barrier()
    emit("start-up", received=bytes_received())


def timed(phase: str, steps: Iterator[int]) -> None:
    """Time one epoch, from a barrier to a barrier. `steps` yields each step's number of input nodes."""
    dist.barrier()
    started = time.perf_counter()
    before = bytes_received()
    inputs = list(steps)
    dist.barrier()
    seconds = time.perf_counter() - started
    emit(phase, seconds=seconds, received=bytes_received() - before, inputs=sum(inputs) / len(inputs))


def run(epoch: Epoch, settings: dict, dropouts: dict[str, type]) -> None:
    """Time the epochs of each of the settings' `phases`. `dropouts` has the layer of each phase that trains."""
    ready()
    for phase, epochs in settings["phases"].items():
        if phase == "loader":
            for _ in range(epochs):
                timed(phase, (len(x) for _, x, _ in epoch()))
        else:
            _train(epoch, phase, DglSage(settings["hidden"], dropouts[phase](settings["dropout"])), settings)


def _train(epoch: Epoch, phase: str, model: DglSage, settings: dict) -> None:
    """Train the model, and save its weights after each epoch."""
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])

    def steps() -> Iterator[int]:
        for blocks, x, y in epoch():
            optimizer.zero_grad()
            F.cross_entropy(wrapped(blocks, x), y).backward()
            optimizer.step()
            yield len(x)

    for number in range(settings["phases"][phase]):
        timed(phase, steps())
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), results_folder() / f"{phase}-{number}.pt")


TORCH_DROPOUTS = {"torch's dropout": torch.nn.Dropout, "no dropout": torch.nn.Identity}
