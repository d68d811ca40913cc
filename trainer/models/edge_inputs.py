"""Lets any built-in layer read its edges' ages and features."""

import torch
from torch import Tensor, nn

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.layers import Collected, Layer

_AGE_SCALES = 16  # each 1/e of the one before, from the graph's whole span of time
_WIDTH = 32


class WithEdgeInputs(Layer):
    """Adds a term to a layer's output: a linear map of the mean of a small MLP over each in-edge's own inputs."""

    span: Tensor

    def __init__(self, inner: Layer, outputs: int, graph: Manifest, timed: bool, reads_features: bool) -> None:
        super().__init__()
        self.inner, self.reads_degrees, self.reads_edge_types = inner, inner.reads_degrees, inner.reads_edge_types
        self.ages = nn.Linear(_AGE_SCALES, _WIDTH, bias=False) if timed else None
        if timed and (clock := graph.clock):  # a buffer, so that it goes with the weights to a newer graph
            self.register_buffer("span", torch.tensor(max(clock.latest - clock.earliest, 1) / 10**clock.decimals))
        featured = {str(index): kind.features for index, kind in enumerate(graph.edge_sets) if reads_features}
        self.features = nn.ModuleDict({i: nn.Linear(f.width, _WIDTH, bias=False) for i, f in featured.items() if f})
        # Only a model that matches edge types by name may tell them apart.
        self.types = nn.Embedding(len(graph.edge_types) if inner.reads_edge_types else 1, _WIDTH)
        nn.init.normal_(self.types.weight, std=0.3)
        self.out = nn.Linear(_WIDTH, outputs, bias=False)

    def collect(self, block: Block, h: Tensor) -> Collected:
        edges = self.types(block.edge_type if self.reads_edge_types else torch.zeros_like(block.src))
        if self.ages:
            assert block.age is not None
            scales = torch.arange(_AGE_SCALES, device=h.device)
            edges = edges + self.ages((-(block.age / self.span).log()[:, None] - scales).sigmoid())
        for index, linear in self.features.items():
            rows = linear(block.edge_features[int(index)])
            edges = edges.index_add(0, block.edge_rows[int(index)], rows.to(edges.dtype))
        total = edges.new_zeros((block.num_dst, _WIDTH)).index_add(0, block.dst, edges.relu())
        return total, block.indptr.diff(), *self.inner.collect(block, h)

    def merge(self, first: Collected, second: Collected) -> Collected:
        return first[0] + second[0], first[1] + second[1], *self.inner.merge(first[2:], second[2:])

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count, *rest = collected
        return self.inner.update(tuple(rest), block, own) + self.out(total / count.clamp(min=1)[:, None])
