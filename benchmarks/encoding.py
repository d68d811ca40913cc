"""Partitions a CSV table of 20 mixed columns with `--encode auto`, at 1M and at 10M rows. See docs/tables.md."""

import shutil
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from benchmarks.common import GRAPHSHARD, WORK, MemoryMeter, check, once, print_table, run

BUDGET = 3 << 30
PIECE_ROWS = 250_000


def piece(start: int, rows: int) -> pa.Table:
    """Eight numbers, two booleans, five categories, two dates, two lists of tags and one text."""
    random = np.random.default_rng(start)

    def words(prefix: str, numbers: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    def joined(count: int, choices: int, separator: str) -> pa.Array:
        lists = [words("w", random.integers(choices, size=rows)) for _ in range(count)]
        return pc.binary_join_element_wise(*lists, separator)

    columns = {"id": np.arange(start, start + rows)}
    for i in range(4):
        columns[f"amount{i}"] = pa.array(random.lognormal(3, 1, rows).round(2), mask=random.random(rows) < 0.05)
        columns[f"count{i}"] = random.poisson(20, rows)
    columns |= {f"flag{i}": random.random(rows) < 0.3 for i in range(2)}
    columns |= {f"kind{i}": words("k", random.integers(3 + 2 * i, size=rows)) for i in range(4)}
    columns["shop"] = words("s", random.zipf(1.3, rows))
    columns["born"] = random.integers(12_000, size=rows).astype("M8[D]")
    columns["seen"] = random.integers(1_600_000_000, 1_700_000_000, rows).astype("M8[s]")
    columns |= {"tags0": joined(2, 8, "|"), "tags1": joined(2, 12, "|"), "note": joined(4, 5000, " ")}
    return pa.table(columns)


def write_tables(rows: int, folder: Path) -> None:
    folder.mkdir()
    options = arrow_csv.WriteOptions(quoting_style="none")
    with arrow_csv.CSVWriter(folder / "nodes.csv", piece(0, 1).schema, write_options=options) as writer:
        for start in range(0, rows, PIECE_ROWS):
            writer.write_table(piece(start, min(PIECE_ROWS, rows - start)))
    (folder / "edges.csv").write_text("src,dst\n0,1\n")


def measure(rows: int) -> tuple[float, int, int]:
    """The seconds, the peak memory and the table's bytes. One part, so that no cut is timed."""
    folder = once(WORK / f"mixed-{rows}", partial(write_tables, rows))
    files = ("--nodes", folder / "nodes.csv", "--edges", folder / "edges.csv", "--out", folder / "parts")
    flags = ("--encode", "auto", "--memory", BUDGET, "--parts", 1, "--feature-dtype", "float16", "--force")
    started = time.perf_counter()
    with MemoryMeter() as memory:
        printed = run(*GRAPHSHARD, "partition", *files, *flags)
    seconds = time.perf_counter() - started
    assert printed.count(" -> ") == 20, printed
    shutil.rmtree(folder / "parts")
    return seconds, memory.peak(), (folder / "nodes.csv").stat().st_size


def main() -> None:
    measure(1000)  # compiles the kernels
    results = {rows: measure(rows) for rows in (1_000_000, 10_000_000)}
    print_table(
        ["Rows", "CSV, GB", "Seconds", "Peak memory, GB"],
        [[f"{n:,}", f"{size / 1e9:.2f}", f"{s:.1f}", f"{peak / 1e9:.2f}"] for n, (s, peak, size) in results.items()],
    )
    (short, *_), (long, peak, _) = results.values()
    met = [
        check("10M rows are encoded within --memory 3G", peak <= BUDGET),
        check(f"they take at most 12 times as long as 1M ({long / short:.1f})", long <= 12 * short),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
