"""Users' models of each kind that `--model` takes. `whole` is each one's output on an entire graph."""

import dgl
import dgl.nn
import torch
from torch import nn


class Blocks(nn.Module):
    def __init__(self, in_features, hidden, out_features):
        super().__init__()
        self.convs = nn.ModuleList(
            dgl.nn.SAGEConv(*io, "mean") for io in ((in_features, hidden), (hidden, out_features))
        )

    def forward(self, blocks, x):
        return self.convs[1](blocks[1], self.convs[0](blocks[0], x).relu())

    def whole(self, graph, x):
        return self([graph, graph], x)


class LayerWise(Blocks):
    def layer_step(self, hop, block, h):
        return self.convs[hop](block, h.relu() if hop else h)


class Cheb(nn.Module):
    """Takes one graph, and spans two hops in a layer."""

    hops_per_layer = 2

    def __init__(self, in_features, out_features, layers):
        super().__init__()
        assert layers == 1
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, graph, x):
        return self.linear(dgl.ops.copy_u_mean(graph, dgl.ops.copy_u_mean(graph, x)))

    whole = forward


class Pyg(nn.Module):
    def __init__(self, in_features, out_features):
        from torch_geometric.nn import SAGEConv

        super().__init__()
        self.conv = SAGEConv(in_features, out_features)

    def forward(self, batch, x):
        return self.conv(x, batch.to_pyg().edge_index)

    def whole(self, graph, x):
        return self.conv(x, torch.stack(graph.edges()))


class Dense(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(in_features), nn.Linear(in_features, out_features))

    def forward(self, batch, x):
        return self.net(x)

    whole = forward


class Hetero(nn.Module):
    def __init__(self, in_features, hidden, out_features, schema):
        super().__init__()
        sizes = ((in_features, hidden), (dict.fromkeys(in_features, hidden), out_features))
        self.convs = nn.ModuleList(
            dgl.nn.HeteroGraphConv(
                {name: dgl.nn.SAGEConv((w[src], w[dst]), out, "mean") for src, name, dst in schema.edge_types}
            )
            for w, out in sizes
        )

    def forward(self, blocks, x):
        return self.convs[1](blocks[1], {name: h.relu() for name, h in self.convs[0](blocks[0], x).items()})


class Readout(nn.Module):
    def __init__(self, out_features, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(1, out_features), scale

    def forward(self, graph, x):
        graph.ndata["h"] = dgl.ops.copy_e_sum(graph, graph.edata["x"]) - self.scale * x
        return self.linear(dgl.sum_nodes(graph, "h"))
