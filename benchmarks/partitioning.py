"""The partitioner beside DistDGL's, then the large graph under a memory budget. See docs/performance.md."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.common import DATA, GRAPHSHARD, HERE, WORK, MemoryMeter, check, once, print_table, run

Figures = dict[str, Any]
SNAP_FILES = {"Slashdot": "soc-Slashdot0902.txt.gz", "Enron": "email-Enron.txt.gz"}
HOSTS = ("--local-hosts", 2, "--device", "cpu")


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        yield Path(folder)


def metered(work: Callable[[], object]) -> Figures:
    """`seconds` is the whole command's, unless it prints figures with its own."""
    started = time.perf_counter()
    with MemoryMeter() as memory:
        result = work()
    figures = {"seconds": time.perf_counter() - started, "gb": memory.peak() / 1e9}
    return {**figures, "process_gb": memory.largest_process / 1e9, **(result if isinstance(result, dict) else {})}


def ours(source: list[object], out: Path, parts: int) -> Figures:
    figures = metered(lambda: run(*GRAPHSHARD, "partition", *source, "--parts", parts, "--out", out))
    stored = sum(path.stat().st_size for path in out.rglob("*.*"))
    return {**figures, **json.loads(run(*GRAPHSHARD, "inspect", out, "--json")), "stored_gb": stored / 1e9}


def side_by_side(source: list[object], arrays: Path, parts: int) -> dict[str, Figures]:
    with scratch() as folder:
        theirs = metered(lambda: common.distdgl_cut(arrays, folder / "theirs", parts))
        shutil.rmtree(folder / "theirs")
        return {"DistDGL": theirs, "graphshard": ours(source, folder / "ours", parts)}


def snap_arrays(path: Path) -> Path:
    return once(WORK / f"{path.name}-arrays", lambda out: common.save_symmetric(*np.loadtxt(path, np.int64).T, out))


def row(graph: str, parts: int, system: str, f: Figures) -> list[object]:
    balance = " / ".join(f"{f['balance'][load]:.3f}" for load in ("nodes", "edges", "train"))
    return [graph, parts, system, f"{f['seconds']:.1f}", f"{f['gb']:.2f}", f"{f['cut']:.2%}", balance]


def compare() -> tuple[dict[int, dict[str, Figures]], bool]:
    graphs = {"medium": ([common.generated_graph("medium")], common.medium_arrays())}
    for name, file in SNAP_FILES.items():
        if (path := DATA / "formats" / file).exists():
            graphs[name] = ([path, "--undirected"], snap_arrays(path))
        else:
            print(f"Skipping {name}: there is no {path}.")
    common.peer_python()
    with scratch() as folder:  # compiles the kernels, as the first run after an install does
        ours(graphs["medium"][0], folder / "parts", 2)
    results = {(name, parts): side_by_side(*graph, parts) for name, graph in graphs.items() for parts in (2, 8)}
    header = ["Graph", "Parts", "System", "Seconds", "Peak GB", "Cut", "Balance: nodes / edges / training"]
    print_table(header, [row(*key, *item) for key, systems in results.items() for item in systems.items()])
    met = True
    for parts in (2, 8):
        theirs, mine = results["medium", parts].values()
        for figure, most in (("seconds", 1 / 3), ("gb", 0.5), ("cut", 1.03)):
            share = mine[figure] / theirs[figure]
            met &= check(f"{parts} parts, {figure}: {share:.3f} of DistDGL's; goal {most:.3f}", share <= most)
        met &= check(f"{parts} parts: balanced within 5%", max(mine["balance"].values()) <= 1.05)
    return {parts: results["medium", parts] for parts in (2, 8)}, met


def large(medium: dict[str, Figures]) -> bool:
    graph = common.generated_graph("large")
    with scratch() as folder:
        parts, out = folder / "parts", folder / "run"
        cut = ours([graph, "--memory", "3G"], parts, 8)
        flags = [*HOSTS, "--scratch", folder]
        model = ["--fanout", "10,5", "--hidden", 64, "--epochs", 1]
        train = metered(lambda: run(*GRAPHSHARD, "train", parts, "--out", out, *model, *flags))
        predict = metered(lambda: run(*GRAPHSHARD, "predict", out, "--out", folder / "rows.parquet", *flags))
        accuracy = json.loads((out / "metrics.json").read_text())["test"]["accuracy"]
    print(f"\nLarge: {cut['nodes']:,} nodes, {cut['edges']:,} stored edges, {cut['stored_gb']:.2f} GB of parts.")
    print(*row("large", 8, "graphshard", cut), f"test accuracy {accuracy:.3f}", sep=" | ")
    commands = {"partition": cut, "train": train, "predict": predict}
    print_table(
        ["Command", "Seconds", "Peak GB, all processes", "Peak GB, largest process"],
        [[name, f"{f['seconds']:.0f}", f"{f['gb']:.2f}", f"{f['process_gb']:.2f}"] for name, f in commands.items()],
    )
    bounds = {
        "partition's GB": (cut["gb"], 3),
        "seconds over DistDGL's on medium": (cut["seconds"] / medium["DistDGL"]["seconds"], 5),
        "cut over medium's": (cut["cut"] / medium["graphshard"]["cut"], 1.15),
        "largest process's GB in train and predict": (max(train["process_gb"], predict["process_gb"]), 2),
    }
    return all([check(f"large, {name}: {got:.2f}; goal {most}", got <= most) for name, (got, most) in bounds.items()])  # noqa: C419 - print all


def chebnet() -> bool:
    """The five-layer example, stopped at its first epoch that is no better."""
    with scratch() as folder:
        ours([common.generated_graph("medium")], folder / "parts", 2)
        flags = ["--config", HERE.parent / "examples/chebnet.yaml", "--patience", 1, "--out", folder / "run", *HOSTS]
        figures = metered(lambda: run(*GRAPHSHARD, "train", folder / "parts", *flags))
        epochs = len((folder / "run/epochs.jsonl").read_text().splitlines())
        result = json.loads((folder / "run/metrics.json").read_text())
    print(
        f"ChebNet: {epochs} epochs in {figures['seconds']:.0f} s, kept epoch {result['epoch']}, test accuracy "
        f"{result['test']['accuracy']:.3f}; peak {figures['gb']:.2f} GB, largest process {figures['process_gb']:.2f}"
    )
    return check("ChebNet stopped early", epochs == result["epoch"] + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cuts", "chebnet"])
    only = parser.parse_args().only
    met = True
    if only != "chebnet":
        medium, met = compare()
        met &= large(medium[8])
    if only != "cuts":
        met &= chebnet()
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
