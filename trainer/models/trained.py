"""Gives a model the best weights of a run, which may have been trained on an earlier graph."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import OLD_IDS_FILE
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.run.checkpoint import Checkpoints, load_state
from graphshard.trainer.run.checkpoint_index import Saved
from graphshard.trainer.run.store import FileStore

if TYPE_CHECKING:
    import pyarrow as pa


def load_best(
    network: nn.Module,
    embeddings: EmbeddingTable,
    plan: RunPlan,
    checkpoints: Checkpoints,
    saved: Saved,
    exchange: FileStore,
) -> dict[str, tuple[int, int]]:
    """A collective: load the best epoch of `saved` into `network` and `embeddings`, which were built for `plan`.

    If the checkpoint has no IDs and the nodes have changed, `exchange` holds those of the earlier graph.
    Returns for each type with learned embeddings how many carried over, and how many are new.
    """
    content = checkpoints.state(saved)
    best = content["values"]["best"]
    weights = best["weights"] if best["epoch"] or best["val"] else content["objects"]["model"]
    saved_labels = RunPlan(plan.config, Manifest.model_validate(saved.manifest["trained_on"])).labels
    if saved_labels and plan.labels and len(plan.labels.names) > len(saved_labels.names):
        weights = _with_new_classes(weights, network.state_dict())
    load_state("model", network, weights)

    is_same_graph = saved.manifest["graph"] == embeddings.manifest.fingerprint
    shards = checkpoints.shards(saved, 0, embeddings.own_slots() if is_same_graph else None)
    return embeddings.adopt(content["sharded"]["embeddings"], shards, _SavedIds(exchange).of)


def describe_embeddings(counts: dict[str, tuple[int, int]]) -> str:
    """The result of `load_best` in words."""
    return "; ".join(f"{name}: {taken:,} carried over, {new:,} new" for name, (taken, new) in counts.items())


class _SavedIds:
    """The user's IDs for the rows of saved embeddings."""

    def __init__(self, exchange: FileStore) -> None:
        self._exchange = exchange

    def of(self, shard: dict[str, Tensor]) -> "pa.Array":
        from graphshard.trainer.features.shard_ids import unpack_ids

        if "ids" in shard:
            return unpack_ids(shard["ids"])
        rows = np.searchsorted(self._earlier_graph["key"], shard["keys"].numpy())
        return self._earlier_graph["id"].take(rows).combine_chunks()

    @cached_property
    def _earlier_graph(self) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.read_table(pa.BufferReader(self._exchange.read(OLD_IDS_FILE))).combine_chunks()


def _with_new_classes(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """The saved weights, with the fresh ones for the outputs that new classes have added at their ends."""
    widened = dict(saved)
    for name, weight in fresh.items():
        old = saved.get(name)
        if isinstance(old, Tensor) and _fits_inside(old, weight):
            corner = tuple(slice(size) for size in old.shape)
            widened[name] = weight.clone()
            widened[name][corner] = old.to(weight)
    return widened


def _fits_inside(small: Tensor, large: Tensor) -> bool:
    return small.dim() == large.dim() and all(a <= b for a, b in zip(small.shape, large.shape, strict=True))
