"""What times cost the loader, on the medium graph and at a hub. See docs/performance.md for the method."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import graphshard as gs
from benchmarks import common, speed
from benchmarks.common import GRAPHSHARD, WORK, check, once, print_table, run
from benchmarks.speed_runs import System, measure, new_trial
from graphshard.partition.store.manifest import Split, read_manifest

SPAN = 10**9  # of the times
HUB_SEEDS = 20_000


def timed_parts(out: Path) -> None:
    """The medium graph, with random times on its edges, and on its training nodes in the last tenth of that span."""
    source, random = common.generated_graph("medium"), np.random.default_rng(0)
    edges, nodes = pq.read_table(source.parent / "edges"), pq.read_table(source.parent / "nodes.parquet")
    seed_times = pa.array(
        random.integers(SPAN - SPAN // 10, SPAN, len(nodes)), mask=nodes["split"].to_numpy() != "train"
    )
    spec = yaml.safe_load(source.read_text())
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        pq.write_table(edges.append_column("time", [random.integers(SPAN, size=len(edges))]), f"{name}/edges.parquet")
        pq.write_table(nodes.append_column("time", seed_times), f"{name}/nodes.parquet")
        ((node_spec,), (edge_spec,)) = spec["nodes"].values(), spec["edges"].values()
        node_spec["features"], edge_spec["file"] = str(source.parent / "features.npy"), "edges.parquet"
        Path(name, "graph.yaml").write_text(yaml.safe_dump(spec))
        run(*GRAPHSHARD, "partition", f"{name}/graph.yaml", "--time", "time", "--parts", 2, "--out", out)


def loader_cost(parts: Path) -> tuple[float, float]:
    """The input nodes of a step, and the nanoseconds for each."""
    with new_trial(System(), parts) as trial:
        figures = measure(trial, {"loader": 5})["loader"]
    steps = -(-read_manifest(parts).split_size(0, Split.TRAIN) // 2000)
    inputs = median(figures["inputs"])
    return inputs, 1e9 * median(figures["seconds"]) / steps / inputs


def hub_cost(edges: int) -> float:
    """Microseconds for a seed whose one neighbour has this many edges, of which 10 are drawn."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        seeds, random = np.arange(1, HUB_SEEDS + 1), np.random.default_rng(0)
        ends = {"src": [0] * HUB_SEEDS + [HUB_SEEDS + 1] * edges, "dst": [*seeds, *[0] * edges]}
        pq.write_table(pa.table({**ends, "time": [0] * HUB_SEEDS + [*random.integers(SPAN, size=edges)]}), f"{name}/e")
        times = [None, *random.integers(SPAN // 2, SPAN, HUB_SEEDS), None]
        pq.write_table(pa.table({"id": np.arange(HUB_SEEDS + 2), "time": times}), f"{name}/n")
        gs.partition_graph(None, edges=f"{name}/e", nodes=f"{name}/n", time="time", parts=1, out=f"{name}/parts")
        with gs.connect(f"{name}/parts") as job:
            loader, seconds = gs.NodeLoader(job, "all", fanout=[1, 10]), []
            for _ in range(9):
                started = time.perf_counter()
                count = sum(map(len, loader))
                seconds.append((time.perf_counter() - started) / count)
    return 1e6 * median(seconds)


def main() -> None:
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    graphs = {"Untimed": speed.our_parts("float32"), "Timed": once(WORK / "medium-2-timed", timed_parts)}
    costs = {name: loader_cost(parts) for name, parts in graphs.items()}
    rows = [[name, f"{inputs:,.0f}", f"{cost:.0f}"] for name, (inputs, cost) in costs.items()]
    print_table(["Loader", "Input nodes a step", "Nanoseconds an input node"], rows)
    small, large = hub_cost(1000), hub_cost(1_000_000)
    ratio = costs["Timed"][1] / costs["Untimed"][1]
    met = [
        check(f"an input node costs {ratio:.2f} times as much with times; goal 2", ratio <= 2),
        check(f"a seed costs {small:.1f} us at a hub of 1,000 edges, and {large:.1f} at 1,000,000", large <= 3 * small),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
