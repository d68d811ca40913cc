"""Labels that are one class out of several."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.objectives.base import Objective, Results, TrainingLabels
from graphshard.trainer.objectives.calibration import Calibration, TemperatureSearch, held_on_host, platt_scaling
from graphshard.trainer.objectives.columns import vectors
from graphshard.trainer.objectives.reliability import calibration_summary, reliability_sums, threshold_rows
from graphshard.trainer.objectives.tally import Sums, Tally
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa

MOST_CONFUSED_CLASSES = 256  # the confusion matrix grows with the square
_POSITIVE_NAMES = ("1", "true", "yes")


class Classes(Objective):
    """Cross-entropy over one logit for each class. Of two classes, one is the positive."""

    def __init__(self, labels: Labels, config: TrainConfig) -> None:
        super().__init__(labels, config)
        self._config = config
        self._is_binary = len(self.names) == 2
        self._class_weights: np.ndarray | None = None
        self._named_positive = _positive_by_name(labels, config.positive)
        self.positive = 1 if self._named_positive is None else self._named_positive
        self.calibration = Calibration(len(self.names))

    def fit(self, training_labels: TrainingLabels, ranks: Ranks) -> None:
        weights = self._config.class_weights
        if weights == "balanced":
            # Each class of the training split then counts the same, and the mean seed counts 1.
            counts = self._class_counts(training_labels, ranks)
            self._class_weights = counts.sum() / np.count_nonzero(counts) / counts.clip(1)
        elif weights:
            self._class_weights = np.array(weights)
        self._unweigh_probabilities()
        if self._is_binary and self._named_positive is None:
            first, second = self._class_counts(training_labels, ranks)
            self.positive = 0 if first < second else 1

    def train(self, mode: bool = True) -> "Classes":
        if mode:
            self._unweigh_probabilities()  # loaded weights may have been trained with other class weights
        return super().train(mode)

    def _unweigh_probabilities(self) -> None:
        weights = self._class_weights
        if weights is None or weights.min() == 0 or not self._calibrates:
            weights = np.ones(len(self.names))
        self.calibration.log_weights = np.log(weights)
        self.calibration.reset()

    def calibrating(self, results: Results, ranks: Ranks) -> Results:
        calibration = self.calibration
        start = 0 - calibration.log_weights
        if not self._is_binary:
            search = TemperatureSearch(start)
            for outputs, y in results:
                search.add(outputs, y)
                yield outputs, y  # the scale changes no prediction
            calibration.scale[:] = search.scale(ranks)
            return
        held = held_on_host(results)
        log_odds = torch.cat([torch.empty(0, 1), *(outputs.diff() for outputs, _ in held)])
        answers = torch.cat([torch.empty(0), *(y.float() for _, y in held)])
        scale, offset = platt_scaling(log_odds, answers[:, None], np.diff(start), ranks)
        calibration.scale[:] = scale
        calibration.offset = np.append(0, offset)
        yield from held

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        losses = F.cross_entropy(outputs, y, reduction="none")
        if self._class_weights is None:
            return losses
        weights = to_device(self._class_weights, y.device).to(losses.dtype)
        return losses * weights[y]

    def columns(self, outputs: Tensor) -> dict[str, "pa.Array"]:
        import pyarrow as pa

        logits = self.calibration(outputs).cpu()
        probabilities = logits.softmax(1).float().numpy()
        best = self._predicted(logits.numpy())
        score = probabilities[np.arange(len(best)), best]
        columns = {"prediction": self.name_column.take(best), "score": pa.array(score)}
        if self._is_binary:
            columns["probability"] = pa.array(probabilities[:, self.positive])
        else:
            columns["probabilities"] = vectors(probabilities)
        return columns

    def _predicted(self, calibrated: np.ndarray) -> np.ndarray:
        """The class whose probability times its weight is greatest."""
        return (calibrated + self.calibration.log_weights).argmax(1)

    def sums(self, outputs: np.ndarray, y: np.ndarray) -> Sums:
        classes = len(self.names)
        logits = self.calibration.on_host(outputs)
        predicted = self._predicted(logits)
        asked = np.full(len(y), self.positive) if self._is_binary else predicted
        probabilities = torch.from_numpy(logits).softmax(1).numpy()[np.arange(len(y)), asked]
        sums = {
            **reliability_sums(probabilities, y == asked),
            "correct": np.bincount(y[predicted == y], minlength=classes),
            "predicted": np.bincount(predicted, minlength=classes),
            "actual": np.bincount(y, minlength=classes),
        }
        if classes <= MOST_CONFUSED_CLASSES:
            cells = np.bincount(y * classes + predicted, minlength=classes**2)
            sums["confusion"] = cells.reshape(classes, classes)
        return sums

    def questions(self, outputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_binary:
            return super().questions(outputs, y)
        log_odds = outputs[:, self.positive] - outputs[:, 1 - self.positive]
        is_positive = (y == self.positive).astype(np.float16)
        return log_odds[:, None], is_positive[:, None]

    def metrics(self, tally: Tally) -> Metrics:
        metrics = {"accuracy": tally.sums["correct"].sum() / tally.count, **tally.roc_auc()}
        if "roc_auc" in metrics:
            metrics |= tally.average_precision()
        return metrics

    def summary(self, tally: Tally, training_labels: TrainingLabels, ranks: Ranks) -> dict[str, Any]:
        commonest = int(self._class_counts(training_labels, ranks).argmax())
        accuracy = tally.sums["actual"][commonest] / tally.count
        summary = {
            "kind": "class",
            "baseline": {"answer": [self.names[commonest]], "metrics": {"accuracy": accuracy}},
            "classes": tally.class_scores(self.names),
            "calibration": calibration_summary(tally.sums),
            "thresholds": threshold_rows(tally.sums),
        }
        if "confusion" in tally.sums:
            summary["confusion"] = tally.sums["confusion"].astype(np.int64).tolist()
        return summary | self._positive_entry()

    def remark(self) -> str | None:
        if not self._is_binary:
            return None
        return (
            f"The positive class is {self.names[self.positive]!r}: `probability` and average_precision are of it. "
            "`train --positive` chooses it."
        )

    def exported(self) -> dict[str, Any]:
        weights = torch.tensor(np.exp(self.calibration.log_weights))
        return super().exported() | self._positive_entry() | self.calibration.exported() | {"weights": weights}

    def get_extra_state(self) -> Tensor:
        """The positive class goes with the weights, since the graph of a later `predict` may have no labels."""
        return torch.tensor(self.positive)

    def set_extra_state(self, state: Tensor | None) -> None:
        if state is not None and self._config.positive is None:
            self.positive = int(state)

    def _positive_entry(self) -> dict[str, Any]:
        return {"positive": self.names[self.positive]} if self._is_binary else {}

    def _class_counts(self, training_labels: TrainingLabels, ranks: Ranks) -> np.ndarray:
        """A collective: the number of training seeds of each class."""
        counts = np.zeros(len(self.names), np.int64)
        for y in training_labels():
            counts += np.bincount(y.cpu().numpy(), minlength=len(counts))
        return ranks.sum(counts)


def _positive_by_name(labels: Labels, chosen: str | None) -> int | None:
    """The number of the class that --positive has `chosen`, or else of one that is called 1, true or yes."""
    names = [str(name) for name in labels.names]
    if chosen is not None:
        return names.index(chosen)
    lower_names = [name.casefold() for name in names]
    return next((lower_names.index(name) for name in _POSITIVE_NAMES if name in lower_names), None)
