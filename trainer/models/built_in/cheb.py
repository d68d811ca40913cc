"""The Chebyshev convolution, with the Laplacian's largest eigenvalue taken as 2."""

import torch
from torch import Tensor, nn

from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.stored_hop import stored_sum
from graphshard.trainer.models.layer import (
    Collected,
    Layer,
    LayerShape,
    Linear,
    estimate_full_sum,
    sum_without_loops,
)


class ChebHop(Layer):
    """One hop of a layer. Its input is the polynomial's terms so far, side by side.

    Each hop adds the next term, and the layer's last hop mixes them all.
    """

    reads_degrees = True
    sums_inputs = True

    def __init__(self, inputs: int, outputs: int, hop: int, order: int) -> None:
        super().__init__()
        self.width = inputs
        self.hop = hop
        self.source_scale = lambda degree: degree.clamp(min=1).rsqrt()
        self.aggregation = Aggregation("sum", skips_loops=True, source_scale=self.source_scale)
        self.is_activated = hop == order - 2
        self.linear = _mixer(inputs, outputs, order) if self.is_activated else nn.Identity()

    @classmethod
    def build(cls, shape: LayerShape, config: TrainConfig) -> list[Layer]:
        return [cls(shape.inputs, shape.outputs, hop, config.order) for hop in range(config.order - 1)]

    @classmethod
    def matrices(cls, config: TrainConfig, edge_types: int) -> int:
        return config.order

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            return stored_sum(block)
        last_term = h[:, -self.width :]
        return sum_without_loops(block, last_term, self.source_scale)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count = collected
        in_scale = block.degree[: block.num_dst, :1].clamp(min=1).rsqrt()
        term = estimate_full_sum(total, count, block) * -in_scale
        if self.hop:
            term_before_last = own[:, -2 * self.width : -self.width]
            term = 2 * term - term_before_last
        return self.linear(torch.cat([own, term], dim=1))


def _mixer(inputs: int, outputs: int, order: int) -> nn.Linear:
    """The linear map from all terms to the layer's output."""
    linear = Linear(order * inputs, outputs)
    if inputs == outputs:
        # A middle layer starts by passing its input on. Otherwise sampling noise drowns a deep net's signal.
        with torch.no_grad():
            linear.weight.mul_(0.1)
            linear.weight[:, :inputs].add_(torch.eye(inputs))
    return linear
