"""A link model in which every node has a learned vector, as in matrix factorisation and knowledge graph embeddings."""

import math

import torch
from torch import Tensor, nn

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import ALL, TrainConfig
from graphshard.trainer.features.embedded_types import embedding_width, pooled_types
from graphshard.trainer.loaders.subgraph import Block, Subgraph
from graphshard.trainer.models.encoder import Inputs
from graphshard.trainer.models.layer import Collected, Layer
from graphshard.trainer.models.ops import segment_sum
from graphshard.trainer.models.stack import Stack

_RECENT = 5  # an edge with this many newer ones has half the squared weight of the newest


class Embedding(Stack):
    """A node's learned vector, plus a linear map of any features. With a hop, plus its neighbours' pooled vectors.

    A node then has two vectors, side by side in its row: its own, and the one that it gives to its neighbours. The
    nodes of `pooled_types` have one row in common, since a user's own vector would only memorise their training edges.
    """

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__(plan, widths, outputs)
        config = plan.config
        self._featured = {kind.name: index for index, kind in enumerate(plan.graph.vertex_types) if kind.features}
        width = embedding_width(config)
        self.entries.extend(nn.Linear(self.widths[name], width, bias=False) for name in self._featured)
        self._pooled = [plan.graph.node_types[index].name for index in pooled_types(plan)]
        self.common_rows = nn.ParameterList(nn.Parameter(torch.zeros(width)) for _ in self._pooled)
        if config.fanout and config.sampling == "latest":
            self.set_layers([PoolingByAge(outputs)], plan)
        elif config.fanout:
            self.set_layers([Pooling(outputs, _largest_count(config))], plan)

    def enter(self, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        """`h` has the learned rows of the node types that have some."""
        assert isinstance(h, dict)
        rows = dict(h)
        for name, row in zip(self._pooled, self.common_rows, strict=True):
            rows[name] = row.expand(len(subgraph.rows_of_type[name]), -1)
        for (name, index), entry in zip(self._featured.items(), self.entries, strict=True):
            features = self.columns[index](subgraph.features[name])
            # Divided by the L1 norm, this term moves no further in a step than a learned vector does.
            magnitudes = features.detach() if self.training else features  # `explain` needs the whole gradient
            norms = magnitudes.abs().sum(1, keepdim=True).clamp(min=1)
            rows[name] = rows[name] + entry(features) / norms
        return subgraph.joined(rows, len(subgraph.nodes))


class Pooling(Layer):
    """The first half of a node's row, plus the sum of its n neighbours' second halves over the root of n, as in SVD++.

    Evaluation may take more neighbours than the `most` that training draws. Their mean is then scaled as that many's.
    """

    def __init__(self, width: int, most: float) -> None:
        super().__init__()
        self._width = width
        self._most = most

    def collect(self, block: Block, h: Tensor) -> Collected:
        return segment_sum(h[:, self._width :], block.src, block.indptr), block.indptr.diff()

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count = collected
        count = count.clamp(min=1).to(total.dtype)
        scale = count.clamp(max=self._most).sqrt() / count
        return own[:, : self._width] + total * scale[:, None]


class PoolingByAge(Layer):
    """As `Pooling`, where an edge weighs less the more edges of its type are newer. The weights' squares sum to 1."""

    reads_edge_types = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def collect(self, block: Block, h: Tensor) -> Collected:
        assert block.runs
        count = len(block.src)
        ends = block.runs.indptr[1:].repeat_interleave(block.runs.indptr.diff(), output_size=count)
        newer = ends - 1 - torch.arange(count, device=h.device)
        squares = _RECENT / (_RECENT + newer.to(h.dtype))
        total = segment_sum(h[:, self._width :], block.src, block.indptr, squares.sqrt())
        return total, squares.new_zeros(block.num_dst).index_add_(0, block.dst, squares)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, squares = collected
        return own[:, : self._width] + total * squares.clamp(min=1).rsqrt()[:, None]


def _largest_count(config: TrainConfig) -> float:
    """The most neighbours of one edge type that training draws."""
    (hop,) = config.fanout
    counts = list(hop.values()) if isinstance(hop, dict) else [hop]
    return math.inf if ALL in counts else max(*counts, 1)
