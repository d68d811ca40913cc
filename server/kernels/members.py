"""Finds IDs in a sorted list of them, in memory that grows with the list and not with the graph."""

from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.kernel import kernel


class Members(NamedTuple):
    """Distinct IDs in rising order. Those with one value of `id >> shift` form a bucket."""

    ids: np.ndarray
    bucket_starts: np.ndarray
    shift: int


def index_members(ids: np.ndarray) -> Members:
    """The index of distinct, sorted int64 `ids`. It has one or two buckets for each."""
    largest = int(ids[-1]) if len(ids) else 0
    shift = (largest // (2 * len(ids) + 1)).bit_length()
    return Members(ids, _bucket_starts(ids, shift, (largest >> shift) + 1), shift)


@kernel
def _bucket_starts(ids: np.ndarray, shift: int, buckets: int) -> np.ndarray:
    starts = np.zeros(buckets + 1, np.uint32)
    for node in ids:
        starts[(node >> shift) + 1] += 1
    for bucket in range(buckets):
        starts[bucket + 1] += starts[bucket]
    return starts


@kernel
def positions_in(members: Members, wanted: np.ndarray) -> np.ndarray:
    """The position of each of `wanted` among the members, or -1."""
    ids, bucket_starts, shift = members
    positions = np.full(len(wanted), -1, np.int64)
    if not len(ids):
        return positions
    for i in range(len(wanted)):
        bucket = np.uint64(min(wanted[i] >> shift, len(bucket_starts) - 2))
        low = np.int64(bucket_starts[bucket])  # within `ids`, since the last bucket is never empty
        size = np.int64(bucket_starts[bucket + np.uint64(1)]) - low
        while size > 1:
            half = size >> 1
            low += half * (ids[np.uint64(low + half)] <= wanted[i])
            size -= half
        positions[i] = (low + 1) * (ids[np.uint64(low)] == wanted[i]) - 1
    return positions


@kernel
def split_found(positions: np.ndarray, at: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort IDs by whether they have a position. Returns rows of (position, `at`) for those, and of (`at`, ID) else."""
    found = np.empty((2, len(ids) + 1), np.int64)
    lacking = np.empty((2, len(ids) + 1), np.int64)
    hits = 0
    for i in range(len(ids)):
        found[0, hits] = positions[i]
        found[1, hits] = at[i]
        lacking[0, i - hits] = at[i]
        lacking[1, i - hits] = ids[i]
        hits += positions[i] >= 0
    return found[:, :hits], lacking[:, : len(ids) - hits]
