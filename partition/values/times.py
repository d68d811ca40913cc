"""Reads a column of times, which are dates or numbers, exactly."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS
from graphshard.partition.tables.numbers import as_floats
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import as_text, is_among, mask, matches
from graphshard.partition.values.date_forms import ANY_DATE, COMPACT_DATE
from graphshard.partition.values.dates import NO_DATE, Dates, is_temporal, read_dates
from graphshard.partition.values.placeholders import SUSPECT_DAYS, PlaceholderSearch, days_of, is_impossible

MOST_DECIMALS = 18
TIME_COLUMNS = ("time", "date", "timestamp")  # the names that any file of labels or queries may use
_MIXED = "A graph's times must be all dates or all numbers: write them alike."
_SPREADSHEET_DAY = r"[2-5]\d{4}([.,]\d+)?"
# The start and the end of 9999-12-31 and the start of 0001-01-01, as Unix times in s, ms and us.
_PLACEHOLDER_NUMBERS = [
    *(seconds * 10**decimals for seconds in (253402214400, 253402300799, -62135596800) for decimals in (0, 3, 6)),
    253402300799999,
    253402300799999999,
]


@dataclass(frozen=True)
class Times:
    """Each time is `whole + fraction / 10**MOST_DECIMALS`, with a fraction of zero or more."""

    whole: np.ndarray
    fraction: np.ndarray
    known: np.ndarray  # False for an empty cell or a placeholder, whose time is 0
    is_day: np.ndarray  # a date with no time of day, whose time is the day's start


def read_times(chunk: Chunk, name: str, kind: Literal["date", "number"]) -> Times:
    """Column `name` as times. Raises an InputError that names the first cell that is no time of this kind."""
    times, is_stray = _read_dates(chunk, name) if kind == "date" else _read_numbers(chunk, name)
    for row in np.flatnonzero(is_stray)[:1]:
        is_other_kind = kinds_of(chunk, name)["number" if kind == "date" else "date"][row]
        example = "2024-01-31 18:30:00" if kind == "date" else "1706725800"
        remedy = _MIXED if is_other_kind else f"Write it like {example}, or leave it empty."
        if kind == "date" and re.fullmatch(_SPREADSHEET_DAY, str(chunk.columns[name][row])):
            remedy += " If it is a spreadsheet's day number, format the cells as dates and save the file again."
        raise InputError(f"{describe_cell(chunk, name, row)}, which is not a {kind}. {remedy}")
    return times


def scaled_ticks(times: Times, chunk: Chunk, name: str, decimals: int) -> np.ndarray:
    """The `times` of column `name` as int64 ticks of `10**-decimals`, with `ALWAYS` where they are not known.

    A time between two ticks is rounded up, so that the ticks strictly before it stay the same.
    With negative `decimals`, a tick is several units.
    """
    if decimals < 0:
        whole = times.whole + (times.fraction > 0)
        return np.where(times.known, -(-whole // 10**-decimals), ALWAYS)
    scale = 10**decimals
    for row in np.flatnonzero(np.abs(times.whole) >= MAX_TICKS // scale - 1)[:1]:
        raise _too_long(chunk, name, row, f"with the {decimals} decimal(s) that the graph's times have")
    ticks = times.whole * scale - (-times.fraction // 10 ** (MOST_DECIMALS - decimals))
    return np.where(times.known, ticks, ALWAYS)


def kinds_of(chunk: Chunk, name: str) -> dict[str, np.ndarray]:
    """Which cells look like a `date`, like a `number`, or like `either`, as 20240131 does."""
    column = chunk.columns[name]
    none = np.zeros(len(chunk), np.bool_)
    if is_temporal(column):
        return {"date": mask(column.is_valid()), "number": none, "either": none}
    cells = as_text(chunk, name, column)
    is_compact = matches(cells, COMPACT_DATE) | mask(pc.equal(cells, NO_DATE[0]))
    if _are_digits(cells):
        return {"date": none, "number": mask(cells.is_valid()) & ~is_compact, "either": is_compact}
    is_number = mask(chunk.with_plain_numbers(name, cells).is_valid())
    is_date = matches(cells, ANY_DATE) | (is_compact & ~is_number)
    return {"date": is_date, "number": is_number & ~is_compact, "either": is_number & is_compact}


def describe_cell(chunk: Chunk, name: str, row: int) -> str:
    """The start of a message about one time."""
    return f"{chunk.place(row)}: the time in column {name!r} is {str(chunk.columns[name][row])[:60]!r}"


def _read_dates(chunk: Chunk, name: str) -> tuple[Times, np.ndarray]:
    """The times, and which cells are filled but no dates."""
    table = chunk.table
    dates = read_dates(chunk, name)
    days = days_of(dates.seconds)
    is_placeholder = is_impossible(days)
    if (dates.is_date & np.isin(days, SUSPECT_DAYS)).any():
        is_placeholder |= np.isin(days, table.decided(f"placeholders {name}", lambda: _placeholders(table, name)))
    is_placeholder &= dates.is_date
    _remark_on_placeholders(chunk, name, is_placeholder)
    known = dates.is_date & ~is_placeholder

    # pandas and spreadsheets save a column of days as midnights.
    is_day = dates.is_day & known
    may_be_days = (known & ~is_day).any() and _are_midnights(dates)
    if may_be_days and table.decided(f"midnights {name}", lambda: _holds_midnights(table, name)):
        is_day = known
    return Times(dates.seconds * known, dates.nanos * 10**9 * known, known, is_day), dates.is_stray


def _placeholders(table: Table, name: str) -> list[int]:
    search = PlaceholderSearch()
    for chunk in table.chunks([name]):
        dates = read_dates(chunk, name)
        days = days_of(dates.seconds[dates.is_date])
        search.add(days[~is_impossible(days)])
    return search.placeholders()


def _are_midnights(dates: Dates) -> bool:
    return bool((dates.is_midnight | ~dates.is_date | is_impossible(days_of(dates.seconds))).all())


def _holds_midnights(table: Table, name: str) -> bool:
    return all(_are_midnights(read_dates(chunk, name)) for chunk in table.chunks([name]))


def _remark_on_placeholders(chunk: Chunk, name: str, is_placeholder: np.ndarray) -> None:
    if is_placeholder.any():
        row = int(np.argmax(is_placeholder))
        first = chunk.table.decided(f"first placeholder {name}", lambda: describe_cell(chunk, name, row))
        chunk.table.remark(
            f"{first}, which stands for no time. Such cells count as empty.", topic=f"placeholder {name}"
        )


def _are_digits(cells: pa.Array) -> bool:
    is_short = pc.less_equal(pc.binary_length(cells), 18)
    return bool(pc.all(pc.and_(pc.ascii_is_decimal(cells), is_short), min_count=0).as_py())


def _read_numbers(chunk: Chunk, name: str) -> tuple[Times, np.ndarray]:
    """The times, and which cells are filled but no numbers. A float counts as its shortest decimal."""
    cells = as_text(chunk, name, chunk.columns[name])
    if _are_digits(cells):
        is_number = mask(cells.is_valid())
        is_stray = np.zeros(len(chunk), np.bool_)
        whole = np.asarray(cells.cast(pa.int64()).fill_null(0))
        fraction = np.zeros_like(whole)
    else:
        plain = chunk.with_plain_numbers(name, cells)
        is_number = mask(plain.is_valid())
        is_stray = mask(cells.is_valid()) & ~is_number & ~mask(is_among(cells, ("inf", "-inf", *NO_DATE)))
        for row in np.flatnonzero(np.abs(as_floats(plain)) >= MAX_TICKS)[:1]:
            raise _too_long(chunk, name, row, "even as a whole number")
        whole, fraction = _exact_parts(pc.ascii_ltrim(plain.fill_null("0"), "+"))

    is_placeholder = np.isin(whole, _PLACEHOLDER_NUMBERS)
    _remark_on_placeholders(chunk, name, is_placeholder)
    known = is_number & ~is_placeholder
    return Times(whole * known, fraction * known, known, np.zeros(len(chunk), np.bool_)), is_stray


def _exact_parts(plain: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Text such as `-1.25` as the `whole` and the `fraction` of `Times`. Decimals past the last are cut off."""
    # Arrow cannot scale what is far below the last decimal.
    plain = pc.if_else(np.abs(as_floats(plain)) < 10.0**-MOST_DECIMALS, "0", plain)
    plain = pc.replace_substring_regex(plain, rf"^(-?\d*\.\d{{{MOST_DECIMALS}}})\d+$", r"\1")
    exact = plain.cast(pa.decimal128(37, MOST_DECIMALS), safe=False)
    whole = np.asarray(exact.cast(pa.int64(), safe=False))  # towards zero
    low_words = np.frombuffer(exact.buffers()[1], np.int64)[2 * exact.offset :: 2][: len(exact)]
    carry, fraction = np.divmod(low_words - whole * 10**MOST_DECIMALS, 10**MOST_DECIMALS)  # exact, though both wrap
    return whole + carry, fraction


def _too_long(chunk: Chunk, name: str, row: int, how: str) -> InputError:
    return InputError(
        f"{describe_cell(chunk, name, row)}, which does not fit 64 bits {how}. Round the times, subtract an offset, "
        "or correct this one."
    )
