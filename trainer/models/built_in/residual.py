"""The residual model: an encoder for each node type, a normalised residual block for each hop, and a head."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from graphshard.trainer.config.models import WIDEST_DIRECT_INPUTS
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop.recipe import Aggregation
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.built_in.relations import (
    Summary,
    SummaryMap,
    merge_summaries,
    relation_map,
    stored_summary,
    summarise,
)
from graphshard.trainer.models.edge_inputs import with_edge_inputs
from graphshard.trainer.models.layer import Collected, Layer, Linear, ReluDropout
from graphshard.trainer.models.ops import Term, linear, mean_and_max, norm_relu_dropout
from graphshard.trainer.models.stack import Stack


class Residual(Stack):
    """Each block reads the mean, the maximum and the count of a node's neighbours in each relation.

    Most of a sample's nodes are in its outermost hop. Where it can, the first block therefore summarises their inputs
    as they are, and is itself the encoder, so that those nodes cost no matrix product.
    """

    scales_inputs = True

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__(plan, widths, outputs)
        config = plan.config
        hidden = config.hidden
        edge_types = len(plan.graph.edge_types)
        inputs = next(iter(self.widths.values()))
        if len(widths) > 1 or inputs > WIDEST_DIRECT_INPUTS * hidden:
            self.entries.extend(InputEncoder(width, config) for width in self.widths.values())
            inputs = hidden

        blocks = [ResidualBlock(inputs, hidden, edge_types, is_encoder=not self.entries)]
        blocks += [ResidualBlock(hidden, hidden, edge_types, is_encoder=False) for _ in config.fanout[1:]]
        self.set_layers([with_edge_inputs(block, hidden, plan) for block in blocks], plan)
        self.needs = replace(self.needs, undrawn=True)
        self.activation = ReluDropout(config.dropout)
        self.head = output_head(outputs, config)
        self.readout = Readout(outputs) if config.task == "graph" else None

    @classmethod
    def least_parameters(cls, plan: RunPlan, inputs: int) -> int:
        hidden = plan.config.hidden
        return inputs * hidden + (3 * len(plan.config.fanout) - 2) * hidden**2

    def finish(self, last_input: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.activation(h)
        return self.head(hidden), hidden

    def pool(self, of_nodes: Tensor, graph_of_node: Tensor, graphs: int) -> Tensor:
        assert self.readout
        return self.readout(of_nodes, graph_of_node, graphs)


class ResidualBlock(Layer):
    """The layer norm of a node's row, plus a linear map of that row, plus one of each relation's summary.

    A block that `is_encoder` reads the nodes' inputs, which it maps and does not carry over.
    """

    aggregation = Aggregation("mean and max", by_edge_type=True, counts=True)

    def __init__(self, inputs: int, outputs: int, edge_types: int, is_encoder: bool) -> None:
        super().__init__()
        self.reads_edge_types = edge_types > 1
        self.is_encoder = is_encoder
        self.own = Linear(inputs, outputs)
        self.relations = relation_map(inputs, outputs, edge_types)
        self.norm = nn.LayerNorm(outputs)

    def collect(self, block: Block, h: Tensor) -> Collected:
        if block.stored:
            return stored_summary(block, self.reads_edge_types)
        return summarise(block, h)

    def merge(self, first: Collected, second: Collected) -> Collected:
        return merge_summaries(Summary(*first), Summary(*second))

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        return self.norm(self._before_norm(Summary(*collected), own))

    def activated(self, collected: Collected, block: Block, own: Tensor, rate: float) -> Tensor:
        return norm_relu_dropout(self._before_norm(Summary(*collected), own), self.norm, rate)

    def _before_norm(self, summary: Summary, own: Tensor) -> Tensor:
        if summary.runs is None:
            assert isinstance(self.relations, SummaryMap)
            total = linear([Term(own, self.own.weight), *self.relations.terms(summary)], self.own.bias)
        else:
            total = self.relations(summary, self.own(own))
        return total if self.is_encoder else total + own


class Readout(nn.Module):
    """Summarises each small graph's nodes as a block does a node's neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.members = SummaryMap(width, width, edge_types=1)
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, of_nodes: Tensor, graph_of_node: Tensor, graphs: int) -> Tensor:
        indptr = torch.searchsorted(graph_of_node, torch.arange(graphs + 1, device=of_nodes.device))
        rows = mean_and_max(of_nodes, torch.arange(len(of_nodes), device=of_nodes.device), indptr)
        sizes = indptr.diff()
        summary = Summary(rows, sizes, torch.zeros_like(sizes))
        return self.norm(self.members(summary, self.bias.repeat(graphs, 1)))


class InputEncoder(nn.Sequential):
    """Maps one node type's inputs to the hidden width. The norm gives all types rows of one size."""

    def __init__(self, inputs: int, config: TrainConfig) -> None:
        super().__init__(Linear(inputs, config.hidden), nn.LayerNorm(config.hidden))
        self.rate = config.dropout

    def forward(self, rows: Tensor) -> Tensor:
        first, norm = self
        assert isinstance(norm, nn.LayerNorm)
        return norm_relu_dropout(first(rows), norm, self.rate if self.training else 0)


def output_head(outputs: int, config: TrainConfig) -> nn.Module:
    """An MLP from the hidden width to the outputs."""
    hidden = config.hidden
    return nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
