"""Two layers of GraphSAGE, of which the first reads a stored hop."""

import dgl.nn
import torch


class OnStoredMean(torch.nn.Module):
    stored_hop = "mean"

    def __init__(self, in_features, hidden, out_features, layers):
        super().__init__()
        assert layers == 1
        self.first = torch.nn.Linear(in_features, hidden)
        self.second = dgl.nn.SAGEConv(hidden, out_features, "mean")

    def forward(self, blocks, x):
        (block,) = blocks
        return self.second(block, self.first(x).relu())


class OnStoredMeanByLayer(OnStoredMean):
    def layer_step(self, hop, block, h):
        return self([block], h)
