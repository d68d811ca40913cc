"""Brings records to the worker that holds their node, and keeps them on its disk until they are sorted.

A record is a row of integers whose first is a node. A bucket is a file with the records of a range of nodes, small
enough to sort in memory. The ranges come from a sample, as in a sample sort, and no result depends on them.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.work import Work
from graphshard.partition.workers.threads import in_threads

Item = TypeVar("Item")

PIECE_RECORDS = 1 << 19  # that a worker sends at once
_LEAST_RECORDS = 1 << 18  # in a bucket
_MOST_BUCKETS = 256  # on a worker, if its memory allows
_SAMPLES_PER_BUCKET = 128
_COPIES = 4  # of a bucket or a piece, that a thread holds at once
_GUIDE_SIZE = 1 << 14


class RangeFinder:
    """Finds the range that each of many nodes is in, several times as fast as a binary search."""

    def __init__(self, bounds: np.ndarray) -> None:
        """`bounds` has the first node of each range, and then the node count."""
        self._bounds = bounds
        self._shift = int(bounds[-1] // _GUIDE_SIZE).bit_length()
        self._guide = np.searchsorted(bounds, np.arange(0, bounds[-1], 1 << self._shift), side="right") - 1

    def find(self, nodes: np.ndarray) -> np.ndarray:
        return _find_ranges(nodes.copy(), self._bounds, self._guide, self._shift)  # a copy, to compile for one layout


class Buckets:
    """One worker's buckets. All workers make them, and fill them, together."""

    def __init__(self, folder: Path, dtype: npt.DTypeLike, width: int, work: Work) -> None:
        """The records have `width` integers of `dtype`. Their files go to the new `folder`."""
        folder.mkdir()
        self._folder = folder
        self._work = work
        self._none = np.empty((0, width), dtype)
        self._record_bytes = width * self._none.itemsize
        self._bounds = np.zeros(work.group.size + 1, np.int64)  # the first node of each bucket of all workers
        self._runs: list[tuple[int, np.ndarray]] = []  # each piece's number, and its records in each own bucket

    def __len__(self) -> int:
        return (len(self._bounds) - 1) // self._work.group.size

    @property
    def starts(self) -> np.ndarray:
        """The first node of each worker, and then the node count."""
        return self._bounds[:: len(self)].copy()

    @property
    def record_count(self) -> int:
        """The records that have come to this worker."""
        return sum(int(counts.sum()) for _, counts in self._runs)

    @property
    def sorting_bytes(self) -> int:
        """About the memory that a thread needs to sort one bucket."""
        return _COPIES * self._record_bytes * (self.record_count // len(self) + 1)

    def plan(self, node_count: int, candidates: int, nodes_at: Callable[[np.ndarray], np.ndarray]) -> None:
        """Choose ranges of nodes with about as many records each.

        This worker will send at most `candidates` records. `nodes_at` takes rising numbers below that, and gives the
        nodes of those among them that will be sent.
        """
        group = self._work.group
        per_worker = (group.sum(candidates) + node_count) // group.size + 1
        room = min(group.all_gather(self._work.spare)) // (2 * _COPIES * self._record_bytes)
        size = min(max(_LEAST_RECORDS, per_worker // _MOST_BUCKETS), room, per_worker)
        stride = size // _SAMPLES_PER_BUCKET + 1
        drawn = np.random.default_rng(group.rank).integers(max(candidates, 1), size=candidates // stride)
        # A node counts as a record too, so that a bucket holds a bounded number of those that have none.
        sample = np.concatenate([np.arange(0, node_count, stride), *group.all_gather(nodes_at(np.sort(drawn)))])
        sample.sort()
        count = group.size * math.ceil(len(sample) * stride / size / group.size)
        self._bounds = np.append(sample[np.arange(count) * len(sample) // count], node_count)

    def fill(self, make: Callable[[Item], tuple[int, np.ndarray]], items: Iterable[Item]) -> None:
        """Send the records of `make(item)` for each item. It runs in threads, and also gives the piece a number."""
        group = self._work.group
        finder = RangeFinder(self._bounds)

        def by_bucket(item: Item) -> tuple[int, np.ndarray, np.ndarray]:
            number, records = make(item)
            return number, *sort_records(records, finder.find(records[:, 0]), len(self._bounds) - 1)

        threads = self._work.threads_for(_COPIES * self._record_bytes * PIECE_RECORDS)
        nothing = (0, self._none, np.zeros(len(self._bounds), np.int64))
        for number, records, indptr in group.in_step(in_threads(by_bucket, items, threads), nothing):
            outgoing = []
            for first in range(0, len(indptr) - 1, len(self)):
                ends = indptr[first : first + len(self) + 1]
                outgoing.append((number, records[ends[0] : ends[-1]], ends - ends[0]))
            self._append(group.all_to_all(outgoing))

    def nodes(self, bucket: int) -> range:
        """The nodes of one of this worker's buckets."""
        index = self._work.group.rank * len(self) + bucket
        return range(self._bounds[index], self._bounds[index + 1])

    def take(self, bucket: int) -> np.ndarray:
        """A bucket's records, in the order of their pieces' numbers. Its file is deleted."""
        sizes = [counts[bucket] for _, counts in self._runs]
        if not any(sizes):
            return self._none
        path = self._folder / str(bucket)
        records = np.fromfile(path, self._none.dtype).reshape(-1, self._none.shape[1])
        path.unlink()
        numbers = np.array([number for number, _ in self._runs])
        if (numbers[:-1] <= numbers[1:]).all():
            return records
        runs = np.split(records, np.cumsum(sizes)[:-1])
        return np.concatenate([runs[index] for index in np.argsort(numbers)])

    def by_node(self, bucket: int, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A bucket's `records` in stable order of their nodes, and where each node's begin."""
        nodes = self.nodes(bucket)
        return sort_records(records, (records[:, 0] - nodes.start).astype(np.int32, copy=False), len(nodes))

    def _append(self, pieces: list[tuple[int, np.ndarray, np.ndarray]]) -> None:
        """Store pieces that are sorted by bucket. Each comes with its number, and where each bucket's records begin."""
        pieces = [piece for piece in pieces if len(piece[1])]
        self._runs += [(number, np.diff(indptr).astype(np.int32)) for number, _, indptr in pieces]
        runs = [[records[start:stop] for start, stop in pairwise(indptr)] for _, records, indptr in pieces]
        for bucket, own_runs in enumerate(zip(*runs, strict=True)):
            with open(self._folder / str(bucket), "ab") as file:
                file.writelines(run.data for run in own_runs)


@kernel
def sort_records(records: np.ndarray, class_of: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The records in stable order of their classes, and where each class begins."""
    indptr = np.zeros(classes + 2, np.int64)
    for row in range(len(records)):
        indptr[class_of[row] + 2] += 1
    for index in range(2, classes + 2):
        indptr[index] += indptr[index - 1]
    ordered = np.empty_like(records)
    for row in range(len(records)):
        place = indptr[class_of[row] + 1]
        indptr[class_of[row] + 1] = place + 1
        for column in range(records.shape[1]):
            ordered[place, column] = records[row, column]
    return ordered, indptr[:-1]


@kernel
def _find_ranges(nodes: np.ndarray, bounds: np.ndarray, guide: np.ndarray, shift: int) -> np.ndarray:
    """The range of each of `nodes`. `guide` has that of every `2**shift`-th node."""
    found = np.empty(len(nodes), np.int32)
    for row in range(len(nodes)):
        index = guide[nodes[row] >> shift]
        while bounds[index + 1] <= nodes[row]:
            index += 1
        found[row] = index
    return found
