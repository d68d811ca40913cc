"""A set of positions, in two bits each, that can count its members before a position and find the nth."""

from collections.abc import Callable

import numpy as np

from graphshard.common.compiled.intrinsics import count_ones
from graphshard.common.compiled.kernel import inlined_kernel, kernel

_SCAN = 1 << 22


def bits_where(size: int, chosen: Callable[[slice], np.ndarray]) -> np.ndarray:
    """The set of positions below `size` for which `chosen` gives True.

    It has a row for each 64 positions: their bits, and the number of members before them.
    """
    words, done = np.zeros((size // 64 + 1, 2), np.int64), 0
    for start in range(0, size + 1, _SCAN):
        flags = chosen(slice(start, min(start + _SCAN, size)))
        done = _pack(flags, words[start // 64 : (start + _SCAN) // 64], done)
    words.flags.writeable = False
    return words


def count_members(words: np.ndarray) -> int:
    return int(words[-1, 1]) + (int(words[-1, 0]) % 2**64).bit_count()


@kernel
def _pack(flags: np.ndarray, words: np.ndarray, done: int) -> int:
    for word in range(len(words)):
        bits = 0
        for i in range(64 * word, min(64 * word + 64, len(flags))):
            bits |= np.int64(flags[i]) << (i & 63)  # type: ignore[assignment]
        words[word, 0], words[word, 1] = bits, done
        done += count_ones(bits)
    return done


@inlined_kernel
def has(words: np.ndarray, position: int) -> bool:
    return words[position >> 6, 0] >> (position & 63) & 1 != 0


@inlined_kernel
def members_before(words: np.ndarray, position: int) -> int:
    return words[position >> 6, 1] + count_ones(words[position >> 6, 0] & ((1 << (position & 63)) - 1))


@inlined_kernel
def nth_member(words: np.ndarray, nth: int, low: int, high: int) -> int:
    """The position of member number `nth`, which is known to be in `low:high`."""
    word, size = low >> 6, ((high - 1) >> 6) - (low >> 6) + 1
    while size > 1:
        half = size >> 1
        word += half * (words[word + half, 1] <= nth)
        size -= half
    bits, left, position = words[word, 0], nth - words[word, 1], 0
    for width in (32, 16, 8, 4, 2, 1):
        below = count_ones(bits >> position & ((1 << width) - 1))
        position += width * (below <= left)
        left -= below * (below <= left)
    return 64 * word + position


@kernel
def members_at(words: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    positions = np.empty(len(numbers), np.int64)
    for i in range(len(numbers)):
        positions[i] = nth_member(words, numbers[i], 0, 64 * len(words))
    return positions


@kernel
def numbers_of(words: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each position's number among the members, or -1."""
    numbers = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        numbers[i] = members_before(words, positions[i]) if has(words, positions[i]) else -1
    return numbers
