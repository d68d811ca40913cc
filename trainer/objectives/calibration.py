"""Turns logits into probabilities that match the rates on the validation split, without changing their order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.runtime.ranks import Ranks

# Both fits put a standard normal prior on the scale's logarithm and on the shift, so a few seeds move them little.
_LOG_SCALES = np.linspace(-4, 4, 21)
_MOST_ITERATIONS = 60
_TOLERANCE = 1e-6
_CELLS_AT_ONCE = 1 << 20


class Calibration(nn.Module):
    """Maps each logit to `logit * scale + offset`. It goes with the weights, and is forgotten when they train on.

    Attributes:
        scale: For each class.
        offset: For each class.
        log_weights: Of the classes in the loss, by which the most probable class is weighed into the predicted one.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.log_weights = np.zeros(classes)
        self.reset()

    def reset(self) -> None:
        """Only undo the class weights, which add their logarithms to the logits that training leads to."""
        self.scale = np.ones(len(self.log_weights))
        self.offset = 0 - self.log_weights

    def train(self, mode: bool = True) -> "Calibration":
        if mode:
            self.reset()
        return super().train(mode)

    def forward(self, logits: Tensor) -> Tensor:
        scale, offset = to_device(np.stack([self.scale, self.offset]), logits.device).to(logits.dtype)
        return logits * scale + offset

    def on_host(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.scale + self.offset

    def exported(self) -> dict[str, Tensor]:
        return {"scale": torch.tensor(self.scale), "offset": torch.tensor(self.offset)}

    def get_extra_state(self) -> Tensor:
        return torch.tensor(np.stack([self.scale, self.offset, self.log_weights]))

    def set_extra_state(self, state: Tensor | None) -> None:
        if state is not None:
            self.scale, self.offset, self.log_weights = state.cpu().numpy().copy()


class TemperatureSearch:
    """Finds the one scale for all classes with the least cross-entropy (Guo et al., 2017), in one pass."""

    def __init__(self, offset: np.ndarray) -> None:
        self._offset = torch.from_numpy(offset)
        self._slopes = np.zeros(len(_LOG_SCALES))  # of the loss, at each of those
        self._counts = np.zeros(len(offset))

    def add(self, logits: Tensor, y: Tensor) -> None:
        margins = logits - logits.gather(1, y[:, None])
        offset = to_device(self._offset, logits.device).to(logits.dtype)
        slopes = []
        for scale in np.exp(_LOG_SCALES).tolist():
            probabilities = (margins * scale + offset).softmax(1)
            slopes.append(scale * (probabilities * margins).sum(dtype=torch.float64))
        self._slopes += torch.stack(slopes).cpu().numpy()
        self._counts += np.bincount(y.cpu().numpy(), minlength=len(self._counts))

    def scale(self, ranks: Ranks) -> float:
        """A collective. It is 1 if the seeds all have one class, since then they show nothing."""
        slopes = ranks.sum(self._slopes) + _LOG_SCALES
        if np.count_nonzero(ranks.sum(self._counts)) < 2 or not np.isfinite(slopes).all():
            return 1.0
        rising = np.flatnonzero(slopes > 0)
        after = rising[0] if len(rising) else len(slopes) - 1
        around = slice(max(after - 1, 0), after + 1)
        return float(np.exp(np.interp(0, slopes[around], _LOG_SCALES[around])))


def platt_scaling(logits: Tensor, answers: Tensor, offset: np.ndarray, ranks: Ranks) -> tuple[np.ndarray, np.ndarray]:
    """A collective: for each yes-or-no question, the scale and offset with the least logistic loss (Platt, 1999).

    Args:
        logits: This rank's, of shape (seeds, questions), on the CPU.
        answers: 1, 0, or NaN if unknown.
        offset: What to start from. A question that lacks either answer keeps it, with a scale of 1.
        ranks: The other ranks, which have the other seeds.
    """
    questions = _Questions(logits, answers, offset, ranks)
    found = np.zeros((len(offset), 2))  # the scale's logarithm, and a shift
    loss, step = questions.loss_and_step(found)
    for _ in range(_MOST_ITERATIONS):
        if abs(step).max() < _TOLERANCE:
            break
        tried_loss, next_step = questions.loss_and_step(found + step)
        is_better = tried_loss <= loss
        found[is_better] += step[is_better]
        loss = np.minimum(loss, tried_loss)
        step = np.where(is_better[:, None], next_step, step / 2)
    scale = np.exp(found[:, 0])
    return scale, offset + found[:, 1] + questions.mean * (1 - scale)


@dataclass
class _Questions:
    """The loss of `platt_scaling`. Logits are scaled about their mean, so that scale and shift hardly interact."""

    logits: Tensor
    answers: Tensor
    offset: np.ndarray
    ranks: Ranks

    def __post_init__(self) -> None:
        totals = np.zeros((3, len(self.offset)))
        for logits, answers, is_known in self._blocks():
            totals += torch.stack([is_known, answers, logits * is_known]).sum(1).numpy()
        known, positives, logit_sums = self.ranks.sum(totals)
        self.mean = logit_sums / known.clip(1)
        self._has_both_answers = (positives > 0) & (positives < known)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some seeds at a time, in float64: logits, answers, and 1 where those are known."""
        rows = _CELLS_AT_ONCE // len(self.offset) + 1
        for logits, answers in zip(self.logits.split(rows), self.answers.split(rows), strict=True):
            # Outputs that are not finite are reported with the loss.
            yield logits.double().nan_to_num(0, 0, 0), answers.double().nan_to_num(), (~answers.isnan()).double()

    def loss_and_step(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A collective: each question's loss at its point, and a Gauss-Newton step of length at most 1 from there."""
        mean = torch.from_numpy(self.mean)
        scale = torch.from_numpy(np.exp(point[:, 0]))
        shift = torch.from_numpy(self.mean + self.offset + point[:, 1])
        totals = np.zeros((6, len(point)))
        for logits, answers, is_known in self._blocks():
            scaled = (logits - mean) * scale
            losses = F.binary_cross_entropy_with_logits(scaled + shift, answers, reduction="none")
            probabilities = (scaled + shift).sigmoid()
            errors = probabilities - answers
            variances = probabilities * (1 - probabilities)
            terms = [losses, errors * scaled, errors, variances * scaled**2, variances * scaled, variances]
            totals += (torch.stack(terms) * is_known).sum(1).numpy()
        totals = self.ranks.sum(totals) * self._has_both_answers

        gradient = totals[1:3].T + point
        curvature = totals[[3, 4, 4, 5]].T.reshape(-1, 2, 2) + np.eye(2)
        step = -np.linalg.solve(curvature, gradient[..., None])[..., 0]
        step /= np.linalg.norm(step, axis=1, keepdims=True).clip(1)
        return totals[0] + (point**2).sum(1) / 2, step


def held_on_host(results: Iterator[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Copies of batches of (outputs, labels), which can be read twice and hold none of the loader's buffers."""
    return [(outputs.to("cpu", copy=True), y.to("cpu", copy=True)) for outputs, y in results]
