"""Gives the columns that a label reads one SQL type each. Numbers and dates in text are read as `partition` does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.partition.tables.numbers import as_floats
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import (
    NULL_WORDS,
    TEXT,
    as_text,
    describe_value,
    filled,
    is_among,
    is_numeric,
    mask,
    matches,
    read_booleans,
    read_numbers,
)
from graphshard.partition.values.dates import NO_DATE, is_temporal
from graphshard.partition.values.times import MOST_DECIMALS, kinds_of, read_times

_INTEGER = pa.int64()
_NUMBER = pa.float64()
_DATE = pa.timestamp("us")
_BOOLEAN = pa.bool_()
_TRUTH_WORDS = ("true", "false", "t", "f")
_LEADING_ZERO = r"^0\d+$"  # as in a postal code
_EXACT_BELOW = 2**53


@dataclass(frozen=True)
class SqlColumns:
    """Some columns of a table with their types, and a remark on each that is text because of a few cells."""

    schema: pa.Schema
    remarks: list[str]

    @classmethod
    def of(cls, tables: Sequence[Table], names: list[str]) -> "SqlColumns":
        """Read the columns `names` once, and find the narrowest type that holds all cells of each."""
        types: dict[str, set[pa.DataType]] = {name: set() for name in names}
        remarks: dict[str, str] = {}
        chunks = (chunk for table in tables for chunk in table.chunks(names)) if names else ()
        for chunk in chunks:
            for name in names:
                if TEXT not in types[name]:
                    types[name] |= _types_of(chunk, name, remarks)
        return cls(pa.schema({name: _common_type(found) for name, found in types.items()}), list(remarks.values()))

    def read(self, chunk: Chunk) -> dict[str, pa.Array]:
        """The chunk's columns in their types, with null for each missing cell."""
        return {field.name: _converted(chunk, field.name, field.type) for field in self.schema}


def _types_of(chunk: Chunk, name: str, remarks: dict[str, str]) -> set[pa.DataType]:
    """The type that the chunk's cells need, or none if all are missing."""
    column = chunk.columns[name]
    cells = filled(column).drop_null()
    if not len(cells):
        return set()
    if is_text(column):
        return {_type_of_text(chunk, name, cells, remarks)}
    if is_temporal(column):
        return {_DATE}
    if pa.types.is_integer(column.type):
        return {TEXT if exact_integers(cells) is None else _INTEGER}
    return {_NUMBER if is_numeric(column) else column.type}


def _type_of_text(chunk: Chunk, name: str, cells: pa.Array, remarks: dict[str, str]) -> pa.DataType:
    """`cells` are the filled ones of the chunk's column."""
    if exact_integers(cells) is not None:
        return _INTEGER
    if pc.all(is_among(cells, _TRUTH_WORDS)).as_py():
        return _BOOLEAN
    if matches(cells, _LEADING_ZERO).any():
        return TEXT
    numbers = read_numbers(chunk, name)
    values = numbers.values[~np.isnan(numbers.values)]
    if not numbers.is_stray.any():
        return _INTEGER if ((values % 1 == 0) & (abs(values) < _EXACT_BELOW)).all() else _NUMBER

    is_date = kinds_of(chunk, name)["date"]
    if np.count_nonzero(is_date) + np.count_nonzero(mask(is_among(cells, NO_DATE))) == len(cells):
        return _DATE
    if 2 * len(values) > len(cells):
        remarks[name] = (
            f"{describe_value(chunk, name, int(numbers.is_stray.argmax()))}, which is no number, so the column is text "
            f'in --label. `try_cast("{name}" as double)` gives its numbers, and null for the rest.'
        )
    return TEXT


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    if types == {_INTEGER, _NUMBER}:
        return _NUMBER
    return next(iter(types)) if len(types) == 1 else TEXT


def _converted(chunk: Chunk, name: str, kind: pa.DataType) -> pa.Array:
    column = chunk.columns[name]
    if kind == TEXT:
        return as_text(chunk, name, column, NULL_WORDS)
    cells = filled(column)
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    if kind == _DATE:
        times = read_times(chunk, name, "date")
        return pa.array(times.whole * 10**6 + times.fraction // 10 ** (MOST_DECIMALS - 6), _DATE, mask=~times.known)
    if not is_text(column):
        return pa.array(as_floats(cells), from_pandas=True) if kind == _NUMBER else cells.cast(kind)

    integers = exact_integers(cells) if kind == _INTEGER else None
    if integers is not None:
        return integers
    values = read_booleans(chunk, name).values if kind == _BOOLEAN else read_numbers(chunk, name).values
    return pa.array(values, from_pandas=True).cast(kind)
