"""Models with several outputs, or with a loss of their own."""

from collections import namedtuple

import torch.nn.functional as F
from torch import nn

Heads = namedtuple("Heads", "answer rebuilt")


class OneHead(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.answer = nn.Linear(in_features, out_features)
        self.rebuild = nn.Linear(in_features, in_features)

    def forward(self, x, edge_index):
        return self.answer(x)


class TwoHeads(OneHead):
    def forward(self, x, edge_index):
        return self.answer(x), self.rebuild(x) - x


class KeepsALossLayer(OneHead):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.loss = nn.MSELoss()


class CrossEntropy(TwoHeads):
    def loss(self, outputs, y):
        return F.cross_entropy(outputs[0], y)


class ByName(OneHead):
    def forward(self, x, edge_index):
        return {"logits": self.answer(x), "rebuilt": self.rebuild(x)}

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs["logits"], batch.y, reduction="none")


class Named(OneHead):
    def forward(self, x, edge_index):
        return Heads(self.answer(x), self.answer(x))

    def loss(self, outputs, y, rows):
        assert outputs.answer.equal(outputs.rebuilt[rows])
        return F.cross_entropy(outputs.rebuilt[rows], y, reduction="none")


class SquaredError(OneHead):
    def loss(self, outputs, y):
        return F.mse_loss(outputs, y)


class Rebuilds(TwoHeads):
    def loss(self, outputs, task_loss):
        return task_loss + outputs[1].square().mean()


class AsksForMore(OneHead):
    def loss(self, outputs, negatives):
        return outputs.sum()


class ReturnsAMatrix(OneHead):
    def loss(self, outputs):
        return outputs
