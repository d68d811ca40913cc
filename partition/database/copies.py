"""A table's copy in a scratch file, which is read as any other file of a table is."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.common.columns import exact_integers
from graphshard.partition.tables.table_file import Rows, Tally
from graphshard.partition.values.cells import TEXT
from graphshard.partition.workers.group import CHUNK_BYTES, Group

SEGMENT_BYTES = 8 << 20
_LEAST_ROW_BYTES = 16


@dataclass(eq=False)
class CopiedFile:
    """A `TableFile` whose segments are the batches of an Arrow file. Its columns there are named by their index."""

    path: str  # what messages call the original
    names: list[str]
    types: list[pa.DataType] = field(default_factory=list)  # that the stored columns are read as
    location: Path = Path()
    segments: list[int] = field(default_factory=lambda: [0])
    size: int = 0  # in memory
    separator: str = ""
    notes: list[str] = field(default_factory=list)
    tallies: dict[int, Tally] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(self.segments)

    @property
    def schema(self) -> pa.Schema:
        """A file's copy has one more column than `names`: the number that each row had in the file."""
        return pa.schema((str(index), kind) for index, kind in enumerate(self.types))

    def add_tallies(self, tallies: dict[int, Tally]) -> None:
        assert not tallies

    def remarks(self) -> list[str]:
        return self.notes

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        numbering = list(range(len(self.names), len(self.types)))
        first = sum(self.segments[: segments.start]) + 1
        for table in self.tables([*columns, *numbering], segments):
            rows = np.asarray(table[str(len(self.names))]) if numbering else np.arange(first, first + len(table))
            first += len(table)
            yield rows, [table[str(index)].chunk(0) for index in columns]

    def tables(self, columns: Iterable[int] | None = None, segments: range | None = None) -> Iterator[pa.Table]:
        """Some columns of some segments, by default all."""
        if not self.rows:
            return
        included = sorted(set(columns or range(len(self.types))))
        schema = pa.schema(self.schema.field(index) for index in included)
        options = pa.ipc.IpcReadOptions(included_fields=included, use_threads=False)
        wanted = range(len(self.segments)) if segments is None else segments
        with pa.OSFile(str(self.location)) as file, pa.ipc.open_file(file, options=options) as reader:
            for segment in wanted:
                yield pa.Table.from_batches([reader.get_batch(segment)]).cast(schema)

    def holding(self, tables: Iterable[pa.Table], folder: Path) -> "CopiedFile":
        """The same table with these rows, in a new file in `folder`."""
        location = folder.absolute() / f"copy-{secrets.token_hex(8)}.arrow"
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        segments = []
        size = 0
        with pa.OSFile(str(location), "wb") as file, pa.ipc.new_file(file, self.schema, options=options) as writer:
            for piece in joined(tables, SEGMENT_BYTES):
                piece_size = size_of(piece)
                size += piece_size
                for batch in piece.to_batches(ceil(len(piece) / max(1, piece_size // SEGMENT_BYTES))):
                    writer.write_batch(batch)
                    segments.append(len(batch))
        return replace(self, location=location, segments=segments or [0], size=size)

    def narrowed(self) -> "CopiedFile":
        """With integers for each column of text or floats that holds nothing else, as a CSV file's IDs are read."""
        types = list(self.types)
        for index, kind in enumerate(self.types):
            cells = (table.column(0) for table in self.tables([index]))
            if kind in (TEXT, pa.float64()) and all(exact_integers(each) is not None for each in cells):
                types[index] = pa.int64()
        return replace(self, types=types)


def size_of(table: pa.Table) -> int:
    return max(int(table.nbytes), _LEAST_ROW_BYTES * len(table))


def joined(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The same rows, in contiguous tables that each but the last have at least `size` bytes."""
    waiting: list[pa.Table] = []
    held = 0
    for table in filter(len, tables):
        waiting.append(table)
        held += size_of(table)
        if held >= size:
            yield _emptied(waiting)
            held = 0
    if waiting:
        yield _emptied(waiting)


def _emptied(tables: list[pa.Table]) -> pa.Table:
    """Join the tables, and empty that list so that their memory is freed."""
    whole = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    return whole


def spread(copy: CopiedFile, folder: Path, group: Group) -> CopiedFile:
    """Rank 0's `copy`, which every worker is given. One that cannot see its file gets it in `folder`. An exchange."""
    is_missing = not copy.location.exists()
    if not group.any(is_missing):
        return copy
    size = group.broadcast(copy.location.stat().st_size if group.rank == 0 else None)
    own = folder.absolute() / copy.location.name
    with open(own, "wb") if is_missing else nullcontext() as target:
        for offset in range(0, size, CHUNK_BYTES):
            block = np.fromfile(copy.location, np.uint8, CHUNK_BYTES, offset=offset) if group.rank == 0 else None
            block = group.broadcast(block)
            if target:
                target.write(block)
    return replace(copy, location=own) if is_missing else copy
