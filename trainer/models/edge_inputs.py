"""Lets any built-in layer read its edges' ages and features."""

import torch
from torch import Tensor, nn

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.features.columns.codes import ColumnEmbeddings
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.layer import Collected, Layer

_AGE_SCALES = 16  # each 1/e of the one before, from the training period's span of time
_WIDTH = 32


def with_edge_inputs(layer: Layer, outputs: int, plan: RunPlan) -> Layer:
    """`layer`, with a term for its edges' own inputs if the run has any. `outputs` is its width."""
    if plan.is_timed or plan.config.edge_features:
        return WithEdgeInputs(layer, outputs, plan)
    return layer


class WithEdgeInputs(Layer):
    """Adds a term to a layer's output: a linear map of the mean of a small MLP over each in-edge's own inputs."""

    span: Tensor

    def __init__(self, inner: Layer, outputs: int, plan: RunPlan) -> None:
        super().__init__()
        graph = plan.graph
        self.inner = inner
        self.reads_degrees = inner.reads_degrees
        self.reads_edge_types = inner.reads_edge_types
        self.ages = None
        if plan.is_timed:
            assert graph.clock
            self.ages = nn.Linear(_AGE_SCALES, _WIDTH, bias=False)
            span = max(graph.clock.training_span, 1) / 10**graph.clock.decimals
            self.register_buffer("span", torch.tensor(span))  # so that it goes with the weights to a newer graph
        self.columns = nn.ModuleDict()
        self.features = nn.ModuleDict()
        for index, edge_set in enumerate(graph.edge_sets):
            if plan.config.edge_features and edge_set.features:
                columns = ColumnEmbeddings(edge_set.features)
                self.columns[str(index)] = columns
                self.features[str(index)] = nn.Linear(columns.width, _WIDTH, bias=False)
        # Only a model that matches edge types by name may tell them apart.
        self.types = nn.Embedding(len(graph.edge_types) if inner.reads_edge_types else 1, _WIDTH)
        nn.init.normal_(self.types.weight, std=0.3)
        self.out = nn.Linear(_WIDTH, outputs, bias=False)

    def collect(self, block: Block, h: Tensor) -> Collected:
        edges = self.types(block.edge_type if self.reads_edge_types else torch.zeros_like(block.src))
        if self.ages:
            edges = edges + self.ages(self._age_code(block))
        for index, linear in self.features.items():
            rows = linear(self.columns[index](block.edge_features[int(index)]))
            edges = edges.index_add(0, block.edge_rows[int(index)], rows.to(edges.dtype))
        total = edges.new_zeros((block.num_dst, _WIDTH)).index_add(0, block.dst, edges.relu())
        return total, block.indptr.diff(), *self.inner.collect(block, h)

    def merge(self, first: Collected, second: Collected) -> Collected:
        return *super().merge(first[:2], second[:2]), *self.inner.merge(first[2:], second[2:])

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count = collected[:2]
        of_nodes = self.inner.update(collected[2:], block, own)
        return of_nodes + self.out(total / count.clamp(min=1)[:, None])

    def _age_code(self, block: Block) -> Tensor:
        """For each edge and each scale of time: near 1 if the edge is much younger than that, and near 0 if older."""
        assert block.age is not None
        youth = -(block.age / self.span).log()
        scales = torch.arange(_AGE_SCALES, device=youth.device)
        return (youth[:, None] - scales).sigmoid()
