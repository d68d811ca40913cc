"""Counts a split's answers, for each class's scores and for what a constant guess would score."""

from typing import Any

import numpy as np

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.runtime.ranks import Ranks

MOST_CONFUSED_CLASSES = 256  # the confusion matrix grows with the square


class Tally:
    """One rank's counts. `add` takes a model's raw outputs and the stored labels."""

    def __init__(self, labels: Labels) -> None:
        self._labels, width = labels, len(labels.names)
        # For each class or target: right, predicted, true, known; for numbers, the guess's two errors, none, known.
        self._sums = np.zeros((4, width))
        has_matrix = labels.kind == "class" and width <= MOST_CONFUSED_CLASSES
        self._confusion = np.zeros((width, width) if has_matrix else (0, 0), np.int64)

    def add(self, outputs: np.ndarray, truth: np.ndarray) -> None:
        if self._labels.kind == "class":
            said = outputs.argmax(1)
            for row, classes in enumerate((truth[said == truth], said, truth)):
                self._sums[row] += np.bincount(classes, minlength=self._sums.shape[1])
            self._sums[3] += len(truth)
            if self._confusion.size:
                np.add.at(self._confusion, (truth, said), 1)
            return
        known = ~np.isnan(truth)
        if self._labels.kind == "multilabel":
            said, real = (outputs > 0) & known, truth == 1
            self._sums += [cells.sum(0) for cells in (said & real, said, real, known)]
        else:
            error = np.where(known, truth.astype(np.float64) - self._labels.mean, 0)
            self._sums[[0, 1, 3]] += [np.square(error).sum(0), np.abs(error).sum(0), known.sum(0)]

    def summary(self, training: np.ndarray, ranks: Ranks) -> dict[str, Any]:
        """A collective: the content of breakdown.json. `training` is the sum of every rank's `frequencies`."""
        kind, names = self._labels.kind, list[Any](self._labels.names)
        right, said, real, known = ranks.sum(self._sums)
        if kind == "regression":
            cells = max(known.sum(), 1)
            scores = {"rmse": (right.sum() / cells) ** 0.5, "mae": said.sum() / cells}
            return {"baseline": {"answer": self._labels.mean, "metrics": scores}}
        columns = {
            "count": real.astype(np.int64),
            "precision": right / said.clip(1),
            "recall": right / real.clip(1),
            "f1": 2 * right / (said + real).clip(1),
        }
        classes = [{"name": name, **{k: v[i].item() for k, v in columns.items()}} for i, name in enumerate(names)]
        if kind == "class":
            usual = int(training[0].argmax())
            answer, scores = [names[usual]], {"accuracy": real[usual] / real.sum()}
        else:
            is_usual = 2 * training[0] > training[1]
            answer = [name for name, is_said in zip(names, is_usual, strict=True) if is_said]
            scores = {"micro_f1": 2 * real[is_usual].sum() / max(known[is_usual].sum() + real.sum(), 1)}
        confusion = {"confusion": ranks.sum(self._confusion).tolist()} if self._confusion.size else {}
        return {"baseline": {"answer": answer, "metrics": scores}, "classes": classes, **confusion}

    def frequencies(self, truth: np.ndarray) -> np.ndarray:
        """For each class or target: how many of these labels have it, and how many say whether they do."""
        if self._labels.kind == "class":
            counts = np.bincount(truth, minlength=len(self._labels.names))
            return np.stack([counts, np.full_like(counts, len(truth))])
        return np.stack([(truth == 1).sum(0), (~np.isnan(truth)).sum(0)])
