"""Runs `graphshard labels` on many events under a memory budget, and on a tenth of them. See docs/labels.md."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from benchmarks.common import GRAPHSHARD, WORK, check, once, print_table
from benchmarks.usage import Usage, measure
from graphshard.common.settings import parse_size

START = np.datetime64("2020-01-01T00:00:00")
WINDOW = np.timedelta64(30, "D")
PIECE_ROWS = 1_000_000
SPEC = """
nodes:
  customers: {{file: customers.parquet, id: customer_id}}
  orders: {{file: orders.{suffix}, id: order_id, time: placed, encode: auto, links: {{customer_id: customers}}}}
"""


def orders(first: int, count: int, entities: int, times: int) -> pa.Table:
    """In no order of time or customer. They span the windows, and a day on either side."""
    random = np.random.default_rng(first)
    seconds = int((times * WINDOW + np.timedelta64(2, "D")) / np.timedelta64(1, "s"))
    return pa.table(
        {
            "order_id": np.arange(first, first + count),
            "customer_id": customer_ids((entities * random.random(count) ** 2).astype(np.int64)),
            "placed": START + random.integers(seconds, size=count),
            "amount": random.lognormal(3, 1, count).round(2),
        }
    )


def customer_ids(rows: np.ndarray) -> pa.Array:
    """Text, which costs more to look up than integers do."""
    return pc.binary_join_element_wise("c", pa.array(rows).cast(pa.string()), "")


def pieces(rows: int, entities: int, times: int) -> Iterator[pa.Table]:
    for first in range(0, rows, PIECE_ROWS):
        yield orders(first, min(PIECE_ROWS, rows - first), entities, times)


def write_tables(rows: int, entities: int, times: int, suffix: str, folder: Path) -> None:
    folder.mkdir()
    pq.write_table(pa.table({"customer_id": customer_ids(np.arange(entities))}), folder / "customers.parquet")
    writer_class = arrow_csv.CSVWriter if suffix == "csv" else pq.ParquetWriter
    with writer_class(folder / f"orders.{suffix}", orders(0, 1, 1, times).schema) as writer:
        for piece in pieces(rows, entities, times):
            writer.write_table(piece)
    (folder / "graph.yaml").write_text(SPEC.format(suffix=suffix))


def is_right(labels: Path, rows: int, entities: int, times: int) -> bool:
    """Whether there are as many times as asked for, and the last one's labels add up to its window's amounts."""
    distinct = pc.unique(pq.read_table(labels, columns=["time"])["time"]).to_numpy()
    last = distinct.max()
    total = 0.0
    for piece in pieces(rows, entities, times):
        placed = piece["placed"].to_numpy()
        total += piece["amount"].to_numpy()[(placed >= last) & (placed < last + WINDOW)].sum()
    found = pq.read_table(labels, columns=["label"], filters=[("time", "=", last.item())])["label"].to_numpy()
    return len(distinct) == times and len(found) == entities and bool(np.isclose(found.sum(), total, rtol=1e-9))


def run_case(rows: int, entities: int, arguments: argparse.Namespace) -> Usage:
    suffix = "csv" if arguments.csv else "parquet"
    write = partial(write_tables, rows, entities, arguments.times, suffix)
    folder = once(WORK / f"orders-{rows}-{entities}-{arguments.times}-{suffix}", write)
    out = folder / "labels.parquet"
    question = ["--for", "customers", "--from", "orders", "--label", "coalesce(sum(amount), 0)", "--within", "30d"]
    flags = ["--every", "30d", "--memory", arguments.memory, "--out", out, "--force"]
    usage = measure([*GRAPHSHARD, "labels", folder / "graph.yaml", *question, *flags], folder)
    if not is_right(out, rows, entities, arguments.times):
        sys.exit(f"The labels in {out} are wrong:\n{usage.output}")
    out.unlink()
    return usage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--entities", type=int, default=1_000_000)
    parser.add_argument("--times", type=int, default=24)
    parser.add_argument("--memory", default="2G")
    parser.add_argument("--csv", action="store_true", help="read the events from CSV, and not from Parquet")
    arguments = parser.parse_args()

    run_case(20_000, 100, arguments)  # compiles the kernels
    sizes = [(arguments.rows // share, arguments.entities // share) for share in (10, 1)]
    tenth, whole = (run_case(*size, arguments) for size in sizes)
    lines = []
    for (rows, entities), usage in zip(sizes, (tenth, whole), strict=True):
        gigabytes = [f"{size / 1e9:.2f}" for size in (*usage.peaks, usage.disk_bytes)]
        lines.append([f"{rows:,}", f"{entities:,}", f"{usage.seconds:.1f}", f"{usage.cpu_seconds:.1f}", *gigabytes])
    print_table(
        ["Rows", "Entities", "Seconds", "CPU seconds", "Peak memory, GB", "With mapped files", "Disk, GB"], lines
    )
    ratio = whole.seconds / tenth.seconds
    met = [
        check(f"it stays within --memory {arguments.memory}", whole.peak_bytes <= parse_size(arguments.memory)),
        check(f"it takes at most 12 times as long as a tenth ({ratio:.1f})", ratio <= 12),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
