"""`Objective`: all that training, evaluation and `predict` know about a kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.objectives.tally import Sums, Tally
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa

TrainingLabels = Callable[[], Iterable[Tensor]]  # gives this rank's labels of the train split, some at a time
Results = Iterator[tuple[Tensor, Tensor]]  # this rank's batches of (outputs, labels)


class Objective(nn.Module, ABC):
    """The loss, the metrics and the prediction columns of one kind of label.

    `outputs` always has a row for each seed, and a column for each of `names`. A subclass must define `forward` and
    `columns`. With `sums` and `metrics` it reports more than the loss.
    """

    def __init__(self, labels: Labels, config: TrainConfig) -> None:
        super().__init__()
        self.labels = labels
        self.names = labels.names
        self._kind = config.label_kind or labels.kind
        self._calibrates = config.calibrate
        self._last_tally: Tally | None = None

    @abstractmethod
    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss of each seed."""

    @abstractmethod
    def columns(self, outputs: Tensor) -> dict[str, "pa.Array"]:
        """The columns of the predictions table, in the user's own names and units."""

    def targets(self, y: Tensor) -> Tensor:
        """The labels in the units of the outputs."""
        return y

    def sums(self, outputs: np.ndarray, y: np.ndarray) -> Sums:
        """Figures of one batch, which may be empty. They are added up over all batches and ranks."""
        return {}

    def questions(self, outputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores and true answers of one batch's yes-or-no questions, as `Tally` keeps them."""
        nothing = np.empty((len(y), 0))
        return nothing, nothing

    def metrics(self, tally: Tally) -> Metrics:
        """A collective: a split's metrics, other than the loss."""
        return {}

    def summary(self, tally: Tally, training_labels: TrainingLabels, ranks: Ranks) -> dict[str, Any]:
        """A collective: what a constant guess would score on a split, and any scores for each class."""
        return {}

    def fit(self, training_labels: TrainingLabels, ranks: Ranks) -> None:
        """A collective, before the first step: settle whatever depends on the training labels."""

    def calibrating(self, results: Results, ranks: Ranks) -> Results:
        """A collective: pass on the validation split's batches, and fit the probabilities to them."""
        return results

    @cached_property
    def name_column(self) -> "pa.Array":
        """The `names`. Made once, as that is a twentieth of the cost of scoring one ID."""
        import pyarrow as pa

        return pa.array(self.names)

    def remark(self) -> str | None:
        """What the user must know in order to read the metrics and predictions."""
        return None

    def exported(self) -> dict[str, Any]:
        """Plain values and tensors that give the outputs their meaning, for model.pt."""
        return {"kind": self._kind, "names": list(self.names)}

    def measure(self, results: Iterable[tuple[Tensor, Tensor]], ranks: Ranks, is_validation: bool = False) -> Metrics:
        """A collective: the metrics of a split, from this rank's batches. The validation split also calibrates."""
        if is_validation and self._calibrates:
            results = self.calibrating(iter(results), ranks)
        no_outputs = np.empty((0, len(self.names)))
        sums = self.sums(no_outputs, self._no_labels())
        questions = [self.questions(no_outputs, self._no_labels())]
        seeds = 0
        loss = 0.0
        for outputs, y in results:
            seeds += len(y)
            loss += float(self(outputs, y).sum(dtype=torch.float64))
            host_outputs = outputs.cpu().numpy().astype(np.float64)
            host_labels = y.cpu().numpy()
            batch_sums = self.sums(host_outputs, host_labels)
            sums = {name: total + batch_sums[name] for name, total in sums.items()}
            questions.append(self.questions(host_outputs, host_labels))

        count, total_loss = ranks.sum(np.array([seeds, loss]))
        if not count:
            return {}
        tally = Tally(
            count=int(count),
            sums={name: ranks.sum(np.asarray(total, np.float64)) for name, total in sums.items()},
            scores=np.concatenate([scores for scores, _ in questions]),
            answers=np.concatenate([answers for _, answers in questions]),
            ranks=ranks,
        )
        self._last_tally = tally
        metrics = {**self.metrics(tally), "loss": total_loss / count}
        return {name: float(value) for name, value in metrics.items()}

    def breakdown(self, training_labels: TrainingLabels, ranks: Ranks) -> dict[str, Any]:
        """A collective: the content of breakdown.json, for the split that was measured last."""
        assert self._last_tally is not None
        return self.summary(self._last_tally, training_labels, ranks)

    def _no_labels(self) -> np.ndarray:
        """The labels of no seeds. A rank that has none of a split's seeds needs them for the shapes of its sums."""
        if self.labels.kind == "class":
            return np.empty(0, np.int64)
        return np.empty((0, len(self.names)))


def mean_over_known(losses: Tensor, y: Tensor) -> Tensor:
    """Each row's mean of `losses`, over the cells whose label is not NaN."""
    is_known = ~y.isnan()
    return (losses * is_known).sum(1) / is_known.sum(1).clamp(min=1)
