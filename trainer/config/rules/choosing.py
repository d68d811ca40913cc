"""Applies the rules to a new run, and lays the user's flags over what they propose."""

from collections.abc import Callable, Sequence
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.models import MODELS, options_of_other_models
from graphshard.trainer.config.plan import RunPlan, plan_run
from graphshard.trainer.config.rules import links, timed, untimed
from graphshard.trainer.config.rules.facts import Facts, facts_of
from graphshard.trainer.config.rules.proposal import Candidate, Choice, Proposal
from graphshard.trainer.config.rules.record import Choices, Contender
from graphshard.trainer.config.rules.trial import with_trial
from graphshard.trainer.config.settings import TrainConfig

Rule = Callable[[Facts, TrainConfig], Proposal]

_MODELS_WITH_RULES = (None, "residual", "embedding")
_SETTINGS_OF_TASK = ("task", "target", "labels", "label_kind", "missing_label", "ignore_time")
# Giving the key also sets aside the rules' values for the other settings, which were chosen to go with it.
_ALSO_OVERRIDES = {
    "batch_size": ["global_batch_size"],
    "epochs": ["patience", "eval_every"],
    "fanout": ["stored_hop"],
    "patience": ["eval_every"],
}
_SMALL_GRAPH_NODES = 250_000  # up to here, little is gained by keeping each seed on its own host


def plan_with_rules(
    given: TrainConfig, graph: Manifest, listed_sizes: tuple[int, int] | None = None
) -> tuple[RunPlan, Choices | None]:
    """The plan of a new run, and the rules' choices if any apply. `listed_sizes` are as in `facts_of`.

    With several candidates, the plan is that of the first.
    """
    if given.model not in _MODELS_WITH_RULES:
        return plan_run(given, graph), None
    facts = facts_of(_plan_of_task(given, graph), listed_sizes)
    if not facts.train_seeds:  # the trainers say what is missing
        return plan_run(_with_implied_model(given), graph), None
    proposal = _rule_for(facts)(facts, given)
    candidates = [
        Candidate(candidate.name, _standing([*proposal.choices, *candidate.choices], given, facts))
        for candidate in _candidates_for(proposal, given.model)
    ]
    contenders = _that_fit(candidates, given, graph)
    if not contenders and _with_implied_model(given) is given:
        contenders = _that_fit(_each_setting_left_out(candidates[0]), given, graph)[:1]
    if not contenders or not any(contender.choices for contender in contenders):
        return plan_run(_with_implied_model(given), graph), None
    choices = with_trial(contenders, facts)
    return RunPlan(choices.winner.config, graph), choices


def _rule_for(facts: Facts) -> Rule:
    if facts.timed or facts.task == "edge":
        return timed.propose
    return links.propose if facts.task == "link" else untimed.propose


def _given_values(given: TrainConfig) -> dict[str, Any]:
    return given.model_dump(exclude_unset=True, exclude_none=True)


def _with_implied_model(given: TrainConfig) -> TrainConfig:
    """Without --model, a model's own setting, such as --heads, names that model."""
    values = _given_values(given)
    owners = [name for name, spec in MODELS.items() if any(option in values for option in spec.options)]
    if given.model or not owners:
        return given
    return given.model_copy(update={"model": owners[0]})


def _plan_of_task(given: TrainConfig, graph: Manifest) -> RunPlan:
    """A plan that is good for its task and target alone. Refuses the flags that describe them, if they are wrong."""
    values = {name: value for name, value in _given_values(given).items() if name in _SETTINGS_OF_TASK}
    if given.model:
        values.setdefault("task", MODELS[given.model].task)
    return plan_run(TrainConfig(**values), graph)


def _candidates_for(proposal: Proposal, model: str | None) -> Sequence[Candidate]:
    """The candidates of the user's --model if there are any, and else all."""
    of_model = [each for each in proposal.candidates if model and _merged(each.choices).get("model") == model]
    return of_model or proposal.candidates or [Candidate("", [])]


def _standing(choices: list[Choice], given: TrainConfig, facts: Facts) -> list[Choice]:
    """`choices` without the settings that the user gives, that cannot apply, or that a later choice sets again."""
    values = _given_values(given)
    taken = set(values)
    for name in values:
        taken.update(_ALSO_OVERRIDES.get(name, []))
    if values.get("dropout") == 0:
        taken.add("input_dropout")
    if given.model:
        taken.update(options_of_other_models(MODELS[given.model]))
    if not facts.validation_seeds:
        taken.add("patience")
    has_global_batches = "global_batch_size" in _merged(choices) and "batch_size" not in values
    if has_global_batches and facts.nodes <= _SMALL_GRAPH_NODES and "shuffle" not in _merged(choices):
        choices = [*choices, Choice({"shuffle": "global"}, "the graph is small, so any cluster gets the same batches")]

    standing = []
    for choice in reversed(choices):
        settings = {name: value for name, value in choice.settings.items() if name not in taken}
        taken.update(settings)
        if settings:
            standing.append(Choice(settings, choice.reason))
    return standing[::-1]


def _that_fit(candidates: Sequence[Candidate], given: TrainConfig, graph: Manifest) -> list[Contender]:
    """The candidates that go with the user's flags. Of those that the flags have made equal, only the first."""
    contenders: list[Contender] = []
    for candidate in candidates:
        try:
            config = plan_run(TrainConfig(**_merged(candidate.choices), **_given_values(given)), graph).config
        except InputError:
            continue
        if all(config.model_dump() != other.config.model_dump() for other in contenders):
            contenders.append(Contender(name=candidate.name, choices=list(candidate.choices), config=config))
    return contenders


def _each_setting_left_out(candidate: Candidate) -> list[Candidate]:
    """A variant of `candidate` for each of its settings, which then has its fixed default."""
    variants = []
    for left_out in reversed(_merged(candidate.choices)):
        choices = []
        for choice in candidate.choices:
            settings = {name: value for name, value in choice.settings.items() if name != left_out}
            if settings:
                choices.append(Choice(settings, choice.reason))
        variants.append(Candidate(candidate.name, choices))
    return variants


def _merged(choices: Sequence[Choice]) -> dict[str, Any]:
    return {name: value for choice in choices for name, value in choice.settings.items()}
