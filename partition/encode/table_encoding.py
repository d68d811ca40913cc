"""Chooses which columns of a table to encode, and gives their features as rows that are made as they are stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.config.spec import Encode
from graphshard.partition.encode.columns import encode
from graphshard.partition.encode.fit import Wish, fit_encoders
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.matrices import CHUNK_BYTES, Matrix, StreamedRows
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.work import Work

MAX_COLUMNS = 4096
_ROW_NUMBERS = ("Unnamed: 0", "__index_level_0__")  # as pandas saves its index


@dataclass(frozen=True)
class TableEncoding:
    owner: str  # the node type or edge set
    tables: Sequence[Table]  # read one after the other
    setting: Encode | None
    reserved: Sequence[str]  # columns with another role, which `auto` leaves alone
    labels: Sequence[str]  # columns that must not be encoded at all
    earlier: Sequence[Encoder] | None  # from --like

    def features(self, plain: Matrix | None, work: Work, fitted_rows: Mapping[str, np.ndarray]) -> Matrix | None:
        """The `plain` features, followed by the encoded columns. Some columns are fitted on `fitted_rows` alone."""
        origin = ", ".join(table.name for table in self.tables)
        wishes, rows = self._wishes(origin), 0
        if len(wishes) > MAX_COLUMNS:
            raise InputError(
                f"{origin} has {len(wishes):,} columns to encode, and the limit is {MAX_COLUMNS:,}. Give numbers "
                "that need no encoding as `features`."
            )

        def passes(stage: str, names: list[str]) -> Iterator[Chunk]:
            nonlocal rows
            work.watcher.stage(f"{stage} of {self.owner}", sum(table.about_rows for table in self.tables))
            rows = 0
            for chunk in self._chunks(names):
                yield chunk
                rows += len(chunk)
                work.advance(len(chunk))

        masks = {w.column: mask for w in wishes for name, mask in fitted_rows.items() if self._is(w.column, [name])}
        encoders = fit_encoders(wishes, passes, origin, work.remarks, masks)
        if not encoders:
            return plain
        columns = (plain.columns or [("features", plain.width)]) if plain else []
        columns = [*columns, *((encoder.name, encoder.width) for encoder in encoders)]
        width = sum(size for _, size in columns)
        values = StreamedRows((rows, width), lambda: self._rows(plain, encoders, width))
        return Matrix(values, f"{origin} (encoded)", columns, encoders)

    def _chunks(self, names: list[str]) -> Iterator[Chunk]:
        return (chunk for table in self.tables for chunk in table.chunks(names))

    def _rows(self, plain: Matrix | None, encoders: list[Encoder], width: int) -> Iterator[np.ndarray]:
        step = CHUNK_BYTES // (4 * width) + 1
        plain_pieces = (piece for _, piece in plain.chunks("float32")) if plain else iter(())
        waiting = np.empty((0, plain.width if plain else 0), np.float32)
        for whole in self._chunks([encoder.column for encoder in encoders]):
            for start in range(0, len(whole), step):
                chunk = whole.select(slice(start, start + step))
                rows, at = np.zeros((len(chunk), width), np.float32), waiting.shape[1]
                if plain:
                    while len(waiting) < len(chunk):
                        waiting = np.concatenate([waiting, next(plain_pieces)])
                    rows[:, :at], waiting = waiting[: len(chunk)], waiting[len(chunk) :]
                for encoder in encoders:
                    encode(chunk, encoder, rows[:, at : at + encoder.width])
                    at += encoder.width
                yield rows

    def _is(self, column: str, names: Sequence[str]) -> bool:
        return any(table.is_among(column, names) for table in self.tables)

    def _wishes(self, origin: str) -> list[Wish]:
        named = self.setting if isinstance(self.setting, dict) else {}
        if self.earlier is not None:
            wishes = self._wishes_like(self.earlier, named, origin)
        elif self.setting == "auto":
            wishes = [Wish(name) for name in self._free_columns()]
        else:
            wishes = [Wish(name, None if kind == "auto" else kind) for name, kind in named.items()]
        for wish in wishes if self.earlier or named else ():
            if self._is(wish.column, self.labels):
                raise InputError(
                    f"Column {wish.column!r} is the label of {self.owner}, so as a feature it would give the answer "
                    "away. Leave it out of `encode`."
                )
        return wishes

    def _free_columns(self) -> list[str]:
        files = [file for table in self.tables for file in table.files]
        header = next((file.names for file in files if file.rows), [])
        taken = {index for name in (*self.reserved, *self.labels) for index in matching_columns(header, name)}
        return [name for i, name in enumerate(header) if i not in taken and name.strip() and name not in _ROW_NUMBERS]

    def _wishes_like(self, earlier: Sequence[Encoder], named: Mapping[str, str], origin: str) -> list[Wish]:
        for encoder in earlier:
            if not any(table.has(encoder.column) for table in self.tables):
                raise InputError(
                    f"The --like graph encoded column {encoder.column!r} of {self.owner}, and "
                    f"{origin or 'this graph'} has no such column. Add it; its cells may be empty."
                )
        strict = set()
        for name, kind in named.items():
            match = next((encoder for encoder in earlier if self._is(name, [encoder.column])), None)
            if kind != "auto" and (match is None or match.kind != kind):
                raise InputError(
                    f"`encode` makes column {name!r} of {self.owner} a {kind}, but in the --like graph it was "
                    f"{f'a {match.kind}' if match else 'not encoded'}. Change `encode`, or drop --like."
                )
            strict |= {match.column} if match and kind != "auto" else set()
        return [Wish(each.column, each.kind if each.column in strict else None, each) for each in earlier]
