"""The times in a file of labels or queries: which column has them, and their ticks on the graph's clock."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Context, Decimal
from typing import Literal

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.store.manifest import MAX_TICKS, NEVER, UNIT_DECIMALS, Clock, Features, Manifest, TimeUnit
from graphshard.partition.tables.numbers import as_floats
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import as_text, matches, name_words
from graphshard.partition.values.date_forms import ANY_DATE, COMPACT_DATE, DAY
from graphshard.partition.values.dates import is_temporal, read_dates
from graphshard.partition.values.times import (
    TIME_COLUMNS,
    Times,
    describe_cell,
    kinds_of,
    read_times,
    scaled_ticks,
)

_UNIX_SECONDS = (6 * 10**8, 42 * 10**8)  # 1989 to 2103
_TIME_NAME = re.compile(r"(^|_)(t|ts|time|timestamp|date|datetime|when|as_?of|cutoff|snapshot)(_|$)|_at$")
_PERIOD_NAME = re.compile(r"^(at|hour|day|week|month|quarter|year|period|step|time_?step|round)$")
_SAMPLE_ROWS = 1000
_YEAR = 365 * DAY
_OTHER_SCALE = 100  # times that differ by this factor are not of one unit
# In UTC, and from years that hold no placeholder.
_PLAIN_DATE = re.compile(r"20([012]\d|3[0-7])-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?", re.ASCII)
_PLAIN_TYPES = (pa.int64(), pa.float64(), pa.large_string())
_SMALL_NUMBERS = 10**7  # fewer digits than a date like 20240131 has
_FEW_ROWS = 100
_EXACT = Context(prec=60)


def unix_unit(time: float) -> TimeUnit | None:
    """The unit in which `time` is a Unix time of our era, if there is one."""
    low, high = _UNIX_SECONDS
    for unit, decimals in UNIT_DECIMALS.items():
        if low * 10**decimals <= time < high * 10**decimals:
            return unit
    return None


def feature_sources(features: Features | None) -> list[str]:
    """The columns that these features were made from."""
    if features is None:
        return []
    return [name for name, _ in features.columns] + [encoder.column for encoder in features.encoders]


def named_time_column(table: Table, graph: Manifest, own: str = "") -> str | None:
    """The column that is called `time`, `date` or `timestamp`; or else as one of the graph's time columns.

    `own` is the graph's name for the times of these very seeds. Raises an InputError if two columns could be meant.
    """
    found = _present(table, TIME_COLUMNS)
    if found != ["time"]:
        found = _present(table, [*found, own] if own else found) or _present(table, graph.time_columns)
    if len(found) > 1:
        raise InputError(
            f"{table.name} has both {found[0]!r} and {found[1]!r}. Name the column of the rows' times `time`, and "
            "give the other a name of its own."
        )
    return found[0] if found else None


def _present(table: Table, names: Sequence[str]) -> list[str]:
    """Those of `names` that the table has, with one name for each column."""
    found: list[str] = []
    for name in names:
        if table.has(name) and not table.is_among(name, found):
            found.append(name)
    return found


def suspected_time_column(table: Table, used: Sequence[str], clock: Clock | None) -> str | None:
    """A column besides those `used` that seems to hold the rows' times, by its name or by its first cells."""
    names = [name for name in table.names if not table.is_among(name, used)]
    chunk = next(table.chunks(names), None) if names else None
    if chunk is None:
        return None
    return next((name for name in names if _may_hold_times(chunk.select(slice(_SAMPLE_ROWS)), name, clock)), None)


def _may_hold_times(chunk: Chunk, name: str, clock: Clock | None) -> bool:
    column = chunk.columns[name]
    if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
        return False
    cells = as_text(chunk, name, column).drop_null()
    if not len(cells):
        return False
    if is_temporal(column) or matches(cells, f"{ANY_DATE}|{COMPACT_DATE}").mean() > 0.9:
        return clock is None or not _precedes_graph(chunk, name, clock)
    words = name_words(name)
    if _TIME_NAME.search(words):
        return True
    return clock is not None and (bool(_PERIOD_NAME.search(words)) or _are_unix_times_of_graph(cells, clock))


def _precedes_graph(chunk: Chunk, name: str, clock: Clock) -> bool:
    """Whether many of the dates are from before the graph, as dates of birth are. Nobody predicts as of those."""
    try:
        dates = read_dates(chunk, name)
    except InputError:
        return False
    is_early = dates.is_date & (dates.seconds < _seconds(clock, clock.earliest) - _YEAR)
    return _has_unix_times(clock) and is_early.sum() > 0.25 * dates.is_date.sum()


def _are_unix_times_of_graph(cells: pa.Array, clock: Clock) -> bool:
    """Whether the text cells are Unix times, in any unit, from about the graph's period."""
    if not _has_unix_times(clock) or not matches(cells, r"^\d{9,19}(\.\d*)?$").all():
        return False
    numbers = as_floats(cells)
    unit = unix_unit(numbers[0])
    if unit is None:
        return False
    seconds = numbers / 10 ** UNIT_DECIMALS[unit]
    first = _seconds(clock, clock.earliest)
    last = _seconds(clock, clock.latest)
    return bool(((seconds >= first - _YEAR) & (seconds <= last + _YEAR)).all())


def read_seed_ticks(chunk: Chunk, name: str, clock: Clock) -> np.ndarray:
    """Column `name` as ticks of `clock`, with `ALWAYS` for an empty cell. A day stands for its start.

    Dates and Unix times of any unit are converted, if the graph's times are either.
    """
    times, decimals = _read_on_clock(chunk, name, clock)
    return scaled_ticks(times, chunk, name, decimals)


def read_row_ticks(chunk: Chunk, name: str, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
    """As `read_seed_ticks`, for rows of the graph: where each stands as a seed, and after which time it is known.

    Both are `NEVER` for an empty cell.
    """
    cells = chunk.columns[name]
    is_few_and_plain = len(cells) <= _FEW_ROWS and cells.type in _PLAIN_TYPES and not chunk.table.options.time_unit
    ticks = plain_ticks(cells.to_pylist(), clock, takes_days=False) if is_few_and_plain else None
    if ticks is not None:
        return ticks, ticks
    times, decimals = _read_on_clock(chunk, name, clock)
    own = np.where(times.known, scaled_ticks(times, chunk, name, decimals), NEVER)
    if not times.is_day.any():
        return own, own
    return own, own + times.is_day * (DAY * 10**decimals - 1)


def plain_ticks(times: Sequence[object], clock: Clock, takes_days: bool = True) -> np.ndarray | None:
    """What `read_seed_ticks` gives for times that can be read in only one way. None if any of them is another.

    It takes microseconds for each, where a table's column takes a millisecond at least. Without `takes_days`, a
    midnight is not plain, since it may stand for a whole day.
    """
    is_unix = unix_unit(_seconds(clock, clock.latest)) == "s" and clock.unit is not None
    takes_small_numbers = not _has_unix_times(clock) and _seconds(clock, clock.earliest) < _UNIX_SECONDS[0]
    ticks = []
    for time in times:
        exact = None
        if type(time) is int or type(time) is float:
            is_small = takes_small_numbers and (time == 0 or 1 <= time < _SMALL_NUMBERS)
            if is_small or (is_unix and unix_unit(time) == clock.unit):
                exact = Decimal(repr(time))
        elif is_unix and isinstance(time, str):
            seconds = _plain_seconds(time, takes_days)
            exact = seconds and seconds.scaleb(UNIT_DECIMALS[clock.unit or "s"], _EXACT)
        if exact is None:
            return None
        ticks.append(math.ceil(exact.scaleb(clock.decimals, _EXACT)))
    return np.array(ticks, np.int64) if max(ticks) < MAX_TICKS - 2 * 10**clock.decimals else None


def _plain_seconds(text: str, takes_days: bool) -> Decimal | None:
    if not _PLAIN_DATE.fullmatch(text):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    if not (takes_days or moment.hour or moment.minute or moment.second or moment.microsecond):
        return None
    since = moment.replace(tzinfo=UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return Decimal(since // timedelta(microseconds=1)).scaleb(-6, _EXACT)


def _read_on_clock(chunk: Chunk, name: str, clock: Clock) -> tuple[Times, int]:
    """The column's times, and how many of their decimals make a tick."""
    kind = chunk.table.decided(f"kind {name}", lambda: _kind(chunk.table, name, clock))
    times = read_times(chunk, name, kind)
    unit = "s" if kind == "date" else _unit_of_numbers(chunk, name, times, clock)
    shift = UNIT_DECIMALS[clock.unit] - UNIT_DECIMALS[unit] if clock.unit and unit else 0
    return times, clock.decimals + shift


def _seconds(clock: Clock, ticks: int) -> float:
    return float(ticks / 10 ** (clock.decimals + UNIT_DECIMALS[clock.unit or "s"]))


def _has_unix_times(clock: Clock) -> bool:
    return clock.kind == "date" or (clock.unit is not None and unix_unit(_seconds(clock, clock.latest)) == "s")


def _kind(table: Table, name: str, clock: Clock) -> Literal["date", "number"]:
    """That of the column's first telling cell, if the clock can hold it. Otherwise the clock's."""
    if table.options.time_unit and clock.unit is None:
        raise InputError(
            f"The unit of the graph's times is not known, so {table.name} must have the same. Drop --time-unit."
        )
    for chunk in table.chunks([name]):
        cells = kinds_of(chunk, name)
        for row in np.flatnonzero(cells["date"] | cells["number"])[:1]:
            if cells["date"][row]:
                return "date" if _has_unix_times(clock) else clock.kind
            first = read_times(chunk.select(slice(row, row + 1)), name, "number")
            is_unix = table.options.time_unit or unix_unit(first.whole[0]) or not first.known[0]
            return "number" if is_unix else clock.kind
    return "date" if _has_unix_times(clock) and not table.options.time_unit else clock.kind


def _unit_of_numbers(chunk: Chunk, name: str, times: Times, clock: Clock) -> TimeUnit | None:
    """--time-unit, or else the unit that the first time's size shows, or else the graph's."""
    table = chunk.table
    rows = np.flatnonzero(times.known)
    if table.options.time_unit or not len(rows):
        return table.options.time_unit
    unit = clock.unit
    if _has_unix_times(clock):
        unit = table.decided(f"unit {name}", lambda: unix_unit(times.whole[rows[0]]) or clock.unit)
    if unit != clock.unit and clock.kind == "number":
        table.remark(f"{table.name}: read column {name!r} as Unix times in {unit}. The graph's are in {clock.unit}.")

    values = times.whole / 10 ** UNIT_DECIMALS[unit or "s"]
    first = _seconds(clock, clock.earliest)
    last = _seconds(clock, clock.latest)
    is_too_late = (times.whole >= _UNIX_SECONDS[0]) & (values > _OTHER_SCALE * abs(last))
    is_too_early = (values > 0) & (values * _OTHER_SCALE < first) & (first >= _UNIX_SECONDS[0])
    for row in np.flatnonzero(times.known & (is_too_late | is_too_early))[:1]:
        raise InputError(
            f"{describe_cell(chunk, name, row)}, and the graph's times run from {clock.format(clock.earliest)} to "
            f"{clock.format(clock.latest)}. Write them in one unit, or give this file's as --time-unit."
        )
    return unit
