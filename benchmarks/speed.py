"""graphshard beside DistDGL on two hosts with a core each. See docs/performance.md for the method."""

import argparse
import json
import os
import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import common
from benchmarks.common import WORK, print_table
from benchmarks.speed_graph import MEDIUM_NODES, NoisyGraph, cut_in_two
from benchmarks.speed_runs import Figures, System, forget_stored_hops, measure, new_trial, peer_accuracies, train_until

PEERS = [System(is_peer=True), System(is_peer=True, graphbolt=True)]
OURS = System()
HOP = System(stored_hop=True)
HOP_INT8 = replace(HOP, dtype="int8")
BF16 = replace(OURS, precision="bf16")
HOP_BF16 = replace(HOP, precision="bf16")
SLOW = "1gbit"
DROPOUT = "torch's dropout"
PEER_EPOCHS = 10  # of the DGL model; the accuracy after the last is the one to reach
LONG_RUN = 20  # epochs

# Each job is a system, and its epochs of each phase. The systems take turns, as a machine's speed drifts.
JOBS: dict[str, list[tuple[System, dict[str, int]]]] = {
    "loader": [
        (PEERS[0], {"loader": 2}),
        (OURS, {"loader": 5}),
        (PEERS[1], {"loader": 2}),
        (HOP, {"loader": 5}),
        (replace(OURS, cache="0"), {"loader": 5}),
        (replace(PEERS[0], rate=SLOW), {"loader": 1}),
        (replace(OURS, rate=SLOW), {"loader": 2}),
        (replace(PEERS[1], rate=SLOW), {"loader": 1}),
        (replace(HOP_INT8, rate=SLOW), {"loader": 5}),
    ],
    "training": [
        (PEERS[0], {DROPOUT: PEER_EPOCHS, "no dropout": 3}),
        (OURS, {DROPOUT: 3, "no dropout": 3, "gs.Dropout": 3}),
        (OURS, {"built-in": 3}),
        (HOP, {"built-in": 3}),
        (PEERS[1], {DROPOUT: PEER_EPOCHS, "no dropout": 3}),
        (BF16, {"built-in": 3}),
        (HOP_BF16, {"built-in": 3}),
        (HOP_INT8, {"built-in": 1}),
    ],
    "options": [
        (replace(system, rate=rate), {"loader": 3})
        for rate in (None, SLOW)
        for system in (System(sampling="labor"), System(dtype="float16"), System(dtype="int8"))
    ],
}


class Row(NamedTuple):
    """One of our figures, to set against that of DistDGL's better sampler on the same link."""

    title: str
    system: System
    phase: str
    peer_phase: str
    figure: str = "seconds"
    goal: float | None = None  # the least speed-up, or the largest share of memory or bytes


LIKE_FOR_LIKE = [
    Row("Loader, 15,10,5, default cache", OURS, "loader", "loader", goal=4),
    Row("Loader at 1 Gbit/s", replace(OURS, rate=SLOW), "loader", "loader"),
    Row("Training epoch, built-in `sage`", OURS, "built-in", DROPOUT, goal=2.5),
    Row("The same DGL model, torch's dropout", OURS, DROPOUT, DROPOUT, goal=1),
    Row("The same DGL model, no dropout", OURS, "no dropout", "no dropout", goal=1.3),
    Row("Peak memory with that model, torch's dropout", OURS, DROPOUT, DROPOUT, "gb", goal=1),
    Row("Peak memory with that model, no dropout", OURS, "no dropout", "no dropout", "gb", goal=1),
    Row("Bytes received in training, built-in `sage`", OURS, "built-in", DROPOUT, "mb"),
]
OTHER_WORK = [
    Row("Loader, 15,10,all", HOP, "loader", "loader", goal=8),
    Row("Loader at 1 Gbit/s, 15,10,all and int8", replace(HOP_INT8, rate=SLOW), "loader", "loader", goal=12),
    Row("The DGL model with `gs.Dropout`", OURS, "gs.Dropout", DROPOUT),
    Row("Training epoch, built-in `sage`, 15,10,all", HOP, "built-in", DROPOUT, goal=2.5),
    Row("Training epoch, built-in `sage`, bf16", BF16, "built-in", DROPOUT, goal=5),
    Row("Training epoch, built-in `sage`, 15,10,all and bf16", HOP_BF16, "built-in", DROPOUT, goal=5),
    Row("Bytes received in training, 15,10,all and int8", HOP_INT8, "built-in", DROPOUT, "mb", goal=0.1),
]
ACCURACY_GOAL = 4
_UNITS = {"seconds": "{:.2f} s", "gb": "{:.2f} GB", "mb": "{:.0f} MB"}
Results = dict[System, Figures]


def our_parts(dtype: str) -> Path:
    """The medium graph in two parts, for the benchmarks that need no noise."""
    return cut_in_two(common.generated_graph("medium"), WORK / f"medium-2-{dtype}", dtype)


def parts_for(system: System, graph: NoisyGraph) -> Path:
    return graph.peer_parts(system.graphbolt) if system.is_peer else graph.our_parts(system.dtype)


def weights_folder(peer: System) -> Path:
    return WORK / f"weights of {peer}"


def run_job(system: System, phases: dict[str, int], graph: NoisyGraph, results: Results) -> None:
    """Add the job's figures to `results`, and keep DistDGL's weights."""
    with new_trial(system, parts_for(system, graph)) as trial:
        figures = measure(trial, phases)
        if system.is_peer and DROPOUT in phases:
            shutil.copytree(trial.folder, weights_folder(system), dirs_exist_ok=True)
    for phase, by_name in figures.items():
        for name, values in by_name.items():
            results[system][phase][name] += values
    (WORK / "speed.json").write_text(json.dumps({str(each): found for each, found in results.items()}))
    times = [f"{phase} {spread(by_name['seconds'], 2)} s" for phase, by_name in figures.items()]
    print(f"{system}: {'; '.join(times)}", file=sys.stderr, flush=True)


def spread(values: list[float], digits: int) -> str:
    if not values:
        return ""
    middle = f"{median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def print_figures(results: Results) -> None:
    columns = {"Seconds": ("seconds", 2), "Received, MB": ("mb", 0), "Peak GB": ("gb", 2), "Inputs": ("inputs", 0)}
    rows = [
        [phase, str(system), *(spread(by_name[name], digits) for name, digits in columns.values())]
        for system, figures in results.items()
        for phase, by_name in figures.items()
    ]
    print("Memory includes mapped files. Inputs are the input nodes of a step.\n")
    print_table(["Phase", "System", *columns], sorted(rows))


def print_ratios(title: str, rows: list[Row], results: Results) -> None:
    """Print the rows that were measured. Times are speed-ups, and the rest shares of DistDGL's."""
    cells = []
    for row in rows:
        peers = [replace(peer, rate=row.system.rate) for peer in PEERS]
        if row.phase not in results.get(row.system, {}):
            continue
        ours = median(results[row.system][row.phase][row.figure])
        theirs = min(median(results[peer][row.peer_phase][row.figure]) for peer in peers)
        amounts = [_UNITS[row.figure].format(amount) for amount in (theirs, ours)]
        cells.append([row.title, *amounts, *verdict(ours, theirs, row.goal, row.figure == "seconds")])
    print_table([title, "DistDGL", "graphshard", "Ratio", "Goal"], cells)


def verdict(ours: float, theirs: float, goal: float | None, is_time: bool) -> list[str]:
    """The ratio, and the goal with whether it is met."""
    ratio = theirs / ours if is_time else ours / theirs
    form = "{:.2f}x" if is_time else "{:.0%}"
    if goal is None:
        return [form.format(ratio), ""]
    is_met = ratio >= goal if is_time else ratio <= goal
    return [form.format(ratio), f"{form.format(goal)}, {'met' if is_met else 'MISSED'}"]


def print_time_to_accuracy(graph: NoisyGraph, results: Results) -> None:
    """DistDGL's faster sampler sets the accuracy. Its time runs until it first has that, and includes no validation."""
    peer = min(PEERS, key=lambda each: results[each][DROPOUT]["ended"][-1])
    weights = [weights_folder(peer) / f"{DROPOUT}-{epoch}.pt" for epoch in range(PEER_EPOCHS)]
    accuracies = peer_accuracies(graph.arrays(), weights)
    wanted = accuracies[-1]
    first = next(epoch for epoch, accuracy in enumerate(accuracies) if accuracy >= wanted)
    theirs = results[peer][DROPOUT]["ended"][first - PEER_EPOCHS]  # of the last round, as the weights are
    rows = [[str(peer), by_epoch(accuracies), f"{theirs:.1f}", "", "", "", ""]]
    for system in (OURS, HOP, HOP_BF16, HOP_INT8):
        parts = parts_for(system, graph)
        forget_stored_hops(parts)
        with new_trial(system, parts) as trial:
            figures = train_until(trial, wanted, 3 * PEER_EPOCHS)
        cells = ["not reached", "", f"{ACCURACY_GOAL:.2f}x, MISSED", "", ""]
        if figures["accuracy"][-1] >= wanted:
            ours = figures["ended"][-1]
            training = ours - sum(figures["validating"])
            cells = [f"{ours:.1f}", *verdict(ours, theirs, ACCURACY_GOAL, is_time=True)]
            cells += [f"{training:.1f}", f"{theirs / training:.2f}x"]
        rows.append([str(system), by_epoch(figures["accuracy"]), *cells])
    print(
        f"From the command to a validation accuracy of {wanted:.4f}. Ours includes storing the hop, and validating.\n"
    )
    print_table(["System", "Accuracy by epoch", "Seconds", "Ratio", "Goal", "Without validating", "Ratio"], rows)


def by_epoch(accuracies: list[float]) -> str:
    return ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)


def print_memory_by_epoch(graph: NoisyGraph) -> None:
    """Each figure is the epoch's peak, with mapped files. Nothing is timed, so the meter can look more often."""
    for phase in ("loader", "built-in"):
        with new_trial(OURS, parts_for(OURS, graph)) as trial:
            sizes = measure(trial, {phase: LONG_RUN}, every=0.1)[phase]["gb"]
        print(f"{phase}, GB in each epoch:", *(f"{size:.3f}" for size in sizes))


def draw(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(11, 2.4), sharex=True, layout="constrained")
    for panel, (link, rate) in zip(panels, {"plain": None, "1 Gbit/s": SLOW}.items(), strict=True):
        times = {
            replace(system, rate=None): median(figures["loader"]["seconds"])
            for system, figures in results.items()
            if system.rate == rate and "loader" in figures
        }
        systems = sorted(times, key=times.__getitem__)
        colours = ["#999" if system.is_peer else "#2a6fb0" for system in systems]
        bars = panel.barh(list(map(str, systems)), [times[system] for system in systems], color=colours)
        panel.bar_label(bars, fmt="%.1f s", padding=3)
        panel.set(title=f"Loader epoch, {link} link", xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in facts.get("flags", "").split()]
    return (
        f"{facts.get('model name', 'An unnamed processor')}, family {facts.get('cpu family')}, with {', '.join(flags)}"
    )


def main() -> None:
    sections = [*JOBS, "flat"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections, help="goals: loader and training")
    parser.add_argument("--rounds", type=int, default=1, help="how often to run each job")
    parser.add_argument("--nodes", type=int, default=MEDIUM_NODES, help="use a smaller graph of the same kind")
    parser.add_argument("--set-up", action="store_true", help="only install DistDGL and cut the graph")
    args = parser.parse_args()
    if os.geteuid():
        sys.exit("This benchmark makes network namespaces, so it must run as root.")
    graph = NoisyGraph(args.nodes)
    jobs = [job for section, listed in JOBS.items() if section in args.only for job in listed]
    for system, _ in jobs:  # before any clock starts
        parts_for(system, graph)
    if args.set_up:
        return

    print(processor() + "\n")
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for system, phases in jobs * args.rounds:
        run_job(system, phases, graph, results)
    print_figures(results)
    print_ratios("Like for like", LIKE_FOR_LIKE, results)
    print_ratios("Other work or precision", OTHER_WORK, results)
    if "training" in args.only:
        print_time_to_accuracy(graph, results)
    if "loader" in args.only:
        draw(results, WORK / "speed.png")
    if "flat" in args.only:
        print_memory_by_epoch(graph)


if __name__ == "__main__":
    main()
