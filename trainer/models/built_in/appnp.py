"""Predict, then propagate by personalised PageRank (Gasteiger et al., ICLR 2019). The hops have no weights."""

import torch
from torch import Tensor, nn

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.gcn import inverse_root_with_loop, normalised_sum
from graphshard.trainer.models.edge_inputs import with_edge_inputs
from graphshard.trainer.models.layer import Collected, Layer, ReluDropout, glorot_linear, sum_without_loops
from graphshard.trainer.models.stack import Stack

RESTART = 0.1  # the share of a node's own encoding in each hop's result


class Appnp(Stack):
    """An encoder for each node type, hops that smooth its rows over the edges, and a linear head."""

    scales_inputs = True

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__(plan, widths, outputs)
        config = plan.config
        for width in self.widths.values():
            self.entries.append(nn.Sequential(glorot_linear(width, config.hidden), ReluDropout(config.dropout)))
        inner = [Propagation(config.hidden, is_last=False) for _ in config.fanout[1:]]
        last = with_edge_inputs(Propagation(config.hidden, is_last=True), config.hidden, plan)
        self.set_layers([*inner, last], plan)
        self.head = glorot_linear(config.hidden, outputs)

    def finish(self, last_input: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(h), h


class Propagation(Layer):
    """One hop. Between hops, a row holds the node's smoothed values and then its own encoding."""

    reads_degrees = True
    is_activated = False

    def __init__(self, width: int, is_last: bool) -> None:
        super().__init__()
        self.width = width
        self.is_last = is_last

    def collect(self, block: Block, h: Tensor) -> Collected:
        return sum_without_loops(block, h[:, : self.width], inverse_root_with_loop)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        encoding = own[:, -self.width :]
        smoothed = (1 - RESTART) * normalised_sum(collected, block, own[:, : self.width]) + RESTART * encoding
        if self.is_last:
            return smoothed
        return torch.cat([smoothed, encoding], 1)
