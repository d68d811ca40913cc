"""Collects a table's label column, for nodes or for edges."""

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.spec import Threshold
from graphshard.partition.store.manifest import LabelKind
from graphshard.partition.tables.table import Chunk
from graphshard.partition.targets.labels import LabelRows, Place, from_column
from graphshard.partition.values.cells import read_numbers


class LabelColumn:
    def __init__(self, setting: str | Threshold) -> None:
        self._threshold = setting if isinstance(setting, Threshold) else None
        self.name = setting.column if isinstance(setting, Threshold) else setting
        self._chunks: list[pa.Array] = []
        self._untyped = False

    def add(self, chunk: Chunk) -> None:
        self._untyped |= chunk.is_text
        if (threshold := self._threshold) is None:
            self._chunks.append(chunk.with_decimal_points(self.name))
            return
        numbers = read_numbers(chunk, self.name)
        for row in np.flatnonzero(numbers.is_stray)[:1]:
            raise InputError(
                f"{chunk.place(row)}: the label is {str(chunk.columns[self.name][row])!r}, and `below` or `above` "
                "needs a number. Correct it or leave it empty."
            )
        holds = numbers.values > threshold.above if threshold.below is None else numbers.values < threshold.below
        self._chunks.append(pa.array(np.where(np.isnan(numbers.values), -1, holds).astype(np.int32)))

    def finish(self, kind: LabelKind | None, origin: str, place: Place) -> LabelRows | None:
        """None if no row has a label."""
        chunks, self._chunks = self._chunks, []
        if not chunks:
            return None
        if self._threshold:
            if kind not in (None, "class"):
                raise InputError(f"`below` and `above` make two classes in {origin}, not {kind}. Drop the label kind.")
            codes = np.asarray(pa.concat_arrays(chunks))
            return LabelRows("class", [0, 1], codes, codes >= 0) if (codes >= 0).any() else None
        # A file without any label may have been saved with any type.
        tables = [pa.table({"label": pa.nulls(len(c)) if c.null_count == len(c) else c}) for c in chunks]
        try:
            column = pa.concat_tables(tables, promote_options="permissive")["label"].combine_chunks()
        except pa.ArrowException:
            raise InputError(f"The files of {origin} hold labels of different types. Save them alike.") from None
        del chunks, tables
        return from_column(column, kind, self._untyped, place)
