"""Kipf and Welling's graph convolution."""

import torch
from torch import Tensor

from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.stored_hop import stored_sum
from graphshard.trainer.models.layer import (
    Collected,
    Layer,
    estimate_full_sum,
    glorot_linear,
    sum_without_loops,
)


class Gcn(Layer):
    """It normalises by the whole graph's degrees, and gives each node exactly one self loop."""

    reads_degrees = True
    sums_inputs = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = glorot_linear(inputs, outputs)
        self.source_scale = inverse_root_with_loop
        self.aggregation = Aggregation("sum", skips_loops=True, source_scale=self.source_scale)

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            return stored_sum(block)
        return sum_without_loops(block, h, self.source_scale)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        return self.linear(normalised_sum(collected, block, own))

    def activated(self, collected: Collected, block: Block, own: Tensor, rate: float) -> Tensor:
        return self.linear(normalised_sum(collected, block, own), rate)


def inverse_root_with_loop(degree: Tensor) -> Tensor:
    return (degree + 1).rsqrt()


def normalised_sum(collected: Collected, block: Block, own: Tensor) -> Tensor:
    """Add each node's own row to its neighbours' scaled sum, and scale the result by its in-degree."""
    total, count = collected
    scales = inverse_root_with_loop(block.degree[: block.num_dst])
    in_scale, out_scale = scales.split(1, dim=1)
    with_loop = torch.addcmul(estimate_full_sum(total, count, block), own, out_scale)
    return with_loop * in_scale
