"""Rows of numbers from .npy and sparse .npz files, streamed and checked as they are read."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.common.arrays import NpzArray, map_array, reading_header
from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.workers.ranges import Ranges

CHUNK_BYTES = 16 << 20


def is_matrix_file(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


@dataclass(frozen=True)
class SparseRows:
    """Some rows of a SciPy .npz file. A CSR matrix is streamed from it; any other kind is loaded and converted."""

    path: Path
    shape: tuple[int, int]
    is_csr: bool
    first: int = 0  # of the file's rows
    ndim = 2
    dtype = np.dtype(np.float64)

    @classmethod
    def open(cls, path: Path, archive: Any) -> "SparseRows":
        """All rows. Raises ValueError if the matrix does not have two dimensions."""
        rows, width = archive["shape"].tolist()
        return cls(path, (rows, width), bool(archive["format"].astype(str) == "csr"))

    def __getitem__(self, rows: slice) -> "SparseRows":
        return replace(self, shape=(rows.stop - rows.start, self.shape[1]), first=self.first + rows.start)

    def pieces(self, step: int) -> Iterator[np.ndarray]:
        """Dense arrays of `step` rows each."""
        import scipy.sparse

        count, width = self.shape
        try:
            if not self.is_csr:
                rows = scipy.sparse.csr_array(scipy.sparse.load_npz(self.path))[self.first : self.first + count]
                yield from (rows[start : start + step].toarray() for start in range(0, count, step))
                return
            with zipfile.ZipFile(self.path) as archive:
                data, indices, ends = (NpzArray(archive, name) for name in ("data", "indices", "indptr"))
                ends.skip(self.first)
                done = int(ends.read(1)[0])
                data.skip(done)
                indices.skip(done)
                for start in range(0, count, step):
                    indptr = np.append(0, ends.read(min(step, count - start)) - done)
                    arrays = (data.read(indptr[-1]), indices.read(indptr[-1]), indptr)
                    piece = scipy.sparse.csr_array(arrays, (len(indptr) - 1, width))
                    piece.check_format(full_check=True)
                    done += int(indptr[-1])
                    yield piece.toarray()
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{self.path} is damaged. Save it again with scipy.sparse.save_npz.") from None


@dataclass(frozen=True)
class StreamedRows:
    """Rows that are made anew, in pieces of bounded size, each time they are read."""

    shape: tuple[int, int]
    pieces: Callable[[], Iterator[np.ndarray]]
    ndim = 2
    dtype = np.dtype(np.float32)

    def numbered(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each piece, with the index of its first row."""
        start = 0
        for piece in self.pieces():
            yield start, piece
            start += len(piece)
        if start != self.shape[0]:
            raise InputError("A table changed while it was being read. Partition again once it is complete.")


def load_matrix(path: Path) -> Any:
    """A mapped .npy array, or the SciPy sparse matrix in a .npz file."""
    if any(part.endswith(":") for part in path.parts[:-1]) and not path.exists():  # what Path leaves of a URL
        raise InputError(
            f"{path.name} is given as a URL, and arrays are mapped from disk. Download it, or put its numbers in a "
            "column of the table."
        )
    try:
        if not zipfile.is_zipfile(path) or path.suffix.lower() == ".npy":
            return map_array(path)
        with reading_header(), np.load(path, allow_pickle=False) as archive:
            if "format" not in archive:
                raise InputError(
                    f"{path} is not a SciPy sparse matrix. Save it with scipy.sparse.save_npz, "
                    "or save a dense one with numpy.save."
                )
            return SparseRows.open(path, archive)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is truncated or is not an array of numbers. Save it again with numpy.save.") from None


def row_chunks(values: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Dense pieces of bounded size from a 2-D array, `SparseRows` or `StreamedRows`, each with its first row."""
    if isinstance(values, StreamedRows):
        return values.numbered()
    step = max(1, CHUNK_BYTES // (4 * values.shape[1]))
    starts = range(0, values.shape[0], step)
    if isinstance(values, SparseRows):
        return zip(starts, values.pieces(step), strict=True)
    return ((start, values[start : start + step]) for start in starts)


@dataclass(init=False, eq=False)
class Matrix:
    """One row of numbers for each of a worker's nodes or edges, read a bounded number of rows at a time."""

    _values: Any
    origin: str
    columns: list[tuple[str, int]]
    encoders: list[Encoder]
    width: int
    first_row: int  # how many rows of the table the workers before this one hold

    def __init__(
        self, values: Any, origin: str, columns: Sequence[tuple[str, int]] = (), encoders: Sequence[Encoder] = ()
    ) -> None:
        """`columns` has the name and width of each table column that the rows were made from."""
        if values.ndim not in (1, 2) or values.dtype.kind not in "biuf" or 0 in values.shape[1:]:
            raise InputError(
                f"{origin} holds {values.dtype} values of shape {values.shape}. "
                "Features must be numbers, of shape (rows, width)."
            )
        self._values = values[:, None] if values.ndim == 1 else values
        self.origin = origin
        self.columns = list(columns)
        self.encoders = list(encoders)
        self.width = int(self._values.shape[1])
        self.first_row = 0

    def own_rows(self, rows: Ranges, of_what: str) -> "Matrix":
        """This worker's share of a whole file's matrix. Raises an InputError unless that has one for each of `rows`."""
        if self._values.shape[0] != rows.total:
            raise InputError(
                f"{self.origin} has {self._values.shape[0]:,} rows, but there are {rows.total:,} {of_what}. "
                "Give one row for each, in the same order."
            )
        own = Matrix(self._values[rows.own_slice], self.origin, self.columns, self.encoders)
        own.first_row = rows.first
        return own

    def chunks(self, dtype: str) -> Iterator[tuple[int, np.ndarray]]:
        """Pieces as `dtype`, each with the index of its first row. Refuses a value that is not finite."""
        for start, given in row_chunks(self._values):
            with np.errstate(over="ignore"):
                rows = given.astype(dtype, copy=False)
            if not np.isfinite(rows).all():
                row, column = np.argwhere(~np.isfinite(rows))[0]
                value = given[row, column]
                remedy = f"It is too large for {dtype}: rescale it" if np.isfinite(value) else "Fill it in"
                place = f"row {self.first_row + start + row}, column {column}"
                raise InputError(f"{self.origin} has {value} at {place} (counted from 0). {remedy}.")
            yield start, rows
