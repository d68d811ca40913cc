"""Cuts a graph with KaMinPar. It runs as a process of its own, so that its time and memory are its alone."""

import argparse
import time
from pathlib import Path

import kaminpar
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="a file in ParHIP's binary format")
    parser.add_argument("out", type=Path, help="a .npy file for each node's part")
    parser.add_argument("parts", type=int)
    parser.add_argument("threads", type=int)
    args = parser.parse_args()

    started = time.perf_counter()
    graph = kaminpar.load_graph(args.graph, kaminpar.GraphFileFormat.PARHIP)
    owner = kaminpar.KaMinPar(args.threads, kaminpar.default_context()).compute_partition(graph, args.parts, 0.03)
    seconds = time.perf_counter() - started
    np.save(args.out, np.array(owner, np.int16))
    print(seconds)


if __name__ == "__main__":
    main()
