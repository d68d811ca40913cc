"""A hash table of IDs that is built once and searched in small chunks. Arrow builds its own anew for each search."""

import numpy as np
import pyarrow as pa

from graphshard.common.columns import is_text
from graphshard.common.compiled.hashing import mix, mix_each, unit
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.graph.ids.node_ids import text_buffers
from graphshard.partition.workers.ranges import indices_by_rank

_SLOTS_PER_ID = 1.5
_BLOCK = 64
_FNV_PRIME = 0x100000001B3
_HOLDER_STATE = 1
_SLOT_STATE = 2


class HashTable:
    """Finds the index of an ID in a column of them. All columns have the same type, and no nulls."""

    def __init__(self, ids: pa.Array) -> None:
        self._slots = np.full((int(len(ids) * _SLOTS_PER_ID) + 1, 2), -1)  # an ID's code, and its index
        self._text = _text_of(ids)
        firsts = _search(self._slots, codes_of(ids), self._text, self._text, True)
        self.repeats = np.flatnonzero(firsts != np.arange(len(ids), dtype=np.int32))  # the IDs that occur earlier too

    def indices_of(self, column: pa.Array) -> np.ndarray:
        """The first index of each ID, or -1."""
        return _search(self._slots, codes_of(column), _text_of(column), self._text, False)


def indices_by_hash(column: pa.Array, size: int) -> list[np.ndarray]:
    """For each of `size` workers, the indices of the IDs in `column` that their hash gives to it."""
    return indices_by_rank(mix_each(_HOLDER_STATE, codes_of(column)) % size, size)


def codes_of(column: pa.Array) -> np.ndarray:
    """64 bits for each ID: an integer itself, or a hash of text."""
    codes = _hash_text(*text_buffers(column)) if is_text(column) else np.asarray(column).view(np.int64)
    codes.flags.writeable = False  # so that numba compiles one version for both
    return codes


def _text_of(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and bytes of text IDs. Integers have none: equal codes make them equal."""
    return text_buffers(column if is_text(column) else column[:0])


@kernel
def _hash_text(offsets: np.ndarray, letters: np.ndarray) -> np.ndarray:
    codes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(codes)):
        code = np.uint64(offsets[i + 1] - offsets[i])
        for at in range(offsets[i], offsets[i + 1]):
            code = (code ^ code >> np.uint64(32) ^ np.uint64(letters[at])) * np.uint64(_FNV_PRIME)
        codes[i] = np.int64(code)
    return codes


@inlined_kernel
def _next_with_code(slots: np.ndarray, slot: int, code: int) -> int:
    """The first slot from `slot` on that has this code, or is empty."""
    while slots[slot, 1] >= 0 and slots[slot, 0] != code:
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@kernel
def _search(slots: np.ndarray, codes: np.ndarray, text: tuple, known_text: tuple, adds: bool) -> np.ndarray:
    """The index in the table of each ID with these `codes` and `text`. One that it lacks gets -1, or is added."""
    offsets, letters = text
    known_offsets, known_letters = known_text
    has_text = len(offsets) > 1
    found = np.empty(len(codes), np.int32)
    homes = np.zeros(_BLOCK, np.int64)
    starts = np.zeros(_BLOCK, np.int64)
    # Short loops over each block, so that their random reads overlap.
    for block in range(0, len(codes), _BLOCK):
        count = min(_BLOCK, len(codes) - block)
        for at in range(count):
            homes[at] = unit(mix(_SLOT_STATE, codes[block + at])) * (len(slots) - 1)
            prefetch_row(slots, homes, at)
        if has_text:
            for at in range(count):
                starts[at] = max(slots[_next_with_code(slots, homes[at], codes[block + at]), 1], 0)
                prefetch_row(known_offsets, starts, at)
            for at in range(count):
                starts[at] = known_offsets[starts[at]]
                prefetch_row(known_letters, starts, at)

        for i in range(block, block + count):
            slot = _next_with_code(slots, homes[i - block], codes[i])
            while has_text and slots[slot, 1] >= 0:
                start = known_offsets[slots[slot, 1]]
                length = known_offsets[slots[slot, 1] + 1] - start
                same = 0
                if length == offsets[i + 1] - offsets[i]:
                    while same < length and letters[offsets[i] + same] == known_letters[start + same]:
                        same += 1
                    if same == length:
                        break
                slot = _next_with_code(slots, (slot + 1) % len(slots), codes[i])
            if adds and slots[slot, 1] < 0:
                slots[slot, 0] = codes[i]
                slots[slot, 1] = i
            found[i] = slots[slot, 1]
    return found
