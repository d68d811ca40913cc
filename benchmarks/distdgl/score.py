"""Prints the validation accuracy of each file of weights, with all neighbours. Runs in DistDGL's own environment."""

import argparse
import json
import sys
from pathlib import Path

import dgl
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import workload


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("arrays", type=Path, help="a folder with edges.npy, x.npy, y.npy and val.npy")
    parser.add_argument("hidden", type=int)
    parser.add_argument("weights", type=Path, nargs="+")
    args = parser.parse_args()
    edges, x, y, is_val = (
        torch.from_numpy(np.load(args.arrays / f"{name}.npy")) for name in ("edges", "x", "y", "val")
    )

    graph = dgl.graph((edges[0], edges[1]), num_nodes=len(x))
    inputs, seeds, blocks = dgl.dataloading.MultiLayerFullNeighborSampler(3).sample(graph, is_val.nonzero()[:, 0])
    x = x[inputs]
    model = workload.DglSage(args.hidden, torch.nn.Identity())
    accuracies = []
    for path in args.weights:
        model.load_state_dict(torch.load(path, weights_only=True))
        accuracies.append((model(blocks, x).argmax(1) == y[seeds]).double().mean().item())
    print(json.dumps(accuracies))


if __name__ == "__main__":
    main()
