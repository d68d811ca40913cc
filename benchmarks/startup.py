"""Whole commands on a tiny graph. See docs/performance.md for the method."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import DATA, GRAPHSHARD, print_table, run

ROUNDS = 5


def one_round() -> dict[str, float]:
    cora = DATA / "cora"
    files = ["--edges", cora / "edges.csv", "--nodes", cora / "nodes.csv", "--features", cora / "features.npz"]
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        parts = Path(name, "parts")
        commands = {
            "partition": [*files, "--undirected", "--parts", 2, "--out", parts],
            "train": [
                parts,
                "--out",
                Path(name, "run"),
                *["--model", "sage", "--epochs", "1", "--local-hosts", "2", "--device", "cpu"],
            ],
        }
        for command, arguments in commands.items():
            started = time.perf_counter()
            run(*GRAPHSHARD, command, *arguments)
            seconds[command] = time.perf_counter() - started
    return seconds


def main() -> None:
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs Cora in {DATA}. Set GRAPHSHARD_TEST_DATA.")
    commands = one_round()  # compiles the kernels
    rounds = [one_round() for _ in range(ROUNDS)]
    rows = [[command, f"{median(seconds[command] for seconds in rounds):.2f}"] for command in commands]
    print_table(["Command", "Seconds"], rows)


if __name__ == "__main__":
    main()
