"""Tables in text and Parquet files, read in chunks that know which file and row they came from."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.errors import InputError
from graphshard.partition.delimited import DelimitedFile, Rows
from graphshard.partition.dialect import matching_columns

_PARQUET_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Chunk:
    path: Path
    rows: np.ndarray  # each row's number in the file, from 1; in a text file, its line
    columns: dict[str, pa.Array]
    separator: str  # empty for Parquet

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_text(self) -> bool:
        """The file has no types, so "7" may be a number."""
        return bool(self.separator)

    def place(self, index: int) -> str:
        return f"{self.path}, {'line' if self.is_text else 'row'} {self.rows[index]}"


class ParquetFile:
    separator = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self.names: list[str] = file.schema_arrow.names
            self.rows: int = file.metadata.num_rows

    def read(self, columns: list[int]) -> Iterator[Rows]:
        names, done = [self.names[index] for index in columns], 0
        if not self.rows:
            return
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            first = next(file.iter_batches(64, columns=names))
            size = max(1, _PARQUET_CHUNK_BYTES * len(first) // max(first.nbytes, 16 * len(first)))
            for batch in file.iter_batches(size, columns=names):
                yield np.arange(done + 1, done + len(batch) + 1), [_plain(batch[name]) for name in names]
                done += len(batch)


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.string(), pa.string_view(), pa.null()):
        return column.cast(pa.large_string())  # plain strings overflow at 2 GiB
    return column


class Table:
    """One table, spread over one or more files."""

    def __init__(self, base: Path, patterns: str | list[str], keys: list[str], header: list[str] | None):
        """`keys` are the columns that every file must have; `header` names those of a headerless file."""
        patterns = [patterns] if isinstance(patterns, str) else patterns
        paths = [path for pattern in patterns for path in find_files(base, pattern)]
        self.name = ", ".join(str(base / pattern) for pattern in patterns)
        self.files = [_open(path, keys, header) for path in paths if path.stat().st_size]
        if not self.files and not header:
            raise InputError(f"{self.name} is empty. A table with no rows still needs its header line.")
        for file in self.files:
            for key in keys:
                _find_column(file, key)
        self.about_rows = sum(file.rows for file in self.files)
        self._read: set[str] = set()

    def has(self, name: str) -> bool:
        return any(matching_columns(file.names, name) for file in self.files)

    def unread_columns(self) -> list[str]:
        names = (name for file in self.files for name in file.names)
        return [name for name in dict.fromkeys(names) if name not in self._read and name.strip()]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        names = list(dict.fromkeys(names))
        for file in self.files:
            if file.rows or all(matching_columns(file.names, name) for name in names):
                columns = [_find_column(file, name) for name in names]
                self._read.update(file.names[index] for index in columns)
                with reading(file.path):
                    for rows, values in file.read(columns):
                        yield Chunk(file.path, rows, dict(zip(names, values, strict=True)), file.separator)

    def place(self, row: int, key: str) -> str:
        """Where row number `row` of the whole table is. Reads it again, so only for errors."""
        for chunk in self.chunks([key]):
            if row < len(chunk):
                return chunk.place(row)
            row -= len(chunk)
        raise IndexError(row)


def find_files(base: Path, pattern: str) -> list[Path]:
    path = base / Path(pattern).expanduser()
    if path.is_dir():
        paths = sorted(path.iterdir())
    elif path.exists():
        paths = [path]
    else:
        paths = [base / name for name in sorted(glob.glob(pattern, root_dir=base, recursive=True))]
    # Spark and Hadoop leave _SUCCESS and .crc files beside the data.
    paths = [found for found in paths if found == path or not found.name.startswith((".", "_"))]
    if not paths:
        raise InputError(f"No file matches {path}. Paths in graph.yaml are relative to it.")
    for found in paths:
        if not found.is_file():
            raise InputError(f"{found} is not a plain file. Name the table's files, with a glob if need be.")
    return paths


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is there and whole.") from None


def _open(path: Path, keys: list[str], header: list[str] | None) -> ParquetFile | DelimitedFile:
    with reading(path):
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return ParquetFile(path) if is_parquet else DelimitedFile(path, keys, header)


def _find_column(file: ParquetFile | DelimitedFile, name: str) -> int:
    found = matching_columns(file.names, name)
    if len(found) > 1:
        both = " and ".join(repr(file.names[index]) for index in found)
        raise InputError(f"{file.path} has the columns {both}, and each could be {name!r}. Rename all but one.")
    if not found:
        raise InputError(
            f"{file.path} has no column {name!r}; it has {', '.join(map(repr, file.names[:20]))}. "
            "Rename the column, or name yours in graph.yaml (with `columns: [...]` if the file has no header)."
        )
    return found[0]


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_large_string(column.type))


def first_true(mask: pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else int(index)
