"""A node task whose labels come from `train --labels`. A node may have many, each at its time."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.server.tables import labels_table, node_time_table
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.maker import BatchMaker, Sampled, Share
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.sampling.sampler import SampleRequest, distinct_seeds
from graphshard.trainer.sampling.seeds import KEY, NODE, ListedSeeds
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.node import NodeHead, NodeTask
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.predictions import UserIds


@dataclass(frozen=True, eq=False, repr=False)
class _Batch(Batch):
    output_of_label: Tensor  # labels of one node and time share an output


class _Head(NodeHead):
    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, _Batch)
        return super().forward(outputs.index_select(0, batch.output_of_label), batch)


class ListedLabelsTask(NodeTask):
    """A seed's key is its label's position in the list. Making the task is a collective."""

    def __init__(self, features: FeatureStack, scratch: Scratch, config: TrainConfig, listed: RunLabels) -> None:
        super().__init__(features, scratch, config, listed.applied_to(scratch.client.manifest))
        columns, stored = listed.columns, labels_table(self.trained_on, self._type)
        self._nodes = UserIds(self.client, self._type).find(columns["id"].combine_chunks(), self.ranks)
        if (unknown := np.flatnonzero(self._nodes < 0)).size:
            raise InputError(
                f"{listed.origin}, row {listed.rows[unknown[0]]}: the graph has no "
                f"{self.trained_on.node_types[self._type].name} {columns['id'][unknown[0]].as_py()!r} "
                f"({len(unknown):,} such row(s)). Drop the rows, or check --target."
            )
        self._splits, self._described = columns["split"].to_numpy(), listed.labels
        values = np.frombuffer(columns["y"].combine_chunks().buffers()[1], stored.dtype)
        self._y = values[: len(columns) * stored.row_bytes // values.itemsize].reshape(-1, *stored.row_shape)
        self._ticks = self._checked_times(listed)

    def _checked_times(self, listed: RunLabels) -> np.ndarray | None:
        manifest = self.client.manifest
        own = self.client.fetch(node_time_table(), self._nodes) if manifest.node_types[self._type].timed else None
        if not listed.labels.timed:
            return own
        ticks = listed.columns["ticks"].to_numpy()
        if own is not None and (early := np.flatnonzero(ticks < own)).size:
            assert manifest.clock
            asked, born = (manifest.clock.format(times[early[0]]) for times in (ticks, own))
            raise InputError(
                f"{listed.origin}, row {listed.rows[early[0]]}: the label is of {asked}, and its node exists only from "
                f"{born} ({len(early):,} such row(s)). The node's features would come from the future. Drop the rows, "
                "or correct the times."
            )
        return ticks

    def _head(self, objective: Objective) -> nn.Module:
        return _Head(objective)

    def selection(self, split: Split | None) -> ListedSeeds:
        keys = np.flatnonzero(self._splits == split) if split else np.arange(len(self._splits))
        starts = self.client.manifest.part_starts
        parts = np.searchsorted(starts, self._nodes[keys], side="right") - 1
        keys = keys[np.argsort(parts, kind="stable")]
        rows = np.stack([keys, np.full(len(keys), self._type), self._nodes[keys]], 1)
        by_part = np.split(rows, np.cumsum(np.bincount(parts, minlength=len(starts) - 1))[:-1])
        return ListedSeeds((self._type,), split, by_part=tuple(by_part))

    def _batches(self, assembler: Assembler, selection: Selection) -> BatchMaker[Batch]:
        return _Batches(assembler, selection, self.seen, self)

    def labels_of(self, rows: np.ndarray) -> Tensor:
        return self.assembler.as_labels(self._described, self._y[rows[:, KEY]])

    def times_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._ticks is None else self._ticks[rows[:, KEY]]

    def evaluate(self, split: Split) -> Metrics:
        rows = self._own_seeds(split)
        found = self.inference.rows_at(rows[:, NODE:], self.times_of(rows), len(self._described.names))
        return self._objective.measure(((out[:, 0], self.labels_of(rows[span])) for span, out in found), self.ranks)


class _Batches(BatchMaker[Batch]):
    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph, task: ListedLabelsTask) -> None:
        super().__init__(assembler, selection, seen)
        self._task = task

    def _sample(self, share: Share) -> Sampled[Batch]:
        rows, task, move = share.rows, self._task, self.assembler.mover.move
        seeds, times, at = distinct_seeds(rows[:, NODE].copy(), task.times_of(rows), self._client.manifest.num_nodes)

        def finish(subgraph: Subgraph) -> Batch:
            y, index = task.labels_of(rows), move(rows[:, KEY].copy())
            return _Batch(y, index, self.assembler.timed(subgraph, times), share.size, share.scale, move(at))

        return self._sampler.sample(SampleRequest(seeds, share.key, times=times)), finish
