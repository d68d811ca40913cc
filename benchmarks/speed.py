"""graphshard beside DistDGL on two hosts with a core each. See docs/performance.md for the method."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import common
from benchmarks.common import GRAPHSHARD, HERE, WORK, MemoryMeter, check, once, print_table, run
from benchmarks.namespaces import Namespace, namespaces

LINKS = {"plain": None, "1 Gbit/s": "1gbit"}
CACHED, UNCACHED, HALF = "graphshard, cache 15%", "graphshard, cache 0", "graphshard, cache 15%, float16"
PEERS = {"DistDGL": "classic", "DistDGL, GraphBolt": "graphbolt"}
Figures = dict[str, list[float]]


@dataclass(frozen=True)
class Trial:
    hosts: list[Namespace]
    folder: Path
    trains: bool

    @property
    def results(self) -> Path:
        return self.folder / "results.jsonl"

    def pinned(self, index: int) -> list[str]:
        return self.hosts[index].command("taskset", "-c", sorted(os.sched_getaffinity(0))[index])


def our_parts(dtype: str) -> Path:
    flags = ["--parts", 2, "--feature-dtype", dtype]
    graph = common.generated_graph("medium")
    return once(WORK / f"medium-2-{dtype}", lambda out: run(*GRAPHSHARD, "partition", graph, "--out", out, *flags))


def peer_parts(sampler: str) -> Path:
    flags = ["--graphbolt"] if sampler == "graphbolt" else []
    return once(WORK / f"medium-2-{sampler}", lambda out: common.distdgl_cut(common.medium_arrays(), out, 2, *flags))


def run_graphshard(trial: Trial, system: str) -> None:
    parts = our_parts("float16" if system == HALF else "float32")
    cases = "".join(f'{h.ip}) exec {shlex.join(trial.pinned(i))} sh -c "$2";;\n' for i, h in enumerate(trial.hosts))
    enter = trial.folder / "enter.sh"  # stands in for ssh, so that neither system's start-up includes it
    enter.write_text(f'while [ "$1" != -- ]; do shift; done; shift\ncase $1 in\n{cases}esac\n')
    (trial.folder / "hosts").write_text("".join(f"{host.ip}\n" for host in trial.hosts))
    cluster = ["--hosts", trial.folder / "hosts", "--ssh", shlex.join(["sh", str(enter)]), "--device", "cpu"]
    cluster += ["--cache", "0" if system == UNCACHED else "15%", "--env", f"BENCHMARK_RESULTS={trial.results}"]
    script = [HERE / "speed_trainer.py", 3, int(trial.trains and system == CACHED)]
    run(*GRAPHSHARD, "launch", parts, "--out", trial.folder / "run", "--scratch", trial.folder, *cluster, "--", *script)


def run_distdgl(trial: Trial, sampler: str) -> None:
    (trial.folder / "ip_config.txt").write_text("".join(f"{host.ip}\n" for host in trial.hosts))
    shared = {
        **os.environ,
        "BENCHMARK_RESULTS": str(trial.results),
        "DGLBACKEND": "pytorch",
        "DGL_CONF_PATH": str(peer_parts(sampler) / "g.json"),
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
    program = shlex.join(map(str, [common.peer_python(), HERE / "distdgl/process.py", sampler, 2, int(trial.trains)]))
    # Each host needs a /dev/shm of its own, since both name their shared graph alike.
    script = f"mount -t tmpfs none /dev/shm; DGL_ROLE=server {program} & DGL_ROLE=client {program} && wait"
    with open(trial.folder / "log", "w") as log:
        hosts = [
            subprocess.Popen(
                [*trial.pinned(index), "unshare", "--mount", "sh", "-c", script],
                env={**shared, "DGL_SERVER_ID": str(index), "RANK": str(index)},
                stdout=log,
                stderr=log,
            )
            for index in range(2)
        ]
        if any(host.wait(common.LIMIT_SECONDS) for host in hosts):
            sys.exit("DistDGL failed:\n" + (trial.folder / "log").read_text()[-4000:])


def measure(system: str, link: str, figures: Figures) -> None:
    with namespaces(2, LINKS[link]) as hosts, tempfile.TemporaryDirectory(dir=WORK) as folder:
        trial, started = Trial(hosts, Path(folder), trains=link == "plain"), time.time()
        with MemoryMeter([host.processes for host in hosts], every=1, with_mapped=True) as memory:
            run_distdgl(trial, PEERS[system]) if system in PEERS else run_graphshard(trial, system)
        records = [json.loads(line) for line in trial.results.read_text().splitlines()]
    for both in zip(*([record for record in records if record["rank"] == rank] for rank in (0, 1)), strict=True):
        first, received = both[0], sum(record["received"] for record in both) / 2e6
        if first["kind"] == "ready":
            figures["start"].append(first["at"] - started)
            figures["start_mb"].append(received)
            continue
        kind = "loader" if first["kind"] == "loader" else "train"
        figures[kind].append(first["seconds"])
        figures[f"{kind}_gb"].append(memory.peak(first["at"] - first["seconds"], first["at"]) / 1e9)
        if kind == "loader":
            figures["mb"].append(received)
            figures["inputs"].append(sum(record["inputs"] for record in both) / 2)


def spread(values: list[float], digits: int) -> str:
    if not values:
        return ""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def report(results: dict[str, dict[str, Figures]]) -> bool:
    header = ["System", "Loader epoch, s", "Training epoch, s", "Input nodes a step", "MB an epoch"]
    header += ["Start-up, s", "Start-up MB", "Peak GB, loading", "Peak GB, training"]
    for link, systems in results.items():
        rows = [
            [
                name,
                spread(f["loader"], 2),
                spread(f["train"], 1),
                f"{median(f['inputs']):,.0f}",
                f"{median(f['mb']):,.0f}",
                spread(f["start"], 1),
                f"{median(f['start_mb']):,.0f}",
                spread(f["loader_gb"], 2),
                spread(f["train_gb"], 2),
            ]
            for name, f in systems.items()
        ]
        print(f"Link: {link}\n")
        print_table(header, rows)
    if not set(PEERS) <= set(results["plain"]):
        return True

    def ratio(link: str, system: str, figure: str) -> float:
        return min(median(results[link][peer][figure]) for peer in PEERS) / median(results[link][system][figure])

    goals = [(link, system, "loader", goal) for link in results for system, goal in ((CACHED, 3), (UNCACHED, 2))]
    goals += [("plain", CACHED, figure, goal) for figure, goal in (("train", 1.5), ("mb", 1 / 0.7))]
    goals += [("plain", CACHED, figure, 1) for figure in ("loader_gb", "train_gb")]
    met = True
    for link, system, figure, goal in goals:
        times = ratio(link, system, figure)
        met &= check(f"{link}, {system}, {figure}: DistDGL's is {times:.2f}x ours; goal {goal:.2f}x", times >= goal)
    return met


def draw(results: dict[str, dict[str, Figures]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(results), figsize=(9, 2.4), sharey=True, sharex=True, squeeze=False)
    for panel, (link, systems) in zip(panels[0], results.items(), strict=True):
        times = [median(figures["loader"]) for figures in systems.values()]
        bars = panel.barh(list(systems), times, color=["#999" if name in PEERS else "#2a6fb0" for name in systems])
        panel.bar_label(bars, fmt="%.1f s", padding=3)
        panel.set(title=f"Loader epoch, {link} link", xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.savefig(path, bbox_inches="tight", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ours-only", action="store_true", help="skip DistDGL and the slow link, for tuning")
    args = parser.parse_args()
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    order = [CACHED, UNCACHED] if args.ours_only else ["DistDGL", CACHED, "DistDGL, GraphBolt", UNCACHED, HALF]
    for system in order:  # before any clock starts
        peer_parts(PEERS[system]) if system in PEERS else our_parts("float16" if system == HALF else "float32")
    links = ["plain"] if args.ours_only else list(LINKS)
    results: dict[str, Any] = {link: {system: defaultdict(list) for system in sorted(order)} for link in links}
    for turn in range(args.rounds):
        for link in ["plain"] if turn else links:  # on the slow link the rate sets the time, and one round will do
            for system in order:
                measure(system, link, results[link][system])
                (WORK / "speed.json").write_text(json.dumps(results))
    draw(results, WORK / "speed.png")
    sys.exit(0 if report(results) else 1)


if __name__ == "__main__":
    main()
