"""The graph isomorphism network."""

from torch import Tensor, nn

from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.stored_hop import over_relations, stored_sum
from graphshard.trainer.models.layer import (
    Collected,
    Layer,
    LayerShape,
    Linear,
    count_edges,
    estimate_full_sum,
    sum_without_loops,
)


class Gin(Layer):
    """An MLP over the sum of a node and its neighbours.

    The MLP has no norm. Batch norm would depend on the cluster's shape, and layer norm would erase the degrees that a
    sum carries.
    """

    reads_degrees = True
    sums_inputs = True
    aggregation = Aggregation("sum", skips_loops=True)

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Linear(inputs, hidden), nn.ReLU(), Linear(hidden, outputs))

    @classmethod
    def build(cls, shape: LayerShape, config: TrainConfig) -> list[Layer]:
        return [cls(shape.inputs, config.hidden, shape.outputs)]

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            return *stored_sum(block), over_relations(block, [aggregate.loops for aggregate in block.stored])
        total, count = sum_without_loops(block, h, None)
        loops = count_edges(block, block.src == block.dst)
        return total, count, loops

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count, loops = collected
        return self.mlp(estimate_full_sum(total, count, block) + own * (1 + loops)[:, None])
