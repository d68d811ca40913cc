"""Dense layers around DGL's NNConv, which makes each edge's matrix from that edge's features.

graphshard train parts/ --out run/ --task link --model mpnn.py:Mpnn --hidden 16
"""

import dgl.nn
import torch
from torch import nn

import graphshard as gs


class Mpnn(nn.Module):
    def __init__(self, in_features: int, hidden: int, out_features: int, layers: int, schema: gs.Schema) -> None:
        super().__init__()
        (edge_width,) = schema.edge_feature_widths.values()

        def matrices() -> nn.Module:
            return nn.Sequential(nn.Linear(edge_width, 8), nn.Tanh(), nn.Linear(8, hidden * hidden))

        self.enter = nn.Linear(in_features, hidden)
        self.convs = nn.ModuleList(
            dgl.nn.NNConv(hidden, hidden, matrices(), "mean", residual=True) for _ in range(layers)
        )
        self.leave = nn.Sequential(nn.ReLU(), nn.Linear(hidden, out_features))

    def layer_step(self, hop: int, block: dgl.DGLGraph, h: torch.Tensor) -> torch.Tensor:
        """With this method, evaluation and `predict` compute each node once a layer."""
        h = self.convs[hop](block, h.relu() if hop else self.enter(h), block.edata["x"])
        return self.leave(h) if hop == len(self.convs) - 1 else h

    def forward(self, blocks: list, h: torch.Tensor) -> torch.Tensor:
        for hop, block in enumerate(blocks):
            h = self.layer_step(hop, block, h)
        return h
