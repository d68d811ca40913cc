"""Labels that are one or more numbers."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.manifest import Labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.objectives.base import Objective, TrainingLabels, mean_over_known
from graphshard.trainer.objectives.columns import vectors
from graphshard.trainer.objectives.tally import Sums, Tally
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa


class Regression(Objective):
    """Squared error on standardised targets, so that one --lr suits any scale. A NaN counts in no loss or metric.

    The scale is applied in the labels' precision, not the model's: float32 cannot tell 1.7e9 from 1.7e9 + 60.
    """

    def __init__(self, labels: Labels, config: TrainConfig) -> None:
        super().__init__(labels, config)
        self._scale = np.array([labels.mean, labels.spread], labels.dtype).astype(np.float64)

    def targets(self, y: Tensor) -> Tensor:
        mean, spread = self._scale_like(y)
        return (y - mean) / spread

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        standardised = self.targets(y).nan_to_num()
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        return mean_over_known((outputs - standardised.to(dtype)).square(), y)

    def columns(self, outputs: Tensor) -> dict[str, "pa.Array"]:
        import pyarrow as pa

        is_double = self.labels.dtype == "float64"
        if is_double:
            outputs = outputs.double()
        mean, spread = self._scale_like(outputs)
        values = (outputs * spread + mean).cpu().numpy()
        if values.shape[1] == 1:
            prediction = pa.array(values[:, 0])
        else:
            prediction = vectors(values, np.float64 if is_double else np.float32)
        return {"prediction": prediction, "score": pa.nulls(len(values), pa.float32())}

    def sums(self, outputs: np.ndarray, y: np.ndarray) -> Sums:
        mean, spread = self._scale
        centred = y.astype(np.float64) - mean
        error = outputs * spread - centred
        baseline_error = y.astype(np.float64) - self.labels.mean
        cells = {
            "known": ~np.isnan(y),
            "squared_error": error**2,
            "absolute_error": abs(error),
            "centred": centred,
            "centred_squared": centred**2,
            "baseline_squared_error": baseline_error**2,
            "baseline_absolute_error": abs(baseline_error),
        }
        return {name: np.where(cells["known"], values, 0).sum(0) for name, values in cells.items()}

    def metrics(self, tally: Tally) -> Metrics:
        has_values = tally.sums["known"] > 0
        sums = {name: totals[has_values] for name, totals in tally.sums.items()}
        metrics = _errors(sums["squared_error"], sums["absolute_error"], sums["known"])
        variation = sums["centred_squared"] - sums["centred"] ** 2 / sums["known"]
        if (variation > 1e-12 * sums["centred_squared"]).all():  # R2 is undefined for a constant target
            metrics["r2"] = 1 - (sums["squared_error"] / variation).mean()
        return metrics

    def summary(self, tally: Tally, training_labels: TrainingLabels, ranks: Ranks) -> dict[str, Any]:
        sums = tally.sums
        metrics = _errors(sums["baseline_squared_error"], sums["baseline_absolute_error"], sums["known"])
        return {"kind": "regression", "baseline": {"answer": self.labels.mean, "metrics": metrics}}

    def exported(self) -> dict[str, Any]:
        mean, spread = self._scale
        return super().exported() | {"mean": torch.tensor(mean), "spread": torch.tensor(spread)}

    def get_extra_state(self) -> Tensor:
        """The scale goes with the weights. It is no buffer, because a buffer would take the model's precision."""
        return torch.tensor(self._scale)

    def set_extra_state(self, state: Tensor | np.ndarray) -> None:
        self._scale = np.array(state.tolist())

    def _scale_like(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's mean and spread, with the device and the precision of `values`."""
        mean, spread = to_device(self._scale, values.device).to(values.dtype)
        return mean, spread


def _errors(squared: np.ndarray, absolute: np.ndarray, known: np.ndarray) -> Metrics:
    """RMSE and MAE over all known cells, from each target's sums."""
    cells = max(known.sum(), 1)
    return {"rmse": (squared.sum() / cells) ** 0.5, "mae": absolute.sum() / cells}
