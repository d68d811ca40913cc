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
from graphshard.trainer.run.events import EpochDone, Notice, Result, Resumed, StepDone
from graphshard.trainer.run.store import JOB_FILE, LOG_FOLDER

_NOTEBOOK_SECONDS, _BAR_WIDTH = 0.25, 20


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


class Display:
    """With a run folder, it keeps logs/ and job.json there."""

    def __init__(self, host_names: list[str], run: Path | None) -> None:
        self._names, self._run = host_names, run
        self._processes: dict[tuple[int, str, int], dict[str, Any]] = {}
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        console = Console()
        self._bar = Progress(
            *columns, console=console, transient=True, disable=console.is_jupyter or not console.is_terminal
        )
        self._is_terminal, self._in_notebook = console.is_terminal and not console.is_jupyter, console.is_jupyter
        self._line, self._line_at = "", 0.0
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
        self._processes.clear()
        if self._run:
            (self._run / JOB_FILE).unlink(missing_ok=True)

    def say(self, text: str, *, is_warning: bool = False) -> None:
        self._show_line("")
        print(text, file=sys.stderr if is_warning else sys.stdout, flush=True)
        self._log("launcher", text + "\n")

    def hear(self, host: int, message: Message) -> None:
        match message:
            case Output():
                self._output(host, message)
            case Notice():
                self.say(message.text, is_warning=True)
            case Failed():
                self._log(_source(host, message.rank), message.text + "\n")
            case Process() if self._run:
                process = {"host": self._names[host], **message.model_dump(exclude_none=True)}
                self._processes[host, message.role, message.rank or 0] = process
                listed = [self._processes[key] for key in sorted(self._processes)]
                write_atomically(self._run / JOB_FILE, json.dumps({"processes": listed}, indent=1))
            case StepDone() if self._is_terminal:
                if not self._bar.tasks:
                    self._bar.add_task("")
                    self._bar.start()
                text = f"Epoch {message.epoch}, loss {message.loss:.4f}"
                self._bar.update(
                    self._bar.task_ids[0], description=text, completed=message.step, total=message.total_steps
                )
            case StepDone() if self._in_notebook and time.monotonic() - self._line_at > _NOTEBOOK_SECONDS:
                self._line_at, filled = time.monotonic(), _BAR_WIDTH * message.step // message.total_steps
                bar = f"{'█' * filled:░<{_BAR_WIDTH}} {message.step:,}/{message.total_steps:,}"
                self._show_line(f"Epoch {message.epoch}, loss {message.loss:.4f} {bar}")
            case EpochDone():
                self.say("\n".join(epoch_lines(message)))
            case Resumed():
                self.say(f"Resuming from the checkpoint at step {message.step}.")
            case Result():
                splits = {"val": message.val, "test": message.test}
                scores = "; ".join(f"{name} {format_metrics(metrics)}" for name, metrics in splits.items() if metrics)
                ranking = f" (ranked against {message.ranked_against})" if message.ranked_against else ""
                self.say(f"Kept epoch {message.epoch}: {scores or 'no validation or test split'}{ranking}")

    def _show_line(self, text: str) -> None:
        """Replace a notebook's progress line. rich's bar would need ipywidgets there."""
        if text or self._line:
            print(f"\r{text:<{len(self._line)}}", end="" if text else "\r", flush=True)
            self._line = text

    def _output(self, host: int, message: Output) -> None:
        source, text = _source(host, message.rank), message.data.decode(errors="replace")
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
