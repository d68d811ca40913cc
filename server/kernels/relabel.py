"""Numbers the nodes of a subgraph in the order in which they are first reached."""

import numpy as np

from graphshard.common.compiled.intrinsics import prefetch
from graphshard.common.compiled.kernel import kernel

_AHEAD = 24  # how many entries ahead the table is prefetched
_HASH_FACTOR = 0x2545F4914F6CDD1D


def relabel(known: np.ndarray, reached: np.ndarray, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes `known` followed by the new ones in `reached`, and the position there of each of `reached`."""
    most = min(len(known) + len(reached), num_nodes)
    assert most < 2**31
    nodes = np.empty(most + 1, np.int64)
    positions = np.empty(len(reached), np.int64)
    nodes[: len(known)] = known
    if num_nodes <= 8 * most:  # an entry for every node of the graph is then no larger than a hash table
        count = _by_array(nodes, len(known), reached, positions, np.zeros(num_nodes, np.int32))
    else:
        count = _by_hashing(nodes, len(known), reached, positions, np.zeros(2 << most.bit_length(), np.int32))
    return nodes[:count], positions


# Both kernels append to `nodes`, write the positions to `out`, and return the new number of nodes.
# An entry of their `table` is a position plus one, and zero is empty.


@kernel
def _by_array(nodes: np.ndarray, count: int, reached: np.ndarray, out: np.ndarray, table: np.ndarray) -> int:
    base = np.int64(table.ctypes.data)
    for i in range(count):
        table[nodes[i]] = i + 1
    for i in range(len(reached)):
        if i + _AHEAD < len(reached):
            prefetch(base + 4 * reached[i + _AHEAD])
        node = reached[i]
        is_new = table[np.uint64(node)] == 0
        nodes[count] = node
        count += is_new
        table[np.uint64(node)] += is_new * count
        out[i] = table[np.uint64(node)] - 1
    return count


@kernel
def _by_hashing(nodes: np.ndarray, known: int, reached: np.ndarray, out: np.ndarray, table: np.ndarray) -> int:
    base = np.int64(table.ctypes.data)
    mask = len(table) - 1
    count = 0
    for i in range(-known, len(reached)):  # negative steps enter the known nodes
        if 0 <= i + _AHEAD < len(reached):
            prefetch(base + 4 * (reached[i + _AHEAD] * _HASH_FACTOR >> 30 & mask))
        node = reached[i] if i >= 0 else nodes[known + i]
        slot = node * _HASH_FACTOR >> 30 & mask
        while table[slot] and nodes[table[slot] - 1] != node:
            slot = (slot + 1) & mask
        if not table[slot] or i < 0:  # a known node keeps its position if it is a repeat, as in `_by_array`
            nodes[count] = node
            count += 1
            table[slot] = count
        if i >= 0:
            out[i] = table[slot] - 1
    return count
