"""LABOR sampling (Balin and Catalyurek, NeurIPS 2023), in the form that keeps the fan-out exact.

Each source node gets one random number for a hop, and each destination takes the sources with the smallest.
Each destination's sample is then as uniform as ever, but their samples overlap, so a batch has fewer nodes.
"""

import numpy as np

from graphshard.common.compiled.hashing import mix, scramble
from graphshard.common.compiled.kernel import inlined_kernel, kernel

_COUNTING_UP_TO = 128  # ranking by counting is quadratic


@kernel
def source_codes(indptr: np.ndarray, source_keys: np.ndarray) -> np.ndarray:
    """A hash of each edge's source key. A node's codes all differ, so that a repeated edge is a draw of its own."""
    codes = np.empty(len(source_keys), np.uint32)
    taken = np.empty(4 * np.diff(indptr).max() + 1, np.int64)
    for node in range(len(indptr) - 1):
        size = 1
        while size < 2 * (indptr[node + 1] - indptr[node]):
            size *= 2
        taken[:size] = -1
        for edge in range(indptr[node] - indptr[0], indptr[node + 1] - indptr[0]):
            code = mix(0, source_keys[edge]) >> 31
            slot = code & (size - 1)
            while taken[slot] >= 0:
                if taken[slot] == code:
                    code = mix(code, edge + indptr[0] - indptr[node]) >> 31
                    slot = code & (size - 1)
                else:
                    slot = (slot + 1) & (size - 1)
            taken[slot] = codes[edge] = code
    return codes


@inlined_kernel
def draw_smallest(codes: np.ndarray, low: int, choices: int, state: int, work: tuple, out: np.ndarray, at: int) -> None:
    """Write to `out[at:]` the positions, from `low`, of the codes with the smallest random numbers, smallest first.

    `work` is the number wanted, and room for `choices` numbers and as many candidates.
    """
    wanted, numbers, candidates = work
    first, second, start = np.uint32(state), np.uint32(state >> 31), np.uint64(low)
    for i in range(np.uint64(choices)):
        numbers[i] = scramble(codes[start + i], first, second)
    # Nearly always enough numbers are under this limit, and few more.
    limit, found = np.int64(2.0**32 * (1.25 * wanted + 4) / choices), 0
    while found < wanted:
        found = 0
        for i in range(np.uint64(choices)):
            candidates[np.uint64(found)] = np.int64(numbers[i]) << 31 | np.int64(i)
            found += numbers[i] < limit
        limit = 2 * limit + 1
    if found > _COUNTING_UP_TO:
        candidates[:found].sort()
    for i in range(np.uint64(found)):
        place = np.int64(i)
        if found <= _COUNTING_UP_TO:
            place = np.int64(0)
            for other in range(np.uint64(found)):
                place += candidates[other] < candidates[i]
        out[np.uint64(at + min(place, wanted))] = candidates[i] & (2**31 - 1)  # the rest land just past the end
