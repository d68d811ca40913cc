"""Summarises a node's neighbours in each relation by their mean, maximum and count, and maps those to one row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.loaders.subgraph import Block, TypeRuns
from graphshard.trainer.models.built_in.stored_hop import edge_types_of
from graphshard.trainer.models.ops import Term, linear, mean_and_max, segment_sum

MOST_FULL_RELATIONS = 32  # with more edge types than this, they share one matrix
_COUNT_COLUMNS = 3
# Maxima are large, and much alike for all nodes. At full size, Adam's steps on their weights would drown all else.
MAXIMUM_SCALE = 0.2


class Summary(NamedTuple):
    """A row for each run of edges with one destination and type. With one edge type, a row for each destination."""

    rows: Tensor  # the neighbours' mean, and then their maximum
    drawn: Tensor  # how many edges those are over
    undrawn: Tensor  # how many more there were to draw
    runs: TypeRuns | None = None
    types: Tensor | None = None  # of each run


def summarise(block: Block, h: Tensor) -> Summary:
    """The summary of each destination's neighbours. `h` has a row for each source node."""
    indptr = block.runs.indptr if block.runs else block.indptr
    types = block.edge_type[indptr[:-1]] if block.runs else None
    drawn = indptr.diff()
    undrawn = torch.zeros_like(drawn)
    if block.undrawn is not None:
        of_first_edge = F.pad(block.undrawn, (0, 1))[indptr[:-1]]
        undrawn = of_first_edge * (drawn > 0)
    return Summary(mean_and_max(h, block.src, indptr), drawn, undrawn, block.runs, types)


def stored_summary(block: Block, is_typed: bool) -> Summary:
    """As `summarise`, from a stored hop on one node type. Each node has a run in each relation, even an empty one."""
    assert block.stored
    counts = torch.cat([aggregate.count for aggregate in block.stored if aggregate.count is not None])
    if not is_typed:
        return Summary(block.stored[0].values, counts, torch.zeros_like(counts))
    nodes = block.num_dst
    types = edge_types_of(block)
    indptr = torch.arange(len(counts) + 1, device=counts.device)
    order = indptr[:-1]
    runs = TypeRuns(indptr, order, order % max(nodes, 1), types, (nodes,) * len(types))
    rows = torch.cat([aggregate.values for aggregate in block.stored])
    return Summary(rows, counts, torch.zeros_like(counts), runs, types[:, None].expand(-1, nodes).flatten())


def merge_summaries(first: Summary, second: Summary) -> Summary:
    """The summary of two successive chunks of one node's edges."""
    rows = torch.cat([first.rows, second.rows])
    drawn = torch.cat([first.drawn, second.drawn])
    undrawn = torch.cat([first.undrawn, second.undrawn])
    index = torch.arange(len(rows), device=rows.device)
    indptr = torch.arange(2, device=rows.device) * len(rows)
    runs = None
    types = None
    if first.types is not None and second.types is not None:
        runs = TypeRuns.of(indptr, torch.cat([first.types, second.types]))
        indptr = runs.indptr
        types = runs.types  # one node has one run of each type

    means, maxima = rows.chunk(2, dim=1)
    all_drawn = F.pad(drawn.cumsum(0), (1, 0))[indptr].diff()
    mean = segment_sum(means, index, indptr, drawn) / all_drawn[:, None]
    _, maximum = mean_and_max(maxima, index, indptr).chunk(2, dim=1)
    return Summary(torch.cat([mean, maximum], 1), all_drawn, undrawn[indptr[:-1]], runs, types)


def relation_map(inputs: int, outputs: int, edge_types: int) -> nn.Module:
    """A module that takes a `Summary` and a row for each destination, and adds the relations' messages to the rows."""
    if edge_types > MOST_FULL_RELATIONS:
        return SharedSummaryMap(inputs, outputs, edge_types)
    return SummaryMap(inputs, outputs, max(edge_types, 1))


class SummaryMap(nn.Module):
    """Each relation has its own matrix."""

    def __init__(self, inputs: int, outputs: int, edge_types: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_initial_matrices(edge_types, inputs, outputs))
        self.counts = nn.Parameter(_initial_count_weights(edge_types, outputs))

    def terms(self, summary: Summary) -> list[Term]:
        """With one edge type, the messages are these terms of a linear map."""
        weight = _with_damped_maximum(self.weight)
        return [Term(summary.rows, weight[0].T), Term(_count_code(summary), self.counts[0].T)]

    def forward(self, summary: Summary, total: Tensor) -> Tensor:
        runs = summary.runs
        if runs is None:
            return total + linear(self.terms(summary), None)
        matrices = torch.cat([_with_damped_maximum(self.weight), self.counts], 1).index_select(0, runs.types)
        if not runs.counts:
            # The weights still take part, or DDP would make the host wait to learn who used them.
            return total + matrices.sum().to(total.dtype)
        by_type = torch.cat([summary.rows, _count_code(summary)], 1).index_select(0, runs.order).split(runs.counts)
        messages = [
            linear([Term(rows, matrix.T)], None) for rows, matrix in zip(by_type, matrices.unbind(), strict=True)
        ]
        return total.index_add(0, runs.dst, torch.cat(messages).to(total.dtype))


class SharedSummaryMap(nn.Module):
    """Each relation scales the columns of its summary, and all share one matrix. So a relation costs only vectors."""

    def __init__(self, inputs: int, outputs: int, edge_types: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(1 + torch.randn(edge_types, 2 * inputs) / 2)
        self.weight = nn.Parameter(_initial_matrices(1, inputs, outputs))
        self.counts = nn.Parameter(_initial_count_weights(edge_types, outputs))

    def forward(self, summary: Summary, total: Tensor) -> Tensor:
        runs = summary.runs
        assert runs and summary.types is not None
        dst = torch.empty_like(runs.dst).index_copy_(0, runs.order, runs.dst)
        scaled = summary.rows * self.scales.index_select(0, summary.types)
        code = _count_code(summary)
        of_counts = (code[:, :, None] * self.counts.index_select(0, summary.types)).sum(1)

        summed = scaled.new_zeros((len(total), scaled.shape[1])).index_add(0, dst, scaled)
        messages = summed @ _with_damped_maximum(self.weight)[0]
        messages = messages.to(of_counts.dtype).index_add(0, dst, of_counts)
        # A node of many relations must not drown its own row.
        relations = code.new_zeros(len(total)).index_add(0, dst, code[:, 0])
        return total + messages * relations.clamp(min=1).rsqrt()[:, None]


def _count_code(summary: Summary) -> Tensor:
    """For a count n: 1, log n and 1/n, or zeros if n is 0. With 1/n, a threshold on a sum is linear in the mean."""
    count = (summary.drawn + summary.undrawn).to(summary.rows.dtype)
    is_present = count.clamp(max=1)
    count = count.clamp(min=1)
    return torch.stack([is_present, count.log(), is_present / count], 1)


def _with_damped_maximum(matrices: Tensor) -> Tensor:
    of_mean, of_maximum = matrices.chunk(2, dim=1)
    return torch.cat([of_mean, MAXIMUM_SCALE * of_maximum], 1)


def _initial_matrices(edge_types: int, inputs: int, outputs: int) -> Tensor:
    """A mean starts with about the weight of the node's own row, and a maximum with none."""
    matrices = torch.zeros(edge_types, 2 * inputs, outputs)
    bound = (inputs * edge_types**0.5) ** -0.5
    matrices[:, :inputs].uniform_(-bound, bound)
    return matrices


def _initial_count_weights(edge_types: int, outputs: int) -> Tensor:
    return torch.randn(edge_types, _COUNT_COLUMNS, outputs) / 10
