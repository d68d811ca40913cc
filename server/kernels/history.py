"""Exact figures of a node's past, by binary search over running sums. A hub costs no more than a leaf.

For each period there are `STATISTICS` figures, and then the mean of each column. A period is a window of time, some
number of latest events, or the whole past. An empty period has counts of 0, and NaN for its age and means.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import MAX_TICKS
from graphshard.server.kernels.spans import first_from

COUNT = 0
ACTIVE_DAYS = 1
AGE = 2  # of the period's first event, in ticks
STATISTICS = 3
NO_PARTNERS = np.empty(0, np.int64)


class Timeline(NamedTuple):
    """Events, in runs that are each in time order. A run is a node's or, if there are `partners`, a pair's."""

    starts: np.ndarray  # where each node's events start, and then their number
    partners: np.ndarray  # each event's other node, rising within a node; or empty
    times: np.ndarray
    days: np.ndarray  # rises by 1 at each event that is on a later day than the one before it
    sums: np.ndarray  # float64 (events, columns): the sums of the run's events up to and including this one


@dataclass(frozen=True)
class Periods:
    """The periods that get figures, in this order: each count of latest events, each window, and the whole past."""

    latest: tuple[int, ...]
    windows: tuple[int, ...]  # in ticks
    horizon: int = 0  # if not 0: no period has an event from more than this many ticks ago

    def __len__(self) -> int:
        return len(self.latest) + len(self.windows) + 1

    def width(self, columns: int) -> int:
        """How many figures a timeline with this many columns gives."""
        return len(self) * (STATISTICS + columns)


@dataclass(frozen=True)
class HistoryQuery:
    """Asks for the figures of several timelines of one node type, side by side."""

    job: str  # whose scratch folder has the timelines
    node_type: int
    timelines: tuple[str, ...]
    columns: tuple[int, ...]  # of each timeline
    periods: Periods

    @property
    def width(self) -> int:
        return sum(map(self.periods.width, self.columns))


def figures(
    timeline: Timeline, rows: np.ndarray, before: np.ndarray, periods: Periods, partners: np.ndarray = NO_PARTNERS
) -> np.ndarray:
    """A row of figures for each of the timeline's `rows`, from its events strictly before its time in `before`.

    A timeline of pairs needs the `partners` whose events count.
    """
    latest = np.array(periods.latest, np.int64)
    windows = np.array(periods.windows, np.int64)
    times = np.maximum(before, -MAX_TICKS)  # so that a window can be subtracted
    found = _figures(timeline, rows, partners, times, latest, windows, periods.horizon)
    return found.reshape(len(rows), periods.width(timeline.sums.shape[1]))


def without_events(count: int, columns: int, periods: Periods) -> np.ndarray:
    """The `figures` of `count` rows that have no events."""
    empty = np.full((count, len(periods), STATISTICS + columns), np.nan)
    empty[:, :, :AGE] = 0
    return empty.reshape(count, periods.width(columns))


@kernel
def _figures(
    timeline: Timeline,
    rows: np.ndarray,
    partners: np.ndarray,
    before: np.ndarray,
    latest: np.ndarray,
    windows: np.ndarray,
    horizon: int,
) -> np.ndarray:
    starts, stored_partners, times, days, sums = timeline
    periods = len(latest) + len(windows) + 1
    columns = sums.shape[1]
    out = np.full((len(rows), periods, STATISTICS + columns), np.nan)
    for i in range(len(rows)):
        run_start = starts[rows[i]]
        run_stop = starts[rows[i] + 1]
        if len(partners):
            run_start = first_from(stored_partners, run_start, run_stop, partners[i])
            run_stop = first_from(stored_partners, run_start, run_stop, partners[i] + 1)
        stop = first_from(times, run_start, run_stop, before[i])
        oldest = first_from(times, run_start, stop, before[i] - horizon) if horizon else run_start

        for period in range(periods):
            first = oldest
            if period < len(latest):
                first = max(oldest, stop - latest[period])
            elif period < periods - 1:
                first = first_from(times, oldest, stop, before[i] - windows[period - len(latest)])
            count = stop - first
            out[i, period, COUNT] = count
            out[i, period, ACTIVE_DAYS] = 0
            if count:
                out[i, period, ACTIVE_DAYS] = days[stop - 1] - days[first] + 1
                out[i, period, AGE] = before[i] - times[first]
                for column in range(columns):
                    earlier = sums[first - 1, column] if first > run_start else 0.0
                    out[i, period, STATISTICS + column] = (sums[stop - 1, column] - earlier) / count
    return out


def day_numbers(times: np.ndarray, day: int) -> np.ndarray:
    """`Timeline.days` for events at `times`. `day` is a day's length in ticks."""
    days = times // day
    return np.cumsum(np.diff(days, prepend=days[:1]) != 0)


def run_heads(*keys: np.ndarray) -> np.ndarray:
    """For events that are sorted by these keys: whether each is the first of its run."""
    is_head = np.zeros(len(keys[0]), np.bool_)
    is_head[:1] = True
    for key in keys:
        is_head[1:] |= key[1:] != key[:-1]
    return is_head


@kernel
def running_sums(values: np.ndarray, is_head: np.ndarray, total: np.ndarray) -> np.ndarray:
    """`Timeline.sums` for some events. `total` has the sums of the event before them, and gets those of the last.

    Each run starts from 0, so that no other node's rows, and no cut, change a bit of its sums.
    """
    sums = np.empty_like(values)
    for i in range(len(values)):
        for column in range(len(total)):
            total[column] = values[i, column] + (0.0 if is_head[i] else total[column])
            sums[i, column] = total[column]
    return sums
