"""What a rule returns: settings with their reasons, and candidates for a trial on validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choice:
    """Values for some of `TrainConfig`'s fields, and why, in one line that the user reads.

    Example:
        Choice({"dropout": 0.5, "weight_decay": 5e-4}, "only 20 labels a class")
    """

    settings: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class Candidate:
    """Choices to try on validation, under a short name. They replace the proposal's own for the same setting."""

    name: str
    choices: Sequence[Choice]


@dataclass(frozen=True)
class Proposal:
    """A rule's answer.

    Attributes:
        choices: Those that hold whichever candidate wins.
        candidates: None, or a few. The first is kept unless another clearly beats it in a trial.
    """

    choices: Sequence[Choice] = ()
    candidates: Sequence[Candidate] = ()
