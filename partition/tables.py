"""Tables in CSV and Parquet files, read in chunks that know which file and row they came from."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.errors import InputError
from graphshard.partition.delimited import DelimitedFile

_PARQUET_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class Chunk:
    path: Path
    rows: np.ndarray  # each row's number in the file, from 1; in a text file, its line
    columns: dict[str, pa.Array]
    is_text: bool  # the file has no types, so "7" may be a number

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, index: int) -> str:
        return f"{self.path}, {'line' if self.is_text else 'row'} {self.rows[index]}"


class TableFile(Protocol):
    path: Path
    names: list[str]

    def read(self, names: list[str]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        """Yield row numbers and the named columns, a bounded number of rows at a time."""


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = pq.read_schema(path).names

    def read(self, names: list[str]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            if not file.metadata.num_rows:
                return
            first = next(file.iter_batches(64, columns=names))
            size = max(1, _PARQUET_CHUNK_BYTES * len(first) // max(first.nbytes, 16 * len(first)))
            done = 0
            for batch in file.iter_batches(size, columns=names):
                yield np.arange(done + 1, done + len(batch) + 1), [_plain(batch[name]) for name in names]
                done += len(batch)


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_string(column.type) or pa.types.is_string_view(column.type) or pa.types.is_null(column.type):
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
        if not self.files:
            raise InputError(f"{self.name} is empty. A table with no rows still needs its header line.")
        for file in self.files:
            for key in keys:
                _find_column(file, key)

    def has(self, name: str) -> bool:
        return any(name in file.names for file in self.files)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        names = list(dict.fromkeys(names))
        for file in self.files:
            try:
                for rows, columns in file.read([_find_column(file, name) for name in names]):
                    is_text = isinstance(file, DelimitedFile)
                    yield Chunk(file.path, rows, dict(zip(names, columns, strict=True)), is_text)
            except (pa.ArrowException, OSError) as error:
                raise _unreadable(file.path, error) from None

    def place(self, row: int, key: str) -> str:
        """Where row number `row` of the whole table is. Reads it again, so only for errors."""
        for chunk in self.chunks([key]):
            if row < len(chunk):
                return chunk.place(row)
            row -= len(chunk)
        raise IndexError(row)


def find_files(base: Path, pattern: str) -> list[Path]:
    path = base / Path(pattern).expanduser()
    if path.is_dir():  # Spark and Hadoop leave _SUCCESS and .crc files beside the data
        paths = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith((".", "_"))]
    elif path.exists():
        paths = [path]
    else:
        paths = [base / name for name in sorted(glob.glob(pattern, root_dir=base, recursive=True))]
    if not paths:
        raise InputError(f"No file matches {path}. Paths in graph.yaml are relative to it.")
    for found in paths:
        if not found.is_file():
            raise InputError(f"{found} is not a plain file. Name the table's files, with a glob if need be.")
    return paths


def _open(path: Path, keys: list[str], header: list[str] | None) -> TableFile:
    try:
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return ParquetFile(path) if is_parquet else DelimitedFile(path, keys, header)
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path}: {str(error).rstrip('.')}. Check that it is whole, and save it again.")


def _find_column(file: TableFile, name: str) -> str:
    count = file.names.count(name)
    if count > 1:
        raise InputError(f"{file.path} has {count} columns named {name!r}. Rename all but one.")
    if not count:
        raise InputError(
            f"{file.path} has no column {name!r}; it has {', '.join(map(repr, file.names[:20]))}. "
            "Rename the column, or name yours in graph.yaml (`columns:` if the file has no header)."
        )
    return name


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_large_string(column.type))


def first_true(mask: pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else int(index)
