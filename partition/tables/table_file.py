"""What `Table` needs of each of its files, and a file whose columns or rows are changed by where it lies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.config.sources import Frame
from graphshard.partition.tables.storage.location import Location

Rows = tuple[np.ndarray, list[pa.Array]]  # line or row numbers, from 1, and columns
Origin = Location | Frame | str  # text names the table that a copy was made from
KEY_JOINER = "|"  # between the values of a composite key, and in `links` between its columns' names
_NO_KEY = ("", "\\N", "NULL")


def joined_key(columns: list[pa.Array]) -> pa.Array:
    """Several columns of IDs as one of text."""
    texts = [column.cast(pa.large_string()) for column in columns]
    escaped = [pc.replace_substring_regex(text, r"[\\|]", r"\\\0") for text in texts]
    return pc.binary_join_element_wise(*escaped, pa.scalar(KEY_JOINER, pa.large_string()))


def joined_foreign_key(columns: list[pa.Array]) -> pa.Array:
    """As `joined_key`, with null where any of the columns has a gap."""
    texts = [column.cast(pa.large_string()) for column in columns]
    gaps = pa.array(_NO_KEY, pa.large_string())
    return joined_key([pc.if_else(pc.is_in(text, gaps), None, text) for text in texts])


@dataclass
class Tally:
    """Counts the lines of each kind that reading some text skips or doubts."""

    counts: dict[str, int] = field(default_factory=dict)
    first_lines: dict[str, int] = field(default_factory=dict)

    def add(self, kind: str, lines: np.ndarray | list[int]) -> None:
        if len(lines):
            self._add(kind, len(lines), int(lines[0]))

    def merge(self, other: "Tally") -> None:
        for kind, count in other.counts.items():
            self._add(kind, count, other.first_lines[kind])

    def _add(self, kind: str, count: int, first_line: int) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + count
        self.first_lines[kind] = min(self.first_lines.get(kind, first_line), first_line)


class TableFile(Protocol):
    """A file is read in segments: runs of rows that a worker can read without the rest.

    The segments depend on the file alone, and no chunk spans two. So the chunks are the same on any number of hosts.
    """

    @property
    def path(self) -> Origin:
        """What messages call it."""

    @property
    def names(self) -> list[str]: ...

    @property
    def separator(self) -> str:
        """Empty if the file is not text."""

    @property
    def rows(self) -> int:
        """For a text file, an estimate."""

    @property
    def segments(self) -> list[int]:
        """About how many rows each segment has. There is at least one."""

    @property
    def tallies(self) -> dict[int, Tally]:
        """For each segment of text that has been read: the lines that it skipped or doubted."""

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        """The columns with these indices, in chunks of bounded size that are never empty."""

    def add_tallies(self, tallies: dict[int, Tally]) -> None:
        """Take over those of segments that were read elsewhere. Raises an InputError if they contradict each other."""

    def remarks(self) -> list[str]:
        """What reading skipped or assumed."""


class PartitionFile:
    """A file of a Hive folder or a Delta table. Some of its columns are constants, and rows may be deleted."""

    def __init__(
        self, file: TableFile, columns: Sequence[tuple[str, int | pa.Scalar]], is_kept: pa.Array | None = None
    ) -> None:
        """Each of `columns` is a name with a column's index in `file`, or with the value of every row.

        `is_kept` is False for each deleted row. Rows past its end are kept.
        """
        self._file = file
        self._sources = [source for _, source in columns]
        self._is_kept = is_kept
        self.path = file.path
        self.names = [name for name, _ in columns]
        self.separator = file.separator
        self.rows = file.rows if is_kept is None else file.rows - is_kept.false_count
        self.segments = file.segments
        self.tallies = file.tallies

    def add_tallies(self, tallies: dict[int, Tally]) -> None:
        self._file.add_tallies(tallies)

    def remarks(self) -> list[str]:
        return self._file.remarks()

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        sources = [self._sources[index] for index in columns]
        stored = [source for source in sources if isinstance(source, int)]
        for rows, arrays in self._file.read(stored, segments):
            by_index = dict(zip(stored, arrays, strict=True))
            cells = [by_index[s] if isinstance(s, int) else self._constant(s, len(rows)) for s in sources]
            if self._is_kept is None:
                yield rows, cells
                continue
            keep = np.ones(len(rows), np.bool_)
            listed = np.asarray(self._is_kept.slice(rows[0] - 1, len(rows)))
            keep[: len(listed)] = listed
            if keep.any():
                yield rows[keep], [column.filter(keep) for column in cells]

    def _constant(self, value: pa.Scalar, count: int) -> pa.Array:
        column = pa.repeat(value, count)
        if self.separator:  # every cell of a text file is text
            return column.cast(pa.large_string()).fill_null("")
        return column
