"""The modules that DDP wraps. Each joins an encoder to a head, and gives a loss for each seed of a batch."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor, nn

from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.history.layout import pair_history_width
from graphshard.trainer.loaders.batch import Batch, LinkBatch, ListedBatch
from graphshard.trainer.models.encoder import Encoder, Inputs
from graphshard.trainer.models.factory import make_encoder
from graphshard.trainer.models.own_loss import with_first_output
from graphshard.trainer.models.own_model import OwnModel
from graphshard.trainer.objectives.base import Objective


class Network(nn.Module):
    """An encoder, and a head that turns its outputs and the batch into losses."""

    def __init__(self, encoder: Encoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        if isinstance(encoder, OwnModel) and encoder.own_loss and list(head.parameters()):
            encoder.own_loss.require_task_loss()

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        encoder = self.encoder
        if not (isinstance(encoder, OwnModel) and encoder.own_loss):
            return self.task_loss(encoder(batch, inputs), batch)
        outputs, returned = encoder.with_returned(batch, inputs)
        rows = (
            batch.output_rows if isinstance(batch, ListedBatch) else torch.arange(len(outputs), device=outputs.device)
        )
        y = self.targets(batch.y)
        offered = {"y": y, "task_loss": self.task_loss(outputs, batch), "rows": rows, "batch": replace(batch, y=y)}
        returned = with_first_output(returned, outputs.index_select(0, rows), encoder.node_types)
        return encoder.own_loss(returned, offered, len(batch.index))

    def task_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The built-in loss of each seed, from the encoder's outputs."""
        return self.head(outputs, batch)

    def targets(self, y: Tensor) -> Tensor:
        """A batch's labels, in the units of the outputs."""
        return y


class LabelNetwork(Network, ABC):
    """A network that learns labels.

    Attributes:
        width: How many values the encoder gives for a node or a small graph.
    """

    width: int

    @abstractmethod
    def answers(self, rows: Tensor) -> Tensor:
        """What the objective scores, from the encoder's outputs as (seeds, nodes of a seed, width)."""


class NodeNetwork(LabelNetwork):
    """The encoder's outputs are the answers."""

    head: "_NodeHead"

    def __init__(self, plan: RunPlan, objective: Objective, features: FeatureStack) -> None:
        width = len(objective.names)
        super().__init__(make_encoder(plan, width, features), _NodeHead(objective))
        self.width = width

    def answers(self, rows: Tensor) -> Tensor:
        return rows[:, 0]

    def targets(self, y: Tensor) -> Tensor:
        return self.head.objective.targets(y)


class _NodeHead(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        if isinstance(batch, ListedBatch):
            outputs = outputs.index_select(0, batch.output_rows)
        return self.objective(outputs, batch.y)


class EdgeNetwork(LabelNetwork):
    """An MLP answers from the outputs of an edge's two ends, and from any history of the pair, which ends its rows."""

    head: "_EdgeHead"

    def __init__(self, plan: RunPlan, objective: Objective, features: FeatureStack) -> None:
        width = plan.config.hidden
        figures = pair_history_width(plan)
        head = _EdgeHead(width, figures, objective)
        super().__init__(make_encoder(plan, width, features), head)
        self.width = width + figures
        self._hidden = width

    def answers(self, rows: Tensor) -> Tensor:
        hidden = self._hidden
        return self.head.answers(rows[:, 0, :hidden], rows[:, 1, :hidden], rows[:, 1, hidden:])

    def targets(self, y: Tensor) -> Tensor:
        return self.head.objective.targets(y)


class _EdgeHead(nn.Module):
    """Reads the source's row, the destination's, and their product. So it tells a to b from b to a."""

    def __init__(self, width: int, figures: int, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.mlp = _mlp(3 * width + figures, width, len(objective.names))

    def answers(self, src: Tensor, dst: Tensor, pair_history: Tensor) -> Tensor:
        return self.mlp(torch.cat([src, dst, src * dst, pair_history], 1))

    def forward(self, outputs: Tensor, batch: LinkBatch) -> Tensor:
        src, dst = batch.endpoints(outputs)
        figures = src[:, :, :0] if batch.pair_history is None else batch.pair_history
        return self.objective(self.answers(src[:, 0], dst[:, 0], figures[:, 0]), batch.y)


class GraphNetwork(LabelNetwork):
    """An MLP answers from a built-in encoder's pooled outputs. A user's model gives the answers itself."""

    def __init__(self, plan: RunPlan, objective: Objective, features: FeatureStack) -> None:
        head: nn.Module
        if plan.model.is_built_in:
            width = plan.config.hidden
            head = _mlp(width, width, len(objective.names))
        else:
            width = len(objective.names)
            head = nn.Identity()
        super().__init__(make_encoder(plan, width, features), head)
        self.objective = objective
        self.width = width

    def answers(self, rows: Tensor) -> Tensor:
        return self.head(rows[:, 0])

    def targets(self, y: Tensor) -> Tensor:
        return self.objective.targets(y)

    def task_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.objective(self.head(outputs), batch.y)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
