"""Features and other numbers in a table's columns."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import ArrayWriter
from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.tables.decimals import NUMBER
from graphshard.partition.tables.matrices import Matrix, is_matrix_file, load_matrix
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.workers.ranges import Ranges, first_of_each

LARGEST = float(np.finfo(np.float32).max)
# As Python, NumPy, JSON and Postgres write a list, and as Python writes a tuple.
BRACKETED = r"(?s)^(\[.*\]|\{.*\}|\(.*, .*\))$"
_LEAST_STEPS = 100  # of float32, between a feature's least and greatest value
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"


def feature_columns(features: str | list[str] | None) -> list[str]:
    """The columns that a `features:` setting names; none if it names a file."""
    if isinstance(features, str):
        return [] if is_matrix_file(features) else [features]
    return features or []


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def trimmed(text: pa.Array) -> pa.Array:
    """The text without outer spaces, and with the wide digits of East Asian keyboards as plain ones."""
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        is_wide = pc.match_substring_regex(text, r"[\x{ff01}-\x{ff5e}]")
        text = pc.if_else(is_wide, pc.utf8_normalize(text, "NFKD"), text)
    return pc.utf8_trim_whitespace(text)


def parse_numbers(chunk: Chunk, name: str, cells: pa.Array) -> np.ndarray:
    """The `trimmed` text `cells` of column `name` as float64, with NaN for what is no number.

    Features, weights, labels and encoded columns are all read by this function.
    """
    values = as_floats(chunk.with_plain_numbers(name, cells))
    is_percentage = pc.match_substring(cells, "%").fill_null(False)
    if is_percentage.true_count:
        return np.where(np.asarray(is_percentage), values / 100, values)
    return values


def as_floats(column: pa.Array) -> np.ndarray:
    """Numbers, or text like `-1234.5`, as float64 with NaN for null."""
    return np.asarray(column.cast(pa.float64(), safe=False).fill_null(np.nan))


def split_vectors(cells: pa.Array) -> pa.Array:
    """Cells such as `[0.5, 1]`, `[0.5 1.]` or `{0.5,1}` as lists of text. Other cells become null."""
    cells = pc.if_else(pc.match_substring_regex(cells, BRACKETED), cells, None)
    if pc.any(pc.match_substring(cells, "np.")).as_py():
        cells = pc.replace_substring_regex(cells, _NUMPY_SCALAR, r"\1")
    inner = pc.ascii_trim_whitespace(pc.utf8_slice_codeunits(cells, 1, -1))
    if not pc.any(pc.match_substring_regex(inner, r"\s")).as_py():
        return pc.split_pattern(inner, ",")
    return pc.split_pattern_regex(inner, r"\s*,\s*|\s+")


def numbers(chunk: Chunk, name: str) -> np.ndarray:
    """A column of finite numbers, or of equally long lists of them, as a (rows, width) array."""
    column = chunk.columns[name]
    if is_text(column):
        column = trimmed(column)
        if pc.match_substring_regex(column[:1], BRACKETED).true_count:
            column = split_vectors(column)

    if is_list(column):
        width = _common_length(chunk, name, column)
        column = column.flatten()
        values = _item_values(chunk, name, column)
    else:
        width = 1
        values = parse_numbers(chunk, name, column) if is_text(column) else _item_values(chunk, name, column)

    for index in np.flatnonzero(~(np.abs(values) <= LARGEST))[:1]:
        raise InputError(
            f"{chunk.place(index // width)}: column {name!r} has {column[index].as_py()!r}, which is not a finite "
            "number. Fill it in, or give the column to `encode`, which takes gaps."
        )
    return values.reshape(len(chunk), width)


def _common_length(chunk: Chunk, name: str, lists: pa.Array) -> int:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    width = int(lengths[0])
    if not width or (lengths != width).any():
        raise InputError(
            f"{chunk.place(int(np.argmax(lengths != width)))}: the lists in column {name!r} are empty "
            "or differ in length. Pad them to one length."
        )
    return width


def _item_values(chunk: Chunk, name: str, items: pa.Array) -> np.ndarray:
    """Typed numbers, or the items of lists, as float64. Text that is no plain number is NaN."""
    try:
        return as_floats(items)
    except pa.ArrowException:
        if items.type not in (pa.string(), pa.large_string()):
            raise InputError(f"{chunk.path}: column {name!r} holds {items.type}, not numbers.") from None
    items = pc.utf8_trim_whitespace(items)
    return as_floats(pc.if_else(pc.match_substring_regex(items, NUMBER), items, None))


class ColumnSpill:
    """Collects the feature columns of a worker's rows in a scratch file, as float32."""

    def __init__(self, path: Path, names: list[str], tables: Sequence[Table]) -> None:
        self._path = path
        self._names = names
        self._tables = tables
        self._origin = f"{', '.join(table.name for table in tables)} (columns {', '.join(names)})"
        self._writer: ArrayWriter | None = None
        self._widths: list[int] = []
        self._least = np.full(len(names), np.inf)
        self._greatest = np.full(len(names), -np.inf)
        self.remarks: dict[str, str] = {}  # by column

    def add(self, chunk: Chunk) -> None:
        if not self._names:
            return
        columns = [numbers(chunk, name) for name in self._names]
        if self._writer is None:
            is_first = chunk.table.group.rank == 0
            self._widths = [values.shape[1] for values in columns] if is_first else self._first_widths()
            self._writer = ArrayWriter(self._path, np.float32, (sum(self._widths),))
        for index, values in enumerate(columns):
            self._check(chunk, index, values)
        self._writer.append(np.hstack(columns))

    def _first_widths(self) -> list[int]:
        """Those of the very first row, which another worker may hold."""
        first = next(chunk for table in self._tables for chunk in table.chunks(self._names)).select(slice(1))
        return [numbers(first, name).shape[1] for name in self._names]

    def _check(self, chunk: Chunk, index: int, values: np.ndarray) -> None:
        name = self._names[index]
        if values.shape[1] != self._widths[index]:
            raise InputError(
                f"{chunk.place(0)} has {values.shape[1]} features in column {name!r}, and earlier rows have "
                f"{self._widths[index]}. Pad the lists to one length."
            )
        self._least[index] = values.min(initial=self._least[index])
        self._greatest[index] = values.max(initial=self._greatest[index])
        if name in self.remarks or max(self._greatest[index], -self._least[index]) <= 2**24:
            return
        for rounded in values[(values == np.round(values)) & (values != values.astype(np.float32))][:1]:
            self.remarks[name] = (
                f"{chunk.path}: column {name!r} has whole numbers that float32 rounds, such as {rounded:.0f}. "
                "If their last digits matter, give the column to `encode`, which subtracts the mean."
            )

    def finish(self, rows: Ranges) -> Matrix | None:
        """An exchange. None without columns. Raises an InputError if float32 leaves little of one's differences."""
        if not self._names:
            return None
        group = rows.group
        group.all_reduce(self._least, np.minimum)
        group.all_reduce(self._greatest, np.maximum)
        self.remarks = first_of_each(group, self.remarks)
        widths = max(group.all_gather(self._widths)) or [1] * len(self._names)
        for name, least, greatest in zip(self._names, self._least, self._greatest, strict=True):
            if name in self.remarks and 0 < greatest - least < _LEAST_STEPS * abs(np.spacing(np.float32(greatest))):
                raise InputError(
                    f"{self._origin}: column {name!r} runs from {least:.0f} to {greatest:.0f}, and float32 would make "
                    "most of these equal. Give it to `encode` in place of `features`, or subtract an offset."
                )
        values = self._writer.finish() if self._writer else np.empty((0, sum(widths)), np.float32)
        matrix = Matrix(values, self._origin, list(zip(self._names, widths, strict=True)))
        matrix.first_row = rows.first
        return matrix


def matrix_files(base: Path, setting: str | list[str] | None) -> list[Path]:
    """The file that a `features:` setting names; none if it names columns."""
    return [base / setting] if isinstance(setting, str) and is_matrix_file(setting) else []


def open_features(base: Path, setting: str | list[str] | None) -> Matrix | None:
    """The whole matrix that a `features:` setting names; None if it names columns."""
    return next((Matrix(load_matrix(path), str(path)) for path in matrix_files(base, setting)), None)
