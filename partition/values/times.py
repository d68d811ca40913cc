"""Reads a column of times, which are dates or numbers, exactly."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, Clock
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import as_text, mask, number_text
from graphshard.partition.values.dates import ANY_DATE, COMPACT_DATE, is_temporal, read_dates

MOST_DECIMALS = 18
TIME_COLUMNS = ("time", "date", "timestamp")  # the names that a file of labels or queries may use
_MIXED = "A graph's times must be all dates or all numbers: write them alike."


@dataclass(frozen=True)
class Times:
    """Each time is `whole + fraction / 10**MOST_DECIMALS`, with a fraction of zero or more. Missing ones are 0."""

    whole: np.ndarray
    fraction: np.ndarray
    known: np.ndarray


def read_ticks(chunk: Chunk, name: str, clock: Clock) -> np.ndarray:
    """Column `name` as int64 ticks of `clock`, with `ALWAYS` for a missing cell.

    A time between two ticks is rounded up, so that the ticks strictly before it stay the same.
    Raises an InputError that names the first cell that is no time of the clock's kind.
    """
    times, scale = read_times(chunk, name, clock.kind), 10**clock.decimals
    for row in np.flatnonzero(np.abs(times.whole) >= MAX_TICKS // scale - 1)[:1]:
        raise _too_long(chunk, name, row, f"with the {clock.decimals} decimal(s) that the graph's times have")
    ticks = times.whole * scale - (-times.fraction // 10 ** (MOST_DECIMALS - clock.decimals))
    return np.where(times.known, ticks, ALWAYS)


def read_times(chunk: Chunk, name: str, kind: Literal["date", "number"]) -> Times:
    if kind == "date":
        dates = read_dates(chunk, name)
        times, is_stray = Times(dates.seconds, dates.nanos * 10**9, dates.is_date), dates.is_stray
    else:
        times, is_stray = _read_numbers(chunk, name)
    for row in np.flatnonzero(is_stray)[:1]:
        is_other_kind = kinds_of(chunk, name)["number" if kind == "date" else "date"][row]
        example = "2024-01-31 18:30:00" if kind == "date" else "1706725800"
        remedy = _MIXED if is_other_kind else f"Write it like {example}, or leave it empty."
        raise InputError(f"{describe_cell(chunk, name, row)}, which is not a {kind}. {remedy}")
    return times


def kinds_of(chunk: Chunk, name: str) -> dict[str, np.ndarray]:
    """Which cells look like a `date`, like a `number`, or like `either`, as 20240131 does."""
    column, none = chunk.columns[name], np.zeros(len(chunk), np.bool_)
    if is_temporal(column):
        return {"date": mask(column.is_valid()), "number": none, "either": none}
    cells = as_text(chunk, name, column)
    is_compact = mask(pc.match_substring_regex(cells, COMPACT_DATE))
    if _are_digits(cells):
        return {"date": none, "number": mask(cells.is_valid()) & ~is_compact, "either": is_compact}
    is_number = mask(number_text(chunk, name, cells).is_valid())
    is_date = mask(pc.match_substring_regex(cells, ANY_DATE)) | (is_compact & ~is_number)
    return {"date": is_date, "number": is_number & ~is_compact, "either": is_number & is_compact}


def describe_cell(chunk: Chunk, name: str, row: int) -> str:
    return f"{chunk.place(row)}: the time in column {name!r} is {str(chunk.columns[name][row])[:60]!r}"


def _are_digits(cells: pa.Array) -> bool:
    is_short = pc.less_equal(pc.binary_length(cells), 18)
    return bool(pc.all(pc.and_(pc.ascii_is_decimal(cells), is_short), min_count=0).as_py())


def _read_numbers(chunk: Chunk, name: str) -> tuple[Times, np.ndarray]:
    """The times, and which cells are filled but no numbers. A float counts as its shortest decimal."""
    column, none = chunk.columns[name], np.zeros(len(chunk), np.bool_)
    cells = as_text(chunk, name, column)
    if _are_digits(cells):
        whole = np.asarray(cells.cast(pa.int64()).fill_null(0))
        return Times(whole, np.zeros_like(whole), mask(cells.is_valid())), none
    plain = number_text(chunk, name, cells)
    known, plain = mask(plain.is_valid()), pc.ascii_ltrim(plain.fill_null("0"), "+")
    for row in np.flatnonzero(np.abs(np.asarray(plain.cast(pa.float64()))) >= MAX_TICKS)[:1]:
        raise _too_long(chunk, name, row, "even as a whole number")
    try:
        exact = plain.cast(pa.decimal128(37, MOST_DECIMALS))
    except pa.ArrowInvalid:
        raise InputError(
            f"{chunk.path}: a time in column {name!r} has over {MOST_DECIMALS} decimals, the limit. Round the times."
        ) from None
    whole = np.asarray(exact.cast(pa.int64(), safe=False))  # towards zero
    low_words = np.frombuffer(exact.buffers()[1], np.int64)[2 * exact.offset :: 2][: len(exact)]
    carry, fraction = np.divmod(low_words - whole * 10**MOST_DECIMALS, 10**MOST_DECIMALS)  # exact, though both wrap
    return Times(whole + carry, fraction, known), mask(cells.is_valid()) & ~known


def _too_long(chunk: Chunk, name: str, row: int, how: str) -> InputError:
    return InputError(
        f"{describe_cell(chunk, name, row)}, which does not fit 64 bits {how}. Round the times, subtract an offset, "
        "or correct this one."
    )
