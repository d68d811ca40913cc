"""Runs a command under a cap on its memory and a floor on the free disk, and measures what each of its hosts uses."""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.common import LIMIT_SECONDS, unmapped_bytes

_EVERY = 0.1  # seconds between samples
_LEAST_FREE_DISK = 5e9
_LEAST_FREE_MEMORY = 1e9  # of the machine


@dataclass
class Usage:
    """Memory is anonymous and shared memory. A branch is a child of the command with all its descendants: a host."""

    output: str = ""
    seconds: float = 0
    cpu_seconds: float = 0  # of all processes
    peak_bytes: int = 0  # of all processes together
    disk_bytes: int = 0  # the most by which the free disk fell
    branch_peak_bytes: dict[int, int] = field(default_factory=dict)
    branch_cpu_seconds: dict[int, float] = field(default_factory=dict)


def measure(command: list[object], disk: Path, memory_cap: float = float("inf")) -> Usage:
    """Run `command` to its end. Ends it, and exits, if it fails, passes `memory_cap` or nearly fills `disk`."""
    words = list(map(str, command))
    usage = Usage()
    cpu_of: dict[tuple[int, int], float] = {}  # by branch and process
    free_at_first = shutil.disk_usage(disk).free
    cpu_before = _cpu_of_children()
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None:
                _sample(process, usage, cpu_of)
                free = shutil.disk_usage(disk).free
                usage.disk_bytes = max(usage.disk_bytes, free_at_first - free)
                danger = _danger(usage, memory_cap, free, time.perf_counter() - started)
                if danger:
                    sys.exit(f"Ended {' '.join(words)}: {danger}.")
                time.sleep(_EVERY)
        finally:
            _end(process)
        output.seek(0)
        usage.output = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{usage.output[-4000:]}")
    usage.seconds = time.perf_counter() - started
    for (branch, _), seconds in cpu_of.items():
        usage.branch_cpu_seconds[branch] = usage.branch_cpu_seconds.get(branch, 0) + seconds
    # The kernel's count lacks any process that was not waited for, and the samples lack each one's last moment.
    usage.cpu_seconds = max(_cpu_of_children() - cpu_before, sum(cpu_of.values()))
    return usage


def _sample(command: psutil.Process, usage: Usage, cpu_of: dict[tuple[int, int], float]) -> None:
    held: Counter[int] = Counter()
    with suppress(psutil.NoSuchProcess):
        for branch in command.children():
            for process in [branch, *branch.children(recursive=True)]:
                times = process.cpu_times()
                cpu_of[branch.pid, process.pid] = times.user + times.system
                held[branch.pid] += unmapped_bytes(process)
    for pid, size in held.items():
        usage.branch_peak_bytes[pid] = max(usage.branch_peak_bytes.get(pid, 0), size)
    usage.peak_bytes = max(usage.peak_bytes, unmapped_bytes(command) + held.total())


def _danger(usage: Usage, memory_cap: float, free_disk: int, seconds: float) -> str | None:
    if usage.peak_bytes > memory_cap:
        return f"it took {usage.peak_bytes / 1e9:.2f} GB of memory, and the cap is {memory_cap / 1e9:.2f}"
    if psutil.virtual_memory().available < _LEAST_FREE_MEMORY:
        return "the machine is nearly out of memory"
    if free_disk < _LEAST_FREE_DISK:
        return f"only {free_disk / 1e9:.1f} GB of disk is free"
    if seconds > LIMIT_SECONDS:
        return f"it ran for {seconds:.0f} s"
    return None


def _end(command: psutil.Popen) -> None:
    """Kill the command and its descendants, if it still runs."""
    if command.poll() is None:
        for process in [*command.children(recursive=True), command]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        command.wait()


def _cpu_of_children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
