"""Reads tables that have types, from Parquet files or from memory, in chunks of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.partition.config.sources import Frame
from graphshard.partition.tables.storage.location import Location, open_binary
from graphshard.partition.tables.table_file import Rows, Tally

CHUNK_BYTES = 16 << 20
_LEAST_ROW_BYTES = 16
# Text and lists may be of any length in any row, so they are decoded a few rows at a time and then joined.
_VARIABLE_ROWS = 1024
_SHORT_TEXT = pa.string()
_UUID = pa.binary(16)
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

Piece = tuple[int, list[pa.Array]]  # a count of rows, and their columns


@dataclass(frozen=True)
class ParquetLayout:
    """What a Parquet file's footer shows. A segment is as many row groups as fill a chunk."""

    names: list[str]
    first_groups: list[int]  # of each segment, and then the number of row groups
    segments: list[int]  # the rows of each


def read_parquet_layout(path: Location) -> ParquetLayout:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        names = [*schema.names, *_range_indexes(schema, file.metadata.num_rows)]
    bounds = [0]
    size = 0
    for index, group in enumerate(groups):
        if size >= CHUNK_BYTES:
            bounds.append(index)
            size = 0
        size += max(group.total_byte_size, _LEAST_ROW_BYTES * group.num_rows)
    bounds.append(len(groups))
    segments = [sum(group.num_rows for group in groups[first:end]) for first, end in pairwise(bounds)]
    return ParquetLayout(names, bounds, segments)


class _TypedFile:
    """Unlike text, such a file has no lines to skip."""

    separator = ""

    def __init__(self, names: list[str], segments: list[int]) -> None:
        self.names = names
        self.segments = segments
        self.rows = sum(segments)
        self.tallies: dict[int, Tally] = {}
        self._rows_before = [0, *accumulate(segments)]

    def add_tallies(self, tallies: dict[int, Tally]) -> None:
        assert not tallies

    def remarks(self) -> list[str]:
        return []


class ParquetFile(_TypedFile):
    def __init__(self, path: Location, layout: ParquetLayout) -> None:
        super().__init__(layout.names, layout.segments)
        self.path = path
        self._first_groups = layout.first_groups

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        names = [self.names[index] for index in columns]
        with _open_parquet(self.path) as file:
            schema = file.schema_arrow
            range_indexes = _range_indexes(schema, self.rows)
            types = dict(zip(schema.names, schema.types, strict=True))
            stored = {name: types[name] for name in names if name in types}
            for segment in segments:
                pieces = _pieces(file, stored, range(*self._first_groups[segment : segment + 2]))
                for rows, arrays in _in_chunks(pieces, self._rows_before[segment] + 1):
                    cells = dict(zip(stored, arrays, strict=True))
                    for name, index in range_indexes.items():
                        cells[name] = pa.array(index.start + index.step * (rows - 1))
                    yield rows, [cells[name] for name in names]


class FrameFile(_TypedFile):
    """A table in memory, read as a file is."""

    def __init__(self, frame: Frame) -> None:
        rows = frame.table.num_rows
        step = max(1, CHUNK_BYTES // _LEAST_ROW_BYTES)
        super().__init__(frame.table.column_names, [min(step, rows - start) for start in range(0, rows or 1, step)])
        self.path = frame

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        table = self.path.table.select(columns)
        step = _rows_at_once(table.schema.types, table.get_total_buffer_size() // max(self.rows, 1))
        for segment in segments:
            start = self._rows_before[segment]
            batches = table.slice(start, self.segments[segment]).to_batches(step)
            yield from _in_chunks(((len(batch), batch.columns) for batch in batches), start + 1)


@contextmanager
def _open_parquet(path: Location) -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        source = path if isinstance(path, Path) else stack.enter_context(open_binary(path, read_ahead=False))
        file = pq.ParquetFile(
            source,
            pre_buffer=False,
            buffer_size=1 << 20,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow after the year 2262
        )
        yield stack.enter_context(file)


def _pieces(file: pq.ParquetFile, types: dict[str, pa.DataType], groups: range) -> Iterator[Piece]:
    """The columns that `types` names, of some row groups."""
    # Arrow copies a categorical column's whole dictionary into each batch, so its codes are read in one go.
    categorical = [name for name, kind in types.items() if pa.types.is_dictionary(kind)]
    others = [name for name, kind in types.items() if not pa.types.is_dictionary(kind)]
    for group in groups:
        size = file.metadata.row_group(group)
        if not size.num_rows:
            continue
        step = _rows_at_once(list(types.values()), size.total_byte_size // size.num_rows)
        codes = {name: file.read_row_group(group, [name], use_threads=False)[name] for name in categorical}
        done = 0
        for batch in file.iter_batches(step, [group], others, use_threads=False):
            cells = {name: batch[name] for name in others}
            for name, column in codes.items():
                cells[name] = _joined([plain(part) for part in column.slice(done, len(batch)).chunks])
            yield len(batch), [cells[name] for name in types]
            done += len(batch)


def plain(column: pa.Array) -> pa.Array:
    """A column in the few types that the later stages know. Categories and UUIDs become text."""
    if pa.types.is_dictionary(column.type):
        has_views = column.type.value_type == pa.string_view()  # as Polars has them; Arrow cannot take from those
        column = (plain(column.dictionary) if has_views else column.dictionary).take(column.indices)
    if isinstance(column, pa.ExtensionArray) and column.type.extension_name.startswith("arrow."):
        column = column.storage
    if column.type == _UUID:
        return _uuid_text(column)
    if column.type in (pa.string(), pa.string_view(), pa.null()):
        return column.cast(pa.large_string())  # plain strings overflow at 2 GiB
    return column


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas stores a named index of evenly spaced integers in the file's metadata, and not as a column."""
    found = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index.get("kind") == "range" and index.get("name") is not None:
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == rows and str(index["name"]) not in schema.names:
                found[str(index["name"])] = values
    return found


def _rows_at_once(types: list[pa.DataType], mean_row_bytes: int) -> int:
    """How many rows of columns with these types are safe to decode together."""
    if all(pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in types):
        row_bytes = sum(kind.bit_width for kind in types if not pa.types.is_null(kind)) // 8
        return max(1, CHUNK_BYTES // max(row_bytes, _LEAST_ROW_BYTES))
    return max(1, min(_VARIABLE_ROWS, CHUNK_BYTES // max(mean_row_bytes, 1)))


def _in_chunks(pieces: Iterable[Piece], first: int) -> Iterator[Rows]:
    """Join consecutive pieces into chunks of about `CHUNK_BYTES`, and number their rows from `first`."""
    waiting: list[list[pa.Array]] = []
    rows = 0
    size = 0
    for count, columns in pieces:
        # Only a decoded column shows its size. Plain text is converted later, in one go.
        columns = [column if column.type == _SHORT_TEXT else plain(column) for column in columns]
        piece_size = max(sum(column.nbytes for column in columns), _LEAST_ROW_BYTES * count)
        if rows and size + piece_size > CHUNK_BYTES:
            yield _chunk(first, rows, waiting)
            first += rows
            rows = 0
            size = 0
        waiting.append(columns)
        rows += count
        size += piece_size
    if rows:
        yield _chunk(first, rows, waiting)


def _chunk(first: int, rows: int, pieces: list[list[pa.Array]]) -> Rows:
    """Join the pieces, and empty that list so that their memory is freed."""
    columns = [_whole_numbers(plain(_joined(arrays))) for arrays in zip(*pieces, strict=True)]
    pieces.clear()
    return np.arange(first, first + rows), columns


def _joined(arrays: Sequence[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def _whole_numbers(column: pa.Array) -> pa.Array:
    """Warehouses write integers as DECIMAL(38, 0). They become int64 where they fit."""
    if pa.types.is_decimal(column.type) and column.type.scale == 0:
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    return column


def _uuid_text(column: pa.Array) -> pa.Array:
    """16 bytes a row as text like 123e4567-e89b-12d3-a456-426614174000, which is how a CSV export has them."""
    count = len(column)
    raw = np.frombuffer(column.buffers()[1] or b"", np.uint8, 16 * count, 16 * column.offset).reshape(count, 16)
    digits = _HEX_DIGITS[np.stack([raw >> 4, raw & 15], axis=2)].reshape(count, 32)
    letters = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    offsets = np.arange(count + 1, dtype=np.int64) * 36
    text = pa.Array.from_buffers(pa.large_string(), count, [None, pa.py_buffer(offsets), pa.py_buffer(letters)])
    return pc.if_else(column.is_valid(), text, None)
