"""Makes each kind of batch: of nodes, of edges with their negatives or labels, and of whole small graphs."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.common.machine import require_memory
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_time_table, node_time_table
from graphshard.trainer.config.settings import NegativeSource
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch
from graphshard.trainer.loaders.maker import BatchMaker, Sampled, Share
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.sampling.negatives import Negatives
from graphshard.trainer.sampling.neighbourhood import Excluded
from graphshard.trainer.sampling.sampler import SampleRequest, distinct_seeds
from graphshard.trainer.sampling.seeds import EDGE, KEY, NODE, TYPE, Seeds
from graphshard.trainer.sampling.seen_graph import SeenGraph

_BYTES_PER_PAIR = 128  # of its index arrays alone


class NodeBatches(BatchMaker[Batch]):
    def _sample(self, share: Share) -> Sampled[Batch]:
        nodes, (kind,) = np.ascontiguousarray(share.rows[:, NODE]), self.selection.types
        times = self._client.fetch(node_time_table(), nodes) if self._is_timed else None

        def finish(subgraph: Subgraph) -> Batch:
            index = self.assembler.mover.move(share.rows[:, KEY] - self._client.manifest.key_starts[kind])
            return Batch(
                self.assembler.labels(kind, nodes),
                index,
                self.assembler.timed(subgraph, times),
                share.size,
                share.scale,
            )

        return self._sampler.sample(SampleRequest(nodes, share.key, times=times)), finish


class GraphBatches(BatchMaker[GraphBatch]):
    def get_ready(self, seeds: Seeds, batch_size: int) -> None:
        """Fills no cache: a small graph lies within one part."""

    def _sample(self, share: Share) -> Sampled[GraphBatch]:
        manifest, assembler, (graph_type,) = self._client.manifest, self.assembler, self.selection.types
        graphs = np.ascontiguousarray(share.rows[:, NODE])
        members = self._client.sample(graphs, Query(members=True))

        def finish(subgraph: Subgraph) -> GraphBatch:
            y, types = assembler.labels(graph_type, graphs), manifest.types_of(subgraph.nodes)
            labelled = [(index, kind.name) for index, kind in enumerate(manifest.vertex_types) if kind.labels]
            node_y = {name: assembler.labels(index, subgraph.nodes[types == index]) for index, name in labelled}
            index = assembler.mover.move(share.rows[:, KEY] - manifest.key_starts[graph_type])
            owners = assembler.mover.move(np.repeat(np.arange(len(graphs)), members.counts))
            return GraphBatch(y, index, subgraph, share.size, share.scale, owners, node_y)

        return self._sampler.sample(SampleRequest(members.src)), finish


class LinkBatches(BatchMaker[LinkBatch]):
    """Makes batches of edges. Each negative replaces one end of its edge with another node of that type."""

    def __init__(
        self,
        assembler: Assembler,
        selection: Selection,
        seen: SeenGraph,
        negatives: int,
        excludes: bool,
        source: NegativeSource = "uniform",
    ):
        """With `excludes`, a batch's own edges are kept out of its sample. With times, the rule for time does that."""
        excludes, selection = (
            excludes and not seen.timed,
            replace(selection, with_edge_ids=selection.with_edge_ids or seen.timed),
        )
        super().__init__(assembler, selection, seen, details=excludes)
        manifest, self._excludes = self._client.manifest, excludes
        self._negatives = Negatives(self._client, assembler.features.placement, negatives, source)
        self._first_keys = np.cumsum([0] + [edge_set.rows for edge_set in manifest.edge_sets])[manifest.set_of_type]

    def get_ready(self, seeds: Seeds, batch_size: int) -> None:
        pairs = min(batch_size, len(seeds)) * (1 + self._negatives.count)
        require_memory(_BYTES_PER_PAIR * pairs, "A batch's negatives", "Lower --negatives or --batch-size")
        super().get_ready(seeds, batch_size)

    def _sample(self, share: Share) -> Sampled[LinkBatch]:
        manifest, rows, move, excluded = self._client.manifest, share.rows, self.assembler.mover.move, None
        times = self._client.fetch(edge_time_table(manifest), rows[:, EDGE].copy()) if self._is_timed else None
        batch = share.whole_batch or rows.view  # of all ranks, if the sample must not depend on how it is shared out
        pairs = self._negatives.pairs(rows, times, stream(Purpose.NEGATIVES, *share.key), batch)
        of_pairs = None if times is None else np.broadcast_to(times[:, None], pairs.shape).ravel()
        seeds, seed_times, positions = distinct_seeds(pairs.ravel(), of_pairs, manifest.num_nodes)
        if self._excludes:
            excluded = Excluded(manifest, *np.ascontiguousarray(batch().T[TYPE:EDGE]))

        def finish(subgraph: Subgraph) -> LinkBatch:
            src, dst = map(move, positions.reshape(pairs.shape))
            y, index = self._labels(rows), move(rows[:, KEY] - self._first_keys[rows[:, TYPE]])
            return LinkBatch(y, index, self.assembler.timed(subgraph, times), share.size, share.scale, src, dst)

        return self._sampler.sample(SampleRequest(seeds, share.key, excluded, seed_times)), finish

    def _labels(self, rows: np.ndarray) -> Tensor:
        return self.assembler.mover.move(rows[:, TYPE].copy())


class EdgeBatches(LinkBatches):
    """Makes batches of edges with their labels, and no negatives."""

    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph) -> None:
        super().__init__(assembler, selection, seen, 0, excludes=True)

    def _labels(self, rows: np.ndarray) -> Tensor:
        edge_set = self._client.manifest.set_of_type[self.selection.types[0]]
        return self.assembler.edge_labels(int(edge_set), rows[:, EDGE].copy())
