"""Whole commands on a tiny graph, beside the first release. See docs/performance.md for the method."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import DATA, GRAPHSHARD, check, first_release, print_table, run

GOALS, ROUNDS = {"partition": 1 / 2, "train": 2 / 3}, 5


def one_round(env: dict[str, str]) -> dict[str, float]:
    cora, seconds = DATA / "cora", {}
    files = ["--edges", cora / "edges.csv", "--nodes", cora / "nodes.csv", "--features", cora / "features.npz"]
    with tempfile.TemporaryDirectory() as name:
        parts = Path(name, "parts")
        commands = {
            "partition": [*files, "--undirected", "--parts", 2, "--out", parts],
            "train": [parts, "--out", Path(name, "run"), "--epochs", 1, "--local-hosts", 2, "--device", "cpu"],
        }
        for command, arguments in commands.items():
            started = time.perf_counter()
            run(*GRAPHSHARD, command, *arguments, env=env)
            seconds[command] = time.perf_counter() - started
    return seconds


def main() -> None:
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs Cora in {DATA}. Set GRAPHSHARD_TEST_DATA.")
    versions = first_release(), dict(os.environ)
    rounds = [[one_round(env) for env in versions] for _ in range(1 + ROUNDS)][1:]  # the first compiles the kernels
    times = {command: [median(both[i][command] for both in rounds) for i in (0, 1)] for command in GOALS}
    print_table(["Command", "First release, s", "Now, s"], [[c, *(f"{t:.2f}" for t in times[c])] for c in GOALS])
    met = [
        check(f"{c}: {now / then:.2f} of the time; goal {GOALS[c]:.2f}", now / then <= GOALS[c])
        for c, (then, now) in times.items()
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
