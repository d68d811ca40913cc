"""What the built-in models share in reading a stored hop, whose block has aggregates in place of edges."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.layer import Collected


def over_relations(block: Block, rows: Sequence[Tensor | None]) -> Tensor:
    """For each node of the block, the sum of its `rows`. They have a tensor for each of the block's aggregates."""
    assert block.stored
    total = None
    for aggregate, some in zip(block.stored, rows, strict=True):
        assert some is not None
        if aggregate.positions is None:
            total = some if total is None else total + some
            continue
        if total is None:
            total = some.new_zeros((block.num_dst, *some.shape[1:]))
        total = total.index_add_(0, aggregate.positions, some.to(total.dtype))
    assert total is not None
    return total


def stored_sum(block: Block) -> Collected:
    """What `sum_without_loops` would give on the hop's edges."""
    assert block.stored
    total = over_relations(block, [aggregate.values for aggregate in block.stored])
    return total, over_relations(block, [aggregate.count for aggregate in block.stored])


def stored_mean(block: Block) -> Collected:
    """A sum and a count whose ratio is the mean over the hop's edges."""
    assert block.stored
    if block.stored[0].count is None:  # there is only one relation
        means = block.stored[0].values
        return means, means.new_ones(len(means))
    sums = [each.values * each.count[:, None] for each in block.stored if each.count is not None]
    return over_relations(block, sums), over_relations(block, [aggregate.count for aggregate in block.stored])


def edge_types_of(block: Block) -> Tensor:
    """The edge type of each of the block's aggregates."""
    assert block.stored
    return torch.cat([aggregate.edge_type for aggregate in block.stored])
