"""Makes each kind of batch: of nodes, of edges with their negatives or labels, and of whole small graphs."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from graphshard.common.hashing import Purpose, mix, stream
from graphshard.common.kernel import kernel
from graphshard.common.machine import require_memory
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_time_table, id_table, node_time_table
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch
from graphshard.trainer.loaders.maker import BatchMaker, Sampled, Share
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.sampling.neighbourhood import Excluded
from graphshard.trainer.sampling.sampler import SampleRequest, distinct_seeds
from graphshard.trainer.sampling.seeds import DST, EDGE, KEY, NODE, SRC, TYPE, Seeds
from graphshard.trainer.sampling.seen_graph import SeenGraph

_BYTES_PER_PAIR = 64  # of its index arrays alone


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
    """Makes batches of edges. Each negative replaces one end of its edge with a uniformly drawn node of that type."""

    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph, negatives: int, excludes: bool):
        """With `excludes`, a batch's own edges are kept out of its sample. With times, the rule for time does that."""
        excludes, selection = (
            excludes and not seen.timed,
            replace(selection, with_edge_ids=selection.with_edge_ids or seen.timed),
        )
        super().__init__(assembler, selection, seen, details=excludes)
        manifest, self._negatives, self._excludes = self._client.manifest, negatives, excludes
        self._first_keys = np.cumsum([0] + [edge_set.rows for edge_set in manifest.edge_sets])[manifest.set_of_type]

    def get_ready(self, seeds: Seeds, batch_size: int) -> None:
        pairs = min(batch_size, len(seeds)) * (1 + self._negatives)
        require_memory(_BYTES_PER_PAIR * pairs, "A batch's negatives", "Lower --negatives or --batch-size")
        super().get_ready(seeds, batch_size)

    def _sample(self, share: Share) -> Sampled[LinkBatch]:
        manifest, rows, move, excluded = self._client.manifest, share.rows, self.assembler.mover.move, None
        pairs = self._with_negatives(rows, stream(Purpose.NEGATIVES, *share.key))
        times = self._client.fetch(edge_time_table(manifest), rows[:, EDGE].copy()) if self._is_timed else None
        of_pairs = None if times is None else np.broadcast_to(times[:, None], pairs.shape).ravel()
        seeds, seed_times, positions = distinct_seeds(pairs.ravel(), of_pairs, manifest.num_nodes)
        if self._excludes:  # of all ranks, if the sample must not depend on how the batch is shared out
            targets = np.ascontiguousarray((share.whole_batch() if share.whole_batch else rows).T[TYPE:EDGE])
            excluded = Excluded(manifest, *targets)

        def finish(subgraph: Subgraph) -> LinkBatch:
            src, dst = map(move, positions.reshape(pairs.shape))
            y, index = self._labels(rows), move(rows[:, KEY] - self._first_keys[rows[:, TYPE]])
            return LinkBatch(y, index, self.assembler.timed(subgraph, times), share.size, share.scale, src, dst)

        return self._sampler.sample(SampleRequest(seeds, share.key, excluded, seed_times)), finish

    def _labels(self, rows: np.ndarray) -> Tensor:
        return self.assembler.mover.move(rows[:, TYPE].copy())

    def _with_negatives(self, rows: np.ndarray, state: int) -> np.ndarray:
        """Node IDs as (2, seeds, 1 + negatives)."""
        manifest = self._client.manifest
        ends, keys = _draw_negatives(rows, manifest.end_types, manifest.key_starts, self._negatives, state)
        drawn = self._client.fetch(id_table(manifest), keys.ravel()).reshape(keys.shape)
        pairs = np.repeat(rows[:, [SRC, DST]].T[:, :, None], 1 + self._negatives, axis=2)
        for end in (0, 1):
            np.copyto(pairs[end, :, 1:], drawn, where=ends == end)
        return pairs


class EdgeBatches(LinkBatches):
    """Makes batches of edges with their labels, and no negatives."""

    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph) -> None:
        super().__init__(assembler, selection, seen, 0, excludes=True)

    def _labels(self, rows: np.ndarray) -> Tensor:
        edge_set = self._client.manifest.set_of_type[self.selection.types[0]]
        return self.assembler.edge_labels(int(edge_set), rows[:, EDGE].copy())


@kernel
def _draw_negatives(
    rows: np.ndarray, end_types: np.ndarray, key_starts: np.ndarray, count: int, state: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each edge and negative: which end is replaced, and the key of the node that replaces it."""
    ends, keys = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.int64)
    for i in range(len(rows)):
        for j in range(count):
            bits = mix(mix(state, rows[i, KEY]), j)
            kind = end_types[rows[i, TYPE], bits & 1]
            ends[i, j] = bits & 1
            keys[i, j] = key_starts[kind] + (bits >> 1) % (key_starts[kind + 1] - key_starts[kind])
    return ends, keys
