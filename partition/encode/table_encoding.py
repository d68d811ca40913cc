"""Chooses which columns of a table to encode, and gives their features as rows that are made as they are stored."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.spec import Encode
from graphshard.partition.encode.features import feature_writer
from graphshard.partition.encode.fit import ColumnRequest, fit_encoders
from graphshard.partition.encode.rows import Piece, RowFacts
from graphshard.partition.encode.sentences import with_text_model
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.matrices import CHUNK_BYTES, Matrix, StreamedRows
from graphshard.partition.tables.table import Chunk, Notes, Table
from graphshard.partition.work import Work

__all__ = ["RowFacts", "TableEncoding"]

MAX_COLUMNS = 4096
_ENOUGH_ROWS = 20_000
_JOINED_BYTES = 32 << 20
_ROW_NUMBERS = ("Unnamed: 0", "__index_level_0__")  # as pandas saves its index


@dataclass(frozen=True)
class TableEncoding:
    owner: str  # the node type or edge set
    tables: Sequence[Table]  # read one after the other
    setting: Encode | None
    reserved: Sequence[str]  # columns with another role, which `auto` leaves alone
    labels: Sequence[str]  # columns that must not be encoded at all
    earlier: Sequence[Encoder] | None  # from --like

    def features(
        self, plain: Matrix | None, work: Work, facts: RowFacts, text_model: str | None = None
    ) -> Matrix | None:
        """A collective: for this worker's rows, the `plain` features followed by the encoded columns."""
        requests = [replace(request, prefers_text=bool(text_model)) for request in self._requests()]
        if len(requests) > MAX_COLUMNS:
            raise InputError(
                f"{self._origin} has {len(requests):,} columns to encode, and the limit is {MAX_COLUMNS:,}. Give "
                "numbers that need no encoding as `features`."
            )
        # A node type and an edge set may have one name, but not the same roles for their columns.
        stage = f"encoders-{self.owner}-{zlib.crc32(repr(self.reserved).encode()):08x}"
        encoders, row_count, notes = work.stages.run(stage, lambda _: self._fit(requests, work, facts))
        for table, of_table in zip(self.tables, notes, strict=True):
            table.add_notes(of_table)
        if not encoders:
            return plain
        encoders = [with_text_model(encoder, text_model, self.earlier is not None) for encoder in encoders]
        checksums = tuple(encoder.text_checksum for encoder in encoders)
        if len(set(work.group.all_gather(checksums))) > 1:
            raise InputError(f"The text model {text_model} differs between the hosts. Give each a copy of one folder.")
        columns = []
        if plain:
            columns += plain.columns or [("features", plain.width)]
        columns += [(encoder.name, encoder.width) for encoder in encoders]
        width = sum(size for _, size in columns)
        values = StreamedRows((row_count, width), lambda: self._rows(plain, encoders, facts, width))
        return Matrix(values, f"{self._origin} (encoded)", columns, encoders)

    def _fit(
        self, requests: list[ColumnRequest], work: Work, facts: RowFacts
    ) -> tuple[list[Encoder], int, list[Notes]]:
        """A collective: the encoders, the count of own rows, and what the tables noted while being read."""
        row_count = 0

        def passes(stage: str, names: list[str]) -> Iterator[Piece]:
            nonlocal row_count
            work.watcher.stage(f"{stage} of {self.owner}", sum(table.about_rows for table in self.tables))
            row_count = 0
            for chunk in self._chunks(names):
                yield Piece.of(chunk, row_count, facts)
                row_count += len(chunk)
                work.advance(len(chunk))

        encoders, remarks = fit_encoders(requests, passes, facts, self._origin, work.group)
        work.remarks += remarks
        if encoders and facts.clock and facts.blank_until is not None:
            blank_until = float(facts.in_seconds(np.array(facts.blank_until)))
            encoders = [encoder.model_copy(update={"blank_until": blank_until}) for encoder in encoders]
            work.remarks.append(
                f"{self._origin} begins late, so its encoders were fitted on its own first rows, up to "
                f"{facts.clock.format(facts.blank_until)}, whose encoded features are 0. To encode those too, give "
                "--val-from."
            )
        return encoders, row_count, [table.notes() for table in self.tables]

    @property
    def _origin(self) -> str:
        return ", ".join(table.name for table in self.tables)

    def _chunks(self, names: list[str]) -> Iterator[Chunk]:
        """The own chunks. Those of a wide table have few rows, and are joined: each costs time for each column."""
        waiting: list[Chunk] = []
        size = 0
        for chunk in chain.from_iterable(table.own_chunks(names) for table in self.tables):
            if waiting and (size >= _JOINED_BYTES or not _continues(waiting, chunk)):
                yield _joined(waiting)
                waiting = []
                size = 0
            waiting.append(chunk)
            size += sum(column.nbytes for column in chunk.columns.values())
        if waiting:
            yield _joined(waiting)

    def _rows(self, plain: Matrix | None, encoders: list[Encoder], facts: RowFacts, width: int) -> Iterator[np.ndarray]:
        """The table's feature rows, in pieces of bounded size."""
        step = CHUNK_BYTES // (4 * width) + 1
        plain_rows = _RowQueue(plain) if plain else None
        bounds = np.cumsum([plain.width if plain else 0, *(encoder.width for encoder in encoders)])
        spans = [slice(first, last) for first, last in pairwise(bounds)]
        blank_until = encoders[0].blank_until  # a table's encoders were all fitted on the same rows
        done = 0
        for chunk in self._chunks([encoder.column for encoder in encoders]):
            piece = Piece.of(chunk, done, facts)
            writers = [feature_writer(piece, encoder) for encoder in encoders]
            for start in range(0, len(chunk), step):
                rows = np.zeros((min(step, len(chunk) - start), width), np.float32)
                if plain_rows:
                    rows[:, : plain_rows.width] = plain_rows.take(len(rows))
                for write, span in zip(writers, spans, strict=True):
                    write(start, rows[:, span])
                if blank_until is not None and facts.ticks is not None:
                    times = facts.in_seconds(facts.ticks[done + start : done + start + len(rows)])
                    rows[times <= blank_until, bounds[0] :] = 0
                yield rows
            done += len(chunk)

    def _is_among(self, column: str, names: Sequence[str]) -> bool:
        return any(table.is_among(column, names) for table in self.tables)

    def _requests(self) -> list[ColumnRequest]:
        if self.earlier is None and self.setting == "auto":
            return [ColumnRequest(name) for name in self._free_columns()]
        named = self.setting if isinstance(self.setting, dict) else {}
        if self.earlier is not None:
            requests = self._requests_like(self.earlier, named)
        else:
            requests = [
                ColumnRequest(name, None if kind == "auto" else kind, is_chosen=True) for name, kind in named.items()
            ]
        for request in requests:
            if self._is_among(request.column, self.labels):
                raise InputError(
                    f"Column {request.column!r} is the label of {self.owner}, so as a feature it would give the "
                    "answer away. Leave it out of `encode`."
                )
        return requests

    def _free_columns(self) -> list[str]:
        files = [file for table in self.tables for file in table.files]
        header = next((file.names for file in files if file.rows), [])
        taken = {index for name in (*self.reserved, *self.labels) for index in matching_columns(header, name)}
        return [name for i, name in enumerate(header) if i not in taken and name.strip() and name not in _ROW_NUMBERS]

    def _requests_like(self, earlier: Sequence[Encoder], named: Mapping[str, str]) -> list[ColumnRequest]:
        for encoder in earlier:
            if not any(table.has(encoder.column) for table in self.tables):
                raise InputError(
                    f"The --like graph encoded column {encoder.column!r} of {self.owner}, and "
                    f"{self._origin or 'this graph'} has no such column. Add it; its cells may be empty."
                )
        by_column = {encoder.column: encoder for encoder in earlier}
        with_given_kind = set()
        for name, kind in named.items():
            if kind == "auto":
                continue
            match = by_column.get(name) or next((e for e in earlier if self._is_among(name, [e.column])), None)
            if match is None or match.kind != kind:
                before = f"a {match.kind}" if match else "not encoded"
                raise InputError(
                    f"`encode` makes column {name!r} of {self.owner} a {kind}, but in the --like graph it was "
                    f"{before}. Change `encode`, or drop --like."
                )
            with_given_kind.add(match.column)
        return [
            ColumnRequest(encoder.column, encoder.kind if encoder.column in with_given_kind else None, earlier=encoder)
            for encoder in earlier
        ]


def _continues(chunks: list[Chunk], following: Chunk) -> bool:
    """Whether `chunks` have too few rows, and `following` is the next of the same file."""
    last = chunks[-1]
    is_next = following.table is last.table and following.path == last.path and following.rows[0] > last.rows[-1]
    return is_next and sum(map(len, chunks)) < _ENOUGH_ROWS


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    columns = {name: pa.concat_arrays([chunk.columns[name] for chunk in chunks]) for name in chunks[0].columns}
    return replace(chunks[0], rows=np.concatenate([chunk.rows for chunk in chunks]), columns=columns)


class _RowQueue:
    """Gives out a matrix's rows in order, in pieces of any size."""

    def __init__(self, matrix: Matrix) -> None:
        self.width = matrix.width
        self._pieces = (piece for _, piece in matrix.chunks("float32"))
        self._waiting = np.empty((0, matrix.width), np.float32)

    def take(self, count: int) -> np.ndarray:
        while len(self._waiting) < count:
            self._waiting = np.concatenate([self._waiting, next(self._pieces)])
        taken = self._waiting[:count]
        self._waiting = self._waiting[count:]
        return taken
