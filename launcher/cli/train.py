"""`graphshard train`."""

import json
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphshard.common.files import write_atomically
from graphshard.common.settings import flag, format_value, only
from graphshard.errors import InputError
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.cli.flags import settings_from, with_flags
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.choices import cautions, resolve, unused_settings
from graphshard.trainer.config.settings import BUILT_IN_MODELS, CHANGEABLE_ON_RESUME, TrainConfig, saved_config
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.store import REPORT_FILE, RUN_FILE, FolderStore

if TYPE_CHECKING:
    from graphshard.trainer.run.run_labels import RunLabels


class _Flags(TrainConfig, TextOptions, ClusterConfig):
    pass


@with_flags(training=TrainConfig, input=TextOptions, cluster=ClusterConfig)
def train(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    out: Annotated[
        Path, typer.Option(help="The run folder. If it holds a checkpoint, the run goes on from it, with its settings.")
    ],
    config: Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")] = None,
    **flags: Any,
) -> None:
    """Train a model, or resume training it."""
    from graphshard.launcher.job.run_lock import claimed_run
    from graphshard.launcher.job.runner import Program, run_job
    from graphshard.launcher.job.servers import Graph
    from graphshard.launcher.protocol.messages import RunTraining
    from graphshard.launcher.report.run_page import write_report
    from graphshard.launcher.report.tensorboard_log import TensorBoardLog

    typed = settings_from(_Flags, flags, config)  # a mistake in the flags is named before any in the files
    graph = Graph.at(parts)
    before = _settings_of_run(out, graph.manifest.fingerprint)
    kept = before.model_dump(exclude=set(unused_settings(before.task or "", before.model or ""))) if before else None
    settings = settings_from(_Flags, flags, config, kept)
    cluster, given = only(ClusterConfig, settings), only(TrainConfig, settings)
    _require_same_run(out, before, given, given.model_fields_set)
    text, manifest = only(TextOptions, typed), graph.manifest
    if text.model_fields_set and not typed.labels:
        raise InputError(f"{flag(min(text.model_fields_set))} describes the file of --labels, and none is given.")
    labels = _labels(out, manifest, given, text, before, bool(typed.labels)) if given.labels else None
    if labels:
        given, manifest = labels.as_target(given, manifest)
    training, model_file = locate_model(resolve(given, manifest))
    _require_same_run(out, before, training, set(TrainConfig.model_fields))
    for caution in cautions(training, manifest):
        print(caution, file=sys.stderr)
    with claimed_run(out) as run, ExitStack() as stack:
        about = {
            "parts": str(graph.folder),
            "config": training.model_dump(),
            "cluster": cluster.model_dump(mode="json", exclude={"env"}),
        }
        write_atomically(run / RUN_FILE, json.dumps(about, indent=1))
        if labels and not before:
            labels.write(FolderStore(run))
        program = Program(RunTraining(config=training), model_file, run)
        if training.tensorboard:
            program = replace(program, on_message=stack.enter_context(closing(TensorBoardLog(run))).hear)
        stack.callback(write_report, run)
        run_job(graph, cluster, program)
    print(f"Wrote {out / REPORT_FILE}")


def _labels(
    out: Path, manifest: Manifest, config: TrainConfig, text: TextOptions, before: TrainConfig | None, is_named: bool
) -> "RunLabels":
    """A resumed run needs no file, since it has a copy. One that is named again must equal that."""
    from graphshard.launcher.job.label_file import read_labels
    from graphshard.trainer.run.run_labels import RunLabels

    kept = RunLabels.read(FolderStore(out)) if before and before.labels else None
    if kept and not is_named:
        return kept
    labels, remarks = read_labels(manifest, config, text)
    if before and labels != kept:
        raise InputError(
            f"{out} holds a run on other labels than those in {config.labels}. Leave --labels out to resume it, or "
            "choose another --out."
        )
    for remark in remarks:
        print(remark, file=sys.stderr)
    return labels


def locate_model(config: TrainConfig) -> tuple[TrainConfig, Path | None]:
    """Make the path of a user's model absolute, so that every host and a later `predict` find it."""
    if config.model is None or config.model in BUILT_IN_MODELS:
        return config, None
    file, _, class_name = config.model.rpartition(":")
    path = Path(file).absolute()
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Give --model FILE.py:Class.")
    return config.model_copy(update={"model": f"{path}:{class_name}"}), path


def _settings_of_run(out: Path, fingerprint: str) -> TrainConfig | None:
    """Those of the run that `out` holds, which must be on this graph."""
    saved = checkpoint_index.latest(FolderStore(out), verify=False)
    if saved is None:
        return None
    if "config" not in saved.manifest:
        raise InputError(f"{out} holds the checkpoints of a script, not of `train`. Choose another --out.")
    if saved.manifest["graph"] != fingerprint:
        raise InputError(
            f"{out} holds a run on graph {saved.manifest['graph'][:12]}, and these parts are of graph "
            f"{fingerprint[:12]}. Give the same parts to resume it, or choose another --out."
        )
    return saved_config(saved.manifest["config"])


def _require_same_run(out: Path, before: TrainConfig | None, config: TrainConfig, names: set[str]) -> None:
    for name, then in before or ():
        now = getattr(config, name) if name in names else then
        if name == "model":  # the file may have moved
            then, now = Path(then).name, Path(now).name
        if then != now and name not in CHANGEABLE_ON_RESUME:
            raise InputError(
                f"{out} holds a run with {flag(name)} {format_value(then)}, not {format_value(now)}. "
                "Leave that setting out to resume it, or choose another --out."
            )
