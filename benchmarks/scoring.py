"""`gs.load(run).predict` for 10 IDs, beside a full `predict`. See docs/performance.md for the method."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

import graphshard as gs
from benchmarks.common import WORK, check, once, print_table
from benchmarks.speed import our_parts

IDS, CALLS = 10, 50


def trained(out: Path) -> None:
    gs.train(our_parts("float32"), out=out, model="sage", fanout=[10, 10], epochs=1, device="cpu")


def main() -> None:
    run, random = once(WORK / "scoring-run", trained), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        started = time.perf_counter()
        file = gs.predict(run, out=Path(folder, "all.parquet"), device="cpu")
        full, rows = time.perf_counter() - started, pq.read_table(file)
    started, seconds = time.perf_counter(), []
    with gs.load(run, device="cpu") as model:
        loading = time.perf_counter() - started
        for _ in range(CALLS):
            expected = rows.take(random.choice(len(rows), IDS, replace=False))
            started = time.perf_counter()
            answer = model.predict(expected["id"].to_pylist())
            seconds.append(time.perf_counter() - started)
            np.testing.assert_allclose(answer["score"], expected["score"], atol=1e-5)
    times = {
        f"`predict`, all {len(rows):,} nodes": full,
        "`gs.load`, with its imports": loading,
        f"{IDS} IDs, the first call": seconds[0],
        f"{IDS} IDs, median": median(seconds),
        f"{IDS} IDs, the slowest later call": max(seconds[1:]),
    }
    print_table(["Call", "Seconds"], [[name, f"{value:.3f}"] for name, value in times.items()])
    share = median(seconds) / full
    sys.exit(not check(f"{IDS} IDs take 1/{1 / share:.0f} of a full predict; goal 1/100", share < 0.01))


if __name__ == "__main__":
    main()
