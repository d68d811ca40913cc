"""Applies the rules to a new run: from the user's settings to a plan for each candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.models import MODELS
from graphshard.trainer.config.plan import RunPlan, plan_run
from graphshard.trainer.config.rules import links, timed, untimed
from graphshard.trainer.config.rules.facts import Facts, facts_of
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.settings import TrainConfig

Rule = Callable[[Facts, TrainConfig], Proposal]

# With any other --model, no rule applies.
_MODELS_WITH_RULES = (None, "residual")
# Giving the key also sets these aside, as they answer the same question.
_ALSO_OVERRIDES = {"batch_size": ("global_batch_size",), "epochs": ("patience",)}


@dataclass(frozen=True)
class Contender:
    """A candidate's plan, and those of its choices that the user's flags left standing."""

    name: str
    plan: RunPlan
    choices: list[Choice]


def plan_contenders(given: TrainConfig, graph: Manifest, listed_sizes: tuple[int, int] | None) -> list[Contender]:
    """One plan, or several for a trial to choose from. `listed_sizes` are as in `facts_of`."""
    given = _with_implied_model(given)
    if given.model not in _MODELS_WITH_RULES:
        return [Contender("", plan_run(given, graph), [])]
    facts = facts_of(_plan_of_task(given, graph), listed_sizes)
    proposal = _rule_for(facts)(facts, given)

    contenders: list[Contender] = []
    refusals = []
    for candidate in _candidates_for(proposal, given.model):
        choices = _standing([*proposal.choices, *candidate.choices], given)
        try:
            plan = plan_run(_with_choices(given, choices), graph)
        except InputError as refusal:  # the candidate does not go with one of the user's flags
            refusals.append(refusal)
            continue
        if all(plan.config.model_dump() != other.plan.config.model_dump() for other in contenders):
            contenders.append(Contender(candidate.name, plan, choices))
    if not contenders:
        raise refusals[0]
    return contenders if facts.validation_seeds else contenders[:1]


def _rule_for(facts: Facts) -> Rule:
    if facts.task == "link":
        return links.propose
    if facts.timed or facts.task == "edge":
        return timed.propose
    return untimed.propose


def _given_values(given: TrainConfig) -> dict[str, Any]:
    return given.model_dump(exclude_unset=True, exclude_none=True)


def _with_implied_model(given: TrainConfig) -> TrainConfig:
    """A model's own setting, such as --heads, names that model."""
    values = _given_values(given)
    owners = [name for name, spec in MODELS.items() if any(option in values for option in spec.options)]
    if given.model or not owners:
        return given
    return given.model_copy(update={"model": owners[0]})


def _plan_of_task(given: TrainConfig, graph: Manifest) -> RunPlan:
    """A plan that is good for its task and target alone. Refuses the flags that describe them, if they are wrong."""
    about_task = {"task", "target", "labels", "label_kind", "missing_label", "ignore_time"}
    values = {name: value for name, value in _given_values(given).items() if name in about_task}
    return plan_run(TrainConfig(**values), graph)


def _candidates_for(proposal: Proposal, model: str | None) -> Sequence[Candidate]:
    """The candidates of the user's --model if there are any, and else all."""
    of_model = [each for each in proposal.candidates if model and _merged(each.choices).get("model") == model]
    return of_model or proposal.candidates or [Candidate("", [])]


def _standing(choices: Sequence[Choice], given: TrainConfig) -> list[Choice]:
    """`choices` without the settings that the user gives, or that a later choice sets again."""
    taken = set(_given_values(given))
    for name in taken & _ALSO_OVERRIDES.keys():
        taken.update(_ALSO_OVERRIDES[name])
    standing = []
    for choice in reversed(choices):
        settings = {name: value for name, value in choice.settings.items() if name not in taken}
        taken.update(settings)
        if settings:
            standing.append(Choice(settings, choice.reason))
    return standing[::-1]


def _merged(choices: Sequence[Choice]) -> dict[str, Any]:
    return {name: value for choice in choices for name, value in choice.settings.items()}


def _with_choices(given: TrainConfig, choices: Sequence[Choice]) -> TrainConfig:
    return TrainConfig(**_merged(choices), **_given_values(given))
