"""`train`: from settings to a finished run folder."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from graphshard.common.files import scratch_folder, write_atomically
from graphshard.common.messages import Message
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.run_lock import claimed_run
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.protocol.messages import RunTraining
from graphshard.launcher.report.run_page import write_report
from graphshard.launcher.report.tensorboard_log import TensorBoardLog
from graphshard.launcher.workflows.checkpoints.place import CheckpointPlace, about_run
from graphshard.launcher.workflows.planning import Start, plan_new_run, plan_resumed_run, plan_warm_start
from graphshard.launcher.workflows.running import Runner, follow, is_follower, lead
from graphshard.launcher.workflows.settings import TrainRequest
from graphshard.launcher.workflows.trained_run import model_file, open_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.events import Chosen
from graphshard.trainer.run.store import CHOICES_FILE, METRICS_FILE, REPORT_FILE, RUN_FILE, MissingFile


def train(parts: Path, out: Path, file: Path | None, flags: Mapping[str, Any], runner: Runner = lead) -> dict[str, Any]:
    """Train or resume with the settings in `flags` and the config `file`. Returns the content of metrics.json.

    Nothing is written before all settings have been checked. `runner` runs the trainers.
    """
    request = TrainRequest.read(flags, file, out)
    cluster = request.cluster
    if is_follower(cluster):
        return dict(follow(cluster, parts, out, METRICS_FILE))
    graph = Graph.at(parts)
    place = CheckpointPlace(out, cluster.checkpoints or None, cluster.timeout)
    with ExitStack() as stack:
        start = _plan(request, graph, place, stack)
        exchange = _old_ids_folder(start, stack)
        for remark in start.remarks:
            print(remark, file=sys.stderr)

        run = stack.enter_context(claimed_run(out))
        require_lock = stack.enter_context(place.claimed())
        _record(start, graph, cluster, run, place)

        program = Program(
            RunTraining(config=start.plan.config, choices=start.choices),
            model_file(start.plan.config),
            run=run,
            exchange=exchange,
            checkpoints=place.shared,
            source=start.source.source if start.source else None,
            before_attempt=require_lock,
            on_message=_listener(start, run, require_lock, stack),
            on_success=lambda: write_report(run),
        )
        with _reporting_on_failure(run):
            runner(graph, cluster, program)
        metrics = dict(json.loads((run / METRICS_FILE).read_bytes()))
    print(f"Wrote {out / REPORT_FILE}")
    return metrics


def _plan(request: TrainRequest, graph: Graph, place: CheckpointPlace, stack: ExitStack) -> Start:
    """Resolve the settings of a resumed, warm or new run. `stack` keeps a run to start from readable."""
    place.require_writable()
    saved = place.latest()
    if saved:
        return plan_resumed_run(request, graph.manifest, place, saved)
    init_from = request.training.get("init_from")
    if init_from:
        source = stack.enter_context(open_run(Path(init_from), timeout=place.timeout))
        return plan_warm_start(request, graph.manifest, source)
    return plan_new_run(request, graph.manifest)


def _old_ids_folder(start: Start, stack: ExitStack) -> Path | None:
    """For a warm start: a temporary folder, with the IDs of the source's embeddings if its checkpoint lacks them."""
    if not start.source:
        return None
    folder = stack.enter_context(scratch_folder(None))
    start.source.supply_old_ids(start.plan.graph, folder)
    return folder


def _record(start: Start, graph: Graph, cluster: JobConfig, run: Path, place: CheckpointPlace) -> None:
    """Write run.json and, for a new run, its copy of the labels. The trainers write a new run's choices.json."""
    if not start.resumes and place.latest():
        raise InputError(f"Another job has just trained in {place}. Run this one again to resume that run.")
    about = {
        "parts": str(graph.folder),
        "config": start.plan.config.model_dump(),
        "cluster": cluster.model_dump(mode="json", exclude={"env"}) | {"checkpoints": place.shared},
    }
    write_atomically(run / RUN_FILE, json.dumps(about, indent=1))
    if start.labels and not start.resumes:
        start.labels.write(place.store)
    if not start.resumes:
        place.store.remove(CHOICES_FILE)
        (run / CHOICES_FILE).unlink(missing_ok=True)
    elif place.shared:
        with suppress(MissingFile):  # the run folder may be a fresh one
            write_atomically(run / CHOICES_FILE, place.store.read(CHOICES_FILE))


def _record_winner(run: Path, config: TrainConfig) -> None:
    """Put the settings that a trial has chosen in run.json."""
    about = about_run(run) | {"config": config.model_dump()}
    write_atomically(run / RUN_FILE, json.dumps(about, indent=1))


def _listener(start: Start, run: Path, require_lock: Callable[[], None], stack: ExitStack) -> Callable[[Message], None]:
    """A function to call with each event of the trainers. It ends the job if the checkpoints' lock is lost."""
    log = stack.enter_context(closing(TensorBoardLog(run))) if start.plan.config.tensorboard else None

    def listen(message: Message) -> None:
        require_lock()
        if isinstance(message, Chosen):
            _record_winner(run, message.choices.winner.config)
        if log:
            log.hear(message)

    return listen


@contextmanager
def _reporting_on_failure(run: Path) -> Iterator[None]:
    """Write the report of a run that fails or is stopped, for the steps that it took."""
    try:
        yield
    except BaseException:
        write_report(run)
        raise
