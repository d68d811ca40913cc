"""`Choices`: what the rules proposed for a run, and what its trial found. It is the content of choices.json."""

import pydantic

from graphshard.common.settings import flag, format_value
from graphshard.trainer.config.rules.proposal import Choice
from graphshard.trainer.config.settings import TrainConfig


class Contender(pydantic.BaseModel):
    """One candidate, once the user's flags have been laid over it.

    Attributes:
        name: The rule's name for it.
        choices: Those that the flags left standing.
        config: All its settings.
        trial_steps: How long it trains in the trial. 0 if there is none.
        trial_validations: How often it is scored in those steps.
        val: Its best validation metrics in the trial. Empty if it diverged, and None until it has been tried.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    name: str
    choices: list[Choice]
    config: TrainConfig
    trial_steps: int = 0
    trial_validations: int = 0
    val: dict[str, float] | None = None


class Choices(pydantic.BaseModel):
    """A run's candidates.

    Attributes:
        candidates: The rules' own favourite comes first.
        margin: The share of the first one's error by which another must beat it in the trial.
        kept: The position of the one that the run trains.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    candidates: list[Contender]
    margin: float = 0
    kept: int = 0

    @property
    def has_trial(self) -> bool:
        return len(self.candidates) > 1

    @property
    def winner(self) -> Contender:
        return self.candidates[self.kept]


def as_flags(choice: Choice) -> str:
    """A choice's settings as they would be typed."""
    words = []
    for name, value in choice.settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words.append(f"{flag(name)} {'none' if value in (None, []) else format_value(value)}")
    return " ".join(words)
