"""Features and other numbers in a table's columns."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import ArrayWriter
from graphshard.common.columns import first_true, is_text
from graphshard.errors import InputError
from graphshard.partition.tables.matrices import Matrix, is_matrix_file, load_matrix
from graphshard.partition.tables.table import Chunk

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def feature_columns(features: str | list[str] | None) -> list[str]:
    """The columns that a `features:` setting names; none if it names a file."""
    if isinstance(features, str):
        return [] if is_matrix_file(features) else [features]
    return features or []


def numbers(chunk: Chunk, name: str) -> np.ndarray:
    """A column of numbers, or of equally long lists of them, as a (rows, width) array."""
    column, width = chunk.with_decimal_points(name), 1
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


def first_rounded(values: np.ndarray) -> float | None:
    """A whole number among `values` that float32 cannot hold, such as a time in seconds."""
    if max(values.max(), -values.min()) <= 2**24:
        return None
    rounded = values[(values == np.round(values)) & (values != values.astype(np.float32))]
    return float(rounded[0]) if len(rounded) else None


class ColumnSpill:
    """Collects a table's feature columns in a scratch file."""

    def __init__(self, path: Path, names: list[str], origin: str) -> None:
        self._path = path
        self._names = names
        self._origin = f"{origin} (columns {', '.join(names)})"
        self._writer: ArrayWriter | None = None
        self._widths: list[int] = []
        self.remarks: dict[str, str] = {}  # by column

    def add(self, chunk: Chunk) -> None:
        if not self._names:
            return
        columns = [numbers(chunk, name) for name in self._names]
        self._widths = self._widths or [values.shape[1] for values in columns]
        for name, values, width in zip(self._names, columns, self._widths, strict=True):
            if values.shape[1] != width:
                raise InputError(
                    f"{chunk.place(0)} has {values.shape[1]} features in column {name!r}, and earlier rows have "
                    f"{width}. Pad the lists to one length."
                )
            if name not in self.remarks and (rounded := first_rounded(values)) is not None:
                self.remarks[name] = (
                    f"{chunk.path}: column {name!r} has whole numbers that float32 rounds, such as {rounded:.0f}. "
                    "If their last digits matter, subtract an offset."
                )
        self._writer = self._writer or ArrayWriter(self._path, np.float32, (sum(self._widths),))
        self._writer.append(np.hstack(columns))

    def finish(self) -> Matrix | None:
        if not self._names:
            return None
        values = self._writer.finish() if self._writer else np.empty((0, len(self._names)), np.float32)
        widths = self._widths or [1] * len(self._names)
        return Matrix(values, self._origin, list(zip(self._names, widths, strict=True)))


def open_features(base: Path, setting: str | list[str] | None) -> Matrix | None:
    """The matrix that a `features:` setting names; None if it names columns."""
    if isinstance(setting, str) and is_matrix_file(setting):
        return Matrix(load_matrix(base / setting), str(base / setting))
    return None
