"""The relational graph convolution."""

import torch
from torch import Tensor, nn

from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.stored_hop import edge_types_of, over_relations
from graphshard.trainer.models.layer import (
    Collected,
    Layer,
    LayerShape,
    glorot_linear,
)
from graphshard.trainer.models.ops import batched_product, segment_sum


class Rgcn(Layer):
    """A mean for each edge type, each through its own matrix, and a self loop.

    A type's matrix is full, or a mix of `bases` shared ones, or has `blocks` blocks on its diagonal.
    """

    reads_edge_types = True
    aggregation = Aggregation("mean", by_edge_type=True)

    def __init__(self, inputs: int, outputs: int, edge_types: int, bases: int | None, blocks: int | None) -> None:
        super().__init__()
        self.blocks = 1
        if blocks and inputs % blocks == 0 and outputs % blocks == 0:
            self.blocks = blocks
        rows = inputs // self.blocks
        columns = outputs // self.blocks
        # Small enough that a node with many types of edge starts with an output of ordinary size.
        bound = (6 / (rows + columns) / max(edge_types, 1) ** 0.5) ** 0.5
        shape = (bases or edge_types, self.blocks, rows, columns)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.mixing = nn.Parameter(torch.randn(edge_types, bases) / bases**0.5) if bases else None
        self.own = glorot_linear(inputs, outputs)

    @classmethod
    def build(cls, shape: LayerShape, config: TrainConfig) -> list[Layer]:
        return [cls(shape.inputs, shape.outputs, shape.edge_types, config.bases, config.blocks)]

    @classmethod
    def matrices(cls, config: TrainConfig, edge_types: int) -> int:
        return 1 + (config.bases or edge_types) // (config.blocks or 1)

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            stored = zip(block.stored, self._matrices_of(edge_types_of(block)).unbind(), strict=True)
            return (
                over_relations(block, [self._messages(each.values, matrix).to(h.dtype) for each, matrix in stored]),
            )
        runs = block.runs
        assert runs
        means = segment_sum(h, block.src, runs.indptr, block.type_share)
        matrices = self._matrices_of(runs.types)
        total = h.new_zeros((block.num_dst, self.own.out_features))
        if not runs.counts:
            # The weights still take part, or DDP would make the host wait to learn who used them.
            return (total + matrices.sum().to(h.dtype),)
        means_by_type = means.index_select(0, runs.order).split(runs.counts)
        messages = [self._messages(rows, matrix) for rows, matrix in zip(means_by_type, matrices.unbind(), strict=True)]
        return (total.index_add(0, runs.dst, torch.cat(messages).to(h.dtype)),)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        (total,) = collected
        return total + self.own(own)

    def _messages(self, means: Tensor, matrix: Tensor) -> Tensor:
        """One edge type's means through the blocks of its matrix."""
        by_block = means.unflatten(1, (self.blocks, -1)).transpose(0, 1)
        return batched_product(by_block, matrix).transpose(0, 1).flatten(1)

    def _matrices_of(self, edge_types: Tensor) -> Tensor:
        """The blocks of each of these edge types, as (types, blocks, rows, columns)."""
        if self.mixing is None:
            return self.weight.index_select(0, edge_types)
        return torch.tensordot(self.mixing.index_select(0, edge_types), self.weight, 1)
