"""Sends rows to the workers that write their parts. Rows come from all workers at once, so each is given its place."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from graphshard.partition.work import Work
from graphshard.partition.workers.threads import in_threads
from graphshard.partition.write.layout import Layout, first_rows

_THREAD_BYTES = 64 << 20  # with the threads that prepare its rows
_MOST_THREADS = 4

NamedArrays = dict[str, np.ndarray]


class Runs(NamedTuple):
    """Rows of some arrays, sorted by part. Those of a part are consecutive in its files."""

    arrays: NamedArrays
    counts: np.ndarray  # the rows for each part
    places: np.ndarray  # the row of each part's files at which they begin


class _File(NamedTuple):
    dtype: np.dtype
    header_bytes: int


class PartFiles:
    """The .npy files of this worker's parts."""

    def __init__(self, layout: Layout, work: Work) -> None:
        self._layout = layout
        self._threads = min(work.threads_for(_THREAD_BYTES), _MOST_THREADS)
        self._files: dict[tuple[int, str], _File] = {}

    def create(self, name: str, rows: np.ndarray, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        """Begin the array `name` in this worker's parts. `rows` has its length in each part."""
        for part in self._layout.folders:
            self.create_in(part, name, (int(rows[part]), *row_shape), np.dtype(dtype))

    def create_in(self, part: int, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Begin the array `name` in one of this worker's parts. A row before the last that is never sent holds 0."""
        with open(self._layout.folders[part] / f"{name}.npy", "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
            self._files[part, name] = _File(dtype, file.tell())

    def send(self, own_runs: Iterable[Runs]) -> None:
        """Have every worker's runs written, however many each has. An exchange."""
        zeros = np.zeros(self._layout.parts, np.int64)
        self.send_in_step(self._layout.group.in_step(own_runs, Runs({}, zeros, zeros)))

    def send_in_step(self, own_runs: Iterable[Runs]) -> None:
        """As `send`, where all workers have as many runs. Making them may then involve exchanges."""
        received = (runs for own in own_runs for runs in self._exchange(own))
        for _ in in_threads(self._write, received, self._threads):
            pass

    def _exchange(self, runs: Runs) -> list[Runs]:
        """Give each worker the rows of its parts. Returns those of this one's, from each worker."""
        ends = np.concatenate([[0], np.cumsum(runs.counts)])
        outgoing = []
        for first, stop in pairwise(self._layout.first_parts):
            arrays = {name: array[ends[first] : ends[stop]] for name, array in runs.arrays.items()}
            outgoing.append(Runs(arrays, runs.counts[first:stop], runs.places[first:stop]))
        return self._layout.group.all_to_all(outgoing)

    def _write(self, runs: Runs) -> None:
        """Write runs of this worker's parts."""
        folders = self._layout.folders
        for part, start, count, place in zip(folders, first_rows(runs.counts), runs.counts, runs.places, strict=True):
            if not count:
                continue
            for name, array in runs.arrays.items():
                dtype, header_bytes = self._files[part, name]
                rows = np.ascontiguousarray(array[start : start + count], dtype)
                with open(folders[part] / f"{name}.npy", "r+b") as file:
                    file.seek(header_bytes + int(place) * (rows.nbytes // len(rows)))
                    file.write(rows.data)
