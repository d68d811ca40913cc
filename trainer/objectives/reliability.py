"""How often an answer is yes at each predicted probability: the calibration curve, and the table of thresholds."""

from typing import Any

import numpy as np

from graphshard.trainer.objectives.tally import Sums

_LOW = [float(f"{digit}e{exponent}") for exponent in range(-5, -1) for digit in (1, 2, 5)]
_BIN_STARTS = np.array([0, *_LOW, *np.arange(2, 20) / 20, 0.98, 0.99, 0.999])
_USUAL_THRESHOLDS = (*np.arange(1, 10) / 10, 0.95, 0.99)
_SEEDS_IN_A_POINT = (10, 200)  # a point of the curve has a tenth of the seeds, but within these bounds


def reliability_sums(probabilities: np.ndarray, is_yes: np.ndarray) -> Sums:
    """Figures of one batch, from a vector of probabilities and the true answers."""
    bins = np.searchsorted(_BIN_STARTS, probabilities, side="right") - 1
    weights = [None, probabilities, is_yes]
    return {
        "bins": np.stack([np.bincount(bins, each, len(_BIN_STARTS)) for each in weights]).astype(np.float64),
        "squared_error": np.square(probabilities - is_yes).sum(),
    }


def calibration_summary(sums: Sums) -> dict[str, Any]:
    """The mean probability beside the observed rate: of all answers, and of each range of probabilities."""
    count, predicted, observed = sums["bins"].sum(1)
    least = np.clip(count // 10, *_SEEDS_IN_A_POINT)
    points: list[np.ndarray] = []
    for in_bin in sums["bins"].T:
        if points and points[-1][0] < least:
            points[-1] = points[-1] + in_bin
        elif in_bin[0]:
            points.append(in_bin)
    if len(points) > 1 and points[-1][0] < least:
        points[-2:] = [points[-2] + points[-1]]
    return {
        **_rates(count, predicted, observed),
        "error": sum(abs(point[1] - point[2]) for point in points) / max(count, 1),
        "brier_score": sums["squared_error"] / max(count, 1),
        "curve": [_rates(*point) for point in points],
    }


def _rates(count: float, predicted: float, observed: float) -> dict[str, float]:
    return {"count": int(count), "predicted": predicted / max(count, 1), "observed": observed / max(count, 1)}


def threshold_rows(sums: Sums) -> list[dict[str, float]]:
    """What taking the answers from each probability up would give. Low thresholds are listed if yes is rare."""
    taken, _, right = np.cumsum(sums["bins"][:, ::-1], 1)[:, ::-1]
    total = taken[0]
    positives = right[0]
    rows = []
    for threshold, count, hits in zip(_BIN_STARTS, taken, right, strict=True):
        is_near_the_rate = threshold in _LOW and threshold >= positives / max(total, 1) / 2
        if count and (threshold in _USUAL_THRESHOLDS or is_near_the_rate):
            scores = {
                "precision": hits / count,
                "recall": hits / max(positives, 1),
                "f1": 2 * hits / (count + positives),
            }
            rows.append({"threshold": threshold, "count": int(count), "share": count / total, **scores})
    return rows
