"""How much work the trial of a run's candidates may take. It is counted in steps, so no clock changes the outcome."""

import math

from graphshard.trainer.config.rules.facts import Facts
from graphshard.trainer.config.rules.record import Choices, Contender
from graphshard.trainer.config.settings import TrainConfig

VALIDATION_SEEDS = 5000
_SHARE = 0.5  # all candidates together take at most this share of the steps, and of the validations, that they plan
_MOST_STEPS = 500
_LEAST_STEPS = 10  # fewer would say nothing of a candidate
_MOST_VALIDATIONS = 4
_NOISE = 1.5  # over the root of the number of seeds: roughly the relative standard error of a gap in error
_MOST_SEEDS = 5_000_000  # of a split: each host sorts them all, so that the cut does not change their order


def step_size(config: TrainConfig) -> int:
    """The seeds in a step of the trial: as many as one trainer alone would take."""
    return config.global_batch_size or config.batch_size


def with_trial(contenders: list[Contender], facts: Facts) -> Choices:
    """The contenders with their shares of the trial, or only the first if there can be none."""
    is_possible = facts.validation_seeds > 0 and max(facts.train_seeds, facts.validation_seeds) <= _MOST_SEEDS
    if len(contenders) == 1 or not is_possible:
        return Choices(candidates=contenders[:1])
    entered = [_with_share(contender, facts, _SHARE / len(contenders)) for contender in contenders]
    if any(contender.trial_steps < _LEAST_STEPS for contender in entered):
        return Choices(candidates=contenders[:1])
    return Choices(candidates=entered, margin=_NOISE / math.sqrt(min(facts.validation_seeds, VALIDATION_SEEDS)))


def _with_share(contender: Contender, facts: Facts, share: float) -> Contender:
    config = contender.config
    planned_steps = config.epochs * math.ceil(facts.train_seeds / step_size(config))
    planned_validations = math.ceil(config.epochs / config.eval_every)
    steps = min(int(share * planned_steps), _MOST_STEPS)
    validations = min(max(int(share * planned_validations), 1), _MOST_VALIDATIONS)
    return contender.model_copy(update={"trial_steps": steps, "trial_validations": validations})
