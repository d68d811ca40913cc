"""The target of `train --labels`, a list in which a node may have many labels, each at its time."""

import hashlib
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import ListedBatch
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.node import NodeTarget
from graphshard.trainer.targets.times import SeedTimes
from graphshard.trainer.targets.user_ids import UserIds


@dataclass(frozen=True)
class ListedSeeds:
    """A `SeedSource` that every trainer has in memory."""

    name: str
    by_part: list[SeedBatch]

    def counts(self) -> list[int]:
        return [len(seeds) for seeds in self.by_part]

    def take(self, part: int, indices: np.ndarray) -> SeedBatch:
        return self.by_part[part][indices]

    def empty(self) -> SeedBatch:
        return self.by_part[0][:0]


class ListedTarget(NodeTarget):
    """Each seed is a label of the list, and its key is its position there."""

    labels_by_node = False

    def __init__(
        self, features: FeatureStack, seen: SeenGraph, times: SeedTimes, listed: RunLabels, nodes: np.ndarray
    ) -> None:
        """`nodes` has each label's node, from `find_listed_nodes`."""
        super().__init__(features, (listed.node_type,), seen, times)
        self._nodes = nodes
        self._splits = listed.columns["split"].to_numpy()
        self._labels = listed.labels
        self._values = listed.values()

    def source(self, split: Split | None) -> ListedSeeds:
        keys = np.arange(len(self._splits)) if split is None else np.flatnonzero(self._splits == split)
        part_starts = self.client.manifest.part_starts
        parts = np.searchsorted(part_starts, self._nodes[keys], side="right") - 1
        part_ends = np.cumsum(np.bincount(parts, minlength=len(part_starts) - 1))
        keys_by_part = np.split(keys[np.argsort(parts, kind="stable")], part_ends[:-1])
        digest = hashlib.sha256(np.stack([keys, self._nodes[keys]]).data).hexdigest()  # a job may have several lists
        return ListedSeeds(f"listed-{digest[:16]}", [self._seeds(some) for some in keys_by_part])

    def labels(self, seeds: SeedBatch, assembler: Assembler) -> Tensor:
        return assembler.as_labels(self._labels, self._values[seeds.keys])

    def training_batch(self, batch: MiniBatch, assembler: Assembler) -> ListedBatch:
        y = self.labels(batch.seeds, assembler)
        index = assembler.mover.move(batch.seeds.keys)
        output_rows = assembler.mover.move(batch.output_rows.ravel())
        return ListedBatch(y, index, batch.subgraph, batch.size, batch.scale, output_rows)

    def _seeds(self, keys: np.ndarray) -> SeedBatch:
        return SeedBatch(keys, np.full(len(keys), self.node_type), self._nodes[keys, None])


def find_listed_nodes(features: FeatureStack, ranks: Ranks, listed: RunLabels) -> np.ndarray:
    """A collective: the stored ID of each label's node."""
    ids = listed.columns["id"].combine_chunks()
    nodes = UserIds(features.client, listed.node_type).find(ids, ranks)
    unknown = np.flatnonzero(nodes < 0)
    if len(unknown):
        type_name = features.client.manifest.node_types[listed.node_type].name
        raise InputError(
            f"{listed.origin}, row {listed.rows[unknown[0]]}: the graph has no {type_name} "
            f"{ids[unknown[0]].as_py()!r} ({len(unknown):,} such row(s)). Drop the rows, or check --target."
        )
    return nodes
