"""Runs either system on two network namespaces with a core each, and collects what its trainers measured."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import common
from benchmarks.common import GRAPHSHARD, HERE, WORK, MemoryMeter, run
from benchmarks.namespaces import Namespace, cluster_flags, namespaces

MODEL = {"batch_size": 1000, "hidden": 256, "dropout": 0.5, "lr": 0.003}
# `train` would otherwise choose these from the graph. DistDGL's side has none of them.
PLAIN_TRAINING = "--optimizer adam --lr-schedule constant --warmup-steps 0 --weight-decay 0 --weight-averaging 0"
# What graphshard sets in its own processes. Both systems get it.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "MALLOC_ARENA_MAX": "2",
    "THP_MEM_ALLOC_ENABLE": "1",
}
_LOOK_SECONDS = 0.1  # between two looks at a run's log
Figures = dict[str, dict[str, list[float]]]  # by phase, then by name: a value for each epoch


@dataclass(frozen=True)
class System:
    """A system with its settings. DistDGL has only `graphbolt` and `rate`."""

    is_peer: bool = False
    graphbolt: bool = False
    stored_hop: bool = False
    dtype: str = "float32"
    precision: str = "float32"
    sampling: str = "uniform"
    cache: str | None = None  # None for the default
    rate: str | None = None  # of the link, such as 1gbit

    @property
    def fanout(self) -> list[int | str]:
        return [15, 10, "all" if self.stored_hop else 5]

    def __str__(self) -> str:
        words = {
            "DistDGL" if self.is_peer else "graphshard": True,
            "GraphBolt": self.graphbolt,
            "15,10,all": self.stored_hop,
            self.dtype: self.dtype != "float32",
            self.precision: self.precision != "float32",
            "LABOR": self.sampling == "labor",
            f"cache {self.cache}": self.cache is not None,
            f"at {self.rate}": self.rate is not None,
        }
        return ", ".join(word for word, applies in words.items() if applies)


@dataclass(frozen=True)
class Trial:
    """Two hosts and a folder, for one run of one system."""

    system: System
    parts: Path
    hosts: list[Namespace]
    folder: Path
    started: float = field(default_factory=time.time)

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **ALLOCATOR, "BENCHMARK_RESULTS": str(self.folder)}

    @property
    def flags(self) -> list[object]:
        """Those that graphshard's commands share."""
        cache = [] if self.system.cache is None else ["--cache", self.system.cache]
        return [self.parts, "--out", self.folder / "run", *cluster_flags(self.hosts, self.folder), *cache]


@contextmanager
def new_trial(system: System, parts: Path) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(dir=WORK) as folder, namespaces(2, system.rate) as hosts:
        yield Trial(system, parts, hosts, Path(folder))


def measure(trial: Trial, phases: dict[str, int], every: float = 1) -> Figures:
    """Run this many epochs of each phase, in one job. `every` is the seconds between looks at the memory."""
    system = trial.system
    settings = json.dumps({**MODEL, **vars(system), "fanout": system.fanout, "phases": phases})
    with MemoryMeter([host.processes for host in trial.hosts], every, with_mapped=True) as memory:
        if system.is_peer:
            _run_distdgl(trial, settings)
        else:
            run(*GRAPHSHARD, "launch", *trial.flags, "--", HERE / "speed_trainer.py", settings, env=trial.environment)

    records = _lines_of(trial.folder / "results.jsonl")
    by_rank = [[record for record in records if record["rank"] == rank] for rank in (0, 1)]
    figures: Figures = defaultdict(lambda: defaultdict(list))
    for first, second in zip(*by_rank, strict=True):
        of_phase = figures[first["phase"]]
        seconds = first.get("seconds", first["at"] - trial.started)
        of_phase["seconds"].append(seconds)
        of_phase["ended"].append(first["at"] - trial.started)
        of_phase["mb"].append((first["received"] + second["received"]) / 2e6)
        since = first["at"] - max(seconds, 2 * every)  # a short epoch may fall between two looks
        of_phase["gb"].append(memory.peak(since, first["at"]) / 1e9)
        if "inputs" in first:
            of_phase["inputs"].append((first["inputs"] + second["inputs"]) / 2)
    return figures


def peer_accuracies(arrays: Path, weights: list[Path]) -> list[float]:
    """The validation accuracy of each of the DGL model's files of weights, with all neighbours."""
    program = [common.peer_python(), HERE / "distdgl/score.py", arrays, MODEL["hidden"], *weights]
    printed = run(*program, env={**os.environ, "DGLBACKEND": "pytorch"})
    return json.loads(printed.splitlines()[-1])


def train_until(trial: Trial, accuracy: float, most_epochs: int) -> dict[str, list[float]]:
    """Run `graphshard train` until it validates this well. Returns figures for each epoch.

    `ended` is the wall time from the command to the epoch's line in the log, which follows its validation.
    """
    settings = {**MODEL, "precision": trial.system.precision, "epochs": most_epochs, "patience": most_epochs}
    flags = [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]
    flags += ["--model", "sage", "--fanout", ",".join(map(str, trial.system.fanout)), "--eval-every", 1]
    command = [*GRAPHSHARD, "train", *trial.flags, *flags, *PLAIN_TRAINING.split()]
    figures: dict[str, list[float]] = defaultdict(list)
    with open(trial.folder / "log", "w") as log:
        job = subprocess.Popen(list(map(str, command)), env=trial.environment, stdout=log, stderr=log)
    try:
        while len(figures["ended"]) < most_epochs and max(figures["accuracy"], default=0) < accuracy:
            time.sleep(_LOOK_SECONDS)
            is_over = job.poll() is not None or time.time() > trial.started + common.LIMIT_SECONDS
            new_epochs = _lines_of(trial.folder / "run/epochs.jsonl")[len(figures["ended"]) :]
            if is_over and not new_epochs:
                sys.exit("graphshard failed:\n" + (trial.folder / "log").read_text()[-4000:])
            for epoch in new_epochs:
                figures["ended"].append(time.time() - trial.started)
                figures["accuracy"].append(epoch["val"]["accuracy"])
                figures["validating"].append(epoch["val_seconds"])
    finally:
        job.kill()  # the hosts' processes end with their namespaces
        job.wait()
    return figures


def forget_stored_hops(parts: Path) -> None:
    for folder in parts.glob("part-*/hops"):
        shutil.rmtree(folder)


def _lines_of(path: Path) -> list[dict]:
    """The whole lines of a file that may not exist yet, or be growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _run_distdgl(trial: Trial, settings: str) -> None:
    (trial.folder / "ip_config.txt").write_text("".join(f"{host.ip}\n" for host in trial.hosts))
    shared = {
        **trial.environment,
        "DGLBACKEND": "pytorch",
        "DGL_CONF_PATH": str(trial.parts / "g.json"),
        "DGL_DIST_MODE": "distributed",
        "DGL_GRAPH_FORMAT": "csc",
        "DGL_IP_CONFIG": str(trial.folder / "ip_config.txt"),
        "DGL_NUM_CLIENT": "2",
        "DGL_NUM_SAMPLER": "0",
        "DGL_NUM_SERVER": "1",
        "GLOO_SOCKET_IFNAME": "eth0",
        "MASTER_ADDR": trial.hosts[0].ip,
        "MASTER_PORT": "29500",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
    }
    program = shlex.join(map(str, [common.peer_python(), HERE / "distdgl/process.py", settings]))
    # Each host needs a /dev/shm of its own, since both name their shared graph alike.
    script = f"mount -t tmpfs none /dev/shm; DGL_ROLE=server {program} & DGL_ROLE=client {program} && wait"
    with open(trial.folder / "log", "w") as log:
        hosts = [
            subprocess.Popen(
                [*trial.hosts[index].pinned(), "unshare", "--mount", "sh", "-c", script],
                env={**shared, "DGL_SERVER_ID": str(index), "RANK": str(index)},
                stdout=log,
                stderr=log,
            )
            for index in range(2)
        ]
        if any(host.wait(common.LIMIT_SECONDS) for host in hosts):
            sys.exit("DistDGL failed:\n" + (trial.folder / "log").read_text()[-4000:])
