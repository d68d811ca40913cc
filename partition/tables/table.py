"""Tables in text and Parquet files, read in chunks that know which file and row they came from."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.files import is_out_of_room
from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.decimals import Decimals, WrittenNumbers, undecorated
from graphshard.partition.tables.delimited import DelimitedFile, Rows
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.file_lists import find_files

_PARQUET_CHUNK_BYTES = 16 << 20
NumberReader = Callable[[str, pa.Array], pa.Array]


@dataclass(frozen=True)
class Chunk:
    path: Path
    rows: np.ndarray  # each row's number in the file, from 1; in a text file, its line
    columns: dict[str, pa.Array]
    separator: str  # empty for Parquet
    table: "Table"
    number_reader: NumberReader | None = None
    written_number_reader: NumberReader | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_text(self) -> bool:
        """Whether the chunk is from a text file, which has no types, so that "7" may be a number."""
        return bool(self.separator)

    def with_decimal_points(self, name: str) -> pa.Array:
        """A column, with its numbers rewritten if a text file has them with decimal commas."""
        return self.number_reader(name, self.columns[name]) if self.number_reader else self.columns[name]

    def with_plain_numbers(self, name: str, cells: pa.Array) -> pa.Array:
        """Text `cells` of a column, with numbers such as `$1,234.50` rewritten as `1234.50`."""
        return self.written_number_reader(name, cells) if self.written_number_reader else undecorated(cells)

    def select(self, rows: slice | np.ndarray) -> "Chunk":
        """The rows in a slice or a boolean mask."""
        columns = {k: v[rows] if isinstance(rows, slice) else v.filter(rows) for k, v in self.columns.items()}
        return replace(self, rows=self.rows[rows], columns=columns)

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

    def __init__(
        self,
        base: Path,
        patterns: str | list[str],
        keys: list[str],
        header: list[str] | None,
        options: TextOptions | None = None,
    ) -> None:
        """`keys` are the columns that every file must have; `header` names those of a headerless file."""
        patterns = [patterns] if isinstance(patterns, str) else patterns
        self.options = options or TextOptions()
        self._remarks: list[str] = []
        paths = [path for pattern in patterns for path in find_files(base, pattern, self._remarks)]
        self.name = ", ".join(str(base / pattern) for pattern in patterns)
        if repeated := [path for path, count in Counter(paths).items() if count > 1]:
            self._remarks.append(f"{repeated[0]} is listed more than once, so its rows are read more than once.")
        self.files = [_open(path, keys, header, self.options) for path in paths if path.stat().st_size]
        if not self.files and not header:
            raise InputError(f"{self.name} is empty. A table with no rows still needs its header line.")
        self._keys = {file: [_find_column(file, key) for key in keys] for file in self.files}
        self.about_rows = sum(file.rows for file in self.files)
        self.is_text = any(file.separator for file in self.files)
        self.columns_read: set[tuple[Path, str]] = set()
        self._decimals: dict[tuple[Path, tuple[int, ...]], Decimals] = {}
        self._written_numbers: dict[Path, WrittenNumbers] = {}
        self._decisions: dict[str, str] = {}

    def decided(self, question: str, decide: Callable[[], str]) -> str:
        """The answer to a question about all rows, which `decide` is asked only once."""
        if question not in self._decisions:
            self._decisions[question] = decide()
        return self._decisions[question]

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.append(text)

    def has(self, name: str) -> bool:
        return any(matching_columns(file.names, name) for file in self.files)

    def is_among(self, name: str, others: Sequence[str]) -> bool:
        """Whether `name` and any of `others` lead to the same column of a file."""
        headers = [list(header) for header in {tuple(file.names) for file in self.files}]
        return any(
            set(matching_columns(h, name)) & set(matching_columns(h, other)) for h in headers for other in others
        )

    def columns(self) -> list[tuple[Path, str]]:
        """Every named column of every file, as in `columns_read`."""
        return [(file.path.resolve(), name) for file in self.files for name in file.names if name.strip()]

    def remarks(self) -> list[str]:
        """What reading the table skipped or assumed."""
        of_text = (remark for file in self.files if isinstance(file, DelimitedFile) for remark in file.remarks())
        deciders = [*self._decimals.values(), *self._written_numbers.values()]
        of_numbers = (remark for decimals in deciders for remark in decimals.remarks.values())
        return [*self._remarks, *of_text, *of_numbers]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        names = list(dict.fromkeys(names))
        for file in self.files:
            if file.rows or all(matching_columns(file.names, name) for name in names):
                columns = {name: _find_column(file, name) for name in names}
                self.columns_read.update((file.path.resolve(), file.names[index]) for index in columns.values())
                readers = self._number_readers(file, columns) if isinstance(file, DelimitedFile) else ()
                with reading(file.path):
                    for rows, values in file.read(list(columns.values())):
                        cells = dict(zip(names, values, strict=True))
                        yield Chunk(file.path, rows, cells, file.separator, self, *readers)

    def _number_readers(self, file: DelimitedFile, columns: dict[str, int]) -> tuple[NumberReader, NumberReader]:
        # With semicolons, a decimal comma in any column shows where the file is from.
        others = set(range(len(file.names))) - set(self._keys[file]) if file.separator == ";" else set()
        consulted = tuple(sorted({*columns.values(), *others}))
        decimals = self._decimals.setdefault((file.path, consulted), Decimals(file, consulted))
        written = self._written_numbers.setdefault(file.path, WrittenNumbers(file, range(len(file.names))))
        return (
            lambda name, cells: decimals.with_points(columns[name], cells),
            lambda name, cells: written.plain(columns[name], cells),
        )

    def place(self, row: int, key: str) -> str:
        """The file and line of the table's row number `row`. It reads the files again, so use it only for errors."""
        for chunk in self.chunks([key]):
            if row < len(chunk):
                return chunk.place(row)
            row -= len(chunk)
        raise IndexError(row)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_out_of_room(error):  # while a converted copy was written
            raise
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Check that it is there and whole.") from None


def _open(path: Path, keys: list[str], header: list[str] | None, options: TextOptions) -> ParquetFile | DelimitedFile:
    with reading(path):
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return ParquetFile(path) if is_parquet else DelimitedFile(path, keys, header, options)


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
