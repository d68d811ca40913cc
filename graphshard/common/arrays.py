"""NumPy arrays in files, read and written a piece at a time."""

import gc
import io
import os
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import numpy.typing as npt

_HEADER_LOCK = threading.RLock()


@contextmanager
def reading_header() -> Iterator[None]:
    """NumPy parses .npy headers with `ast`. On Python 3.11 that can fail if the garbage collector runs meanwhile."""
    with _HEADER_LOCK:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def map_array(path: Path) -> np.ndarray:
    """A read-only map of a .npy file, as a plain array: np.memmap is slow to slice."""
    with reading_header():
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class NpzArray:
    """Reads one array of a .npz archive in stored order. Raises ValueError if it is not whole, or not numbers."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._member = archive.open(f"{name}.npy")
        is_first_version = np.lib.format.read_magic(self._member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        with reading_header():
            self.shape, self.is_fortran, self.dtype = read_header(self._member)
        if self.dtype.kind not in "biuf":
            raise ValueError(self.dtype)

    def skip(self, count: int) -> None:
        self._member.seek(count * self.dtype.itemsize, os.SEEK_CUR)

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._member.read(int(count) * self.dtype.itemsize), self.dtype, count)


class ArrayWriter:
    """Grows a .npy file by rows. It holds no open file, so thousands can be in use at once."""

    def __init__(self, path: Path, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self.row_shape = row_shape
        self.rows = 0
        path.write_bytes(self._header())

    def _header(self) -> bytes:
        # NumPy pads the header so that the row count can grow without moving the data.
        header = io.BytesIO()
        shape = (self.rows, *self.row_shape)
        np.lib.format.write_array_header_1_0(header, {"descr": self.dtype.str, "fortran_order": False, "shape": shape})
        return header.getvalue()

    def append(self, rows: np.ndarray) -> None:
        assert rows.shape[1:] == self.row_shape
        if rows.size:
            with open(self.path, "ab") as file:
                file.write(np.ascontiguousarray(rows, self.dtype).data)
        self.rows += len(rows)

    def finish(self) -> np.ndarray:
        with open(self.path, "r+b") as file:
            file.write(self._header())
        return map_array(self.path)


def save_array(path: Path, array: np.ndarray) -> None:
    """Write a .npy file. Unlike `np.save`, a failed write raises an OSError that has its errno."""
    writer = ArrayWriter(path, array.dtype, array.shape[1:])
    writer.append(array)
    writer.finish()


def windows(indptr: np.ndarray, entries: int) -> Iterator[tuple[int, int]]:
    """Node ranges with at most `entries` entries each, or with one node that has more."""
    start = 0
    while start < len(indptr) - 1:
        stop = int(np.searchsorted(indptr, int(indptr[start]) + entries, side="right")) - 1
        stop = max(stop, start + 1)
        yield start, stop
        start = stop
