"""Runs METIS in a child process.

METIS holds the GIL, takes over SIGTERM, prints to standard output and corrupts memory on bad input.
None of that may reach the partitioner itself.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from graphshard.common.arrays import save_array
from graphshard.common.lifetime import die_with_parent, module_command
from graphshard.errors import GraphshardError

_ARRAYS = ("indptr", "neighbour", "edge_weight", "node_weight")
# A backstop for a hang: METIS takes about a second for each million entries.
_BASE_SECONDS, _SECONDS_PER_ENTRY = 600, 1e-4
_STANDING_BY: ContextVar[Iterator[subprocess.Popen[bytes]]] = ContextVar("metis")


@contextmanager
def _child_process() -> Iterator[subprocess.Popen[bytes]]:
    command, pipe = module_command(__name__, os.getpid()), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def metis_standing_by(runs: int) -> Iterator[None]:
    """Start the processes for up to `runs` calls of `run_metis`, so that their imports overlap reading the graph."""
    with ExitStack() as stack:
        children = [stack.enter_context(_child_process()) for _ in range(runs)]
        stack.callback(_STANDING_BY.reset, _STANDING_BY.set(iter(children)))
        yield


def run_metis(arrays: tuple[np.ndarray, ...], parts: int, seed: int, folder: Path) -> np.ndarray:
    """Cut a symmetric graph without loops or repeats. `arrays` are those named in `_ARRAYS`.

    Call it inside `metis_standing_by`.
    """
    for name, array in zip(_ARRAYS, arrays, strict=True):
        save_array(folder / f"metis-{name}.npy", array.astype(np.int64, copy=False))
    save_array(folder / "metis-owner.npy", np.full(len(arrays[3]), -1, np.int32))  # so that a full disk shows here
    deadline, child = _BASE_SECONDS + _SECONDS_PER_ENTRY * len(arrays[1]), next(_STANDING_BY.get())
    try:
        _, errors = child.communicate(json.dumps([str(folder), parts, seed]).encode(), deadline)
    except subprocess.TimeoutExpired:
        raise GraphshardError(f"METIS did not finish in {deadline:.0f} seconds. Try another --seed.") from None
    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise GraphshardError(
            f"METIS failed with status {child.returncode}, most likely for lack of memory. Give a "
            f"smaller --memory, so that it gets a smaller graph. {last_line}"
        )
    owner: np.ndarray = np.load(folder / "metis-owner.npy")
    if owner.shape != arrays[3].shape or owner.min() < 0 or owner.max() >= parts:
        raise GraphshardError("METIS returned an invalid cut. Try another --seed.")
    return owner


def _child() -> None:
    import pymetis

    name, parts, seed = json.load(sys.stdin)
    folder = Path(name)
    indptr, neighbour, edge_weight, node_weight = (
        np.load(folder / f"metis-{name}.npy", mmap_mode="c").astype(pymetis.zero_copy_dtype(), copy=False)
        for name in _ARRAYS
    )
    result = pymetis.part_graph(
        parts,
        pymetis.CSRAdjacency(indptr, neighbour),
        vweights=node_weight,
        eweights=edge_weight,
        recursive=False,
        options=pymetis.Options(seed=seed),
    )
    np.load(folder / "metis-owner.npy", mmap_mode="r+")[:] = result.vertex_part


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    _child()
    os._exit(0)  # the cut is in the mapped file
