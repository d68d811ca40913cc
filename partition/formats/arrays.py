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
from graphshard.partition.formats.fields import Pieces
from graphshard.partition.tables.matrices import CHUNK_BYTES
from graphshard.partition.tables.storage.location import reading
from graphshard.partition.tables.text import open_text

_WHOLE_NUMBER = r"^-?\d{1,18}$"
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"


def parse_words(path: object, lines: np.ndarray, words: pa.Array, dtype: type) -> np.ndarray:
    """All of `words`, a list for each line, as one flat array. `path` and the line numbers `lines` are for errors."""
    flat = words.flatten()
    try:
        return np.asarray(flat.cast(pa.from_numpy_dtype(dtype)))
    except pa.ArrowInvalid:
        is_valid = pc.match_substring_regex(flat, _WHOLE_NUMBER if dtype is np.int64 else _NUMBER)
        bad = max(0, pc.index(is_valid, False).as_py())
        line = lines[pc.list_parent_indices(words)[bad].as_py()]
        wanted = "a whole number" if dtype is np.int64 else "a number"
        raise InputError(f"{path}, line {line}: {flat[bad].as_py()[:40]!r} is not {wanted}. Correct it.") from None


def require_width(path: object, lines: np.ndarray, words: pa.Array, width: int) -> None:
    """Raise unless each list of `words` has `width` of them."""
    counts = np.asarray(pc.list_value_length(words))
    wrong = np.flatnonzero(counts != width)
    if len(wrong):
        raise InputError(f"{path}, line {lines[wrong[0]]} has {counts[wrong[0]]} value(s), not {width}. Correct it.")


def parse_rows(path: object, lines: np.ndarray, cells: pa.Array, width: int, dtype: type) -> np.ndarray:
    """Lists of `width` cells as rows of numbers. With a float type, an empty cell is NaN."""
    require_width(path, lines, cells, width)
    flat = pc.utf8_trim(cells.flatten(), ' "')
    flat = pc.if_else(pc.equal(flat, ""), "nan", flat)
    return parse_words(path, lines, pa.ListArray.from_arrays(cells.offsets, flat), dtype).reshape(-1, width)


def text_rows(path: Path, dtype: type, width: int | None = None, separator: str = ",") -> Iterator[np.ndarray]:
    """Rows of numbers. With a float type, an empty cell or line is NaN, which is how OGB marks no label."""
    with reading(path):
        for lines, text in open_text(path).line_chunks():
            text = pc.utf8_trim_whitespace(text)
            if dtype is np.int64:
                is_filled = pc.not_equal(text, "")
                lines = lines[np.asarray(is_filled)]
                text = text.filter(is_filled)
            if not len(lines):
                continue
            cells = pc.split_pattern(text, separator) if separator.strip() else pc.utf8_split_whitespace(text)
            width = width or len(cells[0])
            yield parse_rows(path, lines, cells, width, dtype)


def read_column(path: Path) -> np.ndarray:
    """A text file of one whole number a line."""
    return np.concatenate([np.empty((0, 1), np.int64), *text_rows(path, np.int64, 1)])[:, 0]


def npz_names(path: Path) -> list[str]:
    """The names of an archive's arrays."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile:
        raise InputError(f"{path} is truncated or is not a .npz file. Download or save it again.") from None


def npz_rows(path: Path, name: str, transposed: bool = False) -> Iterator[np.ndarray]:
    """One array's rows, never all in memory. `transposed` gives the columns of an edge index as rows."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            yield from _archived_rows(archive, name, transposed)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} has no whole array of numbers named {name!r}. Download or save it again.") from None


def _archived_rows(archive: zipfile.ZipFile, name: str, transposed: bool) -> Iterator[np.ndarray]:
    array = NpzArray(archive, name)
    rows = array.shape[0] if array.shape else 1
    width = math.prod(array.shape[1:])
    if transposed:
        rows, width = width, rows
    step = CHUNK_BYTES // (array.dtype.itemsize * max(width, 1)) + 1
    sizes = [min(step, rows - start) for start in range(0, max(rows, 1), step)]
    if array.is_fortran == transposed:
        for size in sizes:
            yield array.read(size * width).reshape(size, width)
        return
    # Stored column after column, so each column gets a reader of its own.
    columns = [NpzArray(archive, name) for _ in range(width)]
    for index, column in enumerate(columns):
        column.skip(index * rows)
    for size in sizes:
        yield np.stack([column.read(size) for column in columns], axis=1)


def as_edges(pieces: Pieces, origin: object) -> Iterator[dict[str, np.ndarray]]:
    """Rows of (source, destination) as the columns that `Builder.add_edges` takes. `origin` is for errors."""
    for pairs in pieces:
        if pairs.ndim != 2 or pairs.shape[1] != 2:
            raise InputError(f"{origin} has edges in an array of shape {pairs.shape}. Give a source and a destination.")
        yield {"src": pairs[:, 0], "dst": pairs[:, 1]}
