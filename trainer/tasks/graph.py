"""Predicts a label for each of many small graphs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split, View
from graphshard.server.host import Selection
from graphshard.server.tables import degree_table
from graphshard.trainer.config.choices import require_graphs
from graphshard.trainer.config.settings import BUILT_IN_MODELS, PredictConfig
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import GraphBatch
from graphshard.trainer.loaders.graphs import GraphLoader, graph_batch
from graphshard.trainer.models.encoder import Inputs
from graphshard.trainer.run.metrics import Metrics
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.seeds import NODE
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.task import Network, Task

if TYPE_CHECKING:
    import pyarrow as pa


class _GraphNetwork(Network):
    """A built-in encoder's node outputs are summed for each graph and classified. A user's model does both."""

    hops: int
    objective: Objective

    def pooled(self, batch: GraphBatch, inputs: Inputs) -> Tensor:
        subgraph = replace(batch._subgraph, blocks=batch._subgraph.blocks * self.hops)
        h = self.encoder(replace(batch, _subgraph=subgraph), inputs)
        if isinstance(self.head, nn.Identity):
            return h
        return h.new_zeros((len(batch.index), h.shape[1])).index_add(0, batch.graph_of_node, h.relu())

    def forward(self, batch: GraphBatch, inputs: Inputs) -> Tensor:  # type: ignore[override]
        return self.objective(self.head(self.pooled(batch, inputs)), batch.y)


class GraphTask(Task):
    network: _GraphNetwork

    def _build(self) -> Network:
        config = self.config
        self._type = require_graphs(self.runtime.manifest)
        labels = self.trained_on.node_types[require_graphs(self.trained_on)].labels
        assert labels
        if config.model in BUILT_IN_MODELS:
            width = config.hidden
            head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, len(labels.names)))
            network = _GraphNetwork(self._encoder(width), head)
        else:
            network = _GraphNetwork(self._encoder(len(labels.names)), nn.Identity())
        network.hops, network.objective = len(config.fanout), Objective(labels)
        return network

    def _seen(self) -> SeenGraph:
        return SeenGraph.for_small_graphs()

    def selection(self, split: Split | None) -> Selection:
        return Selection((self._type,), split)

    def loader(self) -> GraphLoader:
        return GraphLoader(self.job, **self._loader_settings())

    def _pooled(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Graphs with their pooled vectors and labels. Graphs are whole, so batches are exact."""
        runtime, size = self.runtime, self.config.batch_size
        assembler = Assembler(runtime, self.needs, [degree_table(View.ALL)])

        def make(some: np.ndarray) -> InFlight[GraphBatch]:
            with assembler.mover.side_stream():
                return assembler.mover.finish(graph_batch(runtime, assembler, some, len(some), 1, BatchCost()))

        # Looking up learned embeddings is a collective, so every rank takes as many steps.
        steps = runtime.ranks.max(np.array([-(-len(rows) // size)]))[0]
        shares = [rows[step * size : (step + 1) * size] for step in range(steps)]
        for some, in_flight in zip(shares, run_ahead(make, shares, runtime.loader_threads), strict=True):
            batch = in_flight.claim()
            inputs = self.embeddings(batch)
            if len(some):
                yield some[:, NODE].copy(), self.network.pooled(batch, inputs), batch.y

    def evaluate(self, split: Split) -> Metrics:
        results = self._pooled(self._own_seeds(self.selection(split)))
        return self.network.objective.measure(((self.network.head(h), y) for _, h, y in results), self.runtime.ranks)

    def predict(self, request: PredictConfig) -> Iterator["pa.Table"]:
        import pyarrow as pa

        from graphshard.trainer.tasks.predictions import UserIds, vectors

        if request.embeddings and self.config.model not in BUILT_IN_MODELS:
            raise InputError("--embeddings of graphs needs a built-in model.")
        placement, ids = self.runtime.placement, UserIds(self.runtime, self._type)
        graphs = ids.nodes()[placement.local_rank :: placement.trainers_per_host]
        for nodes, h, _ in self._pooled(np.stack([graphs] * 3, axis=1)):  # as seed rows; their keys go unread
            columns = {"id": ids.of(nodes), **self.network.objective.columns(self.network.head(h))}
            if request.embeddings:
                columns["embedding"] = vectors(h.cpu().numpy())
            yield pa.table(columns)
