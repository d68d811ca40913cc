"""Keeps a small call on one core. OpenMP's other threads would spin for many times as long as it takes."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.tasks.task import Task

_WORTH_THREADS = 2e8  # multiplications


def most_rows_on_one_core(task: Task, manifest: Manifest) -> float:
    """How many queries are too little work to share among cores, by the size of a usual sample."""
    degree = manifest.num_edges / max(manifest.num_nodes, 1)
    nodes = manifest.num_nodes / manifest.node_types[-1].count if task.config.task == "graph" else 1.0
    for query in task.target.evaluation_queries:
        most = query.most_edges(len(manifest.edge_types))
        nodes *= 1 + (degree if most is None else min(degree, most))
    ends = 2 if task.plan.seeds_are_edges else 1
    return _WORTH_THREADS / (ends * min(nodes, manifest.num_nodes) * task.config.hidden**2)


@contextmanager
def on_one_core(is_small: bool) -> Iterator[None]:
    """If the work `is_small`, this thread's torch operations use no other threads.

    `torch.set_num_threads` would affect the whole process, and start a pool of threads anew each time.
    """
    threads = torch.get_num_threads()
    if not is_small or threads == 1:
        yield
        return
    set_openmp = _of_torch("omp_set_num_threads")
    set_mkl = _of_torch("MKL_Set_Num_Threads_Local")
    set_openmp(1)
    mkl_threads = set_mkl(1)
    try:
        yield
    finally:
        set_mkl(mkl_threads)
        set_openmp(threads)


@cache
def _of_torch(name: str) -> Callable[[int], int]:
    """A C function of a library that torch is linked with. One that this build lacks does nothing."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, lambda threads: 0)  # noqa: SLF001
