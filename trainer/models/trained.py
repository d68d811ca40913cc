"""Gives a model the best weights of a run, which may have been trained on an earlier graph."""

from collections.abc import Callable
from functools import cached_property, partial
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
    header = load_best_weights(network, plan, checkpoints, saved)
    is_same_graph = saved.manifest["graph"] == embeddings.manifest.fingerprint
    shards = checkpoints.shards(saved, 0, embeddings.own_slots() if is_same_graph else None)
    return embeddings.adopt(header, shards, SavedIds(partial(read_old_ids, exchange)).of)


def load_best_weights(network: nn.Module, plan: RunPlan, checkpoints: Checkpoints, saved: Saved) -> dict[str, Any]:
    """As `load_best`, but for the learned embeddings. Returns their header."""
    content = checkpoints.state(saved)
    best = content["values"]["best"]
    weights = best["weights"] if best["epoch"] or best["val"] else content["objects"]["model"]
    saved_labels = RunPlan(plan.config, Manifest.model_validate(saved.manifest["trained_on"])).labels
    if saved_labels and plan.labels and len(plan.labels.names) > len(saved_labels.names):
        weights = _with_new_classes(weights, network.state_dict())
    load_state("model", network, weights)
    return dict(content["sharded"]["embeddings"])


def describe_embeddings(counts: dict[str, tuple[int, int]]) -> str:
    """The result of `load_best` in words."""
    return "; ".join(f"{name}: {taken:,} carried over, {new:,} new" for name, (taken, new) in counts.items())


def remark_on_new_nodes(counts: dict[str, tuple[int, int]]) -> str | None:
    """What a user who predicts must know of the result of `load_best`."""
    if not any(new for _, new in counts.values()):
        return None
    return (
        f"Learned embeddings of {describe_embeddings(counts)}. A new node has no learned vector, so only its "
        "neighbours decide its result. To train one, use --init-from."
    )


class SavedIds:
    """The user's IDs for the rows of saved embeddings."""

    def __init__(self, old_ids: Callable[[], "pa.Table | None"]) -> None:
        """For a checkpoint that has none, `old_ids` gives the `key` and `id` of its graph's nodes."""
        self._old_ids = old_ids

    def of(self, shard: dict[str, Tensor]) -> "pa.Array":
        from graphshard.trainer.features.shard_ids import unpack_ids

        if "ids" in shard:
            return unpack_ids(shard["ids"])
        rows = np.searchsorted(self._earlier_graph["key"], shard["keys"].numpy())
        return self._earlier_graph["id"].take(rows).combine_chunks()

    @cached_property
    def _earlier_graph(self) -> "pa.Table":
        table = self._old_ids()
        assert table is not None
        return table.combine_chunks()


def read_old_ids(exchange: FileStore) -> "pa.Table":
    """The table for `SavedIds` that the launcher has put in `exchange`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.read_table(pa.BufferReader(exchange.read(OLD_IDS_FILE)))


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
