"""Batches of whole small graphs."""

import numpy as np

from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.choices import choose_split, require_graphs
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.loaders.assembler import Assembler, Needs
from graphshard.trainer.loaders.batch import GraphBatch
from graphshard.trainer.loaders.loader import Loader, Share
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.supervisor import Runtime
from graphshard.trainer.sampling.neighbourhood import sample_neighbourhood
from graphshard.trainer.sampling.seeds import KEY, NODE
from graphshard.trainer.sampling.seen_graph import SeenGraph


class GraphLoader(Loader[GraphBatch]):
    """Yields a split's graphs, each with all of its nodes and edges."""

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        batch_size: int = 128,
        shuffle: Shuffle = "local",
        seed: int = 0,
        _needs: Needs | None = None,
    ) -> None:
        selection = Selection((require_graphs(job._runtime.manifest),), choose_split(split))
        super().__init__(job, selection, SeenGraph.for_small_graphs(), batch_size, shuffle, seed, _needs)

    def _make(self, share: Share) -> GraphBatch:
        return graph_batch(self._runtime, self._assembler, share.rows, share.size, share.scale, share.cost)


def graph_batch(
    runtime: Runtime, assembler: Assembler, rows: np.ndarray, size: int, scale: float, cost: BatchCost
) -> GraphBatch:
    manifest, move = runtime.manifest, assembler.mover.move
    graph_type, graphs = require_graphs(manifest), np.ascontiguousarray(rows[:, NODE])
    with cost.timing("sample"):
        members = runtime.client.sample(graphs, Query(members=True))
        sample = sample_neighbourhood(runtime.client, members.src, [Query(details=assembler.wants_details)])
    with cost.timing("fetch"):
        y, types = assembler.labels(graph_type, graphs), manifest.types_of(sample.nodes)
        node_y = {
            kind.name: assembler.labels(index, sample.nodes[types == index])
            for index, kind in enumerate(manifest.vertex_types)
            if kind.labels
        }
    index = move(rows[:, KEY] - manifest.key_starts[graph_type])
    graph_of_node = move(np.repeat(np.arange(len(graphs)), members.counts))
    return GraphBatch(y, index, assembler.subgraph(sample, cost), size, scale, graph_of_node, node_y)
