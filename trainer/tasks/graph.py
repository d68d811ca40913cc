"""Predicts a label for each of many small graphs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import require_graphs
from graphshard.trainer.config.settings import BUILT_IN_MODELS, PredictConfig
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import GraphBatch, subgraph_of
from graphshard.trainer.loaders.kinds import GraphBatches
from graphshard.trainer.loaders.maker import Share
from graphshard.trainer.models.encoder import Inputs
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.seeds import NODE
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.tasks.objective import Objective
from graphshard.trainer.tasks.task import Asked, Network, Rows, Task


class _GraphNetwork(Network):
    """A built-in encoder's node outputs are summed for each graph and classified. A user's model does both."""

    hops: int
    objective: Objective

    def pooled(self, batch: GraphBatch, inputs: Inputs) -> Tensor:
        subgraph = replace(subgraph_of(batch), blocks=subgraph_of(batch).blocks * self.hops)
        h = self.encoder(replace(batch, _subgraph=subgraph), inputs)
        if isinstance(self.head, nn.Identity):
            return h
        return h.new_zeros((len(batch.index), h.shape[1])).index_add(0, batch.graph_of_node, h.relu())

    def forward(self, batch: GraphBatch, inputs: Inputs) -> Tensor:  # type: ignore[override]
        return self.objective(self.head(self.pooled(batch, inputs)), batch.y)


class GraphTask(Task):
    network: _GraphNetwork

    def _build(self) -> tuple[Network, SeenGraph]:
        config = self.config
        self._type = require_graphs(self.client.manifest)
        labels = self.trained_on.node_types[require_graphs(self.trained_on)].labels
        assert labels
        if config.model in BUILT_IN_MODELS:
            width = config.hidden
            head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, len(labels.names)))
            network = _GraphNetwork(self._encoder(width), head)
        else:
            network = _GraphNetwork(self._encoder(len(labels.names)), nn.Identity())
        network.hops, network.objective = len(config.fanout), Objective(labels)
        return network, SeenGraph.for_small_graphs()

    def selection(self, split: Split | None) -> Selection:
        return Selection((self._type,), split)

    def _batches(self, assembler: Assembler, selection: Selection) -> GraphBatches:
        return GraphBatches(assembler, selection, self.seen)

    def _pooled(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Yield batches of graphs with their pooled vectors and labels. Graphs are not sampled, so these are exact."""
        size, batches = self.config.batch_size, self._batches(self.assembler, self.selection(None))
        # Looking up learned embeddings is a collective, so every rank takes as many steps.
        pieces = (rows[step * size : (step + 1) * size] for step in range(self.ranks.largest(-(-len(rows) // size))))
        shares = [Share(some, len(some)) for some in pieces]
        for share, in_flight in zip(shares, run_ahead(batches.make, shares, self.features.threads), strict=True):
            inputs = self.inputs(batch := in_flight.claim())
            if share.size:
                yield share.rows[:, NODE].copy(), self.network.pooled(batch, inputs), batch.y

    def _pooled_with_repeats(self, graphs: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """As `_pooled`, in the order of `graphs`. A batch can hold a graph only once."""
        first = np.sort(np.unique(graphs, return_index=True)[1])
        pooled = self._pooled(np.stack([graphs[first]] * 3, axis=1))  # as seed rows; their keys are not used
        if len(first) == len(graphs):
            yield from ((nodes, h) for nodes, h, _ in pooled)
            return
        place = np.argsort(graphs[first])[np.unique(graphs, return_inverse=True)[1]]
        yield graphs, torch.cat([h for _, h, _ in pooled])[place]

    def evaluate(self, split: Split) -> Metrics:
        results = ((self.network.head(h), y) for _, h, y in self._pooled(self._own_seeds(split)))
        return self.network.objective.measure(results, self.ranks)

    def predict(self, request: PredictConfig, asked: Asked) -> Rows:
        import pyarrow as pa

        from graphshard.trainer.tasks.predictions import UserIds, vectors
        from graphshard.trainer.tasks.queries import Queries

        if request.embeddings and self.config.model not in BUILT_IN_MODELS:
            raise InputError("--embeddings of graphs needs a built-in model.")
        placement, ids = self.ranks.placement, UserIds(self.client, self._type)
        if request.queries:
            found = Queries(asked, request.queries, self.assembler, self.ranks).find("id", self._type)
            graphs = np.array_split(found, self.ranks.size)[self.ranks.rank]
        else:
            graphs = ids.nodes()[placement.local_rank :: placement.trainers_per_host]
        for nodes, h in self._pooled_with_repeats(graphs):
            columns = {"id": ids.of(nodes), **self.network.objective.columns(self.network.head(h))}
            if request.embeddings:
                columns["embedding"] = vectors(h.cpu().numpy())
            yield pa.table(columns)
