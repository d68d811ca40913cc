"""Inference by batch: the seeds go through the same stages as in training, with one fixed random key."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.inference.base import Inference, wanted_columns
from graphshard.trainer.inference.probe import differ, trial_nodes
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.pipelines import evaluation_pipeline

_TRIAL_SEEDS = 16


class ByBatch(Inference):
    """For seeds with times, and for small graphs.

    Where pairs have a history, `outputs` ends the row of each node but a seed's first with the figures of their pair.
    """

    def __init__(
        self,
        target: Target,
        assembler: Assembler,
        scratch: Scratch,
        encoder: Encoder,
        embeddings: EmbeddingTable,
        output_types: Sequence[int],
        batch_size: int,
    ) -> None:
        super().__init__(target, assembler, scratch, encoder, embeddings, output_types)
        self._batch_size = batch_size
        # A user's layers may count a node's edges in the batch, so there no two seeds share a neighbour.
        self._pipeline = evaluation_pipeline(target, assembler, self._ranks, disjoint=not encoder.is_built_in)
        self._kept_batch_size: int | None = None
        self.shows_hidden = encoder.is_built_in

    def keep_inputs(self) -> None:
        self._kept_batch_size = self._safe_batch_size()

    def outputs(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        batch_size = self._kept_batch_size or self._safe_batch_size()
        seeds_per_step = -(-batch_size // seeds.nodes.shape[1])
        for span, outputs, hidden, pairs in self._run(seeds, seeds_per_step):
            rows = wanted_columns(outputs, hidden, width, with_hidden).unflatten(0, seeds.nodes[span].shape)
            if pairs is not None and pairs.shape[1]:
                rows = torch.cat([rows, F.pad(pairs, (0, 0, 1, 0))], 2)
            yield span, rows

    def outputs_by_owner(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        for span, rows in self.outputs(seeds, width, with_hidden):
            yield seeds[span].ids, rows[:, 0]

    def _run(self, seeds: SeedBatch, size: int) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | None]]:
        """Yield each slice of `size` seeds, its nodes' outputs and embeddings row after row, and its pair history."""
        # Looking up learned embeddings is a collective, so every rank takes as many steps.
        steps = self._ranks.largest(-(-len(seeds) // size))
        spans = [slice(step * size, (step + 1) * size) for step in range(steps)]
        pieces = (seeds[span] for span in spans)
        threads = self._assembler.features.threads
        batches = run_ahead(self._pipeline.run, pieces, threads) if steps > 1 else map(self._pipeline.run, pieces)
        for span, in_flight in zip(spans, batches, strict=True):
            mini_batch = in_flight.claim()
            subgraph = mini_batch.subgraph
            inputs = {**subgraph.features, **self._embeddings.look_up(subgraph.nodes, for_inference=True)}
            if span.start >= len(seeds):
                continue
            outputs, hidden = self._encoder.with_hidden(mini_batch.batch, inputs)
            positions = mini_batch.positions.flatten()
            yield span, outputs[positions], None if hidden is None else hidden[positions], subgraph.pair_history

    def _safe_batch_size(self) -> int:
        """1 if a trial shows that the model mixes the seeds of a batch, as a norm over all of its nodes does."""
        if self._encoder.is_built_in:
            return self._batch_size
        seeds = self._target.seeds_at(trial_nodes(self._client, self._output_types, _TRIAL_SEEDS))
        together = torch.cat([outputs for _, outputs, *_ in self._run(seeds, len(seeds))])
        in_halves = torch.cat([outputs for _, outputs, *_ in self._run(seeds, -(-len(seeds) // 2))])
        return 1 if self._ranks.largest(differ(in_halves, together)) else self._batch_size
