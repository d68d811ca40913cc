"""One-hop layers. Each splits into `collect` and `update`, so that a hub's edges can come in chunks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.loaders.remote_sums import Scale
from graphshard.trainer.loaders.subgraph import Block
from graphshard.trainer.models.ops import WithLeadingRows, segment_sum

Collected = tuple[Tensor, ...]


class Layer(nn.Module):
    reads_degrees = False
    reads_edge_types = False
    sums_inputs = False  # whether `collect` reads its neighbours only through `_neighbour_sum`
    source_scale: Scale | None = None  # each neighbour's weight in that sum
    is_activated = True  # whether a ReLU and dropout follow it, unless it is the last

    def collect(self, block: Block, h: Tensor) -> Collected:
        """Aggregate the messages into each destination node."""
        raise NotImplementedError

    def merge(self, first: Collected, second: Collected) -> Collected:
        """Combine the results of `collect` on two chunks of the same destinations' edges."""
        return tuple(a + b for a, b in zip(first, second, strict=True))

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        """The layer's output, from the aggregated messages and the destinations' own inputs."""
        raise NotImplementedError

    def forward(self, block: Block, h: Tensor) -> Tensor:
        h, own = WithLeadingRows.apply(h, block.num_dst)
        return self.update(self.collect(block, h), block, own)


def _glorot(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(linear.weight)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def _neighbour_sum(block: Block, h: Tensor, weights: Tensor | None, count: Tensor) -> Collected:
    """The sum over each destination's edges, and their `count`, with those added that another host has summed."""
    total = segment_sum(h, block.src, block.indptr, weights)
    if not (summed := block.summed):
        return total, count
    rows = torch.cat([summed.rows, h[block.src[summed.rest]]])
    if weights is not None:
        weights = torch.cat([weights.new_ones(len(summed.dst)), weights[summed.rest]])[summed.order]
    whole = segment_sum(rows, summed.order, summed.indptr, weights)
    return total.index_copy_(0, summed.dst, whole), count.index_add(0, summed.dst, summed.counts)


def _count_edges(block: Block, chosen: Tensor) -> Tensor:
    return torch.zeros_like(block.indptr[1:]).index_add_(0, block.dst, chosen.long())


def _sum_without_loops(block: Block, h: Tensor, scale: Scale | None) -> Collected:
    """The sum over neighbours other than the node itself, each times its `scale`, and their number."""
    is_other = block.src != block.dst
    weights = is_other if scale is None else is_other * scale(block.degree[:, 1])[block.src]
    return _neighbour_sum(block, h, weights, _count_edges(block, is_other))


def _whole_sum(collected: Collected, block: Block) -> Tensor:
    """Scale a sampled sum up to an unbiased estimate of the sum over all neighbours."""
    total, count = collected[:2]
    return total * (block.degree[: block.num_dst, 0] / count.clamp(min=1))[:, None]


class Sage(Layer):
    """GraphSAGE with the mean aggregator."""

    sums_inputs = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.own = _glorot(inputs, outputs)
        self.neighbours = _glorot(inputs, outputs, bias=False)

    def collect(self, block: Block, h: Tensor) -> Collected:
        return _neighbour_sum(block, h, None, block.indptr.diff())

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, count = collected
        mean = total.div_(count.clamp(min=1)[:, None].to(total.dtype))
        out = self.own(own)
        return out.addmm_(mean.to(out.dtype), self.neighbours.weight.T.to(out.dtype))  # saves two passes


class Gcn(Layer):
    """Kipf and Welling's convolution, with the whole graph's degrees and exactly one self loop a node."""

    reads_degrees = sums_inputs = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = _glorot(inputs, outputs)
        self.source_scale = lambda degree: (degree + 1).rsqrt()

    def collect(self, block: Block, h: Tensor) -> Collected:
        return _sum_without_loops(block, h, self.source_scale)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        norm = (block.degree[: block.num_dst] + 1).rsqrt()
        return self.linear(torch.addcmul(_whole_sum(collected, block), own, norm[:, 1:]) * norm[:, :1])


class Gin(Layer):
    """The graph isomorphism network, with no norm in its MLP.

    Batch norm would depend on the cluster's shape, and layer norm would erase the degrees that a sum carries.
    """

    reads_degrees = sums_inputs = True

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def collect(self, block: Block, h: Tensor) -> Collected:
        return *_sum_without_loops(block, h, None), _count_edges(block, block.src == block.dst)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        return self.mlp(_whole_sum(collected, block) + own * (1 + collected[2])[:, None])


class ChebHop(Layer):
    """One hop of a Chebyshev convolution, with the Laplacian's largest eigenvalue taken as 2.

    Its input is the polynomial's terms so far, side by side. It adds the next, and the last hop mixes them.
    """

    reads_degrees = sums_inputs = True

    def __init__(self, inputs: int, outputs: int, hop: int, order: int) -> None:
        super().__init__()
        self.width, self.hop = inputs, hop
        self.source_scale = lambda degree: degree.clamp(min=1).rsqrt()
        self.is_activated = hop == order - 2
        self.linear = nn.Linear(order * inputs, outputs) if self.is_activated else nn.Identity()
        if isinstance(self.linear, nn.Linear) and inputs == outputs:
            # A middle layer starts by passing its input on. Otherwise sampling noise drowns a deep net's signal.
            with torch.no_grad():
                self.linear.weight.mul_(0.1)[:, :inputs].add_(torch.eye(inputs))

    def collect(self, block: Block, h: Tensor) -> Collected:
        return _sum_without_loops(block, h[:, -self.width :], self.source_scale)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        term = _whole_sum(collected, block) * -block.degree[: block.num_dst, :1].clamp(min=1).rsqrt()
        if self.hop:
            term = 2 * term - own[:, -2 * self.width : -self.width]
        return self.linear(torch.cat([own, term], dim=1))


class Gat(Layer):
    """Graph attention, with exactly one self loop a node. The heads are concatenated."""

    def __init__(self, inputs: int, outputs: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = _glorot(inputs, outputs, bias=False)
        self.attend_src = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, outputs // heads)))
        self.attend_dst = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, outputs // heads)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def collect(self, block: Block, h: Tensor) -> Collected:
        """A softmax in mergeable form: the weighted sum, the sum of weights, their shift, and the self term."""
        z = self.project(h).unflatten(1, (self.heads, -1))
        own = z[: block.num_dst]
        from_src, from_dst = (z * self.attend_src).sum(2), (own * self.attend_dst).sum(2)
        own_score = F.leaky_relu(from_src[: block.num_dst] + from_dst, 0.2)
        score = F.leaky_relu(from_src.index_select(0, block.src) + from_dst.index_select(0, block.dst), 0.2)
        shift = own_score.detach().scatter_reduce(0, block.dst[:, None].expand_as(score), score.detach(), "amax")
        weights = (score - shift[block.dst]).exp() * (block.src != block.dst)[:, None]
        sums = [segment_sum(z[:, head], block.src, block.indptr, weights[:, head]) for head in range(self.heads)]
        return (torch.stack(sums, 1), torch.zeros_like(shift).index_add(0, block.dst, weights), shift, own, own_score)

    def merge(self, first: Collected, second: Collected) -> Collected:
        shift = torch.maximum(first[2], second[2])
        a, b = (first[2] - shift).exp(), (second[2] - shift).exp()
        return (first[0] * a[..., None] + second[0] * b[..., None], first[1] * a + second[1] * b, shift, *first[3:])

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        total, weight, shift, own_value, own_score = collected
        own_weight = (own_score - shift).exp()
        mean = (total + own_value * own_weight[..., None]) / (weight + own_weight)[..., None]
        return mean.flatten(1) + self.bias


class Rgcn(Layer):
    """The relational convolution: a mean for each edge type, each through its own matrix, and a self loop.

    A type's matrix is full, or a mix of `bases` shared ones, or has `blocks` blocks on its diagonal.
    """

    reads_edge_types = True

    def __init__(self, inputs: int, outputs: int, edge_types: int, bases: int | None, blocks: int | None) -> None:
        super().__init__()
        self.blocks = blocks if blocks and not inputs % blocks and not outputs % blocks else 1
        rows, columns = inputs // self.blocks, outputs // self.blocks
        # Small enough that a node with many types of edge starts with an output of ordinary size.
        bound = (6 / (rows + columns) / max(edge_types, 1) ** 0.5) ** 0.5
        shape = (bases or edge_types, self.blocks, rows, columns)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.mixing = nn.Parameter(torch.randn(edge_types, bases) / bases**0.5) if bases else None
        self.own = _glorot(inputs, outputs)

    def collect(self, block: Block, h: Tensor) -> Collected:
        runs = block.runs
        assert runs
        means = segment_sum(h, block.src, runs.indptr, block.type_share)
        if self.mixing is None:
            matrices = self.weight.index_select(0, runs.types)
        else:
            matrices = torch.tensordot(self.mixing.index_select(0, runs.types), self.weight, 1)
        total = h.new_zeros((block.num_dst, self.own.out_features))
        if not runs.counts:  # the weights still take part, or DDP would make the host wait to learn who used them
            return (total + matrices.sum().to(h.dtype),)
        groups = means.index_select(0, runs.order).unflatten(1, (self.blocks, -1)).split(runs.counts)
        messages = [
            (group.transpose(0, 1) @ matrix).transpose(0, 1).flatten(1)
            for group, matrix in zip(groups, matrices.unbind(), strict=True)
        ]
        return (total.index_add(0, runs.dst, torch.cat(messages).to(h.dtype)),)

    def update(self, collected: Collected, block: Block, own: Tensor) -> Tensor:
        return collected[0] + self.own(own)
