"""Checks the user's settings against the graph's manifest, before any process is started."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, get_args

from graphshard.common.settings import flag
from graphshard.errors import InputError
from graphshard.partition.store.manifest import MAX_TICKS, Labels, Manifest, Split
from graphshard.partition.store.window import parse_window
from graphshard.trainer.config.settings import BUILT_IN_MODELS, MAX_DEVICE_FANOUT, Sampling, TrainConfig, parse_fanout

LINK_METRICS = ("mrr", "roc_auc", "average_precision", "hits@1", "hits@3", "hits@10")
_RECOMMENDATION_METRIC = re.compile(r"(?:recall|ndcg)@([1-9][0-9]{0,3})")
_MODEL_OF_SETTING = {"heads": "gat", "order": "cheb", "bases": "rgcn", "blocks": "rgcn"}
_LINK_SETTINGS = ("decoder", "negatives", "negatives_from", "exclude_targets", "candidates")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")


def unused_settings(task: str, model: str) -> list[str]:
    """The names of the settings that this task and model do not use."""
    of_other_models = [setting for setting, owner in _MODEL_OF_SETTING.items() if owner != model]
    return [*of_other_models, *(() if task == "link" else _LINK_SETTINGS)]


def choose_split(name: str) -> Split | None:
    if name not in ("train", "val", "test", "all"):
        raise InputError(f"split must be 'train', 'val', 'test' or 'all', not {name!r}.")
    return None if name == "all" else Split[name.upper()]


def choose_node_type(manifest: Manifest, name: str | None) -> int:
    """The index of the named node type. With no name: the only type with labels, or the only type."""
    names = [node_type.name for node_type in manifest.vertex_types]
    if name is None:
        candidates = [node_type.name for node_type in manifest.vertex_types if node_type.labels] or names
        if len(candidates) > 1:
            raise InputError(f"Say which node type is the target (--target): {_listed(candidates)}.")
        name = candidates[0]
    if name not in names:
        raise InputError(f"The graph has no node type {name!r}. It has {_listed(names)}.")
    return names.index(name)


def choose_edge_types(manifest: Manifest, names: Sequence[str] | None) -> tuple[int, ...]:
    """The indices of the named edge types or tables. With no names: all types that are not reverses."""
    forward = {i: edge_type for i, edge_type in enumerate(manifest.edge_types) if edge_type.reverse_of is None}
    chosen: set[int] = set() if names else set(forward)
    for name in [names] if isinstance(names, str) else names or ():
        found = [i for i, kind in forward.items() if name in (kind.name, manifest.edge_sets[kind.edge_set].name)]
        if not found:
            known = _listed([kind.name for kind in forward.values()])
            raise InputError(f"The graph has no edge type {name!r} to predict. It has {known}.")
        chosen.update(found)
    return tuple(sorted(chosen))


def choose_fanouts(manifest: Manifest, fanout: Any, trained_on: Manifest | None = None) -> list[tuple[int, ...]]:
    """Each hop's fan-out: one count, or one for each edge type. Names may be of types that only `trained_on` has."""
    try:
        hops = parse_fanout(fanout)
    except ValueError as error:
        raise InputError(f"fanout: {error}.") from None
    names = [edge_type.name for edge_type in manifest.edge_types]
    for hop in hops:
        if isinstance(hop, dict):
            if unknown := sorted(set(hop) - {"*", *(kind.name for kind in (trained_on or manifest).edge_types)}):
                raise InputError(f"fanout names edge type {unknown[0]!r}, but the graph has {_listed(names)}.")
            if "*" not in hop and (missing := [name for name in names if name not in hop]):
                raise InputError(f"fanout lacks {_listed(missing)}. Add them, or '*' for all the rest.")
    return [tuple(hop.get(n, hop.get("*", 0)) for n in names) if isinstance(hop, dict) else (hop,) for hop in hops]


def require_weights(manifest: Manifest) -> None:
    if not any(edge_set.weighted for edge_set in manifest.edge_sets):
        raise InputError("Weighted sampling needs weights. Name a `weight` column in graph.yaml and partition again.")


def check_sampling(sampling: str, weighted: bool) -> None:
    if sampling not in get_args(Sampling):
        raise InputError(f"sampling must be {' or '.join(map(repr, get_args(Sampling)))}, not {sampling!r}.")
    if weighted and sampling != "uniform":
        raise InputError(f"Sampling by {sampling!r} ignores weights. Choose it or weighted sampling, not both.")


def require_graphs(manifest: Manifest) -> int:
    if manifest.graph_type is None:
        raise InputError("This is one graph, not many. Name a `graph` column for its nodes in graph.yaml.")
    return manifest.graph_type


def are_timed(manifest: Manifest, types: Sequence[int], edges: bool) -> bool:
    """Whether seeds of these node or edge types have times."""
    kinds = [manifest.edge_sets[manifest.set_of_type[i]] if edges else manifest.node_types[i] for i in types]
    if len({kind.timed for kind in kinds}) > 1:
        untimed = next(kind.name for kind in kinds if not kind.timed)
        raise InputError(f"Some of the edges to predict have times, and {untimed!r} has none. Choose with --target.")
    return any(kind.timed for kind in kinds)


def window_ticks(manifest: Manifest, timed: bool, sampling: str, window: str | None) -> int:
    """The window in the graph's ticks, or 0. Refuses what needs times if the seeds have none."""
    if not timed and (window is not None or sampling == "latest"):
        raise InputError(
            f"{'A window' if window is not None else 'Sampling the latest edges'} needs seeds that have times. "
            "Partition with a `time` column on the target's table."
        )
    return min(parse_window(str(window), manifest.clock), MAX_TICKS) if manifest.clock and window is not None else 0


def labelled_edge_set(manifest: Manifest, config: TrainConfig) -> int:
    types = choose_edge_types(manifest, config.target)
    sets = sorted({int(manifest.set_of_type[index]) for index in types})
    sets = sets if config.target else [index for index in sets if manifest.edge_sets[index].labels]
    if len(sets) != 1 or not manifest.edge_sets[sets[0]].labels:
        labelled = _listed([edge_set.name for edge_set in manifest.edge_sets if edge_set.labels])
        remedy = f"Choose one with --target: {labelled}" if labelled else "Partition with --edge-label"
        raise InputError(f"--task edge learns the labels of one edge table. {remedy}.")
    return sets[0]


def has_timed_seeds(manifest: Manifest, config: TrainConfig) -> bool:
    if config.task in ("link", "edge"):
        return are_timed(manifest, choose_edge_types(manifest, config.target), edges=True)
    return has_timed_labels(manifest, config) or are_timed(manifest, [labelled_type(manifest, config)], edges=False)


def has_timed_labels(manifest: Manifest, config: TrainConfig) -> bool:
    """Whether a node's labels have times of their own, from --labels."""
    labels = manifest.node_types[labelled_type(manifest, config)].labels
    return bool(labels and labels.timed)


def recommendation_cutoffs(manifest: Manifest, config: TrainConfig) -> list[int]:
    """Each k of recall@k and ndcg@k: that of --metric, and 10 if the one type to predict joins two node types."""
    types = [manifest.edge_types[index] for index in choose_edge_types(manifest, config.target)]
    cutoffs = {10} if len(types) == 1 and types[0].src != types[0].dst else set()
    if asked := _RECOMMENDATION_METRIC.fullmatch(config.metric or ""):
        cutoffs.add(int(asked[1]))
    return sorted(cutoffs)


def label_metrics(labels: Labels) -> tuple[str, ...]:
    """The metrics for these labels. The first is the default for choosing the best epoch."""
    if labels.kind == "class":
        return ("roc_auc", "average_precision", "accuracy", "loss") if len(labels.names) == 2 else ("accuracy", "loss")
    return ("roc_auc", "micro_f1", "loss") if labels.kind == "multilabel" else ("rmse", "mae", "r2", "loss")


def labelled_type(manifest: Manifest, config: TrainConfig) -> int:
    if config.task == "graph":
        return require_graphs(manifest)
    if len(config.target or ()) > 1:
        raise InputError("--target takes one node type for --task node.")
    return choose_node_type(manifest, config.target[0] if config.target else None)


def target_labels(manifest: Manifest, config: TrainConfig) -> Labels | None:
    """The labels that a model of these resolved settings learns. A link model has none."""
    if config.task == "link":
        return None
    if config.task == "edge":
        return manifest.edge_sets[labelled_edge_set(manifest, config)].labels
    return manifest.node_types[labelled_type(manifest, config)].labels


def resolve(config: TrainConfig, manifest: Manifest) -> TrainConfig:
    """Fill in the defaults that depend on the graph, and refuse what cannot work on it."""
    has_graph_labels = manifest.graph_type is not None and manifest.node_types[manifest.graph_type].labels
    has_only_edge_labels = any(s.labels for s in manifest.edge_sets) and not any(t.labels for t in manifest.node_types)
    by_labels = "graph" if has_graph_labels else "edge" if has_only_edge_labels else "node"
    task = config.task or ("link" if config.model == "vgae" else "node" if config.labels else by_labels)
    if config.labels and (task != "node" or config.inductive):
        raise InputError("--labels is for --task node, without --inductive, which follows the split in the parts.")
    if config.label_kind and not config.labels:
        raise InputError("--label-kind describes the file of --labels. For the parts' labels, give it to `partition`.")
    model = config.model or ("rgcn" if len(manifest.edge_types) > 1 else "sage")
    given = config.model_fields_set
    config = config.model_copy(update={"task": task, "model": model})
    _check_model(config, given)
    fanouts = choose_fanouts(manifest, config.fanout)
    if config.sample_on == "device" and (
        config.weighted or (task != "graph" and max(max(hop, default=0) for hop in fanouts) > MAX_DEVICE_FANOUT)
    ):
        raise InputError(
            f"--sample-on device supports neither --weighted nor a --fanout over {MAX_DEVICE_FANOUT} other than `all`. "
            "Use --sample-on host."
        )
    if config.weighted:
        require_weights(manifest)
    check_sampling(config.sampling, config.weighted)
    if config.sampling != "uniform" and (task == "graph" or config.sample_on == "device"):
        raise InputError(f"--sampling {config.sampling} works with neither --task graph nor --sample-on device.")
    defaults = _link_defaults(config, manifest) if task == "link" else _label_defaults(config, manifest, given)
    # A held-out small graph shares no node with the training graphs, so its learned vectors would stay random.
    defaults["featureless"] = "degree" if task == "graph" else "learned"
    config = config.model_copy(update={name: value for name, value in defaults.items() if not getattr(config, name)})
    return _with_time(config, manifest, given)


def _with_time(config: TrainConfig, manifest: Manifest, given: set[str]) -> TrainConfig:
    timed, is_built_in = has_timed_seeds(manifest, config), config.model in BUILT_IN_MODELS
    has_edge_features = any(edge_set.features for edge_set in manifest.edge_sets)
    window_ticks(manifest, timed, config.sampling, config.window)
    if config.edge_features and not (is_built_in and has_edge_features):
        raise InputError("--edge-features needs a graph whose edges have features, and a built-in model.")
    if not timed:
        return config
    if config.sample_on == "device":
        raise InputError("--sample-on device does not support times. Use --sample-on host.")
    reads_edges = config.edge_features if "edge_features" in given else is_built_in and has_edge_features
    return config.model_copy(update={"edge_features": reads_edges})


def cautions(config: TrainConfig, manifest: Manifest) -> list[str]:
    """Warnings about resolved settings that run, but may not do what the user expects."""
    found = []
    bare = [kind.name for kind in manifest.vertex_types if not kind.features]
    if config.task == "node" and config.featureless == "learned" and bare:
        target = manifest.node_types[labelled_type(manifest, config)].name
        if manifest.graph_type is not None or (config.inductive and target in bare):
            found.append(
                f"Type {bare[0]!r} has no features, so each node learns a vector, and nodes that training never "
                "reaches keep random ones. If held-out nodes are apart from the training nodes, add "
                "--featureless degree."
            )
    if manifest.clock and not has_timed_seeds(manifest, config):
        found.append("The graph has times, but the target's table has none. So each seed sees the graph of all times.")
    if config.task == "graph" and any(0 in counts for counts in choose_fanouts(manifest, config.fanout)):
        found.append("--task graph takes each graph whole, so a 0 in --fanout leaves no edge out.")
    return found


def _check_model(config: TrainConfig, given: set[str]) -> None:
    model = config.model or ""
    if model not in BUILT_IN_MODELS and ".py:" not in model:
        raise InputError(f"--model must be one of {', '.join(BUILT_IN_MODELS)}, or FILE.py:Class; not {model!r}.")
    for setting, owner in _MODEL_OF_SETTING.items():
        if setting in given and model != owner:
            raise InputError(f"{flag(setting)} is a setting of --model {owner}, not of {model}.")
    if config.model_args and model in BUILT_IN_MODELS:
        raise InputError("--model-args is for your own model (--model FILE.py:Class).")
    if not config.fanout:
        raise InputError("--fanout needs at least one hop.")
    if model == "gat" and config.hidden % config.heads:
        raise InputError(f"--hidden ({config.hidden}) must be a multiple of --heads ({config.heads}).")
    if model == "cheb" and len(config.fanout) % (config.order - 1):
        raise InputError(
            f"A cheb layer of --order {config.order} spans {config.order - 1} hops, so --fanout needs a multiple "
            f"of that many entries, not {len(config.fanout)}."
        )
    if config.bases and config.blocks:
        raise InputError("Give --bases or --blocks, not both.")
    if config.blocks and config.hidden % config.blocks:
        raise InputError(f"--hidden ({config.hidden}) must be a multiple of --blocks ({config.blocks}).")
    if model == "vgae" and config.task != "link":
        raise InputError("--model vgae learns to predict links. Use --task link.")


def _check_metric(config: TrainConfig, metrics: Sequence[str]) -> None:
    if config.metric not in (None, *metrics):
        raise InputError(f"--metric must be one of {', '.join(metrics)} here, not {config.metric!r}.")


def _link_defaults(config: TrainConfig, manifest: Manifest) -> dict[str, Any]:
    if config.inductive:
        raise InputError("--inductive is for node labels. Link training never sees held-out edges anyway.")
    if not _RECOMMENDATION_METRIC.fullmatch(config.metric or ""):
        _check_metric(config, (*LINK_METRICS, "recall@10", "ndcg@10"))
    if config.class_weights:
        raise InputError("--class-weights is for labels that are classes, not for --task link.")
    if config.model == "vgae" and config.decoder == "directed":
        raise InputError("--model vgae has no directed decoder. Choose another --model or --decoder.")
    is_autoencoder = config.model == "vgae"
    return {
        "decoder": "distmult" if len(choose_edge_types(manifest, config.target)) > 1 else "dot",
        "exclude_targets": "none" if is_autoencoder else "batch",
        "metric": "roc_auc" if is_autoencoder else "mrr",
    }


def _label_defaults(config: TrainConfig, manifest: Manifest, given: set[str]) -> dict[str, Any]:
    if misplaced := [setting for setting in _LINK_SETTINGS if setting in given]:
        raise InputError(f"{flag(misplaced[0])} is a setting of --task link.")
    if config.task == "graph" and (misplaced := [s for s in ("inductive", "weighted", "target") if getattr(config, s)]):
        raise InputError(f"--task graph takes each graph whole, so {flag(misplaced[0])} does not apply.")
    if config.task == "edge":
        if config.inductive:
            raise InputError("--inductive is for node labels. Edge training never sees held-out edges anyway.")
        edge_set = manifest.edge_sets[labelled_edge_set(manifest, config)]
        return {**_check_labels(config, edge_set.labels), "target": [edge_set.name]}
    if not any(node_type.labels for node_type in manifest.node_types):
        raise InputError(
            "The graph has no labels. Partition it with a `label` column, give --labels, or use --task link."
        )
    index = labelled_type(manifest, config)
    name = manifest.node_types[index].name
    if not manifest.node_types[index].labels:
        raise InputError(f"Type {name!r} has no labels. Choose another --task or --target.")
    if not config.labels and not manifest.split_size(index, Split.TRAIN):
        raise InputError(
            f"No {name} is in the train split. Partition with a `split` column, or with --split 0.6,0.2,0.2."
        )
    return _check_labels(config, manifest.node_types[index].labels)


def _check_labels(config: TrainConfig, labels: Labels | None) -> dict[str, Any]:
    assert labels
    if config.class_weights and labels.kind != "class":
        raise InputError(f"--class-weights is for labels that are classes, and these are of kind {labels.kind}.")
    if isinstance(config.class_weights, list) and len(config.class_weights) != len(labels.names):
        names = _listed(list(map(str, labels.names)))
        raise InputError(f"--class-weights needs {len(labels.names)} numbers, for the classes {names} in that order.")
    metrics = label_metrics(labels)
    _check_metric(config, metrics)
    return {"metric": metrics[0]}


def require_count(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)
