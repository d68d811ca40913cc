"""Runs a search's trials one after another, on servers that stay up, and keeps a copy of the best run."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphshard.common.files import needing_room, scratch_folder
from graphshard.common.messages import Message
from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.run_lock import locked_run
from graphshard.launcher.job.runner import serving
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.report.run_page import read_records
from graphshard.launcher.torchrun.entry import own_rank
from graphshard.launcher.workflows.checkpoints.place import about_run
from graphshard.launcher.workflows.running import Runner, lead
from graphshard.launcher.workflows.settings import TrainRequest
from graphshard.launcher.workflows.training import train
from graphshard.launcher.workflows.tuning.opening import open_search
from graphshard.launcher.workflows.tuning.page import describe_settings, write_search_page
from graphshard.launcher.workflows.tuning.record import BEST_FOLDER, SearchRecord, Trial, trial_folder
from graphshard.launcher.workflows.tuning.space import MODEL_ARGUMENT, default_space, read_space
from graphshard.launcher.workflows.tuning.study import Curve, NextTrial, require_optuna
from graphshard.trainer.config.choices import require_count
from graphshard.trainer.config.plan import unused_settings
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.events import EpochDone
from graphshard.trainer.run.metrics import LOWER_IS_BETTER
from graphshard.trainer.run.store import EPOCH_LOG, METRICS_FILE, REPORT_FILE

_MOST_TRIALS = 10_000


class _Pruned(Exception):
    """Ends the job of a trial that lags behind."""


def tune(
    parts: Path,
    out: Path,
    trials: int,
    space: Path | Mapping[str, Any] | None,
    file: Path | None,
    flags: Mapping[str, Any],
    runner: Runner | None = None,
) -> dict[str, Any]:
    """Search, or go on searching, until `out` has that many `trials`. Returns the best run's metrics.json.

    `file` and `flags` are as for `train`. `runner` runs a trial's trainers; by default the cluster does.
    """
    require_optuna()
    require_count("--trials", trials, 1, _MOST_TRIALS)
    request = TrainRequest.read(flags, file, out)
    if own_rank(request.cluster) is not None:
        raise InputError("`tune` starts a job for each trial, so run it without torchrun: use --hosts, or SLURM.")
    graph = Graph.at(parts)
    given_space = {} if space is None else read_space(space)
    open_search(out, graph.manifest, request, given_space)  # a refusal must leave no folder behind
    with locked_run(out):
        record = open_search(out, graph.manifest, request, given_space)
        search = _Search(graph, out, record, request.cluster)
        if search.ended < trials:
            with _running_trials(graph, request.cluster, runner) as run_trainers:
                while search.ended < trials:
                    search.run_next(run_trainers, trials)
        search.write_results()
    assert record.best is not None
    best = record.trials[record.best]
    print(f"The best is trial {record.best}, with val {record.metric} {best.score:.4f}: {describe_settings(best)}")
    print(f"Wrote {out / BEST_FOLDER} and {out / REPORT_FILE}")
    return dict(json.loads((out / BEST_FOLDER / METRICS_FILE).read_bytes()))


@contextmanager
def _running_trials(graph: Graph, cluster: JobConfig, runner: Runner | None) -> Iterator[Runner]:
    """Yield `runner`, or else one whose jobs share their servers. Under --min-hosts, each job must have its own."""
    if runner or cluster.servers or cluster.min_hosts:
        yield runner or lead
        return
    with scratch_folder(None) as folder, serving(graph, cluster, folder / "servers.json"):
        shared = {"servers": folder / "servers.json"}
        yield lambda graph, cluster, program: lead(graph, cluster.model_copy(update=shared), program)


class _Search:
    """The search in the folder `out`. It keeps `record` and its file up to date."""

    def __init__(self, graph: Graph, out: Path, record: SearchRecord, cluster: JobConfig) -> None:
        self._graph = graph
        self._out = out
        self._record = record
        self._cluster = cluster

    @property
    def ended(self) -> int:
        """The number of trials that will not run again."""
        return sum(trial.state != "running" for trial in self._record.trials)

    def run_next(self, runner: Runner, total: int) -> None:
        """Run or resume the first trial that has not ended."""
        number = self.ended
        if number:
            self._run_searched(number, runner, total)
        else:
            self._run_first(runner, total)
        self._record.write(self._out)
        self.write_results()

    def write_results(self) -> None:
        """Bring the copy of the best run and the page up to date. Only validation scores count."""
        record = self._record
        scores = {number: trial.score or 0 for number, trial in enumerate(record.trials) if trial.state == "finished"}
        best = self._better(scores, key=scores.__getitem__)
        if best != record.best or not (self._out / BEST_FOLDER).exists():
            _copy_run(trial_folder(self._out, best), self._out / BEST_FOLDER)
            record.best = best
            record.write(self._out)
        write_search_page(self._out, record)

    @property
    def _better(self) -> Callable[..., Any]:
        return min if self._record.metric in LOWER_IS_BETTER else max

    def _run_first(self, runner: Runner, total: int) -> None:
        """Train as `train` would, which settles the metric and all that is not searched."""
        record = self._record
        trial = self._begin(0, {}, total)
        metrics = self._train(0, record.flags, runner, self._require_validation)
        config = self._first_config()
        assert config.metric
        if config.metric not in metrics["val"]:
            raise InputError(
                f"The validation split gives no {config.metric}, so trials cannot be compared. Add validation labels "
                "of every class, or choose another --metric and --out."
            )
        record.space = record.space or default_space(config, record.flags)
        if not record.space:
            raise InputError("The flags fix every setting of the default space. Leave some out, or give --space.")
        record.metric = config.metric
        trial.score = metrics["val"][record.metric]
        trial.state = "finished"

    def _require_validation(self, epoch: EpochDone) -> None:
        is_due = epoch.epoch == epoch.total_epochs or epoch.epoch % self._first_config().eval_every == 0
        if is_due and not epoch.val:
            raise InputError("`tune` compares trials on the validation split, and there is none. Partition with one.")

    def _run_searched(self, number: int, runner: Runner, total: int) -> None:
        record = self._record
        first = self._first_config()
        earlier = [(trial, self._curve(position)) for position, trial in enumerate(record.trials[:number])]
        proposed = NextTrial(record.space, earlier, record.metric in LOWER_IS_BETTER, first.seed)
        trial = self._begin(number, proposed.settings, total)

        def prune(epoch: EpochDone) -> None:
            can_end_early = epoch.val and epoch.epoch < epoch.total_epochs
            if can_end_early and proposed.lags_behind(self._curve(number, epoch.epoch)):
                trial.score = self._curve(number, epoch.epoch)[epoch.epoch]
                raise _Pruned(f"at epoch {epoch.epoch}")

        try:
            metrics = self._train(number, self._flags_with(trial.settings, first), runner, prune)
            trial.score = metrics["val"][record.metric]
            trial.state = "finished"
        except _Pruned as pruned:
            trial.state = "pruned"
            print(f"Pruned trial {number} {pruned}: it lags behind the median.")
        except GraphshardError as error:
            if error.exit_code != InputError.exit_code:
                raise
            trial.state = "failed"
            trial.error = str(error)
            print(f"Trial {number} failed. {error}", file=sys.stderr)

    def _begin(self, number: int, settings: dict[str, Any], total: int) -> Trial:
        """Record a new trial. One that was interrupted keeps its settings."""
        trials = self._record.trials
        if number == len(trials):
            trials.append(Trial(settings=settings))
            self._record.write(self._out)
        print(f"\nTrial {number} ({number + 1} of {total}): {describe_settings(trials[number])}", flush=True)
        return trials[number]

    def _first_config(self) -> TrainConfig:
        run = trial_folder(self._out, 0)
        about = about_run(run)
        if not about:
            raise InputError(f"The first trial's folder, {run}, is gone or damaged. Restore it, or use another --out.")
        return TrainConfig(**about["config"])

    def _flags_with(self, searched: Mapping[str, Any], first: TrainConfig) -> dict[str, Any]:
        """A trial's flags: the first trial's settings, with the `searched` ones in their place."""
        flags: dict[str, Any]
        if "model" in searched:  # what was chosen for the first trial's model may not suit another
            flags = self._record.flags | {"task": first.task, "metric": first.metric}
        else:
            flags = self._record.flags | first.model_dump(exclude=set(unused_settings(first.task, first.model)))
        if "batch_size" in searched:
            flags.pop("global_batch_size", None)
        elif "global_batch_size" in searched or flags.get("global_batch_size"):
            flags.pop("batch_size", None)
        for name, value in searched.items():
            if name.startswith(MODEL_ARGUMENT):
                flags["model_args"] = flags.get("model_args", {}) | {name.removeprefix(MODEL_ARGUMENT): value}
            else:
                flags[name] = value
        return flags

    def _train(
        self, number: int, flags: Mapping[str, Any], runner: Runner, on_epoch: Callable[[EpochDone], None]
    ) -> dict[str, Any]:
        """Train in the trial's folder, and return its metrics.json."""
        cluster = self._cluster.model_dump(exclude_unset=True)
        if self._cluster.checkpoints:
            cluster["checkpoints"] = f"{self._cluster.checkpoints}/{trial_folder(self._out, number).name}"

        def run_watched(graph: Graph, cluster: JobConfig, program: Program) -> None:
            def listen(message: Message) -> None:
                program.on_message(message)
                if isinstance(message, EpochDone):
                    on_epoch(message)

            runner(graph, cluster, replace(program, on_message=listen))

        return train(self._graph.folder, trial_folder(self._out, number), None, {**flags, **cluster}, run_watched)

    def _curve(self, number: int, last_epoch: int | None = None) -> Curve:
        """A trial's best validation score up to each epoch, from its log."""
        curve = {}
        best: list[float] = []
        for line in read_records(trial_folder(self._out, number) / EPOCH_LOG):
            if line["val"] and line["epoch"] <= (last_epoch or line["epoch"]):
                best = [self._better([*best, line["val"][self._record.metric]])]
                curve[line["epoch"]] = best[0]
        return curve


def _copy_run(run: Path, target: Path) -> None:
    """Replace `target` by a copy of `run`. It is never there in part."""
    partial = target.with_name(f".{target.name}.partial")
    replaced = target.with_name(f".{target.name}.replaced")
    for stale in (partial, replaced):
        shutil.rmtree(stale, ignore_errors=True)
    with needing_room(partial):
        shutil.copytree(run, partial)
    if target.exists():
        target.rename(replaced)
    partial.rename(target)
    shutil.rmtree(replaced, ignore_errors=True)
