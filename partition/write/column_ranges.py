"""Chooses the range of values that each column's 256 bytes stand for."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.scales import STEPS, Scales
from graphshard.partition.workers.group import Group

_SAMPLED = 1024  # values of a column
_LEAST_SAMPLED = 32
_MOST_SAMPLED_IN_ALL = 1 << 21
_LEAST_FOR_OUTLIERS = 10  # with fewer values, none counts as an outlier
_TAIL = 0.05  # the share of a column's values on each side of its body
_FENCE = 3  # an outlier lies more than this many widths of the body outside it
_OVERSHOOT = 4  # further rows may exceed the range of n values by about this many nths
_STEPS_IN_A_FLAG = 16  # for a column whose values have one size, and for one that has only zeros so far


class ColumnSummary(NamedTuple):
    """What the fitted rows hold in each column. All but `has_zero` describe the values that are not 0."""

    low: np.ndarray
    high: np.ndarray
    least_size: np.ndarray
    has_zero: np.ndarray
    has_fraction: np.ndarray
    sample: np.ndarray  # (slots, columns); 0 in an empty slot
    priority: np.ndarray  # of each sampled value. The rows that fall in one slot compete by it


def summarize(
    chunks: Iterable[tuple[int, np.ndarray]], width: int, is_fitted: np.ndarray, group: Group
) -> ColumnSummary:
    """Summarise the rows that `is_fitted` marks among all workers' float32 `chunks`. An exchange.

    A row is sampled by its number among the fitted ones, so neither the other rows nor the workers change the result.
    """
    slots = int(np.clip(_MOST_SAMPLED_IN_ALL // width, _LEAST_SAMPLED, _SAMPLED))
    summary = ColumnSummary(
        low=np.full(width, np.inf, np.float32),
        high=np.full(width, -np.inf, np.float32),
        least_size=np.full(width, np.inf, np.float32),
        has_zero=np.zeros(width, np.bool_),
        has_fraction=np.zeros(width, np.bool_),
        sample=np.zeros((slots, width), np.float32),
        priority=np.full((slots, width), -1, np.int64),
    )
    number = sum(group.all_gather(int(np.count_nonzero(is_fitted)))[: group.rank])
    for start, rows in group.in_step(chunks, (0, np.empty((0, width), np.float32))):
        fitted = np.ascontiguousarray(rows[is_fitted[start : start + len(rows)]])
        _add_rows(summary, fitted, number)
        number += len(fitted)

    highest = group.all_reduce(summary.priority.copy(), np.maximum)
    return ColumnSummary(
        low=group.all_reduce(summary.low, np.minimum),
        high=group.all_reduce(summary.high, np.maximum),
        least_size=group.all_reduce(summary.least_size, np.minimum),
        has_zero=group.all_reduce(summary.has_zero, np.logical_or),
        has_fraction=group.all_reduce(summary.has_fraction, np.logical_or),
        sample=group.all_reduce(np.where(summary.priority == highest, summary.sample, np.float32(0))),
        priority=highest,
    )


@kernel
def _add_rows(summary: ColumnSummary, rows: np.ndarray, first_number: int) -> None:
    low, high, least_size, has_zero, has_fraction, sample, priority = summary
    for row in range(len(rows)):
        slot = (first_number + row) % len(sample)
        own_priority = mix(0, first_number + row)
        for column in range(rows.shape[1]):
            value = rows[row, column]
            if value == 0:
                has_zero[column] = True
                continue
            low[column] = min(low[column], value)
            high[column] = max(high[column], value)
            least_size[column] = min(least_size[column], abs(value))
            has_fraction[column] |= value != np.floor(value)
            if own_priority > priority[slot, column]:
                priority[slot, column] = own_priority
                sample[slot, column] = value


def fit_scales(summary: ColumnSummary, drift: float = 0) -> np.ndarray:
    """A row for each column, as in `Features.scales`: its step, its shift, and the ends of its range.

    Zeros are exact. So is a column of whole numbers within 255 of each other, and one whose values have one size.
    Any other gets room for its values up to the outliers and, on each side, `drift` times that for later rows.
    """
    counts = np.count_nonzero(summary.sample, axis=0)
    low, high = _with_zero(np.where(counts, summary.low, 0), np.where(counts, summary.high, 0), summary.has_zero)
    size = np.maximum(-low, high)
    is_whole = ~summary.has_fraction & (counts > 0)
    has_one_size = (summary.least_size == size) | (counts == 0)

    is_cut = ~has_one_size & ~(is_whole & (high - low <= STEPS))
    lowest, highest = _fences(summary, counts)
    low = np.where(is_cut, np.maximum(low, lowest), low)
    high = np.where(is_cut, np.minimum(high, highest), high)

    is_exact = is_whole & (high - low <= STEPS)
    room = np.where(is_exact, 0, (high - low) * np.maximum(drift, _OVERSHOOT / np.maximum(counts, 1)))
    start = np.where(low >= 0, np.maximum(low - room, 0), low - room)
    scales = Scales.covering(start, high + room, least_steps=is_whole * 1.0)

    is_flag = has_one_size & ~is_exact
    steps = np.where(is_flag, np.where(counts, size, 1) / _STEPS_IN_A_FLAG, scales.steps)
    steps = np.maximum(steps, np.finfo(np.float32).tiny)
    shifts = np.where(is_flag, 0, scales.shifts)
    return np.stack([steps, shifts, low, np.where(counts, high, 1)], axis=1)


def _with_zero(low: np.ndarray, high: np.ndarray, has_zero: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges in float64, stretched to 0 in the columns that have it."""
    low = np.where(has_zero, np.minimum(low, 0), low)
    high = np.where(has_zero, np.maximum(high, 0), high)
    return low.astype(np.float64), high.astype(np.float64)


def _fences(summary: ColumnSummary, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the values below and above which its outliers lie.

    Zeros are left out of the count, or the few words of a sparse column would all be outliers.
    """
    ordered = np.sort(np.where(summary.sample == 0, np.inf, summary.sample), axis=0)
    has_enough = counts >= _LEAST_FOR_OUTLIERS
    in_tail = np.ceil(_TAIL * counts).astype(np.int64)
    columns = np.arange(len(counts))
    first = np.where(has_enough, ordered[in_tail, columns], 0)
    last = np.where(has_enough, ordered[counts - 1 - in_tail, columns], 0)
    first, last = _with_zero(first, last, summary.has_zero)
    reach = _FENCE * np.where(last > first, last - first, np.abs(first))
    return np.where(has_enough, first - reach, -np.inf), np.where(has_enough, last + reach, np.inf)
