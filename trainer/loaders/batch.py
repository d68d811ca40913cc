"""What loaders yield. A batch's tensors are on the job's device, and stay valid while they are held."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.loaders import convert
from graphshard.trainer.loaders.subgraph import Subgraph


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """One step's seed nodes, with their sampled neighbourhood. `len(batch)` is the number of seeds.

    A rank that has no seeds in a step gets a placeholder: `len(batch)` is 0, but its tensors describe a
    seed or two, so that any model can run. `mean` gives those no weight.

    Attributes:
        y: Each seed's label, or its edge type for links. Without labels, it has width 0.
        index: Each seed's row in its input table.

    Example:
        logits = model(batch.dgl_blocks(), batch.x)
        batch.mean(F.cross_entropy(logits, batch.y, reduction="none")).backward()
    """

    y: Tensor
    index: Tensor
    _subgraph: Subgraph
    _size: int
    _scale: float  # the number of ranks divided by the global batch size, since DDP averages over ranks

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

    @property
    def neighbour_features(self) -> dict[str, Tensor]:
        """With `stored_hop`: by edge type, the neighbours' aggregate for each input node that it ends at."""
        return self._subgraph.neighbour_features

    @property
    def neighbour_x(self) -> Tensor:
        """With `stored_hop` and one edge type: for each row of `x`, the aggregate of its neighbours' rows."""
        if not self.neighbour_features:
            raise InputError("This batch has no stored hop. Give its loader stored_hop='mean', 'sum' or 'max'.")
        if len(self._subgraph.manifest.edge_types) > 1:
            raise InputError("This graph has several edge types. Use batch.neighbour_features, a dict by type.")
        return next(iter(self.neighbour_features.values()))

    @property
    def time(self) -> Tensor | None:
        """Each seed's time as float64, if seeds have times: in seconds since 1970 UTC, or in your own numbers."""
        return self._subgraph.seed_times

    @property
    def history(self) -> dict[str, Tensor]:
        """For each node type that has a history: a row of figures for each input node, as in `features`."""
        return self._subgraph.history

    def mean(self, losses: Tensor) -> Tensor:
        """Reduce per-seed losses to one, whose gradient under DDP is the mean over all ranks' seeds.

        Args:
            losses: A loss for each seed. Further dimensions are averaged.

        Example:
            batch.mean(F.cross_entropy(logits, batch.y, reduction="none")).backward()
        """
        if losses.shape[:1] != self.index.shape:
            raise InputError(
                f"batch.mean needs a loss for each of the {len(self.index)} seeds, and got shape "
                f"{tuple(losses.shape)}. Pass reduction='none' to the loss function."
            )
        per_seed = losses.flatten(1).mean(1) if losses.dim() > 1 else losses
        return per_seed[: self._size].sum() * self._scale

    def dgl_blocks(self, *, homogeneous: bool = False) -> list[Any]:
        """A DGL block for each hop, inputs first. Edge features are in `edata["x"]`, and ages in `edata["age"]`.

        Args:
            homogeneous: On a typed graph, give plain blocks with `edata[dgl.ETYPE]` instead of heterograph blocks.

        Example:
            for conv, block in zip(convs, batch.dgl_blocks()):
                h = conv(block, h)
        """
        return self._dgl_blocks.take(homogeneous)

    @cached_property
    def _dgl_blocks(self) -> convert.DglBlocks:
        return convert.DglBlocks(self._subgraph)

    def dgl_graph(self, *, homogeneous: bool = False) -> Any:
        """One DGL graph over all input nodes, seeds first, for layers that cannot take blocks.

        Args:
            homogeneous: As for `dgl_blocks`.

        Example:
            logits = cheb_conv(batch.dgl_graph(), batch.x)[: len(batch.index)]
        """
        return convert.dgl_graph(self._subgraph, homogeneous)

    def to_pyg(self) -> Any:
        """The graph of `dgl_graph` as PyG `Data`, or as `HeteroData` if it is typed.

        Example:
            data = batch.to_pyg()
            logits = model(data.x, data.edge_index)[: len(batch.index)]
        """
        return convert.pyg_data(self._subgraph)


@dataclass(frozen=True, eq=False, repr=False)
class LinkBatch(Batch):
    """A `Batch` whose seeds are edges, each with its negatives. See `endpoints`."""

    _src: Tensor  # column 0 is the true edge, and the rest are its negatives
    _dst: Tensor
    _time: Tensor | None

    @property
    def time(self) -> Tensor | None:
        """Each seed edge's time, as `Batch.time` gives a node's."""
        return self._time

    @property
    def pair_history(self) -> Tensor | None:
        """With history: the figures of each pair's own past, as (seeds, 1 + negatives, figures)."""
        return self._subgraph.pair_history

    def endpoints(self, outputs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The source and destination vectors of each pair, both (seeds, 1 + negatives, width). Pair 0 is the edge.

        Args:
            outputs: The model's outputs on this batch: a tensor, or a dict by node type.

        Example:
            src, dst = batch.endpoints(model(batch.dgl_blocks(), batch.x))
            losses = -(src * dst).sum(2).log_softmax(1)[:, 0]
        """
        rows = self._subgraph.joined(outputs, self._subgraph.num_outputs)
        src = rows.index_select(0, self._src.flatten()).unflatten(0, self._src.shape)
        dst = rows.index_select(0, self._dst.flatten()).unflatten(0, self._dst.shape)
        return src, dst


@dataclass(frozen=True, eq=False, repr=False)
class GraphBatch(Batch):
    """A `Batch` whose seeds are small graphs, each with all of its nodes and edges.

    Attributes:
        graph_of_node: For each node, the position of its graph in the batch.
        node_y: Node labels, for each node type that has some.

    Example:
        pooled = h.new_zeros(len(batch.index), h.shape[1]).index_add(0, batch.graph_of_node, h)
    """

    graph_of_node: Tensor
    node_y: dict[str, Tensor]

    def dgl_graph(self, *, homogeneous: bool = False) -> Any:
        """The graphs as `dgl.batch` would join them. `homogeneous` is as for `dgl_blocks`."""
        graph = super().dgl_graph(homogeneous=homogeneous)
        convert.mark_batch(graph, self._subgraph, self.graph_of_node, len(self.index))
        return graph

    def to_pyg(self) -> Any:
        data = super().to_pyg()
        for store, rows in zip(data.node_stores, self._subgraph.rows_of_type.values(), strict=True):
            store.batch = self.graph_of_node[rows]
        return data


@dataclass(frozen=True, eq=False, repr=False)
class ListedBatch(Batch):
    """A `Batch` whose seeds are the labels of `train --labels`. Labels of one node and time share an output."""

    output_rows: Tensor  # for each seed


def node_batch(subgraph: Subgraph) -> Batch:
    """The batch whose seeds are the subgraph's output nodes, without labels. The subgraph must have their `index`."""
    assert subgraph.index is not None
    count = subgraph.num_outputs
    return Batch(no_labels(subgraph.index), subgraph.index, subgraph, count, 1 / max(count, 1))


def without_labels(batch: GraphBatch) -> GraphBatch:
    """The batch as a model gets it from the built-in loop, whose `y` has width 0."""
    return replace(batch, y=no_labels(batch.index))


def no_labels(index: Tensor) -> Tensor:
    """A `y` of width 0 for these seeds."""
    return torch.empty((len(index), 0), device=index.device)


def subgraph_of(batch: Batch) -> Subgraph:
    """Internal access to a batch's tensors. It is a function so that `Batch` has only its public methods."""
    return batch._subgraph  # noqa: SLF001


def prepare_dgl_blocks(batch: Batch, taken_forms: set[bool], makes_ahead: bool) -> None:
    """Have `batch.dgl_blocks` note its form in a loader's `taken_forms`. If `makes_ahead`, make those forms now."""
    blocks = batch._dgl_blocks  # noqa: SLF001
    blocks.taken_forms = taken_forms
    if makes_ahead:
        blocks.make_ahead()


def pairs_of(batch: LinkBatch) -> tuple[Tensor, Tensor]:
    """Internal access to the positions of each pair's two ends among the model's outputs."""
    return batch._src, batch._dst  # noqa: SLF001
