"""What the user sees of a running job, and the logs that keep it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from graphshard.common.files import needing_room, write_atomically
from graphshard.common.messages import Message
from graphshard.launcher.protocol.messages import Failed, Output, Process
from graphshard.launcher.report.choices import choice_lines
from graphshard.trainer.run.events import (
    MANY_EPOCHS,
    Baseline,
    Chosen,
    EpochDone,
    Notice,
    Result,
    Resumed,
    StepDone,
    Trying,
)
from graphshard.trainer.run.store import JOB_FILE, LOG_FOLDER

_NOTEBOOK_SECONDS = 0.25  # between two updates of the progress line
_BAR_WIDTH = 20
_EPOCH_SECONDS = 3  # between two printed epochs, in a run of many


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def epoch_lines(event: EpochDone) -> list[str]:
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in event.stage_seconds.items())
    val = f"; val {format_metrics(event.val)}" if event.val else ""
    return [
        f"Epoch {event.epoch}/{event.total_epochs}: loss {event.loss:.4f}{val}",
        f"  {event.seeds_per_second:,.0f} seeds/s; seconds: {stages}; "
        f"remote {event.remote_share:.0%}, cache hits {event.cache_hit_rate:.0%}",
        f"  {event.bottleneck}",
    ]


def result_lines(result: Result) -> list[str]:
    ranking = f" (ranked against {result.ranked_against})" if result.ranked_against else ""
    kept = f"epoch {result.epoch}" if result.epoch else "the starting weights"
    lines = [f"Kept {kept}: {_scores(result) or 'no validation or test split'}{ranking}"]
    if result.baseline:
        lines.append(f"Without the graph, {result.baseline.name} scores: {_scores(result.baseline)}")
    return lines


def _scores(result: Result | Baseline) -> str:
    splits = {"val": result.val, "test": result.test}
    return "; ".join(f"{name} {format_metrics(metrics)}" for name, metrics in splits.items() if metrics)


class Display:
    """Prints a job's progress and output. With a run folder, it also keeps logs/ and job.json there."""

    def __init__(self, host_names: list[str], run: Path | None) -> None:
        self._names = host_names
        self._run = run
        self._processes: dict[tuple[int, str, int], dict[str, Any]] = {}
        console = Console()
        self._in_notebook = console.is_jupyter
        self._is_terminal = console.is_terminal and not console.is_jupyter
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, transient=True, disable=not self._is_terminal)
        self._line = ""  # a notebook's progress line
        self._line_shown_at = 0.0
        self._next_epoch_time = 0.0
        if run:
            (run / LOG_FOLDER).mkdir(exist_ok=True)

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.tasks and self._is_terminal:
            self._bar.stop()
        self._show_line("")
        self.forget_processes()

    def forget_processes(self) -> None:
        """Remove job.json, once the processes that it lists have ended."""
        self._processes.clear()
        if self._run:
            (self._run / JOB_FILE).unlink(missing_ok=True)

    def say(self, text: str, *, is_warning: bool = False) -> None:
        """Print a line of the launcher's own, and log it."""
        self._show_line("")
        print(text, file=sys.stderr if is_warning else sys.stdout, flush=True)
        self._log("launcher", text + "\n")

    def hear(self, host: int, message: Message) -> None:
        """Show or log a message from the host with this index."""
        match message:
            case Output():
                self._output(host, message)
            case Notice():
                self.say(message.text, is_warning=True)
            case Failed():
                self._log(_source(host, message.rank), message.text + "\n")
            case Process():
                self._list_process(host, message)
            case StepDone():
                self._show_progress(message)
            case EpochDone():
                self._show_epoch(message)
            case Trying():
                self.say(
                    f"Trying candidate {message.done + 1}/{message.total}: {message.name}, for {message.steps} steps."
                )
            case Chosen():
                self.say("\n".join(choice_lines(message.choices)))
            case Resumed():
                self.say(f"Resuming from the checkpoint at step {message.step}.")
            case Result():
                self.say("\n".join(result_lines(message)))

    def _show_epoch(self, epoch: EpochDone) -> None:
        """Print an epoch's lines. In a run of many epochs, those that follow too soon are only logged."""
        text = "\n".join(epoch_lines(epoch))
        is_skippable = epoch.total_epochs > MANY_EPOCHS and epoch.epoch < epoch.total_epochs
        if is_skippable and time.monotonic() < self._next_epoch_time:
            self._log("launcher", text + "\n")
            return
        self._next_epoch_time = time.monotonic() + _EPOCH_SECONDS
        self.say(text)

    def _list_process(self, host: int, process: Process) -> None:
        if not self._run:
            return
        entry = {"host": self._names[host], **process.model_dump(exclude_none=True)}
        self._processes[host, process.role, process.rank or 0] = entry
        entries = [self._processes[key] for key in sorted(self._processes)]
        write_atomically(self._run / JOB_FILE, json.dumps({"processes": entries}, indent=1))

    def _show_progress(self, step: StepDone) -> None:
        text = f"Epoch {step.epoch}, loss {step.loss:.4f}"
        if self._is_terminal:
            if not self._bar.tasks:
                self._bar.add_task("")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], description=text, completed=step.step, total=step.total_steps)
        elif self._in_notebook and time.monotonic() - self._line_shown_at > _NOTEBOOK_SECONDS:
            self._line_shown_at = time.monotonic()
            filled = "█" * (_BAR_WIDTH * step.step // step.total_steps)
            self._show_line(f"{text} {filled:░<{_BAR_WIDTH}} {step.step:,}/{step.total_steps:,}")

    def _show_line(self, text: str) -> None:
        """Replace a notebook's progress line. rich's bar would need ipywidgets there."""
        if text or self._line:
            print(f"\r{text:<{len(self._line)}}", end="" if text else "\r", flush=True)
            self._line = text

    def _output(self, host: int, message: Output) -> None:
        source = _source(host, message.rank)
        text = message.data.decode(errors="replace")
        self._log(source, text)
        if message.rank is not None:  # other output is shown only if the job fails there
            stream = sys.stdout if message.is_stdout else sys.stderr
            stream.write(_prefixed(source, text) if self._is_terminal and message.rank else text)
            stream.flush()

    def _log(self, source: str, text: str) -> None:
        if self._run:
            for name, content in ((source, text), ("all", _prefixed(source, text))):
                path = self._run / LOG_FOLDER / f"{name}.log"
                with needing_room(path), open(path, "a", encoding="utf-8") as file:
                    file.write(content)


def _source(host: int, rank: int | None) -> str:
    return f"host-{host}" if rank is None else f"rank-{rank}"


def _prefixed(source: str, text: str) -> str:
    return "".join(f"[{source}] {line}" for line in text.splitlines(keepends=True))
