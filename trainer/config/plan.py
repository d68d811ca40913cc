"""`RunPlan`: a run's settings with every default filled in, and what follows from them on its graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Labels, Manifest
from graphshard.trainer.config import checks, choices, target, times
from graphshard.trainer.config.label_kinds import label_metrics
from graphshard.trainer.config.link_metrics import link_metric_name
from graphshard.trainer.config.models import (
    DEFAULT_MODEL,
    DEFAULT_TYPED_MODEL,
    ModelSpec,
    model_spec,
    options_of_other_models,
)
from graphshard.trainer.config.settings import LINK_SETTINGS, TrainConfig

# The settings whose default `plan_run` chooses from the model and the graph.
CHOSEN_BY_PLAN = (
    "task",
    "model",
    "target",
    "metric",
    "decoder",
    "exclude_targets",
    "featureless",
    "edge_features",
    "calibrate",
    "stored_hop",
    "history_windows",
)


@dataclass(frozen=True)
class RunPlan:
    """What a run trains. `plan_run` makes it for a new run, and a checkpoint stores both of its fields.

    Attributes:
        config: The settings, with every default filled in.
        graph: The manifest of the graph that the model is trained on, with the labels of --labels if there are any.
    """

    config: TrainConfig
    graph: Manifest

    @property
    def model(self) -> ModelSpec:
        return model_spec(self.config.model)

    @cached_property
    def node_type(self) -> int:
        """The node type that a node or graph model labels."""
        return target.labelled_type(self.graph, self.config)

    @cached_property
    def edge_types(self) -> tuple[int, ...]:
        """The edge types that a link or edge model predicts."""
        return choices.choose_edge_types(self.graph, self.config.target)

    @cached_property
    def labels(self) -> Labels | None:
        """The labels that the model learns. A link model has none."""
        return target.target_labels(self.graph, self.config)

    @cached_property
    def is_timed(self) -> bool:
        """Whether each seed has a time, before which it sees the graph."""
        return times.has_timed_seeds(self.graph, self.config)

    @property
    def seeds_are_edges(self) -> bool:
        return self.config.task in ("link", "edge")

    @property
    def reads_edge_types(self) -> bool:
        """Whether the weights fit only a graph with the same edge types."""
        return self.seeds_are_edges or self.model.reads_edge_types or self.config.edge_features

    @property
    def reads_edge_features(self) -> bool:
        return self.config.edge_features or not self.model.is_built_in

    def used_settings(self) -> dict[str, Any]:
        """The settings that this task and model use, as `train` takes them."""
        return self.config.model_dump(exclude=set(unused_settings(self.config.task, self.config.model)))


def unused_settings(task: str | None, model: str | None) -> list[str]:
    """The names of the settings that this task and model do not use."""
    unused = list(options_of_other_models(model_spec(model)))
    return unused if task == "link" else [*unused, *LINK_SETTINGS]


def plan_run(given: TrainConfig, graph: Manifest) -> RunPlan:
    """Fill in the defaults that depend on the model and the graph, and refuse what cannot work on that graph."""
    model = given.model or (DEFAULT_TYPED_MODEL if len(graph.edge_types) > 1 else DEFAULT_MODEL)
    spec = model_spec(model)
    task = given.task or spec.task or _default_task(given, graph)
    config = given.model_copy(update={"task": task, "model": model})

    checks.check_label_file(config)
    checks.check_model(config, spec)
    checks.check_sampler(config, graph)
    checks.check_task(config, graph)
    checks.check_edge_features(config, spec, graph)
    times.check_times(config, graph)
    times.check_device_sampling(config, graph)
    _check_spectral_vectors(config, graph)
    config = config.model_copy(update=times.history_settings(config, graph))

    if config.calibrate and not _has_probabilities(config, graph):
        raise InputError("--calibrate is for labels that are classes, and this run gives no probabilities. Drop it.")

    defaults = {**_task_defaults(config, graph), **spec.defaults}
    filled = {name: value for name, value in defaults.items() if not getattr(config, name)}
    if "edge_features" not in given.model_fields_set:
        reads_edges = spec.is_built_in and bool(config.fanout or config.history)
        filled["edge_features"] = reads_edges and times.reads_edge_features_by_default(config, graph)
    if "calibrate" not in given.model_fields_set:
        filled["calibrate"] = _has_probabilities(config, graph)
    if "stored_hop" not in given.model_fields_set:
        filled["stored_hop"] = True
    filled["positive"] = _positive_class(config, graph)
    config = config.model_copy(update=filled)
    assert config.metric
    metric = metric_name(config.metric, RunPlan(config, graph))
    return RunPlan(config.model_copy(update={"metric": metric}), graph)


def plan_resume(saved: RunPlan, changes: dict[str, Any]) -> RunPlan:
    """The plan of a stored run, with new values for some of `CHANGEABLE_ON_RESUME`. No default is chosen again."""
    config = saved.config.model_copy(update=changes)
    checks.check_sampler(config, saved.graph)
    times.check_device_sampling(config, saved.graph)
    return RunPlan(config, saved.graph)


def metric_name(name: str, plan: RunPlan) -> str:
    """The name under which this run reports a metric, such as `sampled_mrr` for `mrr`."""
    if plan.config.task != "link":
        return name
    limit = times.ranking_limit(plan.graph, plan.config)
    return link_metric_name(name, plan.graph, plan.edge_types, plan.config.candidates, limit)


def _default_task(given: TrainConfig, graph: Manifest) -> str:
    if given.labels:
        return "node"
    if graph.graph_type is not None and graph.node_types[graph.graph_type].labels:
        return "graph"
    has_node_labels = any(node_type.labels for node_type in graph.node_types)
    has_edge_labels = any(edge_set.labels for edge_set in graph.edge_sets)
    return "edge" if has_edge_labels and not has_node_labels else "node"


def _task_defaults(config: TrainConfig, graph: Manifest) -> dict[str, Any]:
    defaults: dict[str, Any] = {"featureless": "degree" if _holds_out_whole_nodes(config, graph) else "learned"}
    labels = target.target_labels(graph, config)
    if labels:
        defaults["metric"] = label_metrics(labels, config.label_kind)[0]
    else:
        has_several_types = len(choices.choose_edge_types(graph, config.target)) > 1
        defaults["decoder"] = "distmult" if has_several_types else "dot"
        defaults["exclude_targets"] = "batch"
        defaults["metric"] = "mrr"
    if config.task == "edge":
        defaults["target"] = [graph.edge_sets[target.labelled_edge_set(graph, config)].name]
    return defaults


def _holds_out_whole_nodes(config: TrainConfig, graph: Manifest) -> bool:
    """Whether training may never reach the held-out nodes, so that vectors learned for them would stay random."""
    if config.task != "node":
        return config.task == "graph"
    if graph.graph_type is not None:
        return bool(graph.featureless_types)
    return config.inductive and target.labelled_type(graph, config) in graph.featureless_types


def _check_spectral_vectors(config: TrainConfig, graph: Manifest) -> None:
    if config.featureless != "spectral":
        return
    if config.task != "node" or graph.graph_type is not None:
        reason = "is for node labels on one graph"
    elif times.has_timed_seeds(graph, config):
        reason = "is computed from all edges, so a seed with a time would see its future"
    elif config.inductive:
        reason = "has no vectors for the nodes that --inductive holds out"
    else:
        return
    raise InputError(f"--featureless spectral {reason}. Give learned or degree, or leave the flag out.")


def _has_probabilities(config: TrainConfig, graph: Manifest) -> bool:
    labels = target.target_labels(graph, config)
    return labels is not None and labels.kind != "regression"


def _positive_class(config: TrainConfig, graph: Manifest) -> str | None:
    """The class of --positive, spelled as in the labels."""
    given = config.positive
    labels = target.target_labels(graph, config)
    if given is None or labels is None:
        return None
    names = [str(name) for name in labels.names]
    if given in names:
        return given
    for name in names:
        if name.casefold() == given.casefold():
            return name
    raise InputError(f"--positive must be {names[0]!r} or {names[1]!r}, not {given!r}.")
