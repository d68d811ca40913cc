"""GraphSAGE with the mean aggregator."""

from torch import Tensor

from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.stored_hop import stored_mean
from graphshard.trainer.models.layer import (
    Collected,
    Layer,
    glorot_linear,
    neighbour_sum,
)
from graphshard.trainer.models.ops import Term, linear


class Sage(Layer):
    """A linear map of the node itself, plus one of the mean of its neighbours."""

    sums_inputs = True
    aggregation = Aggregation("mean")

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.own = glorot_linear(inputs, outputs)
        self.neighbours = glorot_linear(inputs, outputs, bias=False)

    @classmethod
    def matrices(cls, config: TrainConfig, edge_types: int) -> int:
        return 2

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            return stored_mean(block)
        return neighbour_sum(block, h, None, block.indptr.diff())

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        return linear(self._terms(collected, own), self.own.bias)

    def activated(self, collected: Collected, block: Block, own: Tensor, rate: float) -> Tensor:
        return linear(self._terms(collected, own), self.own.bias, rate)

    def _terms(self, collected: Collected, own: Tensor) -> list[Term]:
        total, count = collected
        return [Term(own, self.own.weight), Term(total, self.neighbours.weight, divisor=count.clamp(min=1))]
