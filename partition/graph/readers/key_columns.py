"""Keeps a node table's foreign keys in a scratch file, so that the table is parsed once for all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.errors import InputError
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import filled, mask

Keys = tuple[np.ndarray, pa.Array]  # positions among a worker's rows of the table, and their keys


@dataclass(frozen=True)
class _Piece:
    """Where some rows and their keys lie in the file."""

    offset: int
    size: int
    schema: pa.Schema


@dataclass
class KeyColumns:
    """The foreign keys of a worker's own rows, by column."""

    _path: Path
    _given: dict[str, list[_Piece]]
    _doubtful: dict[str, list[_Piece]]
    _rows: int = 0

    @classmethod
    def empty(cls, names: list[str], path: Path) -> "KeyColumns":
        return cls(path, {name: [] for name in names}, {name: [] for name in names})

    def add(self, chunk: Chunk) -> None:
        """Store the keys of the table's next chunk."""
        if not self._given:
            return
        with open(self._path, "ab") as file:

            def store(pieces: list[_Piece], is_chosen: np.ndarray, keys: pa.Array) -> None:
                batch = pa.record_batch({"row": self._rows + np.flatnonzero(is_chosen), "key": keys})
                buffer = batch.serialize()
                pieces.append(_Piece(file.tell(), buffer.size, batch.schema))
                file.write(buffer)

            for name, given in self._given.items():
                cells = chunk.columns[name]
                is_given = mask(filled(cells).is_valid())
                if is_given.any():
                    store(given, is_given, read_keys(chunk, name, is_given))
                if is_text(cells):
                    is_doubtful = mask(pc.not_equal(cells, "")) & ~is_given
                    if is_doubtful.any():
                        store(self._doubtful[name], is_doubtful, cells.filter(is_doubtful))
        self._rows += len(chunk)

    def given(self, name: str) -> Iterator[Keys]:
        """The filled cells of column `name`, in pieces."""
        return self._read(self._given[name])

    def doubtful(self, name: str) -> Iterator[Keys]:
        """The cells that look like missing values but may be IDs, as `NA` may."""
        return self._read(self._doubtful[name])

    def _read(self, pieces: list[_Piece]) -> Iterator[Keys]:
        for piece in pieces:
            with open(self._path, "rb") as file:
                file.seek(piece.offset)
                batch = pa.ipc.read_record_batch(pa.py_buffer(file.read(piece.size)), piece.schema)
            yield np.asarray(batch["row"]), batch["key"]


def read_keys(chunk: Chunk, name: str, is_given: np.ndarray) -> pa.Array:
    """The given cells of column `name` as IDs."""
    chunk = replace(chunk, columns={name: chunk.columns[name]}).select(is_given)
    cells = chunk.columns[name]
    if not pa.types.is_floating(cells.type):
        return ids.id_column(chunk, name)
    # pandas saves integers with gaps as floats.
    whole = exact_integers(cells)
    exact_below = 2 ** (np.finfo(f"f{cells.type.byte_width}").nmant + 1)
    if whole is None or pc.max(pc.abs(cells)).as_py() >= exact_below:
        raise InputError(
            f"{chunk.path}: column {name!r} holds floats that are not exact integers, and keys must be integers or "
            "text. Save it as one of those."
        )
    return whole
