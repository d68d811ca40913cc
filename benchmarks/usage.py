"""Runs a command under a cap on its memory and a floor on the free disk, and measures what each of its hosts uses."""

import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import LIMIT_SECONDS

_EVERY = 0.1  # seconds between samples
_LEAST_FREE_DISK = 5e9
_LEAST_FREE_MEMORY = 1e9  # of the machine


@dataclass
class Usage:
    """A branch is a child of the command with all its descendants: a host.

    Peaks are pairs of bytes: anonymous and shared memory, and then that with the resident pages of mapped files.
    """

    output: str = ""
    seconds: float = 0
    cpu_seconds: float = 0  # of all processes
    peaks: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))  # of all processes together
    disk_bytes: int = 0  # the most by which the free disk fell
    branch_peaks: dict[int, np.ndarray] = field(default_factory=dict)
    branch_cpu_seconds: dict[int, float] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        return int(self.peaks[0])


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
    held = {command.pid: _resident_bytes(command)}
    with suppress(psutil.NoSuchProcess):
        for branch in command.children():
            processes = [branch, *branch.children(recursive=True)]
            held[branch.pid] = sum(map(_resident_bytes, processes), np.zeros(2, np.int64))
            usage.branch_peaks[branch.pid] = np.maximum(usage.branch_peaks.get(branch.pid, 0), held[branch.pid])
            for process in processes:
                times = process.cpu_times()
                cpu_of[branch.pid, process.pid] = times.user + times.system
    usage.peaks = np.maximum(usage.peaks, sum(held.values()))


def _resident_bytes(process: psutil.Process) -> np.ndarray:
    """Without mapped files, and with them. The kernel keeps these counts, so reading them does not slow the process."""
    with suppress(OSError, KeyError):  # it has ended
        sizes = dict(re.findall(r"Rss(\w+):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()))
        unmapped = int(sizes["Anon"]) + int(sizes["Shmem"])
        return 1024 * np.array([unmapped, unmapped + int(sizes["File"])])
    return np.zeros(2, np.int64)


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
