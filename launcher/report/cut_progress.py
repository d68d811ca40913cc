"""What the user sees of a running cut: a bar for each stage on a terminal, and else a line now and then."""

import sys
import threading
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from graphshard.common.settings import format_size
from graphshard.launcher.protocol.failures import CUT_STOPPED, Failure
from graphshard.partition.work import Watcher

_LINE_SECONDS = 30  # a shorter job prints no line
_LARGE_BYTES = 1 << 30  # a job that needs less disk prints no estimate


class CutProgress(Watcher):
    """Use it as a context.

    Args:
        has_bars: Whether to draw bars if standard error is a terminal.
        stop_requested: Once it is set, the next report of progress raises.
    """

    def __init__(self, has_bars: bool, stop_requested: threading.Event | None = None) -> None:
        console = Console(stderr=True)
        name = TextColumn("{task.description}", markup=False)
        columns = (name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bars = Progress(*columns, console=console, disable=not (has_bars and console.is_terminal))
        self._stop_requested = stop_requested or threading.Event()
        self._has_ended = threading.Event()
        self._has_resumed = False
        self._has_estimated = False

    def __enter__(self) -> "CutProgress":
        if self._bars.disable:
            threading.Thread(target=self._print_lines, daemon=True).start()
        else:
            self._bars.start()
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._has_ended.set()
        if not failure:
            self._complete()
        if not self._bars.disable:
            self._bars.stop()

    @property
    def current_stage(self) -> str | None:
        return self._bars.tasks[-1].description if self._bars.tasks else None

    def stage(self, name: str, total: int) -> None:
        self._complete()
        self._bars.add_task(name, total=max(total, 1))
        self.advance(0)

    def advance(self, amount: int) -> None:
        if self._stop_requested.is_set():
            raise Failure(CUT_STOPPED)
        self._bars.advance(self._bars.task_ids[-1], amount)

    def resumed(self, name: str) -> None:
        if not self._has_resumed:
            self._has_resumed = True
            print("Going on from the stages that an earlier run has finished.", flush=True)

    def estimate(self, memory: int, out_bytes: int, scratch_bytes: int) -> None:
        if not self._has_estimated and out_bytes + scratch_bytes >= _LARGE_BYTES:
            self._has_estimated = True
            print(
                f"A host needs at least {format_size(memory)} of memory, and about {format_size(out_bytes)} of disk "
                f"for its parts and {format_size(scratch_bytes)} for scratch files.",
                flush=True,
            )

    def line(self) -> str:
        """The current stage, its progress and, at its rate so far, its time left."""
        task = self._bars.tasks[-1]
        elapsed = task.elapsed or 0
        text = f"{task.description}: {task.percentage:.0f}% after {timedelta(seconds=round(elapsed))}"
        if 0 < task.percentage < 100:
            left = elapsed * (100 / task.percentage - 1)
            text += f", about {timedelta(seconds=round(left))} left"
        return text

    def _print_lines(self) -> None:
        while not self._has_ended.wait(_LINE_SECONDS):
            if self._bars.tasks:
                print(self.line(), file=sys.stderr, flush=True)

    def _complete(self) -> None:
        """Totals are estimates, so a stage may end short of its own."""
        if self._bars.tasks:
            task = self._bars.tasks[-1]
            self._bars.update(task.id, completed=task.total)
