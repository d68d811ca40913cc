"""Streams arrays of numbers out of headerless text files and .npz archives."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import NpzArray
from graphshard.errors import InputError
from graphshard.partition.tables.matrices import CHUNK_BYTES
from graphshard.partition.tables.table import reading
from graphshard.partition.tables.text import TextFile


def parse_words(path: Path, lines: np.ndarray, words: pa.Array, dtype: type) -> np.ndarray:
    """All the words of these lines, as one flat array."""
    flat = words.flatten()
    try:
        return np.asarray(flat.cast(pa.from_numpy_dtype(dtype)))
    except pa.ArrowInvalid:
        pattern = r"^-?\d{1,18}$" if dtype is np.int64 else r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"
        bad = max(0, pc.index(pc.match_substring_regex(flat, pattern), False).as_py())
        line = lines[pc.list_parent_indices(words)[bad].as_py()]
        wanted = "a whole number" if dtype is np.int64 else "a number"
        raise InputError(f"{path}, line {line}: {flat[bad].as_py()[:40]!r} is not {wanted}. Correct it.") from None


def require_width(path: Path, lines: np.ndarray, words: pa.Array, width: int) -> None:
    counts = np.asarray(pc.list_value_length(words))
    for row in np.flatnonzero(counts != width)[:1]:
        raise InputError(f"{path}, line {lines[row]} has {counts[row]} value(s), not {width}. Correct it.")


def text_rows(path: Path, dtype: type, width: int | None = None, separator: str = ",") -> Iterator[np.ndarray]:
    """Rows of numbers. With a float type, an empty cell or line is NaN, which is how OGB marks no label."""
    with reading(path):
        for lines, text in TextFile(path).line_chunks():
            text = pc.utf8_trim_whitespace(text)
            if dtype is np.int64:
                keep = pc.not_equal(text, "")
                lines, text = lines[np.asarray(keep)], text.filter(keep)
            if not len(lines):
                continue
            cells = pc.split_pattern(text, separator) if separator.strip() else pc.utf8_split_whitespace(text)
            width = width or len(cells[0])
            require_width(path, lines, cells, width)
            flat = pc.utf8_trim(cells.flatten(), ' "')
            cells = pa.ListArray.from_arrays(cells.offsets, pc.if_else(pc.equal(flat, ""), "nan", flat))
            yield parse_words(path, lines, cells, dtype).reshape(-1, width)


def read_column(path: Path) -> np.ndarray:
    """A text file of one whole number a line."""
    return np.concatenate([np.empty((0, 1), np.int64), *text_rows(path, np.int64, 1)])[:, 0]


def npz_names(path: Path) -> list[str]:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile:
        raise InputError(f"{path} is truncated or is not a .npz file. Download or save it again.") from None


def npz_rows(path: Path, name: str, transposed: bool = False) -> Iterator[np.ndarray]:
    """One array's rows, never all in memory. `transposed` gives the columns of an edge index as rows."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            array = NpzArray(archive, name)
            shape = (array.shape[0] if array.shape else 1, math.prod(array.shape[1:]))
            rows, width = shape[::-1] if transposed else shape
            step = CHUNK_BYTES // (array.dtype.itemsize * max(width, 1)) + 1
            sizes = [min(step, rows - start) for start in range(0, max(rows, 1), step)]
            if array.is_fortran == transposed:
                yield from (array.read(size * width).reshape(size, width) for size in sizes)
                return
            # Stored column after column, so each column gets a reader of its own.
            columns = [NpzArray(archive, name) for _ in range(width)]
            for index, column in enumerate(columns):
                column.skip(index * rows)
            yield from (np.stack([column.read(size) for column in columns], axis=1) for size in sizes)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} has no whole array of numbers named {name!r}. Download or save it again.") from None


def as_edges(pieces: Iterator[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    return ({"src": pairs[:, 0], "dst": pairs[:, 1]} for pairs in pieces)
