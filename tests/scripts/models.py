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


class SeedNorm(nn.Module):
    """Its batch norm sees only the seeds."""

    def __init__(self, out_features):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, out_features))

    def forward(self, batch, x):
        return {"few": self.net(x["few"][: len(batch.index)])}


class StockGcn(nn.Module):
    """Reads in- and out-degrees, and refuses nodes without in-edges."""

    def __init__(self, in_features, hidden, out_features):
        super().__init__()
        self.convs = nn.ModuleList([dgl.nn.GraphConv(in_features, hidden), dgl.nn.GraphConv(hidden, out_features)])

    def forward(self, g, h):
        return self.convs[1](g, self.convs[0](g, h).relu())

    whole = forward


class AddsLoops(StockGcn):
    def forward(self, g, h):
        return super().forward(dgl.add_self_loop(g), h)

    whole = forward


class StockGcnOnBlocks(StockGcn):
    def forward(self, blocks, h):
        return self.convs[1](blocks[1], self.convs[0](blocks[0], h).relu())


class StockGcnLayerWise(StockGcnOnBlocks):
    def layer_step(self, hop, block, h):
        return self.convs[hop](block, h.relu() if hop else h)


class StockGat(StockGcn):
    def __init__(self, in_features, hidden, out_features):
        nn.Module.__init__(self)
        self.convs = nn.ModuleList([dgl.nn.GATConv(in_features, hidden, 1), dgl.nn.GATConv(hidden, out_features, 1)])

    def forward(self, g, h):
        return self.convs[1](g, self.convs[0](g, h).flatten(1).relu()).flatten(1)

    whole = forward


class HeteroGcn(Hetero):
    def __init__(self, in_features, hidden, out_features, schema):
        nn.Module.__init__(self)
        self.convs = nn.ModuleList(
            dgl.nn.HeteroGraphConv({name: dgl.nn.GraphConv(w[src], out) for src, name, _ in schema.edge_types})
            for w, out in ((in_features, hidden), (dict.fromkeys(in_features, hidden), out_features))
        )


class PygGcn(nn.Module):
    """As in PyG's own examples."""

    def __init__(self, in_channels, hidden_channels, out_channels):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.first, self.second = GCNConv(in_channels, hidden_channels), GCNConv(hidden_channels, out_channels)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def whole(self, graph, x):
        return PygGcn.forward(self, x, torch.stack(graph.edges()))


class PygGcnOnBatches(PygGcn):
    def __init__(self, in_features, hidden, out_features):
        super().__init__(in_features, hidden, out_features)

    def forward(self, batch, x):
        return super().forward(x, batch.to_pyg().edge_index)


class PygGcnOnData(PygGcn):
    def forward(self, data):
        return super().forward(data.x, data.edge_index)


class PygHetero(nn.Module):
    def __init__(self, in_features, out_features, schema):
        from torch_geometric.nn import HeteroConv, SAGEConv

        super().__init__()
        self.conv = HeteroConv(
            {t: SAGEConv((in_features[t[0]], in_features[t[2]]), out_features) for t in schema.edge_types}
        )

    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)


class PygReadout(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.linear = nn.Linear(1, out_features)

    def forward(self, x, edge_index, edge_attr, batch):
        from torch_geometric.nn import global_add_pool

        return self.linear(global_add_pool((-2 * x).index_add(0, edge_index[1], edge_attr), batch))


class EdgeSums(nn.Module):
    """Each user's features beside the sums of its in-edges' features, relation by relation."""

    def __init__(self, out_features):
        super().__init__()
        self.linear = nn.Linear(8, out_features)

    def forward(self, g, x):
        sums = [dgl.ops.copy_e_sum(g[name], g.edges[name].data["x"]) / 50 for name in "pqr"]
        return {"user": self.linear(torch.cat([x["user"], *sums], 1))}
