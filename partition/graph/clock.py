"""Chooses the one clock that holds every time of a graph exactly."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import MAX_TICKS, Clock
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.times import MOST_DECIMALS, describe_cell, kinds_of, read_times
from graphshard.partition.work import Work

_SPREADSHEET_DAYS = range(25_569, 55_000)  # 1970 to 2050
TimeColumns = list[tuple[Table, str]]


def find_clock(columns: TimeColumns, earlier: Clock | None, work: Work) -> Clock | None:
    """None if there are no time columns. `earlier` is the clock of the --like graph."""
    if not columns:
        return None
    work.watcher.stage("Reading times", sum(table.about_rows for table, _ in columns))
    kind = _kind(columns, earlier, work)
    decimals, extremes = 0, []
    for table, name in columns:
        missing = 0
        for chunk in table.chunks([name]):
            times = read_times(chunk, name, kind)
            whole, fraction = times.whole[times.known], times.fraction[times.known]
            missing += len(chunk) - len(whole)
            while (fraction % 10 ** (MOST_DECIMALS - decimals)).any():
                decimals += 1
            for end in (np.min, np.max) if len(whole) else ():
                extremes.append(int(end(whole)) * 10**MOST_DECIMALS + int(end(fraction[whole == end(whole)])))
            work.advance(len(chunk))
        if missing:
            work.remarks.append(
                f"{table.name}: {missing:,} row(s) have no time in column {name!r}, so they have always existed."
            )
    if not extremes:
        raise InputError(f"Column {columns[0][1]!r} of {columns[0][0].name} holds no time. Fill it in, or drop `time`.")
    earliest, latest = (end(extremes) // 10 ** (MOST_DECIMALS - decimals) for end in (min, max))
    clock = Clock(kind=kind, decimals=decimals, earliest=earliest, latest=latest)
    if max(-earliest, latest) >= MAX_TICKS:
        raise InputError(
            f"The times run from {clock.format(earliest)} to {clock.format(latest)}, and some have {decimals} "
            "decimals, which together do not fit 64 bits. Round them, or subtract an offset."
        )
    if kind == "number" and all(end // 10**decimals in _SPREADSHEET_DAYS for end in (earliest, latest)):
        work.remarks.append(
            f"The times, such as {clock.format(earliest)}, look like a spreadsheet's day numbers, and are kept as "
            "numbers. If they are dates, save them as dates: a window of 30d would take them for seconds."
        )
    return clock


def _chunks(columns: TimeColumns) -> Iterator[tuple[Chunk, str]]:
    return ((chunk, name) for table, name in columns for chunk in table.chunks([name]))


def _kind(columns: TimeColumns, earlier: Clock | None, work: Work) -> Literal["date", "number"]:
    """That of the first cell that can be only one. Reading the times then refuses any of the other kind."""
    doubtful = None
    for chunk, name in _chunks(columns):
        cells = kinds_of(chunk, name)
        for row in np.flatnonzero(cells["date"] | cells["number"])[:1]:
            kind: Literal["date", "number"] = "date" if cells["date"][row] else "number"
            if earlier and earlier.kind != kind:
                raise InputError(
                    f"{describe_cell(chunk, name, row)}, but the times of the --like graph are {earlier.kind}s. "
                    "Write them alike."
                )
            return kind
        for row in np.flatnonzero(cells["either"])[:1]:
            doubtful = doubtful or describe_cell(chunk, name, row)
    if doubtful and not earlier:
        work.remarks.append(f"{doubtful}. All times are like it, so they were read as dates: year, month and day.")
    return earlier.kind if earlier else "date"
