"""Chooses the times at which a question is asked, and their splits. No window crosses into the next split."""

import math
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.partition.questions.options import QuestionOptions
from graphshard.partition.store.manifest import MAX_TICKS, UNIT_DECIMALS, Clock, Split
from graphshard.partition.store.question import MAX_LABELS
from graphshard.partition.store.window import parse_window
from graphshard.partition.values.seed_times import unix_unit

MAX_TIMES = 100_000
_USUAL_TIMES = 1000
_FEW_LABELS = 100_000
_TRAINING_PERCENT = 70
_EXTRA_DECIMALS = 6


@dataclass(frozen=True)
class Spans:
    """--within, --every and --active in ticks."""

    within: int
    every: int | None
    active: int | None

    @classmethod
    def of(cls, options: QuestionOptions, clock: Clock) -> "Spans":
        every = None if options.every is None else _ticks("--every", options.every, clock)
        active = None if options.active is None else _ticks("--active", options.active, clock)
        return cls(_ticks("--within", options.within, clock), every, active)


@dataclass(frozen=True)
class Period:
    """What the defaults go by, in ticks."""

    start: int  # the time of the first row of --from
    end: int  # and that of its last
    fitted_until: int  # `partition` fits encoders on no later rows, if it is not told the splits


@dataclass(frozen=True)
class Schedule:
    every: int
    val_from: int
    test_from: int
    times: dict[Split, range]


def plan_schedule(spans: Spans, period: Period, clock: Clock, nodes: int) -> Schedule:
    """The times of the labels of as many `nodes`. The clock has --val-from and --test-from, if they were given.

    Validation and the test are asked about from their start on, and training from one window before validation back.
    """
    within = spans.within
    every = spans.every or _default_every(within, period, clock, nodes)
    val_from, test_from = _split_times(within, every, period, clock)
    last_training = min(val_from, period.end) - within
    times = {
        Split.TRAIN: range(last_training, period.start, -every)[::-1],
        Split.VAL: range(val_from, min(test_from, period.end) - within + 1, every),
        Split.TEST: range(test_from, period.end - within + 1, every),
    }
    if (period.end - period.start) // every > MAX_TIMES:
        raise InputError(
            f"--every {format_span(every, clock)} would ask at over {MAX_TIMES:,} times, the limit. Give a longer one."
        )
    schedule = Schedule(every, val_from, test_from, times)
    _require_times(schedule, within, period, clock)
    return schedule


def format_time(ticks: int, clock: Clock) -> str:
    """A time as it would be typed. Unix times are written as dates."""
    if clock.kind == "number" and clock.unit and unix_unit(clock.earliest / 10**clock.decimals) == clock.unit:
        as_dates = {"kind": "date", "unit": "s", "decimals": clock.decimals + UNIT_DECIMALS[clock.unit]}
        return clock.model_copy(update=as_dates).format(ticks)
    return clock.format(ticks)


def format_span(ticks: int, clock: Clock) -> str:
    """A span of time as it would be typed."""
    if clock.unit:
        for unit in ("d", "h", "min", "s"):
            count, rest = divmod(ticks, parse_window(f"1{unit}", clock))
            if not rest:
                return f"{count}{unit}"
    return clock.model_copy(update={"kind": "number"}).format(ticks)


def _ticks(flag: str, span: str, clock: Clock) -> int:
    finer = clock.model_copy(update={"decimals": clock.decimals + _EXTRA_DECIMALS})
    try:
        ticks = parse_window(span, clock)
        finer_ticks = parse_window(span, finer)
    except InputError as error:
        message = str(error).replace("--window", flag, 1)
        raise InputError(message.replace("be sampled", "fit in it").replace("partition with", "give")) from None
    if finer_ticks < MAX_TICKS and finer_ticks % 10**_EXTRA_DECIMALS:
        raise InputError(f"{flag} {span} is finer than the step of the times, {10.0**-clock.decimals:g}. Round it.")
    return min(ticks, MAX_TICKS)


def _round_span(within: int, clock: Clock) -> int:
    """The span whose multiples are round times: a day or, for a shorter window, what divides both."""
    whole = parse_window("1d", clock) if clock.unit else 10**clock.decimals
    return math.gcd(within, whole)


def _default_every(within: int, period: Period, clock: Clock, nodes: int) -> int:
    """One window. Windows overlap if there would be few labels, and leave gaps if there would be too many."""
    windows = max((period.end - period.start) // within, 1)
    if windows * nodes < _FEW_LABELS and 3 * windows <= _USUAL_TIMES:
        step = _round_span(within, clock)
        return within // 3 // step * step or within
    most_times = min(_USUAL_TIMES, max(MAX_LABELS // max(nodes, 1), 4))
    return within * -(-windows // most_times)


def _split_times(within: int, every: int, period: Period, clock: Clock) -> tuple[int, int]:
    """When validation and the test begin: as given, or so that the last window of each ends with its period."""
    end = period.end - period.end % _round_span(within, clock)
    if clock.test_from is not None:
        end = min(end, clock.test_from)
    wanted_val = clock.val_from
    if wanted_val is None:
        percent = _TRAINING_PERCENT if clock.test_from is None else (100 + _TRAINING_PERCENT) // 2
        wanted_val = max(period.start + (end - period.start) * percent // 100, period.fitted_until)

    def start_of_split(split_end: int, wanted: int) -> int:
        last = split_end - within
        return last - every * max((last - wanted) // every, 0)

    test_from = clock.test_from
    if test_from is None:
        test_from = start_of_split(end, max((wanted_val + end) // 2, wanted_val + within))
    if clock.val_from is not None:
        return clock.val_from, test_from
    return start_of_split(min(test_from, end), wanted_val), test_from


def _require_times(schedule: Schedule, within: int, period: Period, clock: Clock) -> None:
    """Refuse a split that holds no window. A --test-from at or past the data's end asks for no test."""
    empty = [split for split, times in schedule.times.items() if not times]
    if clock.test_from is not None and clock.test_from >= period.end:
        empty = [split for split in empty if split != Split.TEST]
    if not empty:
        return
    rows = f"The rows run from {format_time(period.start, clock)} to {format_time(period.end, clock)}"
    window = format_span(within, clock)
    if clock.val_from is None and clock.test_from is None:
        raise InputError(f"{rows}, and train, val and test each need a window of {window}. Give a shorter --within.")
    raise InputError(
        f"{rows}, validation begins at {format_time(schedule.val_from, clock)} and the test at "
        f"{format_time(schedule.test_from, clock)}, so the {empty[0].name.lower()} split holds no window of {window}. "
        "Move --val-from or --test-from, or give a shorter --within."
    )
