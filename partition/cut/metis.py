"""Runs METIS in a child process.

METIS holds the GIL, takes over SIGTERM, prints to standard output and corrupts memory on bad input.
None of that may reach the partitioner itself.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphshard.common.arrays import save_array
from graphshard.common.lifetime import die_with_parent, module_command
from graphshard.errors import GraphshardError

# A backstop for a hang: METIS takes about a second for each million entries.
_BASE_SECONDS = 600
_SECONDS_PER_ENTRY = 1e-4
# A small graph is cut several times, and METIS keeps the best.
_MOST_TRIES = 8
_TRIED_SIZE = 2_000_000  # entries, over all tries
_SIZE_PER_PART = 10_000  # as many entries as a part adds to METIS's time


class MetisGraph(NamedTuple):
    """A symmetric graph without loops or repeats, in CSR form. All weights are whole numbers."""

    indptr: np.ndarray
    neighbour: np.ndarray
    edge_weight: np.ndarray
    node_weight: np.ndarray


def run_metis(graph: MetisGraph, parts: int, seed: int, folder: Path) -> np.ndarray:
    """Each node's part. The graph and the answer pass through files in `folder`."""
    for name, array in zip(MetisGraph._fields, graph, strict=True):
        save_array(_path(folder, name), array.astype(np.int64, copy=False))
    nodes = len(graph.node_weight)
    save_array(_path(folder, "owner"), np.full(nodes, -1, np.int32))  # made here, so that a full disk shows here

    seconds = _BASE_SECONDS + _SECONDS_PER_ENTRY * len(graph.neighbour)
    command = module_command(__name__, os.getpid(), folder, parts, seed)
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise GraphshardError(f"METIS did not finish in {seconds:.0f} seconds. Try another --seed.") from None
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GraphshardError(
            f"METIS failed with status {child.returncode}, most likely for lack of memory. Give a "
            f"smaller --memory, so that it gets a smaller graph. {last_line}"
        )
    owner: np.ndarray = np.load(_path(folder, "owner"))
    if owner.shape != (nodes,) or owner.min() < 0 or owner.max() >= parts:
        raise GraphshardError("METIS returned an invalid cut. Try another --seed.")
    return owner


def _path(folder: Path, name: str) -> Path:
    return folder / f"metis-{name}.npy"


def _main(parent: str, folder: str, parts: str, seed: str) -> None:
    """The child process. Its arguments are those of its command line."""
    die_with_parent(int(parent))
    import pymetis

    arrays = [np.load(_path(Path(folder), name), mmap_mode="c") for name in MetisGraph._fields]
    graph = MetisGraph(*(array.astype(pymetis.zero_copy_dtype(), copy=False) for array in arrays))
    tries = min(_TRIED_SIZE // (len(graph.neighbour) + _SIZE_PER_PART * int(parts)) + 1, _MOST_TRIES)
    result = pymetis.part_graph(
        int(parts),
        pymetis.CSRAdjacency(graph.indptr, graph.neighbour),
        vweights=graph.node_weight,
        eweights=graph.edge_weight,
        recursive=False,
        options=pymetis.Options(seed=int(seed), ncuts=tries),
    )
    owner = np.load(_path(Path(folder), "owner"), mmap_mode="r+")
    owner[:] = result.vertex_part


if __name__ == "__main__":
    _main(*sys.argv[1:])
