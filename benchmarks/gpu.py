"""An epoch on one GPU with the pipelined loader, beside a plain synchronous one. See docs/performance.md."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

import graphshard as gs
from benchmarks.common import print_table
from benchmarks.speed import our_parts
from graphshard.trainer.config.choices import resolve
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.mover import Mover, map_tensors
from graphshard.trainer.tasks.node import NodeTask

Batches = Callable[[gs.NodeLoader, torch.device], Iterable[gs.Batch]]


def synchronous(loader: gs.NodeLoader, device: torch.device) -> Iterator[gs.Batch]:
    """The same sampler and gather, but in the step's own thread, with blocking copies from pageable memory."""
    loader._maker.assembler.mover = Mover(torch.device("cpu"), 1)
    for step in loader._seeds.steps(loader._position, loader._batch_size):
        yield map_tensors(loader._prepare(step)[2].claim(), lambda tensor: tensor.to(device))
        loader._position = step.after
    loader._end_epoch()


def pipelined(loader: gs.NodeLoader, device: torch.device) -> Iterable[gs.Batch]:
    return loader


CASES: dict[str, tuple[Batches, str, bool]] = {  # the loader, --gpu-cache, and whether the step is in bf16
    "synchronous": (synchronous, "0", False),
    "pipelined": (pipelined, "0", False),
    "pipelined, resident features": (pipelined, "50%", False),
    "pipelined, resident features, bf16": (pipelined, "50%", True),
}


def measure(parts: Path, batches: Batches, gpu_cache: str, bf16: bool, epochs: int) -> tuple[list[float], float]:
    """Each epoch's seconds, after one to warm up, and the last loss."""
    with gs.connect(parts) as job:
        own = job._components
        own.features.placement = replace(own.features.placement, gpu_cache=gpu_cache)
        task = NodeTask(own.features, own.scratch, resolve(TrainConfig(fanout=[15, 10, 5]), own.manifest), own.manifest)
        loader, optimizer = task.loader(), torch.optim.Adam(task.network.parameters(), 0.003, fused=True)
        autocast, seconds = partial(torch.autocast, job.device.type, torch.bfloat16, enabled=bf16), []
        for _ in range(1 + epochs):
            started = time.perf_counter()
            for batch in batches(loader, job.device):
                with autocast():
                    loss = batch.mean(task.network(batch, batch.features))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            last = loss.item()  # waits for the device
            seconds.append(time.perf_counter() - started)
    return seconds[1:], last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and a build of torch for it.")
    results = {name: measure(our_parts("float32"), *case, epochs) for name, case in CASES.items()}
    plain = median(results["synchronous"][0])
    rows = [
        [name, f"{median(s):.3f} ({min(s):.3f}-{max(s):.3f})", f"{plain / median(s):.1f}x", f"{loss:.4f}"]
        for name, (s, loss) in results.items()
    ]
    print(torch.cuda.get_device_name())
    print_table(["Loader", "Epoch, s", "Speed-up", "Last loss"], rows)


if __name__ == "__main__":
    main()
