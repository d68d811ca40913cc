"""For each kind of label: its loss, its metrics, and what a prediction looks like."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.metrics import average_precision, mean_roc_auc
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.tally import Tally

if TYPE_CHECKING:
    import pyarrow as pa


class Objective(nn.Module):
    mean: Tensor
    spread: Tensor
    class_weights: Tensor | None

    def __init__(self, labels: Labels) -> None:
        super().__init__()
        self.kind, self.names, self._labels = labels.kind, labels.names, labels
        self.tally = Tally(labels)  # of the last split that was measured
        # Regression targets are standardised, so that one --lr suits any scale. That scale goes with the weights.
        self.register_buffer("mean", torch.tensor(labels.mean), persistent=self.kind == "regression")
        self.register_buffer("spread", torch.tensor(labels.spread), persistent=self.kind == "regression")
        self.register_buffer("class_weights", None, persistent=False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Checkpoints before format 3 lack the scale."""
        super()._load_from_state_dict({**self.state_dict(prefix=prefix), **state}, prefix, *rest)

    def use_scale_of(self, labels: Labels) -> None:
        self.mean, self.spread = (torch.tensor(values).to(self.mean) for values in (labels.mean, labels.spread))

    def weigh_classes(self, weights: np.ndarray) -> None:
        self.class_weights = torch.tensor(weights, dtype=self.mean.dtype, device=self.mean.device)

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each seed's loss. In a row of labels it is the mean over the cells that are not NaN."""
        if self.kind == "class":
            losses = F.cross_entropy(outputs, y, reduction="none")
            return losses if self.class_weights is None else losses * self.class_weights[y]
        is_known, y = ~y.isnan(), y.nan_to_num()
        if self.kind == "multilabel":
            losses = F.binary_cross_entropy_with_logits(outputs, y, reduction="none")
        else:
            losses = (outputs - (y - self.mean) / self.spread).square()
        return (losses * is_known).sum(1) / is_known.sum(1).clamp(min=1)

    def measure(self, results: Iterable[tuple[Tensor, Tensor]], ranks: Ranks) -> Metrics:
        """A collective over every rank's (outputs, labels). Missing cells count in no metric."""
        width = len(self.names)
        ranked = {"class": int(width == 2), "multilabel": width, "regression": 0}[self.kind]  # the ROC AUC columns
        totals, sums = np.zeros(2), np.zeros((5, width))
        scores, truths = [np.empty((0, ranked))], [np.empty((0, ranked), np.float16)]
        self.tally = Tally(self._labels)
        for outputs, y in results:
            totals += len(y), float(self(outputs, y).sum(dtype=torch.float64))
            out, truth = outputs.cpu().numpy().astype(np.float64), y.cpu().numpy()
            self.tally.add(out, truth)
            if self.kind == "class":
                sums[0, 0] += (out.argmax(1) == truth).sum()
                out, truth = out[:, -1:] - out[:, :1], truth[:, None]
            elif self.kind == "multilabel":
                sums[:2] += np.nansum((out > 0) * truth, 0), np.nansum((out > 0) + truth, 0)
            else:
                centred = truth.astype(np.float64) - self.mean.cpu().numpy()
                error = out * self.spread.cpu().numpy() - centred
                sums += [np.nansum(v, 0) for v in (error**2, abs(error), centred, centred**2, ~np.isnan(truth))]
            scores.append(out[:, :ranked].copy())
            truths.append(truth[:, :ranked].astype(np.float16))

        (count, loss), sums = ranks.sum(totals), ranks.sum(sums)
        metrics = mean_roc_auc(ranks, np.concatenate(scores), np.concatenate(truths))
        if self.kind == "class":
            metrics = {"accuracy": sums[0, 0] / count, **metrics}
            if "roc_auc" in metrics:  # of the second class
                gathered = (
                    ranks.concatenate(np.concatenate(each)[:, 0].astype(np.float64)) for each in (scores, truths)
                )
                metrics["average_precision"] = average_precision(*gathered) or 0
        elif self.kind == "multilabel":
            metrics["micro_f1"] = 2 * sums[0].sum() / max(sums[1].sum(), 1)
        else:
            squared, absolute, total, total_squared, cells = sums[:, sums[4] > 0]
            metrics = {"rmse": (squared.sum() / cells.sum()) ** 0.5, "mae": absolute.sum() / cells.sum()}
            variation = total_squared - total**2 / cells
            if (variation > 1e-12 * total_squared).all():
                metrics["r2"] = 1 - (squared / variation).mean()
        return {name: float(value) for name, value in {**metrics, "loss": loss / count}.items()}

    def columns(self, outputs: Tensor) -> dict[str, "pa.Array"]:
        """`prediction` under the user's label names, and its probability as `score`."""
        import pyarrow as pa

        from graphshard.trainer.tasks.predictions import vectors

        if self.kind == "regression":
            values = (outputs * self.spread + self.mean).cpu().numpy()
            prediction = pa.array(values[:, 0]) if values.shape[1] == 1 else vectors(values)
            return {"prediction": prediction, "score": pa.nulls(len(values), pa.float32())}
        names = pa.array(self.names)
        if self.kind == "class":
            score, best = outputs.softmax(1).float().cpu().max(1)
            return {"prediction": names.take(best.numpy()), "score": pa.array(score.numpy())}
        chances = outputs.sigmoid().float().cpu().numpy()
        row, label = np.nonzero(chances > 0.5)
        offsets = np.searchsorted(row, np.arange(len(chances) + 1))
        return {
            "prediction": pa.LargeListArray.from_arrays(offsets, names.take(label)),
            "score": pa.LargeListArray.from_arrays(offsets, chances[row, label]),
        }
