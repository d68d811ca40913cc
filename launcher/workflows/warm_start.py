"""`--init-from`: checks that another run's weights fit this run's model and graph."""

from typing import Any

from graphshard.common.settings import flag, format_value
from graphshard.errors import InputError
from graphshard.launcher.workflows.trained_run import TrainedRun
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.choices import listed
from graphshard.trainer.config.label_kinds import label_metrics, stored_kind
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig

_SHAPE_SETTINGS = (
    "task",
    "model",
    "hidden",
    "decoder",
    "featureless",
    "edge_features",
    "fixed_categories",
    "normalize_features",
    "history",
    "history_windows",
    "label_window",
)
# These describe last week's data, and say nothing of this week's.
_NOT_INHERITED = ("labels", "missing_label", "ignore_time")


def inherited_settings(source: RunPlan) -> dict[str, Any]:
    """The settings of `source` that a new run takes unless it is given its own."""
    config = source.config
    left_out = {*_NOT_INHERITED, "stored_hop"}  # the stored hop changes no weight, and an earlier run may predate it
    if stored_kind(config.label_kind) == config.label_kind:
        left_out.add("label_kind")  # it only said how to read the file
    if source.labels and config.metric == label_metrics(source.labels, config.label_kind)[0]:
        left_out.add("metric")  # a third class would change the default
    return {name: value for name, value in source.used_settings().items() if name not in left_out}


def require_same_weights(source: TrainedRun, config: TrainConfig) -> None:
    """Refuse a setting that would give the model other weights than the source's."""
    trained = source.plan.config
    spec = source.plan.model
    options = spec.options if spec.is_built_in else ()
    for name in (*_SHAPE_SETTINGS, *options):
        then = _shape_value(trained, name)
        now = _shape_value(config, name)
        if then != now:
            raise InputError(
                f"--init-from: {source.folder} has {flag(name)} {format_value(then)}, not {format_value(now)}, so its "
                "weights do not fit. Leave that setting out."
            )
    if len(trained.fanout) != len(config.fanout):
        raise InputError(
            f"--init-from: {source.folder} has {len(trained.fanout)} hop(s), not {len(config.fanout)}. Give "
            "--fanout as many entries."
        )


def require_same_inputs(source: TrainedRun, plan: RunPlan) -> list[str]:
    """Refuse a graph whose types, columns, times or classes are not the source's, in its order. Returns remarks."""
    old = source.plan.graph
    alignment = align(old, plan.graph, source.plan.config)
    _require_same_names(source, "node types", old.node_types, plan.graph.node_types)
    if plan.reads_edge_types or plan.config.history:
        _require_same_names(source, "edge types", old.edge_types, plan.graph.edge_types)
    if alignment.node_columns or alignment.edge_columns:
        raise InputError(
            f"--init-from: this graph has other feature columns than {source.folder}, or has them in another order. "
            "List the same ones in graph.yaml."
        )
    if source.plan.is_timed != plan.is_timed:
        difference = "no times, and these have" if plan.is_timed else "times, and these have none"
        raise InputError(
            f"--init-from: the seeds of {source.folder} had {difference}. Give the labels or the target's table the "
            "same `time` column."
        )
    return alignment.remarks + _require_same_classes(source, plan)


def _shape_value(config: TrainConfig, name: str) -> Any:
    value = getattr(config, name)
    if name == "model" and value:
        return value.rpartition(":")[2]  # the class, since its file may have moved
    return value


def _require_same_names(source: TrainedRun, what: str, trained: list[Any], given: list[Any]) -> None:
    then = [kind.name for kind in trained]
    now = [kind.name for kind in given]
    if then != now:
        raise InputError(
            f"--init-from: {source.folder} has the {what} {listed(then)}, and this graph has {listed(now)}. Give "
            "graph.yaml the same ones, in that order."
        )


def _require_same_classes(source: TrainedRun, plan: RunPlan) -> list[str]:
    """Refuse labels that do not begin with the source's. Returns a remark on those that follow them."""
    before = source.plan.labels
    after = plan.labels
    if not (before and after):
        return []
    kept = len(before.names)
    if before.kind != after.kind or list(map(str, before.names)) != list(map(str, after.names[:kept])):
        raise InputError(
            f"--init-from: {source.folder} learned the {before.kind} labels {format_value(before.names[:12])}, and "
            f"these are the {after.kind} labels {format_value(after.names[:12])}. Partition with --like."
        )
    if len(after.names) == kept:
        return []
    from graphshard.trainer.history.columns import label_columns  # loads numba

    if plan.config.label_window and label_columns(before) != label_columns(after):
        raise InputError(
            f"--init-from: {source.folder} reads each node's earlier labels, and has no inputs for the new class(es) "
            f"{format_value(after.names[kept:][:12])}. Train from scratch."
        )
    # The last layer of a node model has an output for each class, and is in blocks if they divide its width.
    blocks = plan.config.blocks or 1
    has_blocks = blocks > 1 and (kept % blocks == 0 or len(after.names) % blocks == 0)
    if plan.config.task == "node" and has_blocks:
        raise InputError(
            f"--init-from: with --blocks {blocks}, the last layer of {source.folder} has no place for new classes. "
            "Train from scratch."
        )
    return [f"The new class(es) {format_value(after.names[kept:][:12])} start from fresh weights."]
