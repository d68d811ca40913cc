"""Loads one epoch to warm up, and prints the calls, bytes and CPU time of the next ones, over all hosts."""

import json

import psutil
import torch
import torch.distributed as dist

import graphshard as gs
from graphshard.trainer.runtime.rounds import LONG_ROUND

EPOCHS = LONG_ROUND  # so that they hold a whole number of rounds, however many steps one has


def counters(job: gs.Job) -> torch.Tensor:
    """This trainer's calls. A host's first trainer adds the host's bytes, and the CPU time of all its processes."""
    dist.barrier()
    calls = job._components.client.calls
    if job._components.ranks.placement.local_rank:
        return torch.tensor([calls, 0, 0], dtype=torch.float64)
    cpu = sum(sum(process.cpu_times()[:2]) for process in psutil.Process().parent().children(recursive=True))
    received = psutil.net_io_counters(pernic=True)["eth0"].bytes_recv
    return torch.tensor([calls, received, cpu], dtype=torch.float64)


with gs.connect() as job:
    loader = gs.NodeLoader(job, fanout=[15, 10, 5], batch_size=1000)
    sum(map(len, loader))
    before = counters(job)
    dist.barrier()  # or a quick host's work would begin before a slow one has read its counters
    seeds = sum(len(batch) for _ in range(EPOCHS) for batch in loader)
    totals = torch.cat([counters(job) - before, torch.tensor([seeds])])
    dist.all_reduce(totals)
    if job.rank == 0:
        print(json.dumps(dict(zip(["calls", "bytes", "cpu", "seeds"], totals.tolist(), strict=True))))
