"""The CPU time and memory of `gs.load(run).predict_pairs` on bitcoin_otc. See docs/performance.md for the method."""

import argparse
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow.csv as csv

import graphshard as gs
from benchmarks.common import DATA, HERE, WORK, check, once, print_table, unmapped_bytes

GOAL_MS = 4.5
BATCH = 32


def trained(folder: Path) -> None:
    folder.mkdir()
    shutil.copy(HERE.parent / "examples/bitcoin_otc.yaml", folder)
    (folder / "data").symlink_to(DATA)
    gs.partition_graph(folder / "bitcoin_otc.yaml", parts=2, out=folder / "parts", edge_split=[0.7, 0.15, 0.15])
    gs.train(folder / "parts", out=folder / "run", epochs=1, device="cpu")


def cpu_ms(call: Callable[[], object], calls: int) -> float:
    """The CPU time of all threads for one call: the median of five rounds' means."""
    call()
    rounds = []
    for _ in range(5):
        started = time.process_time()
        for _ in range(calls // 5):
            call()
        rounds.append((time.process_time() - started) / (calls // 5))
    return 1000 * median(rounds)


class Traffic:
    """Questions about real pairs, and made-up ratings between them that follow the last real one."""

    def __init__(self) -> None:
        edges = csv.read_csv(DATA / "bitcoin_otc/edges.csv.gz")
        self._pairs = np.column_stack([edges["src"], edges["dst"]])
        self._now = float(np.max(edges["timestamp"]))
        self._random = np.random.default_rng(0)

    def question(self, with_rating: bool = False) -> gs.Question:
        src, dst = self._pairs[self._random.integers(len(self._pairs))].tolist()
        rating = {"src": src, "dst": dst, "rating": 1, "timestamp": self._now + 0.5}
        return gs.Question(src=[src], dst=[dst], time=self._now + 1, new={"rates": [rating]} if with_rating else None)

    def ratings(self, count: int) -> dict[str, dict[str, np.ndarray]]:
        src, dst = self._pairs[self._random.integers(len(self._pairs), size=count)].T
        times = self._now + 1 + np.arange(count)
        self._now += count
        return {"rates": {"src": src, "dst": dst, "rating": np.ones(count), "timestamp": times}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500, help="for each timing")
    parser.add_argument("--memory-calls", type=int, default=20_000)
    parser.add_argument("--kept", type=int, nargs="+", default=[10_000, 900_000])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    model = gs.load(once(WORK / "call-cost", trained) / "run", device="cpu")
    traffic = Traffic()

    def single(with_rating: bool = False) -> None:
        question = traffic.question(with_rating)
        model.predict_pairs(question.src, question.dst, time=question.time, new=question.new)

    def batch(with_rating: bool = False) -> None:
        answers = model.answer_all([traffic.question(with_rating) for _ in range(BATCH)])
        assert all(isinstance(answer, gs.Answer) for answer in answers)

    def keep_and_ask() -> None:
        model.keep(traffic.ratings(1))
        single()

    calls = arguments.calls
    costs = {
        "One pair": cpu_ms(single, calls),
        f"{BATCH} questions of one pair": cpu_ms(batch, calls // 2),
        "One pair, with a new row": cpu_ms(lambda: single(with_rating=True), calls // 2),
        f"{BATCH} questions, each with a new row": cpu_ms(lambda: batch(with_rating=True), max(calls // 20, 5)),
    }
    before = unmapped_bytes(psutil.Process())
    for call in range(arguments.memory_calls):
        single(with_rating=call % 10 == 0)
    growth = (unmapped_bytes(psutil.Process()) - before) / 1e6
    for count in arguments.kept:
        model.keep(traffic.ratings(count - model.kept_count))
        costs[f"One pair, with {count:,} rows kept"] = cpu_ms(single, calls // 2)
        costs[f"Keeping a row and then one pair, with {count:,} kept"] = cpu_ms(keep_and_ask, calls // 5)
    print_table(["Call", "ms of CPU"], [[name, f"{cost:.2f}"] for name, cost in costs.items()])

    few, many = (costs[f"One pair, with {count:,} rows kept"] for count in (arguments.kept[0], arguments.kept[-1]))
    checks = [
        check(f"One pair takes {costs['One pair']:.2f} ms; goal {GOAL_MS}", costs["One pair"] <= GOAL_MS),
        check(f"Memory grew by {growth:.1f} MB over {arguments.memory_calls:,} calls; goal 10", growth <= 10),
        check(f"The most kept rows cost {many / few:.2f} times the fewest; goal 1.25", many <= 1.25 * few),
    ]
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()
