"""Sends rows to the workers that write their parts. Rows come from all workers at once, so each is given its place."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from graphshard.partition.write.layout import Layout, first_rows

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

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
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

    def send(self, runs: Runs) -> None:
        """Have every worker's `runs` written. An exchange."""
        ends = np.concatenate([[0], np.cumsum(runs.counts)])
        outgoing = []
        for first, stop in pairwise(self._layout.first_parts):
            arrays = {name: array[ends[first] : ends[stop]] for name, array in runs.arrays.items()}
            outgoing.append(Runs(arrays, runs.counts[first:stop], runs.places[first:stop]))
        for received in self._layout.group.all_to_all(outgoing):
            self._write(received)

    def send_all(self, own_runs: Iterable[Runs]) -> None:
        """As `send`, for any number of runs on each worker."""
        zeros = np.zeros(self._layout.parts, np.int64)
        for runs in self._layout.group.in_step(own_runs, Runs({}, zeros, zeros)):
            self.send(runs)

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
