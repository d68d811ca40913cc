"""Chooses the one clock that holds every time of a graph, and reads time columns in its ticks."""

from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from math import ceil, floor
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.sources import Frame
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import MAX_TICKS, NEVER, UNIT_DECIMALS, Clock, TimeUnit
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.date_forms import DAY
from graphshard.partition.values.seed_times import unix_unit
from graphshard.partition.values.times import MOST_DECIMALS, Times, describe_cell, kinds_of, read_times, scaled_ticks
from graphshard.partition.work import Work
from graphshard.partition.workers.group import Group

TimeKind = Literal["date", "number"]
TimeColumn = tuple[Table, str]

_SPREADSHEET_DAYS = range(25_569, 55_000)  # 1970 to 2050
_USUAL_DECIMALS = 6
_NANOSECOND_DECIMALS = 9
_HEADROOM = 100  # labels and queries may come with later times than the graph has


@dataclass(frozen=True)
class RowTimes:
    """The two times of each row of a table, in ticks. Both are `NEVER` where the time is unknown."""

    own: np.ndarray  # where the row stands as a seed; the start of the day, for a date with no time of day
    known: np.ndarray  # only seeds later than this see the row; the last tick of such a day


@dataclass(frozen=True)
class TimeReader:
    """Reads the graph's time columns in the ticks of its clock."""

    clock: Clock
    formats: dict[TimeColumn, tuple[TimeKind, int]]  # a column's kind, and how many of its decimals make a tick

    def read(self, chunk: Chunk, name: str) -> RowTimes:
        kind, decimals = self.formats[chunk.table, name]
        times = read_times(chunk, name, kind)
        own = np.where(times.known, scaled_ticks(times, chunk, name, decimals), NEVER)
        if not times.is_day.any():
            return RowTimes(own, own)
        rest_of_day = DAY * 10**decimals - 1
        return RowTimes(own, own + times.is_day * rest_of_day)


@dataclass(frozen=True)
class _Extremes:
    """What a `_Survey` takes from one chunk. Each time is a whole number and a fraction, as in `Times`."""

    unknown_rows: int
    earliest_by_decimals: list[tuple[int, int]]
    latest: tuple[int, int] | None
    latest_day: int | None

    @classmethod
    def of(cls, times: Times) -> "_Extremes":
        whole = times.whole[times.known]
        fraction = times.fraction[times.known]
        latest = (int(whole.max()), int(fraction[whole == whole.max()].max())) if len(whole) else None
        latest_day = int(times.whole[times.is_day].max()) if times.is_day.any() else None
        earliest: list[tuple[int, int]] = []
        while len(whole):
            has_more = fraction % 10 ** (MOST_DECIMALS - len(earliest)) != 0
            earliest.append((int(whole.min()), int(fraction[whole == whole.min()].min())))
            whole = whole[has_more]
            fraction = fraction[has_more]
        return cls(int(np.count_nonzero(~times.known)), earliest, latest, latest_day)


@dataclass
class _Survey:
    """What one pass over a time column finds. Times are exact, in the column's own unit."""

    origin: str
    kind: TimeKind
    unit: TimeUnit | None = None
    unknown_rows: int = 0
    # Entry d is the earliest time that has d decimals or more, so entry 0 is the earliest of all.
    earliest_by_decimals: list[Fraction] = field(default_factory=list)
    latest: Fraction | None = None
    latest_day: int | None = None  # the start of the last date that has no time of day

    def add(self, extremes: _Extremes) -> None:
        self.unknown_rows += extremes.unknown_rows
        if extremes.latest is None:
            return
        latest = _exact(*extremes.latest)
        self.latest = latest if self.latest is None else max(self.latest, latest)
        day = extremes.latest_day
        if day is not None:
            self.latest_day = day if self.latest_day is None else max(self.latest_day, day)
        for decimals, parts in enumerate(extremes.earliest_by_decimals):
            earliest = _exact(*parts)
            if decimals == len(self.earliest_by_decimals):
                self.earliest_by_decimals.append(earliest)
            self.earliest_by_decimals[decimals] = min(self.earliest_by_decimals[decimals], earliest)

    def shift(self, unit: TimeUnit | None) -> int:
        """The power of ten that turns this column's numbers into `unit`."""
        return UNIT_DECIMALS[unit] - UNIT_DECIMALS[self.unit] if unit and self.unit else 0

    def span(self, unit: TimeUnit | None) -> tuple[Fraction, Fraction]:
        """The earliest and the latest time, in `unit`."""
        assert self.latest is not None
        scale = Fraction(10) ** self.shift(unit)
        return self.earliest_by_decimals[0] * scale, self.latest * scale

    def decimals(self, unit: TimeUnit | None, before: Fraction | None = None) -> int:
        """How many decimals of `unit` hold the times exactly, or only those `before` a time in that unit."""
        scale = Fraction(10) ** self.shift(unit)
        counted = [time for time in self.earliest_by_decimals if before is None or time * scale < before]
        return max(len(counted) - 1 - self.shift(unit), 0) if counted else 0


def find_clock(columns: list[TimeColumn], earlier: Clock | None, options: AllOptions, work: Work) -> TimeReader:
    """Read all time `columns` once, and choose their clock. `earlier` is the clock of the --like graph. An exchange."""
    clock, formats = work.stages.run("clock", lambda _: _choose_clock(columns, earlier, options, work))
    return TimeReader(clock, dict(zip(columns, formats, strict=True)))


def _choose_clock(
    columns: list[TimeColumn], earlier: Clock | None, options: AllOptions, work: Work
) -> tuple[Clock, list[tuple[TimeKind, int]]]:
    """The clock, and for each column its entry of `TimeReader.formats`."""
    work.watcher.stage("Reading times", sum(table.about_rows for table, _ in columns))
    kinds = _column_kinds(columns, earlier, work)
    surveys = [_survey(table, name, kind, work) for (table, name), kind in zip(columns, kinds, strict=True)]
    filled = [survey for survey in surveys if survey.latest is not None]
    if not filled:
        raise InputError(f"The {surveys[0].origin} holds no time. Fill it in, or drop `time`.")
    if options.time_unit and "number" not in kinds:
        raise InputError("--time-unit is for times that are numbers, and this graph's are dates. Drop it.")

    kind, unit = _common_unit(filled, earlier)
    val_from = _split_time("--val-from", options.val_from, kind, unit, options)
    test_from = _split_time("--test-from", options.test_from, kind, unit, options)
    if val_from is not None and test_from is not None and val_from > test_from:
        raise InputError(f"--val-from {options.val_from} is later than --test-from {options.test_from}. Swap them.")

    earliest = min(survey.span(unit)[0] for survey in filled)
    latest = max(survey.span(unit)[1] for survey in filled)
    decimals = _choose_decimals(filled, unit, earliest, latest, test_from)
    if decimals < max(survey.decimals(unit) for survey in filled):
        work.remarks.append(f"Rounded the times up to {decimals} decimals. Rows that then tie do not see each other.")

    scale = 10**decimals
    day_ends = [(survey.latest_day + DAY) * scale - 1 for survey in filled if survey.latest_day is not None]
    clock = Clock(
        kind=kind,
        unit=unit,
        decimals=decimals,
        earliest=ceil(earliest * scale),
        latest=max([ceil(latest * scale), *day_ends]),
        val_from=None if val_from is None else _split_ticks("--val-from", val_from * scale),
        test_from=None if test_from is None else _split_ticks("--test-from", test_from * scale),
    )
    if unit is None and floor(earliest) in _SPREADSHEET_DAYS and floor(latest) in _SPREADSHEET_DAYS:
        work.remarks.append(
            f"The times, such as {clock.format(clock.earliest)}, look like a spreadsheet's day numbers, and are kept "
            "as numbers. If they are dates, save them as dates to use spans such as 30d."
        )
    return clock, [(survey.kind, decimals + survey.shift(unit)) for survey in surveys]


def _exact(whole: int, fraction: int) -> Fraction:
    return int(whole) + Fraction(int(fraction), 10**MOST_DECIMALS)


def _column_kinds(columns: list[TimeColumn], earlier: Clock | None, work: Work) -> list[TimeKind]:
    """Each column's kind. One that could be either, as 20240131 could, follows the others or the --like graph."""
    certain: list[TimeKind | None] = []
    doubtful_cells: list[str] = []
    for table, name in columns:
        certain.append(_certain_kind(table, name, doubtful_cells, work.group))
    usual = next(filter(None, certain), earlier.kind if earlier else None)
    if usual is None and doubtful_cells:
        work.remarks.append(f"{doubtful_cells[0]}. All times are like it, so they are dates: year, month and day.")
    return [kind or usual or "date" for kind in certain]


def _certain_kind(table: Table, name: str, doubtful_cells: list[str], group: Group) -> TimeKind | None:
    """The kind of the first cell that can be only one. A cell that could be either is added to `doubtful_cells`."""
    own_kind: TimeKind | None = None
    own_doubtful = None
    for chunk in table.own_chunks([name]):
        cells = kinds_of(chunk, name)
        is_certain = cells["date"] | cells["number"]
        if is_certain.any():
            own_kind = "date" if cells["date"][is_certain.argmax()] else "number"
            break
        if cells["either"].any() and not own_doubtful:
            own_doubtful = describe_cell(chunk, name, int(cells["either"].argmax()))
    doubtful_cells += filter(None, group.all_gather(own_doubtful))
    return next(filter(None, group.all_gather(own_kind)), "number" if table.options.time_unit else None)


def _survey(table: Table, name: str, kind: TimeKind, work: Work) -> _Survey:
    own = []
    for chunk in table.own_chunks([name]):
        own.append(_Extremes.of(read_times(chunk, name, kind)))
        work.advance(len(chunk))
    survey = _Survey(f"column {name!r} of {table.name}", kind)
    for extremes in chain.from_iterable(work.group.all_gather(own)):
        survey.add(extremes)
    table.agree()
    if survey.unknown_rows:
        work.remarks.append(
            f"{table.name}: {survey.unknown_rows:,} row(s) have no time in column {name!r}. "
            "They are in no split, and no seed with a time sees them."
        )
    survey.unit = "s" if kind == "date" else table.options.time_unit or _unit_by_size(survey)
    return survey


def _unit_by_size(survey: _Survey) -> TimeUnit | None:
    if survey.latest is None:
        return None
    first, last = (unix_unit(float(time)) for time in survey.span(None))
    if first and last and first != last:
        raise InputError(
            f"The {survey.origin} seems to mix Unix times in {first} and in {last}. Write them alike, or give "
            "--time-unit (`time_unit` in graph.yaml) if they do have one unit."
        )
    return last


def _common_unit(surveys: list[_Survey], earlier: Clock | None) -> tuple[TimeKind, TimeUnit | None]:
    """The clock's kind and unit: seconds if any column has dates, and otherwise the finest unit of any column."""
    with_unit = [survey for survey in surveys if survey.unit]
    without_unit = [survey for survey in surveys if not survey.unit]
    if with_unit and without_unit:
        known = with_unit[0]
        held = "dates" if known.kind == "date" else f"times in {known.unit}"
        raise InputError(
            f"The {known.origin} holds {held}, and the {without_unit[0].origin} numbers of an unknown unit, so they "
            "cannot be compared. Write them alike, or give their unit as --time-unit (`time_unit` in graph.yaml)."
        )
    kind: TimeKind = "date" if any(survey.kind == "date" for survey in surveys) else "number"
    if earlier and earlier.kind != kind:
        raise InputError(
            f"The times in {surveys[0].origin} are {kind}s, but the times of the --like graph are {earlier.kind}s. "
            "Write them alike."
        )
    if kind == "date":
        return kind, "s"
    units = [survey.unit for survey in surveys if survey.unit]
    if not units:
        return kind, earlier.unit if earlier else None
    return kind, max(units, key=UNIT_DECIMALS.__getitem__)


def _split_time(
    flag: str, text: str | None, kind: TimeKind, unit: TimeUnit | None, options: AllOptions
) -> Fraction | None:
    """The time that `flag` gives, in the clock's unit. It may be a date if the clock's numbers are Unix times."""
    if text is None:
        return None
    example = "2024-01-31" if kind == "date" else "the graph's own times"
    problem = InputError(f"{flag} {text} is not a time that this graph can use. Write it like {example}.")
    frame = Frame(pa.table({"time": [text]}), flag)
    table = Table(Path(), frame, ["time"], None, TextOptions(date_order=options.date_order))
    (chunk,) = table.chunks(["time"])
    cells = kinds_of(chunk, "time")
    is_date = cells["date"][0] or (cells["either"][0] and kind == "date")
    is_number = kind == "number" and (cells["number"][0] or cells["either"][0])
    if not (is_date or is_number):
        raise problem
    if is_date and unit is None:
        raise InputError(
            f"{flag} {text} is a date, and the graph's times are numbers of an unknown unit. Give a number, or "
            "--time-unit if they are Unix times."
        )
    times = read_times(chunk, "time", "date" if is_date else "number")
    if not times.known[0]:
        raise problem
    time = _exact(times.whole[0], times.fraction[0])
    if is_date and unit:
        return time * Fraction(10) ** UNIT_DECIMALS[unit]
    return time


def _split_ticks(flag: str, ticks: Fraction) -> int:
    if abs(ticks) >= MAX_TICKS - 1:
        raise InputError(f"{flag} lies too far from the graph's times to fit 64 bits. Is it in the same unit?")
    return ceil(ticks)


def _choose_decimals(
    surveys: list[_Survey], unit: TimeUnit | None, earliest: Fraction, latest: Fraction, test_from: Fraction | None
) -> int:
    """As many decimals as the times have, or as fit 64 bits. The test period's times have no say, if they can fit."""
    needed = max(survey.decimals(unit, test_from) for survey in surveys)
    largest = max(abs(earliest), abs(latest if test_from is None else test_from))
    roomy = _fitting_decimals(largest * _HEADROOM)
    decimals = min(needed, max(roomy, _NANOSECOND_DECIMALS))
    if test_from is not None:
        decimals = max(decimals, min(_USUAL_DECIMALS, roomy))

    fitting = _fitting_decimals(max(abs(earliest), abs(latest) + DAY * any(s.latest_day is not None for s in surveys)))
    if fitting < min(needed, _USUAL_DECIMALS):
        raise InputError(
            f"The times run from {float(earliest):.17g} to {float(latest):.17g}, and some have {needed} decimals, "
            "which together do not fit 64 bits. Round them, or subtract an offset."
        )
    largest_shift = max(survey.shift(unit) for survey in surveys)
    return min(decimals, fitting, MOST_DECIMALS - max(largest_shift, 0))


def _fitting_decimals(time: Fraction) -> int:
    """The most decimals with which `time` fits in ticks, or -1."""
    fitting = [count for count in range(MOST_DECIMALS + 1) if floor(time) + 2 < MAX_TICKS // 10**count]
    return len(fitting) - 1
