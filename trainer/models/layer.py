"""`Layer`: one hop of a built-in model, and the sums over neighbours that most of them share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.remote_sums import Scale
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.ops import Term, WithLeadingRows, linear, relu_dropout, segment_sum

Collected = tuple[Any, ...]  # usually tensors with a row for each destination node


@dataclass(frozen=True)
class LayerShape:
    """Where a layer stands in its model: its widths, the graph's number of edge types, and whether it is the last."""

    inputs: int
    outputs: int
    edge_types: int
    is_last: bool


class Layer(nn.Module):
    """One hop. It is split into `collect` and `update`, so that inference can take a hub's edges in chunks.

    Attributes:
        reads_degrees: Whether it reads `block.degree`.
        reads_edge_types: Whether it reads `block.edge_type`, `block.type_share` or `block.runs`.
        sums_inputs: Whether `collect` reads neighbours only through `neighbour_sum`, which other hosts may then start.
        source_scale: Each neighbour's weight in that sum, from its out-degree.
        aggregation: What `collect` can take from `block.stored` in place of the edges, if it is the first layer.
        is_activated: Whether a ReLU and dropout follow it, unless it is the last.
    """

    reads_degrees = False
    reads_edge_types = False
    sums_inputs = False
    source_scale: Scale | None = None
    aggregation: Aggregation | None = None
    is_activated = True

    @classmethod
    def build(cls, shape: LayerShape, config: TrainConfig) -> list["Layer"]:
        """The hops of one layer of the model. Most layers span one."""
        return [cls(shape.inputs, shape.outputs)]

    @classmethod
    def matrices(cls, config: TrainConfig, edge_types: int) -> int:
        """The least number of weight matrices in a layer. A model that cannot fit in memory is refused by this."""
        return 1

    def collect(self, block: Block, h: Tensor) -> Collected:
        """Aggregate the messages into each destination node. `h` has a row for each source node."""
        raise NotImplementedError

    def merge(self, first: Collected, second: Collected) -> Collected:
        """Combine the results of `collect` on two chunks of the same destinations' edges."""
        return tuple(a + b for a, b in zip(first, second, strict=True))

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        """The layer's output, from the aggregated messages and the destinations' own inputs."""
        raise NotImplementedError

    def activated(self, collected: Collected, block: Block, own: Tensor, rate: float) -> Tensor:
        """`update`, followed by a ReLU and dropout. A layer may override it to do all three in one pass."""
        return relu_dropout(self.update(collected, block, own), rate)

    def forward(self, block: Block, h: Tensor, rate: float | None = None) -> Tensor:
        """The layer's output. With a `rate`, after a ReLU and dropout."""
        h, own = WithLeadingRows.apply(h, block.num_dst)
        collected = self.collect(block, h)
        if rate is None:
            return self.update(collected, block, own)
        return self.activated(collected, block, own, rate)


class ReluDropout(nn.Module):
    """`relu_dropout` as a module. It overwrites its input, and the gradient of its result."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, h: Tensor) -> Tensor:
        return relu_dropout(h, self.rate if self.training else 0)


class Linear(nn.Linear):
    """`nn.Linear`, by way of `linear`. With a `rate`, a ReLU and dropout follow in the same pass."""

    def forward(self, rows: Tensor, rate: float | None = None) -> Tensor:
        out = linear([Term(torch.atleast_2d(rows).flatten(0, -2), self.weight)], self.bias, rate)
        return out if rows.dim() == 2 else out.reshape(*rows.shape[:-1], self.out_features)


def glorot_linear(inputs: int, outputs: int, bias: bool = True) -> Linear:
    """A linear map with Glorot's initial weights and a bias of zero."""
    module = Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(module.weight)
    if bias:
        nn.init.zeros_(module.bias)
    return module


def neighbour_sum(block: Block, h: Tensor, weights: Tensor | None, count: Tensor) -> Collected:
    """The weighted sum over each destination's edges, and their `count`. Both include what other hosts have summed."""
    total = segment_sum(h, block.src, block.indptr, weights)
    summed = block.summed
    if not summed:
        return total, count
    rows = torch.cat([summed.rows, h[block.src[summed.rest]]])
    if weights is not None:
        weights = torch.cat([weights.new_ones(len(summed.dst)), weights[summed.rest]])[summed.order]
    completed = segment_sum(rows, summed.order, summed.indptr, weights)
    return total.index_copy_(0, summed.dst, completed), count.index_add(0, summed.dst, summed.counts)


def count_edges(block: Block, chosen: Tensor) -> Tensor:
    """For each destination, how many of its edges are `chosen`."""
    return torch.zeros_like(block.indptr[1:]).index_add_(0, block.dst, chosen.long())


def sum_without_loops(block: Block, h: Tensor, scale: Scale | None) -> Collected:
    """The sum over neighbours other than the node itself, each times its `scale`, and their number."""
    is_other = block.src != block.dst
    weights = is_other
    if scale is not None:
        weights = is_other * scale(block.degree[:, 1])[block.src]
    return neighbour_sum(block, h, weights, count_edges(block, is_other))


def estimate_full_sum(total: Tensor, count: Tensor, block: Block) -> Tensor:
    """Scale a sum over `count` sampled neighbours up to an unbiased estimate of the sum over all of them."""
    in_degree = block.degree[: block.num_dst, 0]
    return total * (in_degree / count.clamp(min=1))[:, None]
