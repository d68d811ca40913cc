"""`evaluate`: from a run, and perhaps newer parts or labels, to its metrics. Nothing in the run changes."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.files import scratch_folder
from graphshard.common.settings import flag, format_value, only
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.label_file import read_labels_to_score
from graphshard.launcher.job.program import Program
from graphshard.launcher.protocol.messages import RunEvaluation
from graphshard.launcher.workflows.running import Runner, follow, is_follower, lead
from graphshard.launcher.workflows.settings import PredictFlags, settings_from
from graphshard.launcher.workflows.trained_run import TrainedRun, model_file, open_run
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import Manifest, Split
from graphshard.trainer.config.alignment import Alignment, align
from graphshard.trainer.config.choices import listed
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.run.store import METRICS_FILE, FolderStore
from graphshard.trainer.run.url_store import open_store


@dataclass(frozen=True)
class Scored:
    """The arguments of `graphshard evaluate` that say what to score. The run's own count for those left out."""

    graph: Path | None = None
    labels: Path | None = None
    model: str | None = None


def evaluate(run: Path, scored: Scored, flags: Mapping[str, Any], runner: Runner = lead) -> dict[str, Any]:
    """What metrics.json would hold for the best weights of `run`. `runner` runs the trainers."""
    settings = settings_from(PredictFlags, flags)
    cluster = only(JobConfig, settings)
    text = only(TextOptions, settings)
    if text.model_fields_set and not scored.labels:
        raise InputError(f"{flag(min(text.model_fields_set))} describes the file of --labels, and none is given.")
    if is_follower(cluster):
        return dict(follow(cluster, scored.graph, None, METRICS_FILE))

    with open_run(run, cluster.checkpoints, cluster.timeout) as trained, scratch_folder(None) as folder:
        plan = trained.plan_with_model(scored.model)
        graph = trained.graph(scored.graph)
        alignment = align(plan.graph, graph.manifest, plan.config)
        labels = None
        remarks = [*alignment.remarks, *trained.remarks]
        if scored.labels:
            labels, of_file = _read_file(scored.labels, text, plan, graph.manifest)
            remarks += of_file
        elif plan.config.labels:
            labels = _own_labels(trained, graph.manifest, alignment, cluster.timeout)
        _require_same_target(plan, graph.manifest, labels)
        for remark in [*remarks, *_remarks_on_overlap(plan, graph.manifest, labels)]:
            print(remark, file=sys.stderr, flush=True)

        trained.supply_old_ids(graph.manifest, folder)
        if labels:
            labels.write(FolderStore(folder))
        program = Program(
            RunEvaluation(config=plan.config, epoch=_kept_epoch(trained), has_label_file=labels is not None),
            model_file(plan.config),
            run=folder,
            keeps_logs=False,
            exchange=folder,
            source=trained.source,
        )
        runner(graph, cluster, program)
        return dict(json.loads((folder / METRICS_FILE).read_bytes()))


def _read_file(path: Path, text: TextOptions, plan: RunPlan, graph: Manifest) -> tuple[RunLabels, list[str]]:
    """The labels of --labels, and remarks on reading them."""
    if plan.config.task != "node":
        raise InputError(
            f"--labels is for node models, and this run's task is {plan.config.task}. Put the new rows in parts, and "
            "give those with --graph."
        )
    assert plan.labels
    changes = {"labels": str(path), "label_kind": None, "target": [plan.graph.node_types[plan.node_type].name]}
    labels, remarks = read_labels_to_score(graph, plan.config.model_copy(update=changes), text, plan.labels)
    learned = plan.labels.question
    asked = labels.labels.question
    if learned and asked and learned.describe() != asked.describe():
        remarks.append(f"The model has learned {learned.describe()}. These labels are {asked.describe()}.")
    return labels, remarks


def _own_labels(trained: TrainedRun, graph: Manifest, alignment: Alignment, timeout: float) -> RunLabels:
    """The run's copy of its --labels, in the node types and the ticks of `graph`."""
    labels = RunLabels.read(open_store(trained.source.location, timeout))
    labels = replace(labels, node_type=alignment.stored_node_type[labels.node_type])
    if not labels.labels.timed:
        return labels
    clock = trained.plan.graph.clock
    assert clock and graph.clock
    times, positions = np.unique(labels.ticks, return_inverse=True)
    ticks = np.array([graph.clock.convert(time, clock) for time in times.tolist()], np.int64)[positions]
    return replace(labels, columns=labels.columns.drop_columns("ticks").append_column("ticks", [ticks]))


def _require_same_target(plan: RunPlan, graph: Manifest, labels: RunLabels | None) -> None:
    """Refuse seeds or labels of another sort than the model was trained on."""
    if plan.seeds_are_edges:
        trained = [kind.name for kind in plan.graph.edge_types]
        given = [kind.name for kind in graph.edge_types]
        if trained != given:
            raise InputError(
                f"The model was trained on the edge types {listed(trained)}, and this graph has {listed(given)}. Give "
                "graph.yaml the same ones, in that order."
            )
    if labels:
        kinds = list(graph.node_types)
        kinds[labels.node_type] = kinds[labels.node_type].model_copy(update={"labels": labels.labels})
        graph = graph.model_copy(update={"node_types": kinds})
    elif plan.config.task == "node" and not _has_labels(graph, plan.graph.node_types[plan.node_type].name):
        raise InputError("These parts have no labels for the model's target. Add a `label` column, or give --labels.")

    here = RunPlan(plan.config, graph)
    if here.is_timed != plan.is_timed:
        difference = "times, and these have none" if plan.is_timed else "no times, and these have"
        raise InputError(f"The model's seeds had {difference}. Give the labels or the target's table the same `time`.")
    learned = plan.labels
    if learned is None:
        return
    if here.labels is None:
        raise InputError("These parts have no labels for the model's target. Partition them with its labels.")
    is_other_width = learned.kind == "regression" and len(learned.names) != len(here.labels.names)
    if here.labels.kind != learned.kind or is_other_width:
        raise InputError(
            f"The model has learned the {learned.kind} labels {format_value(learned.names[:12])}, and these are the "
            f"{here.labels.kind} labels {format_value(here.labels.names[:12])}. Partition with --like."
        )


def _has_labels(graph: Manifest, node_type: str) -> bool:
    return any(kind.labels for kind in graph.node_types if kind.name == node_type)


def _remarks_on_overlap(plan: RunPlan, graph: Manifest, labels: RunLabels | None) -> list[str]:
    """A warning if the seeds to score begin within the period that the model was trained on."""
    trained = plan.graph.clock
    if trained is None or graph.clock is None or not plan.is_timed:
        return []
    training_end = trained.held_out_from
    if plan.labels and plan.labels.trained_until is not None:
        training_end = plan.labels.trained_until + 1
    first = graph.clock.held_out_from
    if labels and labels.labels.timed:
        held_out = labels.ticks[labels.columns["split"].to_numpy() >= Split.VAL]
        first = int(held_out.min()) if len(held_out) else None
    if training_end is None or first is None or first >= graph.clock.convert(training_end, trained):
        return []
    return [
        f"The seeds to score begin at {graph.clock.format(first)}, which is within the model's training period, so "
        "the scores may be too good."
    ]


def _kept_epoch(trained: TrainedRun) -> int:
    """The epoch of the run's best weights. One without validation keeps its last, which only metrics.json tells."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((trained.folder / METRICS_FILE).read_bytes())["epoch"])
    return int(trained.saved.manifest.get("best_epoch", 0))
