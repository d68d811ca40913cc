"""The epochs that both systems' trainers time. It imports in either system's environment."""

import json
import os
import time
from collections.abc import Callable, Iterator

import dgl.nn
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

FANOUT, BATCH, HIDDEN, DROPOUT, LEARNING_RATE = [15, 10, 5], 1000, 256, 0.5, 0.003
FEATURES, CLASSES = 128, 40


class DglSage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [FEATURES, HIDDEN, HIDDEN, CLASSES]
        self.convs = torch.nn.ModuleList(dgl.nn.SAGEConv(*widths[i : i + 2], "mean") for i in range(3))

    def forward(self, blocks: list, h: torch.Tensor) -> torch.Tensor:
        for conv, block in zip(self.convs[:-1], blocks, strict=False):
            h = F.dropout(F.relu(conv(block, h)), DROPOUT)
        return self.convs[-1](blocks[-1], h)


def bytes_received() -> int:
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_recv


def emit(kind: str, **figures: float) -> None:
    with open(os.environ["BENCHMARK_RESULTS"], "a") as file:
        file.write(json.dumps({"kind": kind, "rank": dist.get_rank(), "at": time.time(), **figures}) + "\n")


def timed(kind: str, steps: Iterator[int]) -> None:
    """Time one epoch, from a barrier to a barrier. `steps` yields each step's number of input nodes."""
    dist.barrier()
    started, before = time.perf_counter(), bytes_received()
    inputs = list(steps)
    dist.barrier()
    seconds = time.perf_counter() - started
    emit(kind, seconds=seconds, received=bytes_received() - before, steps=len(inputs), inputs=sum(inputs) / len(inputs))


def run(epoch: Callable[[], Iterator[tuple]], loader_epochs: int, train_epochs: int) -> None:
    """`epoch` yields (DGL blocks, features, labels)."""
    dist.barrier()
    emit("ready", received=bytes_received())
    for _ in range(loader_epochs):
        timed("loader", (len(x) for _, x, _ in epoch()))
    if not train_epochs:
        return
    model = torch.nn.parallel.DistributedDataParallel(DglSage())
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def train() -> Iterator[int]:
        for blocks, x, y in epoch():
            optimizer.zero_grad()
            F.cross_entropy(model(blocks, x), y).backward()
            optimizer.step()
            yield len(x)

    for _ in range(train_epochs):
        timed("dgl_model", train())
