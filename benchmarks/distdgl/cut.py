"""Partitions a graph with DistDGL and prints its figures as JSON. Runs in DistDGL's own environment."""

import argparse
import json
import time
from pathlib import Path

import dgl
import numpy as np
import torch


def largest_over_mean(owners: torch.Tensor, parts: int) -> float:
    return owners.bincount(minlength=parts).max().item() * parts / max(len(owners), 1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("arrays", type=Path, help="a folder with edges.npy, and optionally x.npy, y.npy, train.npy")
    parser.add_argument("out")
    parser.add_argument("parts", type=int)
    parser.add_argument("--graphbolt", action="store_true")
    args = parser.parse_args()

    # The edges come symmetric and without repeats, so DistDGL is spared the work that graphshard's time includes.
    src, dst = torch.from_numpy(np.load(args.arrays / "edges.npy"))
    started = time.perf_counter()
    graph = dgl.graph((src, dst))
    for path in (args.arrays / f"{name}.npy" for name in ("x", "y", "train")):
        if path.exists():
            graph.ndata[path.stem] = torch.from_numpy(np.load(path))
    is_seed = graph.ndata.get("train")
    options = {"balance_ntypes": is_seed, "balance_edges": True, "use_graphbolt": args.graphbolt}
    old_ids, _ = dgl.distributed.partition_graph(graph, "g", args.parts, args.out, return_mapping=True, **options)
    seconds = time.perf_counter() - started

    ranges = json.loads(Path(args.out, "g.json").read_text())["node_map"]["_N"]
    owner = torch.empty_like(old_ids)
    for part, (start, stop) in enumerate(ranges):
        owner[old_ids[start:stop]] = part
    loads = {"nodes": owner, "edges": owner[dst], "train": owner if is_seed is None else owner[is_seed]}
    balance = {name: largest_over_mean(owners, args.parts) for name, owners in loads.items()}
    print(
        json.dumps({"seconds": seconds, "cut": (owner[src] != owner[dst]).double().mean().item(), "balance": balance})
    )


if __name__ == "__main__":
    main()
