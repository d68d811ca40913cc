"""What the user sees of a running job, and the logs that keep it."""

import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from graphshard.common.disk import needing_room
from graphshard.common.files import write_atomically
from graphshard.launcher.protocol.channel import Message

JOB_FILE, LOG_FOLDER = "job.json", "logs"


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def epoch_lines(event: dict[str, Any]) -> list[str]:
    stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in event["stage_seconds"].items())
    val = f"; val {format_metrics(event['val'])}" if event["val"] else ""
    return [
        f"Epoch {event['epoch']}/{event['epochs']}: loss {event['loss']:.4f}{val}",
        f"  {event['seeds_per_second']:,.0f} seeds/s; seconds: {stages}; "
        f"remote {event['remote_share']:.0%}, cache hits {event['cache_hit_rate']:.0%}",
        f"  {event['bottleneck']}",
    ]


class Display:
    """With a run folder, it keeps logs/ and job.json there."""

    def __init__(self, host_names: list[str], run: Path | None) -> None:
        self._names, self._run = host_names, run
        self._processes: dict[tuple[int, str, int], dict[str, Any]] = {}
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        console = Console()
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._is_terminal = console.is_terminal
        if run:
            (run / LOG_FOLDER).mkdir(exist_ok=True)

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.tasks and self._is_terminal:
            self._bar.stop()
        self.forget_processes()

    def forget_processes(self) -> None:
        self._processes.clear()
        if self._run:
            (self._run / JOB_FILE).unlink(missing_ok=True)

    def say(self, text: str, *, is_warning: bool = False) -> None:
        print(text, file=sys.stderr if is_warning else sys.stdout, flush=True)
        self._log("launcher", text + "\n")

    def hear(self, host: int, message: Message) -> None:
        match message.kind:
            case "output":
                self._output(host, message)
            case "notice":
                self.say(message["text"], is_warning=True)
            case "failure":
                self._log(
                    f"rank-{message['rank']}" if "rank" in message.fields else f"host-{host}", message["message"] + "\n"
                )
            case "process" if self._run:
                process = {"host": self._names[host], **message.fields}
                self._processes[host, message["role"], message.fields.get("rank", 0)] = process
                listed = [self._processes[key] for key in sorted(self._processes)]
                write_atomically(self._run / JOB_FILE, json.dumps({"processes": listed}, indent=1))
            case "report":
                self._report(message["event"])

    def _output(self, host: int, message: Message) -> None:
        text = message.data.decode(errors="replace")
        if "rank" not in message.fields:  # from ssh, torchrun or a server: shown only if the job fails there
            self._log(f"host-{host}", text)
            return
        source = f"rank-{message['rank']}"
        self._log(source, text)
        stream = sys.stdout if message["stream"] == "stdout" else sys.stderr
        stream.write(_prefixed(source, text) if self._is_terminal and message["rank"] else text)
        stream.flush()

    def _log(self, source: str, text: str) -> None:
        if self._run:
            for name, content in ((source, text), ("all", _prefixed(source, text))):
                path = self._run / LOG_FOLDER / f"{name}.log"
                with needing_room(path), open(path, "a", encoding="utf-8") as file:
                    file.write(content)

    def _report(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "step" if self._is_terminal:
                if not self._bar.tasks:
                    self._bar.add_task("")
                    self._bar.start()
                self._bar.update(
                    self._bar.task_ids[0],
                    description=f"Epoch {event['epoch']}, loss {event['loss']:.4f}",
                    completed=event["step"],
                    total=event["steps"] * event["epochs"],
                )
            case "epoch":
                self.say("\n".join(epoch_lines(event)))
            case "warning":
                self.say(event["text"], is_warning=True)
            case "resumed":
                self.say(f"Resuming from the checkpoint at step {event['step']}.")
            case "result":
                scores = [f"{split} {format_metrics(event[split])}" for split in ("val", "test") if event[split]]
                ranking = f" (ranked against {event['ranked_against']})" if "ranked_against" in event else ""
                self.say(f"Kept epoch {event['epoch']}: {'; '.join(scores) or 'no validation or test split'}{ranking}")


def _prefixed(source: str, text: str) -> str:
    return "".join(f"[{source}] {line}" for line in text.splitlines(keepends=True))
