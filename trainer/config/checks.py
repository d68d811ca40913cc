"""Refuses settings that cannot work together, or on a graph, before any process is started."""

from collections.abc import Sequence

from graphshard.common.settings import flag
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Labels, Manifest, Split
from graphshard.trainer.config import choices, target
from graphshard.trainer.config.label_kinds import label_metrics, stored_kind
from graphshard.trainer.config.models import ModelSpec, options_of_other_models
from graphshard.trainer.config.settings import LINK_SETTINGS, MAX_DEVICE_FANOUT, TrainConfig


def check_label_file(config: TrainConfig) -> None:
    if config.labels and (config.task != "node" or config.inductive):
        raise InputError("--labels is for --task node, without --inductive, which follows the split in the parts.")
    if config.missing_label is not None and not config.labels:
        raise _needs_label_file("missing_label")


def check_model(config: TrainConfig, spec: ModelSpec) -> None:
    for option, owner in options_of_other_models(spec).items():
        if option in config.model_fields_set:
            raise InputError(f"{flag(option)} is a setting of --model {owner}, not of {config.model}.")
    if config.model_args and spec.is_built_in:
        raise InputError("--model-args is for your own model (--model FILE.py:Class).")
    if spec.task not in (None, config.task):
        raise InputError(f"--model {config.model} learns only one task. Use --task {spec.task}.")
    if spec.is_variational and config.decoder in ("directed", "complex"):
        raise InputError(f"--model {config.model} has no directed decoder. Choose another --model or --decoder.")
    if spec.is_variational and (config.shared_negatives or config.cubic_penalty):
        raise InputError(f"--model {config.model} has its own loss. Leave out --shared-negatives and --cubic-penalty.")
    if spec.embeds_every_node:
        _check_embedding_model(config)
    rivals = [flag(option) for option in spec.exclusive if getattr(config, option)]
    if len(rivals) > 1:
        raise InputError(f"Give {rivals[0]} or {rivals[1]}, not both.")
    for option in spec.divisors:
        divisor = getattr(config, option)
        if divisor and config.hidden % divisor:
            raise InputError(f"--hidden ({config.hidden}) must be a multiple of {flag(option)} ({divisor}).")
    if not config.fanout and not spec.is_built_in:
        raise InputError("--fanout none is for the built-in models. Your own model needs at least one hop.")
    hops = spec.hops_per_layer(config)
    if len(config.fanout) % hops:
        options = " ".join(f"{flag(option)} {getattr(config, option)}" for option in spec.options)
        raise InputError(
            f"A {config.model} layer of {options} spans {hops} hops, so --fanout needs a multiple of that many "
            f"entries, not {len(config.fanout)}."
        )


def check_sampler(config: TrainConfig, graph: Manifest) -> None:
    fanouts = choices.choose_fanouts(graph, config.fanout)
    on_device = config.sample_on == "device"
    is_wide = config.task != "graph" and any(count > MAX_DEVICE_FANOUT for hop in fanouts for count in hop)
    if on_device and (config.weighted or is_wide):
        raise InputError(
            f"--sample-on device supports neither --weighted nor a --fanout over {MAX_DEVICE_FANOUT} other than `all`. "
            "Use --sample-on host."
        )
    if config.weighted:
        choices.require_weights(graph)
    choices.check_sampling(config.sampling, config.weighted)
    if config.sampling != "uniform" and (config.task == "graph" or on_device):
        raise InputError(f"--sampling {config.sampling} works with neither --task graph nor --sample-on device.")


def check_task(config: TrainConfig, graph: Manifest) -> None:
    if config.task == "link":
        _check_links(config)
        return
    for setting in LINK_SETTINGS:
        if setting in config.model_fields_set:
            raise InputError(f"{flag(setting)} is a setting of --task link.")
    if config.task == "graph":
        _check_whole_graphs(config, graph)
    if config.task != "edge":
        _check_labelled_nodes(config, graph)
    elif config.inductive:
        raise InputError("--inductive is for node labels. Edge training never sees held-out edges anyway.")
    labels = target.target_labels(graph, config)
    assert labels
    _check_labels(config, labels)


def check_edge_features(config: TrainConfig, spec: ModelSpec, graph: Manifest) -> None:
    if config.edge_features and not (spec.is_built_in and any(edge_set.features for edge_set in graph.edge_sets)):
        raise InputError("--edge-features needs a graph whose edges have features, and a built-in model.")
    if config.edge_features and not (config.fanout or config.history):
        raise InputError("--fanout none reads no edges, so --edge-features does not apply.")


def _needs_label_file(setting: str) -> InputError:
    return InputError(f"{flag(setting)} describes the file of --labels. For the parts' labels, give it to `partition`.")


def _check_embedding_model(config: TrainConfig) -> None:
    if len(config.fanout) > 1:
        raise InputError(f"--model {config.model} has at most one hop. Give --fanout one count, or none.")
    if config.featureless == "degree" or config.edge_features:
        raise InputError(
            f"--model {config.model} reads only nodes' learned vectors and features. Leave out --featureless degree "
            "and --edge-features, or choose another --model."
        )


def _check_links(config: TrainConfig) -> None:
    if config.decoder == "complex" and config.hidden % 2:
        raise InputError(f"--decoder complex needs an even --hidden, not {config.hidden}: half of it is imaginary.")
    if config.label_kind:
        raise _needs_label_file("label_kind")
    if config.inductive:
        raise InputError("--inductive is for node labels. Link training never sees held-out edges anyway.")
    if config.metric and not target.RECOMMENDATION_METRIC.fullmatch(config.metric):
        _check_metric(config.metric.removeprefix("sampled_"), (*target.LINK_METRICS, "recall@10", "ndcg@10"))
    for setting in ("class_weights", "positive"):
        if getattr(config, setting) is not None:
            raise InputError(f"{flag(setting)} is for labels that are classes, not for --task link.")


def _check_whole_graphs(config: TrainConfig, graph: Manifest) -> None:
    for setting in ("inductive", "weighted", "target"):
        if getattr(config, setting):
            raise InputError(f"--task graph takes each graph whole, so {flag(setting)} does not apply.")
    if any(0 in counts for counts in choices.choose_fanouts(graph, config.fanout)):
        raise InputError(
            "--task graph takes each graph whole, so a 0 in --fanout would leave no edge out. Write `all`, or "
            "partition without those edges."
        )


def _check_labelled_nodes(config: TrainConfig, graph: Manifest) -> None:
    if not any(node_type.labels for node_type in graph.node_types):
        raise InputError(
            "The graph has no labels. Partition it with a `label` column, give --labels, or use --task link."
        )
    index = target.labelled_type(graph, config)
    node_type = graph.node_types[index]
    if not node_type.labels:
        raise InputError(f"Type {node_type.name!r} has no labels. Choose another --task or --target.")
    if not config.labels and not graph.split_size(index, Split.TRAIN):
        raise InputError(
            f"No {node_type.name} is in the train split. Partition with a `split` column, or with --split 0.6,0.2,0.2."
        )


def _check_labels(config: TrainConfig, labels: Labels) -> None:
    if stored_kind(config.label_kind) not in (None, labels.kind):
        raise _needs_label_file("label_kind")
    for setting in ("class_weights", "positive"):
        if getattr(config, setting) is not None and labels.kind != "class":
            raise InputError(f"{flag(setting)} is for labels that are classes, and these are of kind {labels.kind}.")
    count = len(labels.names)
    names = choices.listed(labels.names)
    if isinstance(config.class_weights, list) and len(config.class_weights) != count:
        raise InputError(f"--class-weights needs {count} numbers, for the classes {names} in that order.")
    if config.positive is not None and count != 2:
        raise InputError(f"--positive is for two classes, and there are {count}: {names}. Leave it out.")
    _check_metric(config.metric, label_metrics(labels, config.label_kind))


def _check_metric(metric: str | None, metrics: Sequence[str]) -> None:
    if metric not in (None, *metrics):
        raise InputError(f"--metric must be one of {', '.join(metrics)} here, not {metric!r}.")
