"""Times an epoch of the default model beside one of `sage`, at the same fan-out, on the medium graph."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.common import GRAPHSHARD, WORK, check, generated_graph, once, print_table, run
from graphshard.partition.synthetic import write_graph

FANOUTS = ("15,10", "15,10,5")
MOST_RATIO = 2


def parts_of(nodes: int | None) -> Path:
    """The medium graph, or one of its kind with this many nodes."""
    name = f"generated-{nodes}" if nodes else "medium"
    if nodes:
        graph = once(WORK / name, lambda folder: write_graph(folder, nodes)) / "graph.yaml"
    else:
        graph = generated_graph(name)
    return once(
        WORK / f"{name}-2-float32", lambda out: run(*GRAPHSHARD, "partition", graph, "--out", out, "--parts", 2)
    )


def second_epoch(parts: Path, *flags: str) -> dict:
    """Its line of epochs.jsonl. The first epoch also compiles kernels."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        out = Path(folder) / "run"
        run(*GRAPHSHARD, "train", parts, "--out", out, "--epochs", 2, "--eval-every", 1, *flags)
        return json.loads((out / "epochs.jsonl").read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, help="use a smaller graph of the same kind")
    parts = parts_of(parser.parse_args().nodes)
    rows = []
    met = True
    for fanout in FANOUTS:
        epochs = {
            "default": second_epoch(parts, "--fanout", fanout),
            "sage": second_epoch(parts, "--fanout", fanout, "--model", "sage"),
        }
        for model, epoch in epochs.items():
            figures = (epoch["seconds"], epoch["val_seconds"], epoch["val"]["accuracy"])
            rows.append([fanout, model, *(f"{figure:.3f}" for figure in figures)])
        ratio = epochs["default"]["seconds"] / epochs["sage"]["seconds"]
        met &= check(f"--fanout {fanout}: {ratio:.2f} times sage's epoch; at most {MOST_RATIO}", ratio <= MOST_RATIO)
    print_table(["Fan-out", "Model", "Epoch, s", "Validation, s", "Validation accuracy"], rows)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
