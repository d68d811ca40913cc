"""Hashes of text, for an index."""

import numpy as np
import pyarrow as pa

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import kernel


def hashes_of(texts: pa.Array) -> np.ndarray:
    """63 bits for each of these large strings."""
    _, offsets, letters = texts.buffers()
    bounds = np.frombuffer(offsets or bytes(8), np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return _hash_each(np.frombuffer(memoryview(letters or b"").toreadonly(), np.uint8), bounds.copy())


@kernel
def _hash_each(letters: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(bounds) - 1, np.int64)
    for row in range(len(hashes)):
        for at in range(bounds[row], bounds[row + 1]):
            hashes[row] = mix(hashes[row], letters[at])
    return hashes
