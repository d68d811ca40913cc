"""Users' models that would notice if their batch differed between training, evaluation and `predict`."""

import torch
from torch import nn


class Linear(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)

    def forward(self, batch, x):
        return super().forward(x)


class ByRow(nn.Module):
    """Its output is a code of each node's row and time, and it notes any label that it is shown."""

    def __init__(self, out_features):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(9.0))
        self.width = out_features
        self.labels_seen = 0

    def forward(self, batch, x):
        self.labels_seen += batch.y.numel()
        assert batch.time is None or batch.time.shape == batch.index.shape
        return self.scale * nn.functional.one_hot(batch.index % self.width, self.width)


class Cheb(nn.Module):
    """ChebConv counts each node's out-edges in `edge_index`."""

    def __init__(self, in_features, out_features):
        from torch_geometric.nn import ChebConv

        super().__init__()
        self.conv = ChebConv(in_features, out_features, K=3)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)

    whole = forward


class ChebOnData(Cheb):
    def forward(self, data):
        return self.conv(data.x, data.edge_index)


class ChebOnBatch(Cheb):
    def forward(self, batch, x):
        return self.conv(x, batch.to_pyg().edge_index)


class Gcn(nn.Module):
    def __init__(self, in_features, out_features, layers):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.convs = nn.ModuleList(GCNConv(out_features if i else in_features, out_features) for i in range(layers))

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index)
        return x

    whole = forward


class TooDeep(Gcn):
    """It has one layer more than the sample has hops."""

    def __init__(self, in_features, out_features, layers):
        super().__init__(in_features, out_features, layers + 2)


class Centred(Gcn):
    """It subtracts the mean of all nodes in its batch."""

    def forward(self, x, edge_index):
        return super().forward(x - x.mean(0), edge_index)

    whole = forward


class CentredSteps(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.maps = nn.ModuleList([nn.Linear(in_features, 4), nn.Linear(4, out_features)])

    def layer_step(self, hop, block, h):
        return self.maps[hop](h - h.mean(0))[: block.num_dst_nodes()]

    def forward(self, blocks, h):
        for hop, block in enumerate(blocks):
            h = self.layer_step(hop, block, h)
        return h


class OneStep(CentredSteps):
    """One layer of two hops, whose first passes the inputs on."""

    hops_per_layer = 2

    def __init__(self, in_features, out_features):
        nn.Module.__init__(self)
        self.maps = nn.ModuleList([nn.Identity(), nn.Linear(in_features, out_features)])

    def layer_step(self, hop, block, h):
        return self.maps[hop](h)[: block.num_dst_nodes()]


class CentredGraphs(nn.Module):
    """It subtracts the mean of all graphs in its batch."""

    def __init__(self, out_features):
        super().__init__()
        self.linear = nn.Linear(1, out_features)

    def forward(self, batch, x):
        assert not batch.y.numel()
        sizes = x.new_zeros((len(batch.index), 1)).index_add(0, batch.graph_of_node, x)
        return self.linear(sizes - sizes.mean() / 2)
