"""A plain PyG model in the built-in loop. It needs the `pyg` extra, and not DGL.

graphshard train parts/ --out run/ --model pyg_gat.py:Gat --hidden 64 --fanout 10,10 --local-hosts 2
"""

import torch
import torch.nn.functional as F
from torch_geometric.nn import GATConv


class Gat(torch.nn.Module):
    """graphshard passes the three sizes, by name. `--model-args heads=8` sets the other argument."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int, heads: int = 4) -> None:
        super().__init__()
        self.first = GATConv(in_channels, hidden_channels // heads, heads)
        self.second = GATConv(hidden_channels // heads * heads, out_channels)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        """These two names ask for the sample as PyG tensors. The seeds are the first rows, and the rest are ignored."""
        h = F.dropout(F.elu(self.first(x, edge_index)), 0.2, self.training)
        return self.second(h, edge_index)
