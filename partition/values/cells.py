"""Missing values, booleans and numbers in a column, however they are spelt."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.tables.decimals import MISSING_NUMBERS
from graphshard.partition.tables.numbers import NUMBER
from graphshard.partition.tables.table import Chunk

MISSING = ("", "\\n", *MISSING_NUMBERS, "nat", "-", "?", "0000-00-00", "0000-00-00 00:00:00")
TRUE, FALSE = ("true", "t", "yes", "y"), ("false", "f", "no", "n")
TEXT = pa.large_string()


@dataclass(frozen=True)
class Scalars:
    """A column as float64. A stray is a filled cell that could not be read; it is NaN, like a missing one."""

    values: np.ndarray
    is_stray: np.ndarray


def mask(flags: pa.Array) -> np.ndarray:
    """An Arrow boolean column as a NumPy one, with False for null."""
    return np.asarray(flags.fill_null(False))


def is_among(cells: pa.Array, words: tuple[str, ...]) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), pa.array(words, TEXT))


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_numeric(column: pa.Array) -> bool:
    return any(test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def filled(column: pa.Array) -> pa.Array:
    """The column with null for each missing value, and its text trimmed."""
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        return pc.if_else(pc.is_nan(column), None, column)
    if not is_text(column):
        return column
    if not pc.all(pc.string_is_ascii(column), min_count=0).as_py():
        is_fullwidth = pc.match_substring_regex(column, r"[\x{ff01}-\x{ff5e}]")  # as East Asian keyboards type digits
        column = pc.if_else(is_fullwidth, pc.utf8_normalize(column, "NFKD"), column)
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(is_among(column, MISSING), None, column)


def as_text(chunk: Chunk, name: str, column: pa.Array) -> pa.Array:
    """`column`, which comes from the chunk's column `name`, as text with null for each missing value."""
    try:
        return filled(column if is_text(column) else filled(column).cast(TEXT))
    except pa.ArrowException:
        raise InputError(
            f"{chunk.path}: column {name!r} holds {chunk.columns[name].type}. Save it as text, numbers or dates, "
            "or leave it out."
        ) from None


def number_text(chunk: Chunk, name: str, cells: pa.Array) -> pa.Array:
    """The text `cells` of column `name` as plain numbers such as `-1234.5`, with null for anything else."""
    plain = chunk.with_plain_numbers(name, cells)
    return pc.if_else(pc.match_substring_regex(plain, NUMBER), plain, None)


def read_numbers(chunk: Chunk, name: str) -> Scalars:
    column = chunk.columns[name]
    if is_numeric(column) or pa.types.is_boolean(column.type):
        cells = filled(column)
        values = np.asarray(cells.cast(pa.float64(), safe=False).fill_null(np.nan))
    else:
        cells = as_text(chunk, name, column)
        values = np.asarray(number_text(chunk, name, cells).cast(pa.float64()).fill_null(np.nan))
        values = np.where(mask(pc.ends_with(cells, "%")), values / 100, values)
    is_usable = np.abs(values) <= np.finfo(np.float32).max
    return Scalars(np.where(is_usable, values, np.nan), mask(cells.is_valid()) & ~is_usable)


def read_booleans(chunk: Chunk, name: str) -> Scalars:
    cells = as_text(chunk, name, chunk.columns[name])
    is_true, is_false = mask(is_among(cells, (*TRUE, "1", "1.0"))), mask(is_among(cells, (*FALSE, "0", "0.0")))
    return Scalars(np.where(is_true | is_false, is_true, np.nan), mask(cells.is_valid()) & ~(is_true | is_false))
