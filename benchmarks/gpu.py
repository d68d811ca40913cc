"""Training on one GPU: our loader, beside DGL's sampler and beside batches that are already on the GPU.

It needs no network and no root. See docs/performance.md for the method.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import graphshard as gs
from benchmarks.common import WORK, once, print_table
from graphshard.common.machine import usable_cores
from graphshard.partition.store.manifest import Split
from graphshard.partition.synthetic import write_graph
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.tasks.factory import make_task
from graphshard.trainer.tasks.task import Task

FANOUT = [15, 10, 5]
BATCH_SIZE = 1000
BATCHES_HELD = 8
PRECISIONS = ("float32", "bf16")
Losses = Callable[[], Iterable[torch.Tensor]]  # one epoch: each seed's loss, for each step


def ours(task: Task) -> Losses:
    loader = task.loader()
    return lambda: (task.network(batch, batch.features) for batch in loader)


def already_there(task: Task) -> Losses:
    loader = task.loader()
    held = list(itertools.islice(loader, BATCHES_HELD))
    return lambda: (task.network(b, b.features) for b in itertools.islice(itertools.cycle(held), len(loader)))


def dgls(task: Task) -> Losses:
    """DGL samples and gathers in worker processes, into pinned memory. The layers are the same as ours."""
    dgl, part, device, stack = gs.import_dgl(), task.client.local.parts[0], task.features.device, task.encoder
    indptr, src, x, y = (torch.tensor(part[name]) for name in ("indptr", "src", "features-0", "labels-0"))
    graph = dgl.graph(("csc", (indptr.long(), src.long(), torch.arange(len(src)))))
    sampler = dgl.dataloading.NeighborSampler(FANOUT[::-1])

    def collate(seeds: list[int]) -> list[Any]:
        inputs, outputs, blocks = sampler.sample(graph, torch.tensor(seeds))
        hops = [(*block.adj_tensors("csc")[:2], block.num_src_nodes()) for block in blocks]
        return [x.index_select(0, inputs), y[outputs].long(), hops]

    seeds, workers = np.flatnonzero(part["split"] == Split.TRAIN).tolist(), min(8, usable_cores())
    loader = torch.utils.data.DataLoader(
        seeds, BATCH_SIZE, True, num_workers=workers, collate_fn=collate, pin_memory=True, persistent_workers=True
    )
    move = partial(to_device, device=device)

    def epoch() -> Iterator[torch.Tensor]:
        for rows, labels, hops in loader:
            h, none = move(rows), torch.empty(0)
            for hop, (starts, sources, num_src) in enumerate(hops):
                block = Block(move(starts), move(sources), num_src, none, none, none, {})
                h = stack.activate(hop, stack.layers[hop](block, h))
            yield F.cross_entropy(h, move(labels), reduction="none")

    return epoch


class Case(NamedTuple):
    name: str
    feed: Callable[[Task], Losses]
    gpu_cache: str = "0"
    sample_on: Any = "host"
    dtype: str = "float32"  # of the stored features


# Each list starts with its limit. With the stored hop a step does less, so that has a limit of its own.
LIMIT = Case("Batches already on the GPU", already_there)
OUR_LOADERS = [
    Case("graphshard, --gpu-cache 0", ours),
    Case("graphshard, --gpu-cache 0, int8", ours, dtype="int8"),
    Case("graphshard", ours, "50%"),
    Case("graphshard, int8", ours, "50%", dtype="int8"),
    Case("graphshard, --sample-on device", ours, "50%", "device"),
]
CASES_BY_FANOUT = {
    "15,10,5": [LIMIT, Case("DGL's sampler, in workers", dgls), *OUR_LOADERS],
    "15,10,all": [LIMIT, *OUR_LOADERS],
}


def parts_of(nodes: int, dtype: str) -> Path:
    source = once(WORK / f"gpu-{nodes}", lambda folder: write_graph(folder, nodes)) / "graph.yaml"
    return once(
        WORK / f"gpu-{nodes}-{dtype}", lambda out: gs.partition_graph(source, parts=1, out=out, feature_dtype=dtype)
    )


@contextmanager
def new_task(case: Case, fanout: str, nodes: int) -> Iterator[Task]:
    with gs.connect(parts_of(nodes, case.dtype)) as job:
        own = job._components
        own.features.placement = replace(own.features.placement, gpu_cache=case.gpu_cache)
        config = TrainConfig(model="sage", fanout=fanout, batch_size=BATCH_SIZE, sample_on=case.sample_on)
        yield make_task(plan_run(config, own.manifest), own.features, own.scratch)


def seeds_per_second(task: Task, epoch: Losses, precision: str, epochs: int) -> float:
    """The median over the epochs, after one to warm up."""
    optimizer, rates = torch.optim.Adam(task.network.parameters(), 0.003, fused=True), []
    for _ in range(1 + epochs):
        started, seeds, steps = time.perf_counter(), 0, iter(epoch())
        while True:
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                if (losses := next(steps, None)) is None:
                    break
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            seeds += len(losses)
        torch.cuda.synchronize()
        rates.append(seeds / (time.perf_counter() - started))
    return median(rates[1:])


def print_rates(fanout: str, cases: list[Case], nodes: int, epochs: int) -> None:
    rates: dict[Case, list[float]] = {}
    for case in cases:
        with new_task(case, fanout, nodes) as task:
            try:
                epoch = case.feed(task)
            except gs.InputError as error:  # DGL is not installed
                print(f"Skipping {case.name}: {error}")
                continue
            rates[case] = [seeds_per_second(task, epoch, precision, epochs) for precision in PRECISIONS]
    rows = []
    for case, found in rates.items():
        cells = [case.name]
        for rate, most in zip(found, rates[LIMIT], strict=True):
            cells += [f"{rate:,.0f}", f"{rate / most:.0%}"]
        rows.append(cells)
    print_table([f"--fanout {fanout}", "Seeds/s, float32", "GPU busy", "Seeds/s, bf16", "GPU busy"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and a build of torch for it.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {usable_cores()} cores\n")
    for fanout, cases in CASES_BY_FANOUT.items():
        print_rates(fanout, cases, args.nodes, args.epochs)


if __name__ == "__main__":
    main()
