"""Grows each dimension of `partition`'s input tenfold in turn, and checks its CPU time and memory.

Run `python -m benchmarks.growth [DIMENSION ...]`. It exits with 1 if a limit is passed. See docs/performance.md.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

import graphshard as gs
from benchmarks.common import WORK, MemoryMeter, check, print_table
from graphshard.common.settings import parse_size
from graphshard.partition.synthetic import write_graph, write_small_graphs

GROWTH = 10
MOST_RATIO = 12
# With the cells held constant, a cost that is quadratic in the dimension would grow only tenfold.
MOST_RATIO_WITH_CONSTANT_CELLS = 4
RANDOM = np.random.default_rng(0)

Columns = dict[str, Any]
Spec = dict[str, Any]


@dataclass(frozen=True)
class Dimension:
    write: Callable[[Path, int], Spec | None]  # writes an input of that size, and returns its graph.yaml if it has none
    small: int
    has_constant_cells: bool = False
    memory: str = "800M"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def most_ratio(self) -> int:
        return MOST_RATIO_WITH_CONSTANT_CELLS if self.has_constant_cells else MOST_RATIO


def save(path: Path, columns: Columns, **options: Any) -> str:
    if path.suffix == ".csv":
        arrow_csv.write_csv(pa.table(columns), path)
    else:
        pq.write_table(pa.table(columns), path, **options)
    return path.name


def words(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def random_edges(count: int, nodes: int) -> Columns:
    return {"src": RANDOM.integers(nodes, size=count), "dst": RANDOM.integers(nodes, size=count)}


def edge_table(file: str, **settings: Any) -> Spec:
    return {"edges": {"edge": {"file": file, **settings}}}


def node_table(path: Path, columns: Columns, row_group_size: int | None = None, **settings: Any) -> Spec:
    """A graph of one node table and a single edge."""
    rows = len(next(iter(columns.values())))
    nodes = save(path, {"id": np.arange(rows), **columns}, row_group_size=row_group_size)
    edges = save(path.with_name("edge.csv"), {"src": [0], "dst": [1]})
    return {"nodes": {"node": {"file": nodes, **settings}}, **edge_table(edges)}


def sentences(count: int, letters: int) -> pa.Array:
    length = letters // 8
    vocabulary = words("word", np.arange(100, 1000))
    lists = pa.FixedSizeListArray.from_arrays(vocabulary.take(RANDOM.integers(900, size=count * length)), length)
    return pc.binary_join(lists.cast(pa.list_(pa.string())), " ")


def rows(folder: Path, count: int) -> Spec:
    columns = {
        "amount": RANDOM.normal(size=count).round(3),
        "city": words("city", RANDOM.integers(20, size=count)),
        "born": np.datetime64("1970-01-01") + RANDOM.integers(15_000, size=count),
        "label": RANDOM.integers(5, size=count),
    }
    return node_table(folder / "nodes.csv", columns, encode="auto")


def nodes(folder: Path, count: int) -> Spec:
    np.save(folder / "x.npy", RANDOM.random((count, 32), np.float32))
    return node_table(folder / "nodes.parquet", {"label": RANDOM.integers(5, size=count)}, features="x.npy")


def edges_with_text_ids(folder: Path, count: int, nodes: int = 20_000) -> Spec:
    ends = {name: words("user", ids) for name, ids in random_edges(count, nodes).items()}
    return edge_table(save(folder / "edges.csv", ends))


def distinct_text_ids(folder: Path, count: int) -> Spec:
    return edges_with_text_ids(folder, 500_000, nodes=count)


def parquet_edges(folder: Path, count: int) -> Spec:
    return edge_table(save(folder / "edges.parquet", random_edges(count, 50_000)), undirected=True)


def csv_edges(folder: Path, count: int) -> Spec:
    return edge_table(save(folder / "edges.csv", random_edges(count, 50_000)))


def timed_edges(folder: Path, count: int) -> Spec:
    times = np.datetime64("2020-01-01T00:00:00") + RANDOM.integers(10**8, size=count)
    return edge_table(save(folder / "edges.csv", {**random_edges(count, 20_000), "time": times}), time="time")


def edges_of_one_node(folder: Path, count: int) -> Spec:
    ends = {"src": RANDOM.integers(50_000, size=count), "dst": np.zeros(count, np.int64)}
    return edge_table(save(folder / "edges.parquet", ends), undirected=True)


def graph_to_cut(folder: Path, count: int) -> None:
    write_graph(folder, count, width=4)


def small_graphs(folder: Path, count: int) -> None:
    folder.rmdir()
    write_small_graphs(folder, count, width=4)


def late_long_text(folder: Path, count: int) -> Spec:
    texts = pa.concat_arrays([pa.nulls(100, pa.string()), sentences(count, 10_000)])
    return node_table(folder / "nodes.parquet", {"body": texts}, row_group_size=2000, encode={"body": "text"})


def encoded_columns(folder: Path, count: int) -> Spec:
    columns = {f"x{index}": RANDOM.normal(size=1_000_000 // count).round(3) for index in range(count)}
    return node_table(folder / "nodes.csv", columns, encode="auto")


def feature_columns(folder: Path, count: int) -> Spec:
    columns = {f"x{index}": RANDOM.normal(size=3_000_000 // count).round(3) for index in range(count)}
    return node_table(folder / "nodes.csv", columns, features=list(columns))


def vector_length(folder: Path, count: int) -> Spec:
    vectors = pa.FixedSizeListArray.from_arrays(RANDOM.random(10_000_000, np.float32), count)
    return node_table(folder / "nodes.parquet", {"vector": vectors}, features=["vector"])


def foreign_keys(folder: Path, count: int) -> Spec:
    height = 2_000_000 // count
    keys = {f"key{index}": RANDOM.integers(200, size=height) for index in range(count)}
    things = {"file": save(folder / "things.csv", {"id": np.arange(200)})}
    table = {
        "file": save(folder / "rows.csv", {"id": np.arange(height), **keys}),
        "links": dict.fromkeys(keys, "thing"),
    }
    return {"nodes": {"thing": things, "row": table}}


def tables(folder: Path, count: int) -> Spec:
    """Each has a foreign key to the one before it."""
    height = 1_000_000 // count
    types = {}
    for index in range(count):
        columns = {"id": np.arange(height), "parent": RANDOM.integers(height, size=height), "x": RANDOM.random(height)}
        file = save(folder / f"table{index}.csv", columns)
        types[f"table{index}"] = {"file": file, "features": ["x"], "links": {"parent": f"table{max(index - 1, 0)}"}}
    return {"nodes": types}


def relations(folder: Path, count: int) -> Spec:
    columns = {**random_edges(1_000_000, 50_000), "kind": words("kind", RANDOM.integers(count, size=1_000_000))}
    return edge_table(save(folder / "edges.parquet", columns), relation="kind", reverse=True)


def files(folder: Path, count: int) -> Spec:
    for index in range(count):
        save(folder / f"edges-{index:05}.csv", random_edges(2_000_000 // count, 50_000))
    return edge_table("edges-*.csv")


def hive_partitions(folder: Path, count: int) -> Spec:
    columns = {**random_edges(2_000_000, 50_000), "day": np.sort(RANDOM.integers(count, size=2_000_000))}
    pq.write_to_dataset(pa.table(columns), folder / "edges", partition_cols=["day"])
    return edge_table("edges", features=["day"])


def row_groups(folder: Path, count: int) -> Spec:
    columns = random_edges(2_000_000, 50_000)
    return edge_table(save(folder / "edges.parquet", columns, row_group_size=2_000_000 // count))


def distinct_values(folder: Path, count: int) -> Spec:
    """A categorical column, as pandas writes it."""
    codes = RANDOM.permutation(500_000).astype(np.int32) % count
    column = pa.DictionaryArray.from_arrays(codes, words("value", np.arange(count)))
    return node_table(folder / "nodes.parquet", {"kind": column}, encode={"kind": "category"})


def text_length(folder: Path, letters: int) -> Spec:
    return node_table(
        folder / "nodes.csv", {"body": sentences(10_000_000 // letters, letters)}, encode={"body": "text"}
    )


def classes(folder: Path, count: int) -> Spec:
    return node_table(folder / "nodes.csv", {"label": words("class", RANDOM.integers(count, size=500_000))})


def parts(folder: Path, count: int) -> None:
    write_graph(folder, 30_000, width=32)


DIMENSIONS = {
    "rows": Dimension(rows, 50_000),
    "nodes": Dimension(nodes, 200_000, memory="1G"),
    "text-id-edges": Dimension(edges_with_text_ids, 200_000),
    "parquet-edges": Dimension(parquet_edges, 700_000),
    "csv-edges": Dimension(csv_edges, 500_000),
    "timed-edges": Dimension(timed_edges, 150_000),
    "edges-of-one-node": Dimension(edges_of_one_node, 700_000),
    "graph-to-cut": Dimension(graph_to_cut, 15_000, options={"parts": 4}),
    "small-graphs": Dimension(small_graphs, 10_000, options={"parts": 4}),
    "late-long-text": Dimension(late_long_text, 2_400, memory="700M"),
    "parts": Dimension(parts, 4),
    "encoded-columns": Dimension(encoded_columns, 20, has_constant_cells=True),
    "feature-columns": Dimension(feature_columns, 100, has_constant_cells=True),
    "vector-length": Dimension(vector_length, 100, has_constant_cells=True),
    "foreign-keys": Dimension(foreign_keys, 8, has_constant_cells=True),
    "tables": Dimension(tables, 10, has_constant_cells=True),
    "relations": Dimension(relations, 100, has_constant_cells=True),
    "files": Dimension(files, 30, has_constant_cells=True),
    "hive-partitions": Dimension(hive_partitions, 30, has_constant_cells=True),
    "row-groups": Dimension(row_groups, 200, has_constant_cells=True),
    "distinct-values": Dimension(distinct_values, 50_000, has_constant_cells=True),
    "distinct-text-ids": Dimension(distinct_text_ids, 20_000, has_constant_cells=True),
    "text-length": Dimension(text_length, 1_000, has_constant_cells=True),
    "classes": Dimension(classes, 1_000, has_constant_cells=True),
}


def cpu_seconds() -> float:
    """Of this process with its threads, and of its finished children, such as METIS."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def timed_partition(graph: Path, options: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory(dir=graph.parent) as out, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        started = cpu_seconds()
        gs.partition_graph(graph, out=Path(out, "parts"), **options)
        return cpu_seconds() - started


def prepare(name: str, size: int, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Write the input of one size. Returns the arguments of `timed_partition`."""
    dimension = DIMENSIONS[name]
    folder.mkdir()
    spec = dimension.write(folder, size)
    if spec:
        (folder / "graph.yaml").write_text(json.dumps(spec))
    options = {"parts": size if name == "parts" else 1, "memory": dimension.memory, **dimension.options}
    return folder / "graph.yaml", options


def measure(name: str) -> tuple[float, float, int]:
    """The CPU seconds at both sizes, and the peak bytes at the larger. Each dimension has a fresh process."""
    size = DIMENSIONS[name].small
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["graphshard.partition.pipeline"])
    with tempfile.TemporaryDirectory(dir=WORK) as folder, ProcessPoolExecutor(1, context) as worker:
        small = prepare(name, size, Path(folder, "small"))
        warming_up = worker.submit(timed_partition, *small)  # imports, and loads the kernels
        large = prepare(name, size * GROWTH, Path(folder, "large"))
        warming_up.result()
        small_seconds = worker.submit(timed_partition, *small).result()
        with MemoryMeter(every=0.02) as memory:
            large_seconds = worker.submit(timed_partition, *large).result()
        # Other load only adds time. The whole benchmark would take too long if every size ran twice.
        if large_seconds > DIMENSIONS[name].most_ratio * small_seconds:
            small_seconds = min(small_seconds, worker.submit(timed_partition, *small).result())
            large_seconds = min(large_seconds, worker.submit(timed_partition, *large).result())
    return small_seconds, large_seconds, memory.peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DIMENSION", help=f"By default all: {', '.join(DIMENSIONS)}")
    names = parser.parse_args().names or list(DIMENSIONS)
    for name in names:
        if name not in DIMENSIONS:
            parser.error(f"there is no dimension {name!r}")
    WORK.mkdir(parents=True, exist_ok=True)

    table = []
    too_slow = []
    too_large = []
    for name in names:
        dimension = DIMENSIONS[name]
        small, large, peak = measure(name)
        limit = dimension.most_ratio
        if large > limit * small:
            too_slow.append(name)
        if peak > parse_size(dimension.memory):
            too_large.append(name)
        sizes = f"{dimension.small:,} to {dimension.small * GROWTH:,}"
        cells = "constant" if dimension.has_constant_cells else ""
        seconds = f"{small:.2f} to {large:.2f}"
        table.append([name, sizes, cells, seconds, f"{large / small:.1f}", limit, f"{peak >> 20}M", dimension.memory])
    print_table(["Dimension", "Size", "Cells", "CPU seconds", "Ratio", "Limit", "Peak memory", "--memory"], table)
    is_linear = check(f"CPU time grows within its limit {too_slow or ''}", not too_slow)
    is_bounded = check(f"memory stays within --memory {too_large or ''}", not too_large)
    sys.exit(0 if is_linear and is_bounded else 1)


if __name__ == "__main__":
    main()
