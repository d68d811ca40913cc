"""The one number of each prediction that its reasons add up to."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.config.choices import listed
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.tasks.labels import LabelTask
from graphshard.trainer.tasks.link import LinkTask
from graphshard.trainer.tasks.task import Task


class Output(ABC):
    """Takes rows as `Inference.outputs` gives them. A `choice` is the number of a class, a target or an edge type.

    Attributes:
        width: How many of the encoder's outputs it reads.
        names: Of the choices.
        description: What the number is, in a few words.
    """

    width: int
    names: list[str]
    description: str

    @abstractmethod
    def choices(self, rows: Tensor, edge_types: np.ndarray) -> np.ndarray:
        """What to explain for each seed."""

    @abstractmethod
    def values(self, rows: Tensor, choices: np.ndarray) -> Tensor:
        """Each seed's number, in float64."""


def make_output(task: Task, label: str | None = None) -> Output:
    """`label` names the class, label or target to explain for all seeds."""
    if isinstance(task, LabelTask):
        return _LabelOutput(task, label)
    assert isinstance(task, LinkTask)
    if label is not None:
        raise InputError("--label names a class or a target, and a link model has only its score. Leave it out.")
    return _LinkScore(task)


class _LinkScore(Output):
    def __init__(self, task: LinkTask) -> None:
        self._decoder = task.decoder
        self.width = task.decoder.width
        self.names = ["score"] * len(task.plan.graph.edge_types)
        self.description = "the pair's score"

    def choices(self, rows: Tensor, edge_types: np.ndarray) -> np.ndarray:
        return np.array(edge_types, np.int64)

    def values(self, rows: Tensor, choices: np.ndarray) -> Tensor:
        return self._decoder.pair_scores(rows, to_device(choices, rows.device))[:, 0].double()


class _LabelOutput(Output):
    """The calibrated log odds of a class or a label, or a target in the user's units."""

    def __init__(self, task: LabelTask, label: str | None) -> None:
        objective = task.objective
        fitted = objective.exported()
        self._network = task.network
        self._kind = objective.labels.kind
        self.width = task.network.width
        self.names = [str(name) for name in objective.names]
        ones = torch.ones(len(self.names), dtype=torch.float64)
        device = task.features.device
        self._scale = to_device(fitted.get("scale", fitted.get("spread", ones)), device)
        self._offset = to_device(fitted.get("offset", fitted.get("mean", 0 * ones)), device)
        self._log_weights = to_device(fitted.get("weights", ones).log(), device)

        if label is None and "positive" in fitted:
            label = str(fitted["positive"])
        elif label is None and self._kind == "regression":
            label = self.names[0]
        self._fixed = None if label is None else self._index_of(label)
        self.description = self._describe()

    def choices(self, rows: Tensor, edge_types: np.ndarray) -> np.ndarray:
        if self._fixed is not None:
            return np.full(len(rows), self._fixed)
        return (self._answers(rows) + self._log_weights).argmax(1).cpu().numpy()

    def values(self, rows: Tensor, choices: np.ndarray) -> Tensor:
        answers = self._answers(rows)
        columns = to_device(choices, rows.device)[:, None]
        chosen = answers.gather(1, columns)[:, 0]
        if self._kind != "class":
            return chosen
        return chosen - answers.scatter(1, columns, -torch.inf).logsumexp(1)

    def _answers(self, rows: Tensor) -> Tensor:
        return self._network.answers(rows).double() * self._scale + self._offset

    def _index_of(self, label: str) -> int:
        if label in self.names:
            return self.names.index(label)
        lower_names = [name.casefold() for name in self.names]
        if label.casefold() not in lower_names:
            raise InputError(f"--label must be one of {listed(self.names)}; not {label!r}.")
        return lower_names.index(label.casefold())

    def _describe(self) -> str:
        if self._fixed is None:
            return "the log odds of the " + ("predicted class" if self._kind == "class" else "likeliest label")
        name = self.names[self._fixed]
        return f"the predicted {name!r}" if self._kind == "regression" else f"the log odds of {name!r}"
