"""A table, wherever it is kept, read in chunks that know which file and row they came from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.config.sources import Frame, is_frame
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.columnar import FrameFile
from graphshard.partition.tables.decimals import NUMBER, NumberNotes, WrittenNumbers
from graphshard.partition.tables.dialect import header_of
from graphshard.partition.tables.opening import name_of_files, open_files
from graphshard.partition.tables.storage.location import reading
from graphshard.partition.tables.table_file import (
    KEY_JOINER,
    Origin,
    TableFile,
    Tally,
    joined_foreign_key,
)
from graphshard.partition.workers.group import Group

NumberReader = Callable[[str, pa.Array], pa.Array]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one of a table's files."""

    path: Origin
    rows: np.ndarray  # each row's number in the file, from 1; in a text file, its line
    columns: dict[str, pa.Array]
    separator: str  # empty unless the file is text
    table: "Table"
    number_reader: NumberReader | None  # without one, only numbers like -1234.5 are read

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_text(self) -> bool:
        """Whether the chunk is from a text file, which has no types, so that "7" may be a number."""
        return bool(self.separator)

    def with_plain_numbers(self, name: str, cells: pa.Array) -> pa.Array:
        """Text `cells` of a column, with numbers such as `$1,234.50` rewritten as `1234.50`, and null for others."""
        if self.number_reader:
            return self.number_reader(name, cells)
        return pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, None)

    def select(self, rows: slice | np.ndarray) -> "Chunk":
        """The rows in a slice or a boolean mask."""
        if isinstance(rows, slice):
            columns = {name: column[rows] for name, column in self.columns.items()}
        else:
            columns = {name: column.filter(rows) for name, column in self.columns.items()}
        return replace(self, rows=self.rows[rows], columns=columns)

    def place(self, index: int) -> str:
        """The file and line of the chunk's row `index`, for a message."""
        return f"{self.path}, {'line' if self.is_text else 'row'} {self.rows[index]}"


@dataclass(frozen=True)
class Notes:
    """What reading some of a table's rows has found. The last two are by the index of the file."""

    names_read: set[str]
    remarks: dict[str, str]
    decisions: dict[str, Any]
    tallies: dict[int, dict[int, Tally]]
    numbers: dict[int, NumberNotes]


class Table:
    """One table: in memory, or in one or more files. Each worker of its group has a run of its rows to read."""

    def __init__(
        self,
        base: Path,
        source: str | list[str] | Frame | TableFile,
        keys: list[str],
        header: list[str] | None,
        options: TextOptions | None = None,
        group: Group | None = None,
    ) -> None:
        """Open the table's files, and check that each has the columns `keys`.

        Args:
            base: The folder that relative paths start from.
            source: A path, folder, glob or URL, or a list of them; a table in memory; or a file that is open.
            keys: The columns that every file must have. A text file's header is found by them.
            header: The columns' names, for text files that have no header.
            options: How text files are written, where the user says so.
            group: The workers that open the table together. By default, this one alone.
        """
        self.options = options or TextOptions()
        self.group = group or Group()
        self._remarks: dict[str, str] = {}  # by topic
        self.files: list[TableFile]
        if isinstance(source, str | list):
            patterns = [source] if isinstance(source, str) else source
            self.name = name_of_files(base, patterns)
            single_keys = [key for key in keys if KEY_JOINER not in key]
            self.files, remarks = open_files(base, patterns, single_keys, header, self.options, self.group)
            for remark in remarks:
                self.remark(remark)
        else:
            source = Frame(source) if is_frame(source) else source
            self.files = [FrameFile(source) if isinstance(source, Frame) else source]
            self.name = str(self.files[0].path)
        if not self.files and not header:
            raise InputError(f"{self.name} is empty. A table with no rows still needs its header line.")

        self._headers = {file: header_of(tuple(file.names)) for file in self.files}
        self._distinct_headers = set(self._headers.values())
        self._origins = {file: _identity(file.path) for file in self.files}
        for file in self.files:
            for key in chain.from_iterable(map(self.parts_of, keys)):
                self._find_column(file, key)
        self.names = list(dict.fromkeys(name for file in self.files for name in file.names if name.strip()))
        self.about_rows = sum(file.rows for file in self.files)
        self.is_text = any(file.separator for file in self.files)
        self.names_read: set[str] = set()
        self.own_segments: list[range] = []  # of each file
        self._written_numbers: dict[int, WrittenNumbers] = {}  # by the index of the file
        self._decisions: dict[str, Any] = {}
        share_segments([self])

    @property
    def about_own_rows(self) -> int:
        own = zip(self.files, self.own_segments, strict=True)
        return sum(sum(file.segments[segments.start : segments.stop]) for file, segments in own)

    @property
    def columns_read(self) -> set[tuple[Origin, str]]:
        """Those of `columns` that one of `names_read` leads to."""
        found = {header: [header.find(name) for name in self.names_read] for header in self._distinct_headers}
        return {
            (self._origins[file], file.names[index])
            for file in self.files
            for indices in found[self._headers[file]]
            for index in indices
        }

    def decided(self, question: str, decide: Callable[[], Answer]) -> Answer:
        """The answer to a question about all rows. `decide` is called only the first time that it is asked.

        Each worker decides for itself, so `decide` must depend on the table alone.
        """
        if question not in self._decisions:
            self._decisions[question] = decide()
        answer: Answer = self._decisions[question]
        return answer

    def remark(self, text: str, topic: str | None = None) -> None:
        """Add `text` to `remarks`, once. Of those on one `topic`, that on the earliest rows is kept."""
        self._remarks.setdefault(topic or text, text)

    def has(self, name: str) -> bool:
        """Whether any file has a column that `name` may mean."""
        return all(map(self._has_column, self.parts_of(name)))

    def parts_of(self, name: str) -> list[str]:
        """The columns of a composite key such as `order|item_no`, which is read as one. Any other name is its own."""
        return [name] if self._has_column(name) else name.split(KEY_JOINER)

    def is_among(self, name: str, others: Sequence[str]) -> bool:
        """Whether `name` and any of `others` lead to the same column of a file."""
        for header in self._distinct_headers:
            columns = set(header.find(name))
            if columns and any(columns.intersection(header.find(other)) for other in others):
                return True
        return False

    def columns(self) -> list[tuple[Origin, str]]:
        """Every named column of every file."""
        return [(self._origins[file], name) for file in self.files for name in file.names if name.strip()]

    def remarks(self) -> list[str]:
        """What reading the table skipped or assumed."""
        of_files = [remark for file in self.files for remark in file.remarks()]
        numbers = [self._written_numbers[index] for index in sorted(self._written_numbers)]
        of_numbers = [remark for each in numbers for remark in each.remarks.values()]
        return [*self._remarks.values(), *of_files, *of_numbers]

    def notes(self) -> Notes:
        """What this worker knows from reading."""
        tallies = {index: dict(file.tallies) for index, file in enumerate(self.files) if file.tallies}
        numbers = {index: each.notes() for index, each in self._written_numbers.items()}
        return Notes(set(self.names_read), dict(self._remarks), dict(self._decisions), tallies, numbers)

    def add_notes(self, notes: Notes) -> None:
        """Take over those of another worker, or of an earlier run. Raises an InputError if they do not fit the rest."""
        self.names_read |= notes.names_read
        self._decisions = notes.decisions | self._decisions
        for topic, text in notes.remarks.items():
            self.remark(text, topic)
        for index, numbers in notes.numbers.items():
            self._numbers_of(index).add_notes(numbers)
        for index, tallies in notes.tallies.items():
            self.files[index].add_tallies(tallies)

    def agree(self) -> None:
        """Give every worker the notes of all. An exchange."""
        everyone = self.group.all_gather(self.notes())
        self._remarks = {}
        for notes in everyone:
            self.add_notes(notes)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The columns `names` of all rows, in chunks of bounded size. Every reading gives the same chunks."""
        return self._chunks(names, [range(len(file.segments)) for file in self.files])

    def own_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """This worker's run of `chunks`. The workers' runs follow each other in order of rank."""
        return self._chunks(names, self.own_segments)

    def place(self, row: int, key: str) -> str:
        """The file and line of the table's row number `row`. It reads the files again, so use it only for errors."""
        return place_among(self.chunks([key]), row)

    def _has_column(self, name: str) -> bool:
        return any(header.find(name) for header in self._distinct_headers)

    def _chunks(self, wanted: Sequence[str], segments: list[range]) -> Iterator[Chunk]:
        parts = {name: self.parts_of(name) for name in wanted}
        names = list(dict.fromkeys(chain.from_iterable(parts.values())))
        self.names_read.update(names)
        for index, file in enumerate(self.files):
            is_lacking = not file.rows and not all(self._headers[file].find(name) for name in names)
            if is_lacking or not segments[index]:
                continue
            columns = {name: self._find_column(file, name) for name in names}
            number_reader = self._number_reader(index, columns)
            with reading(file.path):
                for rows, values in file.read(list(columns.values()), segments[index]):
                    cells = dict(zip(names, values, strict=True))
                    for name in parts.keys() - cells.keys():
                        cells[name] = joined_foreign_key([cells[part] for part in parts[name]])
                    yield Chunk(file.path, rows, cells, file.separator, self, number_reader)

    def _numbers_of(self, index: int) -> WrittenNumbers:
        if index not in self._written_numbers:
            file = self.files[index]
            self._written_numbers[index] = WrittenNumbers(file, range(len(file.names)))
        return self._written_numbers[index]

    def _number_reader(self, index: int, columns: dict[str, int]) -> NumberReader:
        numbers = self._numbers_of(index)
        return lambda name, cells: numbers.plain(columns[name], cells)

    def _find_column(self, file: TableFile, name: str) -> int:
        found = self._headers[file].find(name)
        if len(found) > 1:
            both = " and ".join(repr(file.names[index]) for index in found)
            raise InputError(f"{file.path} has the columns {both}, and each could be {name!r}. Rename all but one.")
        if not found:
            raise InputError(
                f"{file.path} has no column {name!r}; it has {', '.join(map(repr, file.names[:20]))}. "
                "Rename the column, or name yours in graph.yaml (with `columns: [...]` if the file has no header)."
            )
        return found[0]


def share_segments(tables: Sequence[Table]) -> None:
    """Give each worker a run of the segments of `tables`, taken one after another, with about as many rows."""
    group = tables[0].group
    sizes = np.array([rows + 1 for table in tables for file in table.files for rows in file.segments])
    middles = np.cumsum(sizes) - sizes / 2
    first, end = np.searchsorted(middles * group.size // max(sizes.sum(), 1), [group.rank, group.rank + 1]).tolist()
    for table in tables:
        table.own_segments = []
        for file in table.files:
            count = len(file.segments)
            table.own_segments.append(range(count)[max(first, 0) : max(end, 0)])
            first -= count
            end -= count


def place_among(chunks: Iterable[Chunk], row: int) -> str:
    """The file and line of row number `row` of `chunks`."""
    for chunk in chunks:
        if row < len(chunk):
            return chunk.place(row)
        row -= len(chunk)
    raise IndexError(row)


def _identity(origin: Origin) -> Origin:
    """The same value for each way of naming one file."""
    return origin.resolve() if isinstance(origin, Path) else origin
