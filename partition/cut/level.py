"""One level of a coarsened graph, spread over the workers, and the sweeps over its nodes.

A sweep takes the nodes in chunks. The nodes of a chunk choose their moves at once, from the labels as they were before
it. Every worker then gets all those moves in key order, and makes the same ones. A node's chunk is a hash of its key,
so neither workers nor threads change the result.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.intrinsics import LINE_BYTES, prefetch
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges

NO_WEIGHTS = np.frombuffer(b"", np.int32)
SLICE_NODES = 1 << 19  # that are handled at once, outside a sweep

_CHUNKS = 16
# On a large level, a chunk keeps to every fourth stripe of nodes, so it reads a quarter of the files' pages.
_STRIPE_NODES = 4096
_STRIPE_CLASSES = 4
_THREAD_BYTES = 8 << 20
_ENTRIES_PER_THREAD = 1 << 15  # at the least, in a chunk
_MOST_PREFETCHED = 256
_CACHED_LABELS = 1 << 17  # so few stay in the CPU's cache


@dataclass(frozen=True)
class Level:
    """A symmetric graph in CSR form. The arrays are read-only, and have the rows of this worker's nodes."""

    nodes: Ranges
    entries: int  # on all workers
    indptr: np.ndarray
    neighbour: np.ndarray
    edge_weight: np.ndarray  # empty where all are 1
    loads: np.ndarray  # the nodes, the edges and the training nodes that each node stands for

    @property
    def size(self) -> int:
        """Entries and nodes together, which the time of a sweep and METIS's memory follow."""
        return self.entries + self.nodes.total

    @property
    def graph(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The edges, as kernels take them."""
        return self.indptr, self.neighbour, self.edge_weight

    @property
    def own(self) -> slice:
        """This worker's nodes."""
        return slice(self.nodes.first, self.nodes.first + self.nodes.own_count)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view like a file's map, so that numba compiles one version of a kernel for both."""
    view = array.view()
    view.flags.writeable = False
    return view


def sweep(level: Level, propose: Callable[[np.ndarray], np.ndarray], state: int, work: Work) -> Iterator[np.ndarray]:
    """Yield all workers' moves for each chunk in turn. `propose` gives a record for each move of some rows."""
    own = level.own
    classes = _STRIPE_CLASSES if level.nodes.total >= _CHUNKS * _STRIPE_NODES else 1
    threads = min(work.threads_for(_THREAD_BYTES), len(level.neighbour) // (_CHUNKS * _ENTRIES_PER_THREAD) + 1)
    # Each thread takes the nodes with an equal share of the entries.
    inner = np.searchsorted(level.indptr, np.arange(1, threads) * len(level.neighbour) // threads)
    first_share, *other_shares = pairwise([own.start, *(own.start + inner).tolist(), own.stop])

    def moves_of(chunk: int, nodes: tuple[int, int]) -> np.ndarray:
        return propose(_nodes_of_chunk(*nodes, chunk, classes, state) - own.start)

    with ThreadPoolExecutor(threads) as pool:
        for chunk in range(_CHUNKS):
            others = pool.map(partial(moves_of, chunk), other_shares)
            pieces = [moves_of(chunk, first_share), *others]
            yield np.concatenate([piece for theirs in work.group.all_gather(pieces) for piece in theirs])


@kernel
def _nodes_of_chunk(first: int, stop: int, chunk: int, classes: int, state: int) -> np.ndarray:
    """The nodes among `first:stop` that are in `chunk`."""
    mask = _CHUNKS // classes - 1
    wanted = chunk & mask
    nodes = np.empty(stop - first + 1, np.int64)  # only the pages that are written take memory
    count = 0
    for stripe in range(first // _STRIPE_NODES, stop // _STRIPE_NODES + 1):
        if stripe % classes == chunk // (mask + 1):
            for node in range(max(first, stripe * _STRIPE_NODES), min(stop, (stripe + 1) * _STRIPE_NODES)):
                nodes[count] = node
                count += mix(state, node) & mask == wanted
    return nodes[:count]


@kernel
def prefetch_next(indptr: np.ndarray, neighbour: np.ndarray, labels: np.ndarray, rows: np.ndarray, at: int) -> None:
    """Start loading what the rows after `rows[at]` will read: their neighbours, and the `labels` of those.

    It calls no other kernel with an array, or numba would count references here, and threads would contend for them.
    """
    last = len(rows) - 1
    list_address = np.int64(neighbour.ctypes.data) + indptr[rows[min(at + 6, last)]] * neighbour.itemsize
    prefetch(list_address)
    prefetch(list_address + LINE_BYTES)
    row = rows[min(at + 2, last)]
    count = min(indptr[row + 1] - indptr[row], _MOST_PREFETCHED) * (len(labels) > _CACHED_LABELS)
    for entry in range(indptr[row], indptr[row] + count):
        prefetch(np.int64(labels.ctypes.data) + neighbour[entry] * labels.itemsize)
