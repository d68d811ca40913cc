"""Labels that are any number of classes at once."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.objectives.base import Objective, Results, TrainingLabels, mean_over_known
from graphshard.trainer.objectives.calibration import Calibration, held_on_host, platt_scaling
from graphshard.trainer.objectives.columns import vectors
from graphshard.trainer.objectives.reliability import calibration_summary, reliability_sums, threshold_rows
from graphshard.trainer.objectives.tally import Sums, Tally
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa


class Multilabel(Objective):
    """A logistic loss for each class. A label is a row of 1, 0 and NaN; a NaN counts in no loss or metric."""

    def __init__(self, labels: Labels, config: TrainConfig) -> None:
        super().__init__(labels, config)
        self.calibration = Calibration(len(self.names))

    def calibrating(self, results: Results, ranks: Ranks) -> Results:
        held = held_on_host(results)
        nothing = torch.empty(0, len(self.names))
        logits = torch.cat([nothing, *(outputs for outputs, _ in held)])
        answers = torch.cat([nothing, *(y for _, y in held)])
        fitted = platt_scaling(logits, answers, np.zeros(len(self.names)), ranks)
        self.calibration.scale, self.calibration.offset = fitted
        yield from held

    def exported(self) -> dict[str, Any]:
        return super().exported() | self.calibration.exported()

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(outputs, y.nan_to_num(), reduction="none")
        return mean_over_known(losses, y)

    def columns(self, outputs: Tensor) -> dict[str, "pa.Array"]:
        import pyarrow as pa

        probabilities = self.calibration(outputs).sigmoid().float().cpu().numpy()
        rows, classes = np.nonzero(probabilities > 0.5)
        offsets = np.searchsorted(rows, np.arange(len(probabilities) + 1))
        return {
            "prediction": pa.LargeListArray.from_arrays(offsets, self.name_column.take(classes)),
            "score": pa.LargeListArray.from_arrays(offsets, probabilities[rows, classes]),
            "probabilities": vectors(probabilities),
        }

    def sums(self, outputs: np.ndarray, y: np.ndarray) -> Sums:
        known = ~np.isnan(y)
        logits = self.calibration.on_host(outputs)
        predicted = (logits > 0) & known
        actual = y == 1
        return {
            **reliability_sums(torch.from_numpy(logits[known]).sigmoid().numpy(), actual[known]),
            "correct": (predicted & actual).sum(0),
            "predicted": predicted.sum(0),
            "actual": actual.sum(0),
            "known": known.sum(0),
        }

    def questions(self, outputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs, y.astype(np.float16)

    def metrics(self, tally: Tally) -> Metrics:
        sums = tally.sums
        micro_f1 = _f1(sums["correct"].sum(), sums["predicted"].sum(), sums["actual"].sum())
        return {**tally.roc_auc(), "micro_f1": micro_f1}

    def summary(self, tally: Tally, training_labels: TrainingLabels, ranks: Ranks) -> dict[str, Any]:
        margins = np.zeros(len(self.names), np.int64)  # how many more training seeds have each class than lack it
        for y in training_labels():
            cells = y.cpu().numpy()
            margins += (cells == 1).sum(0) - (cells == 0).sum(0)
        is_guessed = ranks.sum(margins) > 0
        actual = tally.sums["actual"]
        micro_f1 = _f1(actual[is_guessed].sum(), tally.sums["known"][is_guessed].sum(), actual.sum())
        answer = [self.names[index] for index in np.flatnonzero(is_guessed)]
        return {
            "kind": "multilabel",
            "baseline": {"answer": answer, "metrics": {"micro_f1": micro_f1}},
            "classes": tally.class_scores(self.names),
            "calibration": calibration_summary(tally.sums),
            "thresholds": threshold_rows(tally.sums),
        }


def _f1(correct: float, predicted: float, actual: float) -> float:
    return 2 * correct / max(predicted + actual, 1)
