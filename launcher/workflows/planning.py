"""Turns a request to train into a `RunPlan`: for a new run, a warm start, or a run to resume."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard.common.settings import flag, format_value
from graphshard.errors import InputError
from graphshard.launcher.workflows import warm_start
from graphshard.launcher.workflows.checkpoints.place import CheckpointPlace
from graphshard.launcher.workflows.settings import TrainRequest
from graphshard.launcher.workflows.trained_run import TrainedRun, with_located_model
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import Labels, Manifest, Split
from graphshard.trainer.config.label_kinds import stored_kind
from graphshard.trainer.config.plan import CHOSEN_BY_PLAN, RunPlan, plan_resume, plan_run
from graphshard.trainer.config.rules.choosing import plan_with_rules
from graphshard.trainer.config.rules.facts import facts_of
from graphshard.trainer.config.rules.record import Choices
from graphshard.trainer.config.settings import CHANGEABLE_ON_RESUME, TrainConfig
from graphshard.trainer.config.times import span_ticks
from graphshard.trainer.run.checkpoint_index import Saved

if TYPE_CHECKING:
    from graphshard.trainer.run.run_labels import RunLabels

_NO_WINDOW = "none"  # as --label-window: no label is an input


@dataclass(frozen=True)
class Start:
    """A run's plan, and what its job starts from.

    Attributes:
        plan: The resolved settings.
        labels: Those of --labels.
        source: The run of --init-from, until this run has a checkpoint of its own.
        resumes: Whether the run has such a checkpoint.
        remarks: For the user, on what was skipped or assumed.
        choices: For a new run, what the rules propose. `plan` is that of their first candidate.
    """

    plan: RunPlan
    labels: "RunLabels | None" = None
    source: TrainedRun | None = None
    resumes: bool = False
    remarks: list[str] = field(default_factory=list)
    choices: Choices | None = None


def plan_new_run(request: TrainRequest, graph: Manifest) -> Start:
    """Plan a run from fresh weights."""
    config, graph, labels, remarks = _with_labels(request.over({}), request.text, graph, None)
    plan, choices = plan_with_rules(_with_checked_window(config, graph, labels), graph, _listed_sizes(labels))
    window = _recorded_window(labels)
    if window and plan.config.history and config.label_window is None:
        config = config.model_copy(update={"label_window": window})
        plan, choices = plan_with_rules(config, graph, _listed_sizes(labels))
    return Start(with_located_model(plan), labels, remarks=remarks, choices=choices)


def plan_warm_start(request: TrainRequest, graph: Manifest, source: TrainedRun) -> Start:
    """Plan a run from the best weights of `source`, with that run's settings for those that the request leaves out."""
    config = request.over(warm_start.inherited_settings(source.plan))
    config, graph, labels, remarks = _with_labels(config, request.text, graph, source.plan.labels)
    config = _with_checked_window(config, graph, labels)
    warm_start.require_same_weights(source, config)
    plan = with_located_model(plan_run(config, graph))
    if "patience" not in request.training and _lacks_validation(plan, labels):
        plan = RunPlan(plan.config.model_copy(update={"patience": None}), graph)  # as in a last fit on all labels
    remarks += source.remarks + warm_start.require_same_inputs(source, plan)
    return Start(plan, labels, source, remarks=remarks)


def plan_resumed_run(request: TrainRequest, graph: Manifest, place: CheckpointPlace, saved: Saved) -> Start:
    """Plan the rest of the run whose newest checkpoint is `saved`. Refuses a request for another run."""
    _require_same_graph(place, saved, graph)
    stored = saved.plan.config
    config = request.over(stored.model_dump())
    changes = {}
    for name, value in request.training.items():
        if value is None and name in (*CHOSEN_BY_PLAN, "labels"):
            continue  # the default is what the run has
        if name == "ignore_time" and not saved.plan.is_timed:
            continue  # the run goes without times in any case
        if name not in CHANGEABLE_ON_RESUME:
            _require_unchanged(place, name, getattr(stored, name), getattr(config, name))
        if name in (*CHANGEABLE_ON_RESUME, "model"):  # a model's file may have moved
            changes[name] = getattr(config, name)

    labels = _stored_labels(place, stored)
    plan = RunPlan(stored, labels.applied_to(graph) if labels else graph)
    plan = with_located_model(plan_resume(plan, changes))
    remarks = _require_same_labels(place, plan, request.text, graph, labels) if "labels" in changes else []
    return Start(plan, labels, resumes=True, remarks=remarks)


def _with_labels(
    config: TrainConfig, text: TextOptions, graph: Manifest, learned: Labels | None
) -> tuple[TrainConfig, Manifest, "RunLabels | None", list[str]]:
    """The settings and the graph with --labels as their target, those labels, and remarks on reading them.

    `learned` are the labels of a warm start's source, whose classes keep their numbers.
    """
    if not config.labels:
        return config, graph, None, []
    labels, remarks = _read_labels(config, text, graph, learned)
    config, graph = labels.as_target(config, graph)
    return config, graph, labels, remarks


def _recorded_window(labels: "RunLabels | None") -> str | None:
    """The default of --label-window for a model with a history: the --within of `graphshard labels`.

    Classes that have names get none, since a new one would change the inputs of next week's warm start.
    """
    if labels is None or labels.labels.question is None or isinstance(labels.labels.names[0], str):
        return None
    return labels.labels.question.within


def _with_checked_window(config: TrainConfig, graph: Manifest, labels: "RunLabels | None") -> TrainConfig:
    """The settings without a --label-window of `none`. Refuses one that is shorter than the labels' own."""
    if config.label_window == _NO_WINDOW:
        return config.model_copy(update={"label_window": None})
    question = labels.labels.question if labels else None
    if question is None or graph.clock is None or config.label_window is None:
        return config
    window = span_ticks(config.label_window, graph.clock, "--label-window")
    if window < span_ticks(question.within, graph.clock, "--within"):
        raise InputError(
            f"The labels in {config.labels} tell of the next {question.within}, so with --label-window "
            f"{config.label_window} a seed would see its future. Train a new model without that setting."
        )
    return config


def _lacks_validation(plan: RunPlan, labels: "RunLabels | None") -> bool:
    """Whether the validation split is known to be empty. Parts of an earlier format do not count their edges'."""
    is_counted = bool(plan.graph.split_edges) or not plan.seeds_are_edges
    return is_counted and not facts_of(plan, _listed_sizes(labels)).validation_seeds


def _listed_sizes(labels: "RunLabels | None") -> tuple[int, int] | None:
    """The rows of --labels in the train split and in the validation split."""
    if not labels:
        return None
    splits = labels.columns["split"].to_numpy()
    return int((splits == Split.TRAIN).sum()), int((splits == Split.VAL).sum())


def _read_labels(
    config: TrainConfig, text: TextOptions, graph: Manifest, learned: Labels | None
) -> tuple["RunLabels", list[str]]:
    from graphshard.launcher.job.label_file import read_labels  # loads pyarrow, which other training does without

    return read_labels(graph, config.model_copy(update={"label_kind": stored_kind(config.label_kind)}), text, learned)


def _stored_labels(place: CheckpointPlace, config: TrainConfig) -> "RunLabels | None":
    """The run's copy of its --labels, so that it can resume without the file."""
    if not config.labels:
        return None
    from graphshard.trainer.run.run_labels import RunLabels

    return RunLabels.read(place.store)


def _require_same_labels(
    place: CheckpointPlace, plan: RunPlan, text: TextOptions, graph: Manifest, stored: "RunLabels | None"
) -> list[str]:
    """Refuse a --labels file that differs from the run's `stored` copy. Returns remarks on reading it."""
    if stored:
        # The run has already been allowed to go without times, if it has none.
        config = plan.config.model_copy(update={"ignore_time": not plan.is_timed})
        labels, remarks = _read_labels(config, text, graph, stored.labels if config.init_from else None)
        if labels == stored:
            return remarks
    raise InputError(
        f"{place} holds a run on other labels than those in {plan.config.labels}. Leave --labels out to resume it, or "
        f"choose another {place.flag}."
    )


def _require_same_graph(place: CheckpointPlace, saved: Saved, graph: Manifest) -> None:
    if saved.is_of_script:
        raise InputError(f"{place} holds the checkpoints of a script, not of `train`. Choose another {place.flag}.")
    if saved.manifest["graph"] != graph.fingerprint:
        raise InputError(
            f"{place} holds a run on graph {saved.manifest['graph'][:12]}, and these parts are of graph "
            f"{graph.fingerprint[:12]}. Give the same parts to resume it, or choose another {place.flag}."
        )


def _require_unchanged(place: CheckpointPlace, name: str, stored: Any, asked: Any) -> None:
    if _meaning(name, stored) != _meaning(name, asked):
        raise InputError(
            f"{place} holds a run with {flag(name)} {format_value(stored)}, not {format_value(asked)}. "
            f"Leave that setting out to resume it, or choose another {place.flag}."
        )


def _meaning(name: str, value: Any) -> Any:
    """A setting's value, without the differences in spelling that leave the run the same."""
    if value is None:
        return None
    match name:
        case "model":
            return Path(value).name
        case "metric":
            return value.removeprefix("sampled_")
        case "positive":
            return value.casefold()
        case "label_window" if value == _NO_WINDOW:
            return None
    return value
