"""Gives a task the best weights of a run, which may have been trained on an earlier graph."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.choices import target_labels
from graphshard.trainer.config.settings import OLD_IDS_FILE
from graphshard.trainer.run.checkpoint import Checkpoints, load_state
from graphshard.trainer.run.checkpoint_index import Saved
from graphshard.trainer.run.store import FileStore
from graphshard.trainer.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa


def load_best(task: Task, checkpoints: Checkpoints, saved: Saved, exchange: FileStore) -> dict[str, tuple[int, int]]:
    """A collective. Returns for each type with learned embeddings how many carried over, and how many are fresh.

    If the checkpoint is too old to have IDs and the nodes have changed, `exchange` holds the earlier graph's.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    from graphshard.trainer.features.shard_ids import unpack_ids

    @cache
    def old_ids() -> "pa.Table":
        return pq.read_table(pa.BufferReader(exchange.read(OLD_IDS_FILE))).combine_chunks()

    def ids_of(shard: dict[str, Tensor]) -> "pa.Array":
        if "ids" in shard:
            return unpack_ids(shard["ids"])
        return old_ids()["id"].take(np.searchsorted(old_ids()["key"], shard["keys"].numpy())).combine_chunks()

    content = checkpoints.state(saved)
    best = content["values"]["best"]
    weights = best["weights"] if best["epoch"] else content["objects"]["model"]
    then = target_labels(Manifest.model_validate(saved.manifest["trained_on"]), task.config)
    now = target_labels(task.trained_on, task.config)
    if then and task.objective:
        task.objective.use_scale_of(then)
    has_new_classes = bool(then and now and len(now.names) > len(then.names))
    load_state("model", task.network, _widened(weights, task.network.state_dict()) if has_new_classes else weights)
    is_same_graph = saved.manifest["graph"] == task.client.manifest.fingerprint
    shards = checkpoints.shards(saved, 0, task.embeddings.own_slots() if is_same_graph else None)
    return task.embeddings.adopt(content["sharded"]["embeddings"], shards, ids_of)


def describe_embeddings(counts: dict[str, tuple[int, int]]) -> str:
    return "; ".join(f"{name}: {taken:,} carried over, {fresh:,} new" for name, (taken, fresh) in counts.items())


def _widened(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """The saved weights, with the fresh ones for the outputs that new classes have added at their ends."""
    widened = dict(saved)
    for name, own in fresh.items():
        old = saved.get(name)
        if isinstance(old, Tensor) and old.dim() == own.dim() and all(map(int.__le__, old.shape, own.shape)):
            widened[name] = own.clone()
            widened[name][tuple(map(slice, old.shape))] = old.to(own)
    return widened
