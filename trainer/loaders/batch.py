"""What loaders yield. A batch's tensors are on the job's device, and stay valid while they are held."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.loaders import convert
from graphshard.trainer.loaders.subgraph import Subgraph


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Seeds with their sampled neighbourhood.

    A rank that has no seeds in a step gets a placeholder: `len(batch)` is 0, but its tensors describe a
    seed or two, so that any model can run. `mean` gives those no weight.
    """

    y: Tensor  # each seed's label, or its edge type for links; of width 0 without labels
    index: Tensor  # each seed's row in its input table
    _subgraph: Subgraph
    _size: int
    _scale: float  # ranks over seeds in the global batch, since DDP averages the ranks

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size} seeds, {len(self._subgraph.nodes)} nodes)"

    @property
    def features(self) -> dict[str, Tensor]:
        """The input nodes' features, for each node type that has some."""
        return self._subgraph.features

    @property
    def x(self) -> Tensor:
        """The input nodes' features, on a graph with one node type. The seeds' rows come first."""
        if len(self._subgraph.rows_of_type) > 1:
            raise InputError("This graph has several node types. Use batch.features, a dict by type.")
        if not self.features:
            raise InputError("This graph's nodes have no features. Learn some with graphshard.Embeddings.")
        return next(iter(self.features.values()))

    def mean(self, losses: Tensor) -> Tensor:
        """The loss whose gradient, once DDP has averaged the ranks, is the mean over the global batch."""
        if losses.shape[:1] != self.index.shape:
            raise InputError(
                f"batch.mean needs a loss for each of the {len(self.index)} seeds, and got shape "
                f"{tuple(losses.shape)}. Pass reduction='none' to the loss function."
            )
        per_seed = losses.flatten(1).mean(1) if losses.dim() > 1 else losses
        return per_seed[: self._size].sum() * self._scale

    def dgl_blocks(self, *, homogeneous: bool = False) -> list[Any]:
        """A DGL block for each hop, inputs first. Edge features are in `edata["x"]`.

        A typed graph gives heterograph blocks or, with `homogeneous`, plain ones with `edata[dgl.ETYPE]`.
        """
        return [convert.dgl_block(self._subgraph, block, homogeneous) for block in self._subgraph.blocks]

    def dgl_graph(self, *, homogeneous: bool = False) -> Any:
        """One DGL graph over all input nodes, seeds first, for layers that cannot take blocks."""
        return convert.dgl_graph(self._subgraph, homogeneous)

    def to_pyg(self) -> Any:
        """The graph of `dgl_graph` as PyG `Data`, or as `HeteroData` if it is typed."""
        return convert.pyg_data(self._subgraph)


@dataclass(frozen=True, eq=False, repr=False)
class LinkBatch(Batch):
    """Edge seeds. Column 0 of `_src` and `_dst` is the true edge, and the rest are its negatives."""

    _src: Tensor
    _dst: Tensor

    def endpoints(self, outputs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """A model's outputs at both ends of each pair, as (seeds, 1 + negatives, width). Pair 0 is true."""
        rows = self._subgraph.joined(outputs, self._subgraph.num_outputs)
        src, dst = (rows.index_select(0, end.flatten()).unflatten(0, end.shape) for end in (self._src, self._dst))
        return src, dst


@dataclass(frozen=True, eq=False, repr=False)
class GraphBatch(Batch):
    """Whole small graphs, one after another."""

    graph_of_node: Tensor  # for each node, the position of its graph in the batch
    node_y: dict[str, Tensor]  # node labels, for each node type that has some

    def dgl_graph(self, *, homogeneous: bool = False) -> Any:
        """The graphs as `dgl.batch` would join them."""
        graph = super().dgl_graph(homogeneous=homogeneous)
        convert.mark_batch(graph, self._subgraph, self.graph_of_node, len(self.index))
        return graph

    def to_pyg(self) -> Any:
        data = super().to_pyg()
        for store, rows in zip(data.node_stores, self._subgraph.rows_of_type.values(), strict=True):
            store.batch = self.graph_of_node[rows]
        return data
