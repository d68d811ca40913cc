"""Inference with times. A layer's output depends on the seed's time, so each seed gets a sample of its own."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from graphshard.common.hashing import Purpose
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
        """`outputs` takes each node at its own time if `at_own_times`, and else just after the graph's last event."""
        super().__init__(assembler, scratch, encoder, embeddings, queries)
        assert self._client.manifest.clock
        self._now, self._sampler = self._client.manifest.clock.latest + 1, TimedSampler(self._client, self._queries)
        self._planned_hops, self._batch_size, self._at_own_times = 1, batch_size, at_own_times

    def outputs(self, plan: Plan) -> Iterator[Outputs]:
        (nodes,) = plan
        times = self._client.fetch(node_time_table(), nodes) if self._at_own_times else None
        for span, rows, hidden in self._forward_at(nodes[:, None], times):
            yield Outputs(nodes[span], rows, hidden)

    def rows_at(self, nodes: np.ndarray, times: np.ndarray | None, width: int) -> Iterator[tuple[slice, Tensor]]:
        for span, rows, _ in self._forward_at(nodes, times):
            yield span, rows[:, :width].unflatten(0, nodes[span].shape)

    def _forward_at(self, nodes: np.ndarray, given: np.ndarray | None) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Each span of rows, with an output and a last hidden row for each of its nodes."""
        assembler, encoder, size = self._assembler, self._encoder, -(-self._batch_size // nodes.shape[1])
        times = np.full(len(nodes), self._now) if given is None else given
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
                yield span, rows[positions], encoder.last_hidden(hidden[positions])
            else:
                blank = torch.zeros(seeds, dtype=torch.int64, device=positions.device)
                yield span, encoder(Batch(blank, blank, subgraph, seeds, 1 / seeds), inputs)[positions], None
