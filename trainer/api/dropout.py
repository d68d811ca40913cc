"""`Dropout`: the built-in models' dropout, as a layer for users' models."""

import torch
from torch import Tensor, nn

from graphshard.trainer.models.ops import dropout


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, many times as fast on a CPU, where it also saves no mask. On a GPU it is torch's own.

    It follows `torch.manual_seed`, but drops other values than torch's would.

    Args:
        p: The probability that a value becomes zero.

    Example:
        self.dropout = gs.Dropout(0.5)
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)

    def forward(self, h: Tensor) -> Tensor:
        if not self.training or torch.compiler.is_compiling():
            return super().forward(h)
        return dropout(h, self.p)
