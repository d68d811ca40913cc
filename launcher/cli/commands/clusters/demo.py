"""`graphshard demo`."""

import shlex
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from graphshard.common.lifetime import module_command
from graphshard.errors import InputError

_STEPS = (
    "partition graph/graph.yaml --parts 4 --out parts",
    "train parts --out run --local-hosts 2 --device cpu --model sage --fanout 10,5 --hidden 64 --batch-size 200 "
    "--epochs 4 --lr 0.01",
    "predict run --out predictions.parquet --local-hosts 2 --device cpu",
)
_STEP_SECONDS = 1800


def demo(out: Annotated[Path | None, typer.Option(help="Keep the demo's files in this new folder.")] = None) -> None:
    """Partition, train and predict on a generated graph, with two hosts on this machine."""
    import pyarrow.parquet as pq

    from graphshard.partition.synthetic import write_graph

    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Choose a new folder.")
    with nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="graphshard-demo-") as name:
        folder = Path(name)
        print("Generating a graph of 20,000 nodes.")
        write_graph(folder / "graph", nodes=20_000, width=64, train_share=0.2)
        for step in _STEPS:
            print(f"\n$ graphshard {step}", flush=True)
            command = module_command("graphshard", *shlex.split(step))
            status = subprocess.run(command, cwd=folder, timeout=_STEP_SECONDS).returncode
            if status:
                sys.exit(status)
        for row in pq.read_table(folder / "predictions.parquet").sort_by("id").slice(0, 3).to_pylist():
            print(f"  id {row['id']}: class {row['prediction']}, score {row['score']:.2f}")
    print(f"\nThe files are in {out}." if out else "\nTo keep the files, run `graphshard demo --out DIR`.")
