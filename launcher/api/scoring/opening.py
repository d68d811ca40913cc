"""Opens a run and its graph for scoring on demand. It writes no file."""

import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from graphshard.errors import InputError
from graphshard.launcher.api.keywords import StrPath
from graphshard.launcher.api.scoring.scorer import Scorer
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.workflows.settings import settings_from
from graphshard.launcher.workflows.trained_run import TrainedRun, open_run
from graphshard.partition.store.manifest import manifest_lock
from graphshard.partition.store.verify import check_contents
from graphshard.server.client import GraphClient
from graphshard.server.served.graph import open_served
from graphshard.trainer.config.alignment import align
from graphshard.trainer.on_demand.task import load_task
from graphshard.trainer.overlay.lookup import LocalGraph
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.url_store import open_store
from graphshard.trainer.runtime.gpus import choose_device

DEFAULT_MAX_KEPT = 1_000_000
_MOST_KEPT = 100_000_000
_TRIES = 20


def open_scorer(
    run: StrPath,
    graph: StrPath | None = None,
    servers: StrPath | None = None,
    model: str | None = None,
    checkpoints: StrPath | None = None,
    device: str = "auto",
    timeout: float = 60,
    max_kept: int = DEFAULT_MAX_KEPT,
) -> Scorer:
    """The arguments are those of `graphshard.load`."""
    cluster = settings_from(JobConfig, {"checkpoints": checkpoints, "device": device, "timeout": timeout})
    if graph is not None and servers is not None:
        raise InputError("The servers hold the graph to predict on. Give `graph` or `servers`, not both.")
    if not (isinstance(max_kept, int) and 0 <= max_kept <= _MOST_KEPT):
        raise InputError(f"`max_kept` is {max_kept!r}. Give a number of rows from 0 to {_MOST_KEPT:,}.")
    for tries_left in reversed(range(_TRIES)):
        with open_run(Path(run), cluster.checkpoints, cluster.timeout, pins=False) as trained:
            try:
                return _open(trained, graph, servers, model, cluster, max_kept)
            except InputError:
                if not (tries_left and _is_superseded(trained)):
                    raise
    raise AssertionError


def _is_superseded(trained: TrainedRun) -> bool:
    """Whether `train` has gone on, and so may have deleted the checkpoint while it was being read."""
    return max(checkpoint_index.numbers(open_store(trained.source.location)), default=0) > trained.saved.number + 1


def _open(
    trained: TrainedRun,
    graph: StrPath | None,
    servers: StrPath | None,
    model: str | None,
    cluster: JobConfig,
    max_kept: int,
) -> Scorer:
    plan = trained.plan_with_model(model)
    device = choose_device(cluster.device)
    location = trained.source.location
    with ExitStack() as on_failure, ExitStack() as while_loading:
        stored: GraphClient
        if servers is None:
            parts = trained.graph(None if graph is None else Path(graph))
            while_loading.enter_context(manifest_lock(parts.folder))
            for part in range(len(parts.manifest.parts)):
                check_contents(parts.folder, parts.manifest, part)
            stored = LocalGraph(parts.folder, parts.manifest)
        else:
            stored = open_served(Path(servers), cluster.timeout)
        on_failure.callback(stored.close)
        remarks = align(plan.graph, stored.manifest, plan.config).remarks + trained.remarks
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            loaded = load_task(stored, location, plan.config, device, partial(trained.old_ids, stored.manifest))
        for remark in filter(None, [*remarks, loaded.remark]):
            warnings.warn(remark, stacklevel=4)
        on_failure.pop_all()
    return Scorer(plan, loaded, location, max_kept)
