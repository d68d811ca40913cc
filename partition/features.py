"""Feature rows, from matrix files or from a table's columns, checked as they are read."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.files import ArrayWriter, map_array
from graphshard.partition.tables import Chunk, first_true, is_text

CHUNK_BYTES = 32 << 20
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def is_matrix_file(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


def feature_columns(features: str | list[str] | None) -> list[str]:
    """The columns that a `features:` setting names; none if it names a file."""
    if isinstance(features, str):
        return [] if is_matrix_file(features) else [features]
    return features or []


def load_matrix(path: Path) -> Any:
    """A mapped .npy array, or the SciPy CSR matrix in a .npz file."""
    try:
        if not zipfile.is_zipfile(path) or path.suffix.lower() == ".npy":
            return map_array(path)
        import scipy.sparse

        with np.load(path, allow_pickle=False) as archive:
            if "format" not in archive:
                raise InputError(
                    f"{path} is not a SciPy sparse matrix. Save it with scipy.sparse.save_npz, "
                    "or save a dense one with numpy.save."
                )
        matrix = scipy.sparse.csr_array(scipy.sparse.load_npz(path))
        matrix.check_format(full_check=True)
        return matrix
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is truncated or is not an array of numbers. Save it again with numpy.save.") from None


class Matrix:
    """One row of numbers for each node or edge, read a bounded number of rows at a time."""

    def __init__(self, values: Any, origin: str) -> None:
        if values.ndim not in (1, 2) or values.dtype.kind not in "biuf" or 0 in values.shape[1:]:
            raise InputError(
                f"{origin} holds {values.dtype} values of shape {values.shape}. "
                "Features must be numbers, of shape (rows, width)."
            )
        self._values = values[:, None] if values.ndim == 1 else values
        self.origin = origin
        self.width = int(self._values.shape[1])

    def require_rows(self, count: int, of_what: str) -> None:
        if self._values.shape[0] != count:
            raise InputError(
                f"{self.origin} has {self._values.shape[0]:,} rows, but there are {count:,} {of_what}. "
                "Give one row for each, in the same order."
            )

    def chunks(self, dtype: str) -> Iterator[tuple[int, np.ndarray]]:
        step = max(1, CHUNK_BYTES // (4 * self.width))
        for start in range(0, self._values.shape[0], step):
            given = self._values[start : start + step]
            given = given if isinstance(given, np.ndarray) else given.toarray()
            with np.errstate(over="ignore"):
                rows = given.astype(dtype, copy=False)
            if not np.isfinite(rows).all():
                row, column = np.argwhere(~np.isfinite(rows))[0]
                value = given[row, column]
                remedy = f"It is too large for {dtype}: rescale it" if np.isfinite(value) else "Fill it in"
                raise InputError(
                    f"{self.origin} has {value} at row {start + row}, column {column} (counted from 0). {remedy}."
                )
            yield start, rows


def numbers(chunk: Chunk, name: str) -> np.ndarray:
    """A column of numbers, or of equally long lists of them, as a (rows, width) array."""
    column, width = chunk.columns[name], 1
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = np.asarray(pc.list_value_length(column).fill_null(0))
        width = int(lengths[0])
        if not width or (lengths != width).any():
            raise InputError(
                f"{chunk.place(int(np.argmax(lengths != width)))}: the lists in column {name!r} are empty "
                "or differ in length. Pad them to one length."
            )
        column = column.flatten()
    if is_text(column):
        column = pc.utf8_trim_whitespace(column)
        bad = first_true(pc.invert(pc.match_substring_regex(column, NUMBER)).fill_null(True))
    else:
        bad = None
    if bad is None:
        try:
            values = np.asarray(column.cast(pa.float64(), safe=False).fill_null(np.nan))
        except pa.ArrowException:
            raise InputError(f"{chunk.path}: column {name!r} holds {column.type}, not numbers.") from None
        storable = np.abs(values) <= np.finfo(np.float32).max
        if storable.all():
            return values.reshape(len(chunk), width)
        bad = int(np.argmin(storable))
    raise InputError(
        f"{chunk.place(bad // width)}: column {name!r} has {column[bad].as_py()!r}, which is not a finite "
        "number. Fill it in, or leave the column out."
    )


class ColumnSpill:
    """Collects a table's feature columns in a scratch file."""

    def __init__(self, path: Path, names: list[str], origin: str) -> None:
        self._path = path
        self._names = names
        self._origin = f"{origin} (columns {', '.join(names)})"
        self._writer: ArrayWriter | None = None

    def add(self, chunk: Chunk) -> None:
        if not self._names:
            return
        rows = np.hstack([numbers(chunk, name) for name in self._names])
        self._writer = self._writer or ArrayWriter(self._path, np.float32, rows.shape[1:])
        if rows.shape[1:] != self._writer.row_shape:
            raise InputError(
                f"{chunk.place(0)} has {rows.shape[1]} features, and earlier rows have "
                f"{self._writer.row_shape[0]}. Pad the lists to one length."
            )
        self._writer.append(rows)

    def finish(self) -> Matrix | None:
        if not self._names:
            return None
        values = self._writer.finish() if self._writer else np.empty((0, len(self._names)), np.float32)
        return Matrix(values, self._origin)


def open_features(base: Path, setting: str | list[str] | None, spill: ColumnSpill) -> Matrix | None:
    if isinstance(setting, str) and is_matrix_file(setting):
        return Matrix(load_matrix(base / setting), str(base / setting))
    return spill.finish()
