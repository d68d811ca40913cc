"""Inference with times. A layer's output depends on the seed's time, so each seed gets a sample of its own."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import node_time_table
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.inference.layer_wise import Inference, Outputs, Plan
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.models.encoder import Encoder, Stack
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.sampler import SampleRequest, TimedSampler, distinct_seeds

_KEY = (int(Purpose.EVALUATION), -1)  # of no training step, and the same in every pass


class TimedInference(Inference):
    """A node's result depends only on the node and the time, not on the batch that it is in."""

    def __init__(
        self,
        assembler: Assembler,
        scratch: Scratch,
        encoder: Encoder,
        embeddings: EmbeddingTable,
        queries: list[Query],
        batch_size: int,
        at_own_times: bool,
    ) -> None:
        """A node without a given time is taken at its own if `at_own_times`, and else after the graph's last event."""
        super().__init__(assembler, scratch, encoder, embeddings, queries)
        assert self._client.manifest.clock
        self._now, self._sampler = self._client.manifest.clock.latest + 1, TimedSampler(self._client, self._queries)
        self._planned_hops, self._batch_size, self._at_own_times = 1, batch_size, at_own_times

    def at(self, time: int) -> "TimedInference":
        """A copy for which `time` takes the place of the graph's end."""
        other = copy.copy(self)
        other._now = time  # noqa: SLF001
        return other

    def keep_inputs(self) -> None:
        """Nothing is published here: each batch looks its embeddings up."""

    def outputs(self, plan: Plan) -> Iterator[Outputs]:
        return (outputs for _, outputs in self._forward_at(plan[0][:, None], None))

    def rows_at(
        self, nodes: np.ndarray, times: np.ndarray | None, width: int, with_hidden: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        for span, outputs in self._forward_at(nodes, times):
            yield span, outputs.columns(width, with_hidden).unflatten(0, nodes[span].shape)

    def _default_times(self, nodes: np.ndarray) -> np.ndarray:
        if self._at_own_times:
            return self._client.fetch(node_time_table(), nodes[:, 0].copy())
        return np.full(len(nodes), self._now)

    def _forward_at(self, nodes: np.ndarray, given: np.ndarray | None) -> Iterator[tuple[slice, Outputs]]:
        """Each span of rows, with the outputs of its nodes."""
        assembler, encoder, size = self._assembler, self._encoder, -(-self._batch_size // nodes.shape[1])
        times = self._default_times(nodes) if given is None else given
        # Looking up learned embeddings is a collective, so every rank takes as many steps.
        spans = [slice(step * size, (step + 1) * size) for step in range(self._ranks.largest(-(-len(nodes) // size)))]

        def fetch(span: slice) -> InFlight[list[Subgraph | Tensor]]:
            each = np.repeat(times[span], nodes.shape[1])
            seeds, seed_times, positions = distinct_seeds(nodes[span].ravel(), each, self._client.manifest.num_nodes)
            assert seed_times is not None
            sample = self._sampler.sample(SampleRequest(seeds, _KEY, times=seed_times))
            with assembler.mover.side_stream():
                subgraph = assembler.timed(assembler.subgraph(sample, BatchCost()), seed_times)
                return assembler.mover.finish([subgraph, assembler.mover.move(positions)])

        for span, in_flight in zip(spans, run_ahead(fetch, spans, assembler.features.threads), strict=True):
            subgraph, positions = in_flight.claim()
            assert isinstance(subgraph, Subgraph) and isinstance(positions, Tensor)
            inputs = {**subgraph.features, **self._embeddings.look_up(subgraph.nodes)}
            if not (seeds := subgraph.num_outputs):
                continue
            if isinstance(encoder, Stack):
                hidden, rows = encoder.last_two(subgraph, inputs)
                yield span, Outputs(nodes[span].ravel(), rows[positions], encoder.last_hidden(hidden[positions]))
            else:
                blank = torch.zeros(seeds, dtype=torch.int64, device=positions.device)
                rows = encoder(Batch(blank, blank, subgraph, seeds, 1 / seeds), inputs)
                yield span, Outputs(nodes[span].ravel(), rows[positions], None)
