"""Features and other numbers in a table's columns."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.files import ArrayWriter
from graphshard.partition.matrices import Matrix, is_matrix_file, load_matrix
from graphshard.partition.tables import Chunk, first_true, is_text

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def feature_columns(features: str | list[str] | None) -> list[str]:
    """The columns that a `features:` setting names; none if it names a file."""
    if isinstance(features, str):
        return [] if is_matrix_file(features) else [features]
    return features or []


def decimal_points(chunk: Chunk, name: str) -> pa.Array:
    """The column with decimal commas made points, if it is a text file's and holds only numbers."""
    column = chunk.columns[name]
    if not (chunk.is_text and is_text(column)):
        return column
    has_comma = pc.match_substring(column, ",")
    if (first := first_true(has_comma)) is None:
        return column
    pointed = pc.replace_substring(column, ",", ".")
    if not pc.all(pc.or_(pc.match_substring_regex(pointed, NUMBER), pc.equal(column, ""))).as_py():
        return column
    # Semicolons are what spreadsheets write where the comma is decimal.
    may_be_thousands = pc.all(pc.match_substring_regex(column.filter(has_comma), r"^[-+]?[1-9]\d{0,2},\d{3}$")).as_py()
    if pc.any(pc.match_substring(column, ".")).as_py() or (may_be_thousands and chunk.separator != ";"):
        raise InputError(
            f"{chunk.place(first)}: in column {name!r}, the comma in {column[first].as_py()!r} could be decimal or "
            "could group thousands. Save the numbers with decimal points and no grouping."
        )
    return pointed


def numbers(chunk: Chunk, name: str) -> np.ndarray:
    """A column of numbers, or of equally long lists of them, as a (rows, width) array."""
    column, width = decimal_points(chunk, name), 1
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


def open_features(base: Path, setting: str | list[str] | None) -> Matrix | None:
    """The matrix that a `features:` setting names; None if it names columns."""
    if isinstance(setting, str) and is_matrix_file(setting):
        return Matrix(load_matrix(base / setting), str(base / setting))
    return None
