"""Trains on public and generated graphs, beside a baseline. See docs/accuracy.md for the method."""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from statistics import mean

import pandas as pd

from benchmarks.accuracy_cases import CASES, GROUPS, Case
from benchmarks.accuracy_graphs import FOLDER
from benchmarks.common import DATA, GRAPHSHARD, LIMIT_SECONDS, check, print_table, run


@dataclass(frozen=True)
class Run:
    parts: Path
    folder: Path
    score: float
    seconds: float


class Cores:
    """Runs commands side by side, each on an equal share of the cores."""

    def __init__(self, jobs: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self._free: Queue[list[int]] = Queue()
        for job in range(jobs):
            self._free.put(cores[job::jobs])

    def graphshard(self, *arguments: object) -> float:
        """Run a command, and return its seconds."""
        cores = self._free.get(timeout=LIMIT_SECONDS)
        try:
            started = time.perf_counter()
            run("taskset", "--cpu-list", ",".join(map(str, cores)), *GRAPHSHARD, *arguments, cwd=FOLDER)
            return time.perf_counter() - started
        finally:
            self._free.put(cores)


def parts_of(name: str, seed: int) -> Path:
    return FOLDER / name / f"parts-{seed if CASES[name].draws_splits else 0}"


def partition(cores: Cores, name: str, graph: list[object]) -> None:
    case = CASES[name]
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    for seed in range(case.seeds if case.draws_splits else 1):
        cores.graphshard("partition", *graph, "--parts", case.parts, "--seed", seed, "--out", parts_of(name, seed))


def train(cores: Cores, name: str, seed: int, flags: list[str]) -> Run:
    case = CASES[name]
    parts = parts_of(name, seed)
    out = FOLDER / name / f"seed-{seed}"
    seconds = cores.graphshard(
        "train", parts, "--out", out, "--local-hosts", case.hosts, "--seed", seed, *case.flags.split(), *flags
    )
    score = json.loads((out / "metrics.json").read_text())["test"][case.metric]
    return Run(parts, out, score, seconds)


def rate_error(cores: Cores, trained: Run, case: Case) -> float:
    """The mean probability that `predict` gives the test rows of --labels, less their share of positives."""
    flags = case.flags.split()
    labels = pd.read_csv(FOLDER / flags[flags.index("--labels") + 1]).query("split == 'test'")
    asked = trained.folder.with_suffix(".asked.csv")
    answers = trained.folder.with_suffix(".answers.csv")
    labels[["id", "time"]].to_csv(asked, index=False)
    cores.graphshard("predict", trained.folder, "--nodes", asked, "--out", answers)
    return pd.read_csv(answers).probability.mean() - labels.label.mean()


def baseline_of(case: Case, runs: list[Run]) -> tuple[str, list[float]]:
    """The name and the scores of what the case is compared with."""
    if case.reference:
        return "DGL", [case.reference(trained.parts, seed)[case.metric] for seed, trained in enumerate(runs)]
    if case.baseline:
        name, score = case.baseline
        return name, [score() if callable(score) else score]
    return "", []


def meets_goals(name: str, runs: list[Run], baseline: list[float], scores: dict[str, float], cores: Cores) -> bool:
    case = CASES[name]
    score = scores[name]
    floors = [case.at_least] if case.at_least else []
    if case.within:
        floors.append(mean(baseline) - case.within)
    if case.above and case.above[0] in scores:
        floors.append(scores[case.above[0]] + case.above[1])
    results = [check(f"{name}: {score:.4f}; at least {floor:.3f}", score >= floor) for floor in floors]
    if case.at_most:
        results.append(check(f"{name}: {score:.4f}; at most {case.at_most}", score <= case.at_most))
    if case.seconds:
        longest = max(trained.seconds for trained in runs)
        results.append(check(f"{name}: {longest:.0f} s; at most {case.seconds}", longest <= case.seconds))
    if case.rate_within:
        error = mean(rate_error(cores, trained, case) for trained in runs)
        claim = f"{name}: mean probability {error:+.3f} from the observed rate; within {case.rate_within}"
        results.append(check(claim, abs(error) <= case.rate_within))
    return all(results)


def shown(values: list[float]) -> str:
    spread = f" ({min(values):.3f}-{max(values):.3f})" if len(values) > 1 else ""
    return f"{mean(values):.3f}{spread}" if values else ""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join([*GROUPS, *CASES])}")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, which divide the cores")
    parser.add_argument("--feature-dtype", choices=["float16", "int8"], help="for every case's parts")
    parser.add_argument("--precision", choices=["bf16"], help="for every case's training")
    arguments = parser.parse_args()
    arguments.names = [case for name in arguments.names or GROUPS for case in GROUPS.get(name, [name])]
    unknown = set(arguments.names) - set(CASES)
    if unknown:
        parser.error(f"there is no case {min(unknown)}")
    if not 1 <= arguments.jobs <= len(os.sched_getaffinity(0)):
        parser.error("--jobs must be from 1 to the number of cores")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    names = arguments.names
    if not DATA.is_dir():
        sys.exit(f"The public graphs are not in {DATA}. Set GRAPHSHARD_TEST_DATA; see docs/accuracy.md.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "data").unlink(missing_ok=True)
    (FOLDER / "data").symlink_to(DATA)

    cores = Cores(arguments.jobs)
    cut_flags = ["--feature-dtype", arguments.feature_dtype] if arguments.feature_dtype else []
    train_flags = ["--precision", arguments.precision] if arguments.precision else []
    graphs = {name: [*CASES[name].graph(), *cut_flags] for name in names}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda name: partition(cores, name, graphs[name]), names))
        pending = {
            name: [pool.submit(train, cores, name, seed, train_flags) for seed in range(CASES[name].seeds)]
            for name in names
        }
        runs = {}
        for name in names:
            runs[name] = [future.result() for future in pending[name]]
            print(name, *(f"{one.score:.4f} in {one.seconds:.0f} s;" for one in runs[name]), flush=True)

    scores = {name: mean(trained.score for trained in runs[name]) for name in names}
    rows = []
    met = True
    for name in names:
        case = CASES[name]
        baseline_name, baseline = baseline_of(case, runs[name])
        met &= meets_goals(name, runs[name], baseline, scores, cores)
        ours = shown([trained.score for trained in runs[name]])
        seconds = round(mean(trained.seconds for trained in runs[name]))
        rows.append([name, case.metric, case.seeds, ours, f"{baseline_name} {shown(baseline)}", seconds])
    print_table(["Case", "Test metric", "Seeds", "graphshard", "Baseline", "Seconds a run"], rows)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
