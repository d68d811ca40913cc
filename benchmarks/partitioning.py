"""The partitioner beside DistDGL and KaMinPar, on several hosts, and at a billion edges. See docs/performance.md."""

import argparse
import json
import re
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
from benchmarks.usage import Usage, measure
from graphshard.common.arrays import map_array, windows
from graphshard.common.machine import usable_cores
from graphshard.partition.store.manifest import Split, read_manifest
from graphshard.partition.synthetic import write_graph

Figures = dict[str, Any]
SNAP_FILES = {"Slashdot": "soc-Slashdot0902.txt.gz", "Enron": "email-Enron.txt.gz"}
HOSTS = ("--local-hosts", 2, "--device", "cpu")
MODEL = ("--model", "sage", "--fanout", "10,5", "--hidden", 64)
CUT_HEADER = ["Graph", "Parts", "System", "Seconds", "Peak GB", "Cut", "Balance: nodes / edges / training"]
# The largest share of cut edges that is allowed, as docs/performance.md rounds it.
CUT_GOALS = {
    ("medium", 2): 0.0643,
    ("medium", 8): 0.1182,
    ("Slashdot", 2): 0.2145,
    ("Slashdot", 8): 0.5043,
    ("Enron", 2): 0.1367,
    ("Enron", 8): 0.3258,
    ("large", 8): 0.1126,
}
MEDIUM_NODES = 1_000_000
LARGE_NODES = 10_000_000
STEPS = [10_000_000, 25_000_000, 54_000_000]
STEP_DISK_BYTES = 1000  # for each node: its input, scratch files and parts
GENERATE = (
    "import pathlib, sys; from graphshard.partition.synthetic import write_graph; "
    "write_graph(pathlib.Path(sys.argv[1]), int(sys.argv[2]), width=32, dtype='float16')"
)


@contextmanager
def scratch() -> Iterator[Path]:
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        yield Path(folder)


def generated(nodes: int) -> tuple[str, Path]:
    """The name and the graph.yaml of the generated graph of this size."""
    name = {MEDIUM_NODES: "medium", LARGE_NODES: "large"}.get(nodes, f"{nodes}-nodes")
    return name, once(WORK / name, lambda folder: write_graph(folder, nodes)) / "graph.yaml"


def metered(work: Callable[[], object]) -> Figures:
    """`seconds` is the whole command's, unless it prints figures with its own."""
    started = time.perf_counter()
    with MemoryMeter() as memory:
        result = work()
    figures = {"seconds": time.perf_counter() - started, "gb": memory.peak() / 1e9}
    return {**figures, "process_gb": memory.largest_process / 1e9, **(result if isinstance(result, dict) else {})}


def ours(source: list[object], out: Path, parts: int, memory_cap: float = np.inf) -> Figures:
    usage = measure([*GRAPHSHARD, "partition", *source, "--parts", parts, "--out", out], WORK, memory_cap)
    return {
        **json.loads(run(*GRAPHSHARD, "inspect", out, "--json")),
        "usage": usage,
        "seconds": usage.seconds,
        "gb": usage.peak_bytes / 1e9,
        "stored_gb": sum(path.stat().st_size for path in out.rglob("*.*")) / 1e9,
        "fingerprint": read_manifest(out).fingerprint,
    }


def ours_alone(source: list[object], parts: int) -> Figures:
    with scratch() as folder:
        return ours(source, folder / "parts", parts)


def compile_kernels() -> None:
    """As the first run after an install does. The graph is just large enough to be coarsened."""
    with scratch() as folder:
        ours([write_graph(folder / "graph", 80_000, width=4)], folder / "parts", 2)


def row(graph: str, parts: int, system: str, f: Figures) -> list[object]:
    balance = " / ".join(f"{f['balance'][load]:.3f}" for load in ("nodes", "edges", "train"))
    return [graph, parts, system, f"{f['seconds']:.1f}", f"{f['gb']:.2f}", f"{f['cut']:.2%}", balance]


def check_bounds(subject: str, bounds: dict[str, tuple[float, float]]) -> bool:
    """Print each figure beside the most that it may be. Returns whether all are met."""
    results = [
        check(f"{subject}, {name}: {got:.4g}; goal {most:g}", got <= most) for name, (got, most) in bounds.items()
    ]
    return all(results)


def check_cut(graph: str, parts: int, figures: Figures) -> bool:
    bounds = {"fullest part over the mean": (max(figures["balance"].values()), 1.03)}
    if (graph, parts) in CUT_GOALS:
        bounds["cut"] = (round(figures["cut"], 4), CUT_GOALS[graph, parts])
    return check_bounds(f"{graph} in {parts} parts", bounds)


def snap_graphs() -> dict[str, Path]:
    found = {}
    for name, file in SNAP_FILES.items():
        path = DATA / "formats" / file
        if path.exists():
            found[name] = path
        else:
            print(f"Skipping {name}: there is no {path}.")
    return found


def snap_arrays(path: Path) -> Path:
    return once(WORK / f"{path.name}-arrays", lambda out: common.save_symmetric(*np.loadtxt(path, np.int64).T, out))


def distdgl(arrays: Path, parts: int) -> Figures:
    with scratch() as folder:
        return metered(lambda: common.distdgl_cut(arrays, folder / "theirs", parts))


def beside_distdgl(_: argparse.Namespace) -> bool:
    graphs = {"medium": ([generated(MEDIUM_NODES)[1]], common.medium_arrays())}
    graphs |= {name: ([path, "--undirected"], snap_arrays(path)) for name, path in snap_graphs().items()}
    common.peer_python()
    results = {
        (name, parts): {"DistDGL": distdgl(arrays, parts), "graphshard": ours_alone(source, parts)}
        for name, (source, arrays) in graphs.items()
        for parts in (2, 8)
    }
    print_table(CUT_HEADER, [row(*key, *item) for key, systems in results.items() for item in systems.items()])
    met = True
    for parts in (2, 8):
        theirs, mine = results["medium", parts].values()
        goals = {"seconds": 1 / 3, "gb": 0.5, "cut": 1.03}
        shares = {f"{name} over DistDGL's": (mine[name] / theirs[name], most) for name, most in goals.items()}
        met &= check_bounds(f"medium in {parts} parts", shares)
    return met


def edge_windows(part: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The sources and destinations of the edges of a graph in one part, in stored order and in pieces."""
    indptr = map_array(part / "indptr.npy")
    src = map_array(part / "src.npy")
    for start, stop in windows(indptr, 1 << 22):
        yield src[indptr[start] : indptr[stop]], np.repeat(np.arange(start, stop), np.diff(indptr[start : stop + 1]))


def write_parhip(part: Path, path: Path) -> None:
    """Write an undirected graph in one part as ParHIP's binary file, without loops: a header, offsets and edges."""
    degrees = map_array(part / "degree-0.npy")[:, 0]
    indptr = np.concatenate([[0], np.cumsum(degrees, dtype=np.int64)])
    has_no_weights = 3
    header = np.array([has_no_weights, len(degrees), indptr[-1]])
    with open(path, "wb") as file:
        file.write(header.data)
        file.write((8 * (len(header) + len(indptr) + indptr)).data)
        for src, dst in edge_windows(part):
            file.write(src[src != dst].astype(np.int64).data)


def kaminpar(part: Path, graph: Path, parts: int) -> Figures:
    """KaMinPar's figures for the ParHIP file `graph`, which holds the graph in `part`. It balances nodes only."""
    answer = graph.with_suffix(".npy")
    usage = measure([sys.executable, HERE / "kaminpar_cut.py", graph, answer, parts, usable_cores()], WORK)
    owner = np.load(answer)
    degrees = np.diff(map_array(part / "indptr.npy"))
    loads = {"nodes": np.ones(len(owner)), "edges": degrees, "train": map_array(part / "split.npy") == Split.TRAIN}
    balance = {
        name: np.bincount(owner, load).max() * parts / load.sum() if load.any() else 1 for name, load in loads.items()
    }
    cut = sum(np.count_nonzero(owner[src] != owner[dst]) for src, dst in edge_windows(part)) / degrees.sum()
    return {"seconds": float(usage.output.split()[-1]), "gb": usage.peak_bytes / 1e9, "cut": cut, "balance": balance}


def beside_kaminpar(args: argparse.Namespace) -> bool:
    """KaMinPar gets a sorted graph in its own binary format, and writes no parts. Ours is the whole command."""
    medium_name, medium = generated(args.medium)
    large_name, large = generated(args.large)
    graphs: list[tuple[str, list[object], list[int]]] = [(medium_name, [medium], [2, 8])]
    graphs += [(name, [path, "--undirected"], [2, 8]) for name, path in snap_graphs().items()]
    graphs.append((large_name, [large, "--memory", "3G"], [8]))
    rows = []
    met = True
    for name, source, part_counts in graphs:
        mine = {parts: ours_alone(source, parts) for parts in part_counts}
        with scratch() as folder:
            ours(source, folder / "whole", 1)
            part = folder / "whole" / "part-0000"
            write_parhip(part, folder / "graph.parhip")
            for parts in part_counts:
                rows.append(row(name, parts, "KaMinPar", kaminpar(part, folder / "graph.parhip", parts)))
                rows.append(row(name, parts, "graphshard", mine[parts]))
                met &= check_cut(name, parts, mine[parts])
    print_table(CUT_HEADER, rows)
    return met


def check_one_host(name: str, cut: Figures) -> bool:
    bounds = {
        "microseconds a stored edge": (cut["seconds"] / cut["edges"] * 1e6, 0.4),
        "GB, against 1 and 60 bytes a node": (cut["gb"], 1 + 60e-9 * cut["nodes"]),
    }
    return check_bounds(name, bounds)


def large_graph(args: argparse.Namespace) -> bool:
    """Cut it on one host, and train on two."""
    name, graph = generated(args.large)
    with scratch() as folder:
        parts = folder / "parts"
        out = folder / "run"
        cut = ours([graph, "--memory", "3G"], parts, 8)
        flags = [*HOSTS, "--scratch", folder]
        train = metered(lambda: run(*GRAPHSHARD, "train", parts, "--out", out, *MODEL, "--epochs", 1, *flags))
        predict = metered(lambda: run(*GRAPHSHARD, "predict", out, "--out", folder / "rows.parquet", *flags))
        accuracy = json.loads((out / "metrics.json").read_text())["test"]["accuracy"]
    print(f"\n{name}: {cut['nodes']:,} nodes, {cut['edges']:,} stored edges, {cut['stored_gb']:.2f} GB of parts.")
    print(*row(name, 8, "graphshard", cut), f"test accuracy {accuracy:.3f}", sep=" | ")
    commands = {"train": train, "predict": predict}
    print_table(
        ["Command", "Seconds", "Peak GB, all processes", "Peak GB, largest process"],
        [[name, f"{f['seconds']:.0f}", f"{f['gb']:.2f}", f"{f['process_gb']:.2f}"] for name, f in commands.items()],
    )
    largest = max(train["process_gb"], predict["process_gb"])
    met = check_bounds(name, {"largest process's GB in train and predict": (largest, 2)})
    return met & check_one_host(name, cut) & check_cut(name, 8, cut)


def host_row(hosts: int, cut: Figures) -> list[object]:
    usage: Usage = cut["usage"]
    peaks = list(usage.branch_peaks.values()) if hosts > 1 else [usage.peaks]
    cpu = list(usage.branch_cpu_seconds.values()) if hosts > 1 else [usage.cpu_seconds]
    sent = re.search(r"([\d,.]+) bytes a stored edge", usage.output)
    return [
        hosts,
        f"{usage.seconds:.1f}",
        ", ".join(f"{unmapped / 1e9:.2f}" for unmapped, _ in peaks),
        f"{max(with_mapped for _, with_mapped in peaks) / 1e9:.2f}",
        ", ".join(f"{seconds:.0f}" for seconds in cpu),
        f"{usage.cpu_seconds:.1f}",
        sent[1] if sent else "0",
    ]


def several_hosts(args: argparse.Namespace) -> bool:
    """The large graph on 1, 2, 4 and 8 hosts of this machine, each with the memory budget that one has."""
    name, graph = generated(args.large)
    cuts = {1: ours_alone([graph, "--memory", "3G"], 8)}
    for hosts in args.hosts:
        cuts[hosts] = ours_alone([graph, "--memory", "3G", "--local-hosts", hosts], 8)
    header = ["Hosts", "Seconds", "Peak GB of each", "Largest with mapped pages"]
    header += ["CPU seconds of each", "CPU seconds", "Bytes sent a stored edge"]
    print_table(header, [host_row(*item) for item in cuts.items()])
    met = check("one fingerprint on any hosts", len({cut["fingerprint"] for cut in cuts.values()}) == 1)
    if 4 in cuts:
        one = cuts[1]["usage"]
        four = cuts[4]["usage"]
        largest = max(unmapped for unmapped, _ in four.branch_peaks.values())
        bounds = {
            "a host's peak memory over one host's": (largest / one.peak_bytes, 0.4),
            "CPU time over one host's": (four.cpu_seconds / one.cpu_seconds, 1.5),
        }
        met &= check_bounds(f"{name} on 4 hosts", bounds)
    return met & check_one_host(name, cuts[1])


def cut_and_train(nodes: int, epochs: int) -> Figures:
    """Generate a graph with 32 float16 features, cut it under --memory 4G, and train on two hosts. Leaves no file."""
    with scratch() as folder:
        free = shutil.disk_usage(folder).free
        if nodes * STEP_DISK_BYTES > free:
            sys.exit(
                f"{nodes:,} nodes need {nodes * STEP_DISK_BYTES / 1e9:.0f} GB of disk, and {free / 1e9:.0f} is free."
            )
        measure([sys.executable, "-P", "-c", GENERATE, folder / "graph", nodes], WORK, 2**31)
        source: list[object] = [folder / "graph" / "graph.yaml", "--memory", "4G", "--feature-dtype", "float16"]
        cut = ours(source, folder / "parts", 8, memory_cap=2**32)
        shutil.rmtree(folder / "graph")
        print(f"{nodes:,} nodes are cut: {cut['seconds']:.0f} s, {cut['gb']:.2f} GB, cut {cut['cut']:.2%}", flush=True)
        flags = [*MODEL, "--epochs", epochs, *HOSTS, "--scratch", folder]
        training = measure([*GRAPHSHARD, "train", folder / "parts", "--out", folder / "run", *flags], WORK, 12e9)
        accuracy = json.loads((folder / "run" / "metrics.json").read_text())["test"]["accuracy"]
    return {**cut, "training": training, "accuracy": accuracy}


def step_row(step: Figures) -> list[object]:
    return [
        f"{step['nodes']:,}",
        f"{step['edges']:,}",
        f"{step['seconds']:.0f}",
        f"{step['gb']:.2f}",
        f"{step['usage'].disk_bytes / 1e9:.1f}",
        f"{step['cut']:.2%}",
        f"{step['training'].seconds:.0f}",
        f"{step['training'].peak_bytes / 1e9:.2f}",
        f"{step['accuracy']:.3f}",
    ]


def billion(args: argparse.Namespace) -> bool:
    """Ever larger graphs, after the medium one as the reference. Each is printed as it ends, since the next may not."""
    header = ["Nodes", "Stored edges", "Cutting, s", "Peak GB", "Disk GB", "Cut", "Training, s", "Peak GB", "Accuracy"]
    reference = cut_and_train(args.medium, epochs=10)  # as many steps as one epoch of ten times the nodes
    rows = [step_row(reference)]
    met = True
    for nodes in args.steps:
        step = cut_and_train(nodes, epochs=1)
        rows.append(step_row(step))
        print_table(header, rows)
        name = f"{nodes:,} nodes"
        met &= check_one_host(name, step)
        met &= check_bounds(
            name, {"accuracy below the medium graph's": (reference["accuracy"] - step["accuracy"], 0.005)}
        )
    return met


def chebnet(args: argparse.Namespace) -> bool:
    """The five-layer example, stopped at its first epoch that is no better."""
    with scratch() as folder:
        ours([generated(args.medium)[1]], folder / "parts", 2)
        flags = ["--config", HERE.parent / "examples/chebnet.yaml", "--patience", 1, "--out", folder / "run", *HOSTS]
        figures = metered(lambda: run(*GRAPHSHARD, "train", folder / "parts", *flags))
        epochs = len((folder / "run/epochs.jsonl").read_text().splitlines())
        result = json.loads((folder / "run/metrics.json").read_text())
    print(
        f"ChebNet: {epochs} epochs in {figures['seconds']:.0f} s, kept epoch {result['epoch']}, test accuracy "
        f"{result['test']['accuracy']:.3f}; peak {figures['gb']:.2f} GB, largest process {figures['process_gb']:.2f}"
    )
    return check("ChebNet stopped early", epochs == result["epoch"] + 1)


SECTIONS = {
    "distdgl": beside_distdgl,
    "kaminpar": beside_kaminpar,
    "large": large_graph,
    "hosts": several_hosts,
    "chebnet": chebnet,
    "billion": billion,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in SECTIONS if name != "billion"]
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=usual, help="billion runs only if it is named")
    parser.add_argument("--medium", type=int, default=MEDIUM_NODES, help="its nodes, in all sections but distdgl")
    parser.add_argument("--large", type=int, default=LARGE_NODES, help="its nodes")
    parser.add_argument("--hosts", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--steps", type=int, nargs="+", default=STEPS, help="the nodes of billion's graphs")
    args = parser.parse_args()
    compile_kernels()
    results = [SECTIONS[name](args) for name in args.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
