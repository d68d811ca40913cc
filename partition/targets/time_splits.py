"""Splits by time: the earliest rows train and the latest test. Equal times stay together.

The functions that take a group are exchanges, and count the times of all its workers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, NEVER, Clock, Split
from graphshard.partition.targets.splits import SPLIT_BY_ENDS_PASSED
from graphshard.partition.workers.group import Group

TimePieces = Callable[[], Iterator[np.ndarray]]  # starts a pass over a worker's times, which come in pieces

_ROWS_AT_ONCE = 1 << 20
_BINS = 1 << 16
_SPLITS = (Split.TRAIN, Split.VAL, Split.TEST)


def row_slices(count: int) -> Iterator[slice]:
    """Consecutive slices of bounded size that cover `count` rows."""
    for start in range(0, count, _ROWS_AT_ONCE):
        yield slice(start, start + _ROWS_AT_ONCE)


def is_real(times: np.ndarray) -> np.ndarray:
    """Which of `times` are moments, and so neither `ALWAYS` nor `NEVER`."""
    return (times != ALWAYS) & (times != NEVER)


@dataclass(frozen=True)
class TimeSplit:
    """Train, val and test each end before a time, in ticks. An empty split ends where the one before it does."""

    train_end: int
    val_end: int
    test_end: int

    @classmethod
    def of_clock(cls, clock: Clock) -> "TimeSplit":
        """The split that --val-from and --test-from give."""
        assert clock.held_out_from is not None
        return cls(clock.held_out_from, NEVER if clock.test_from is None else clock.test_from, NEVER)

    def of(self, times: np.ndarray) -> np.ndarray:
        """Each time's split. What has no time, or an unknown one, gets none."""
        ends_passed = np.searchsorted([self.train_end, self.val_end, self.test_end], times, side="right")
        return SPLIT_BY_ENDS_PASSED[ends_passed] * is_real(times)

    def sizes(self, pieces: TimePieces, group: Group) -> list[int]:
        """How many of the times go to train, val and test."""
        counts = np.zeros(len(Split), np.int64)
        for times in pieces():
            counts += np.bincount(self.of(times), minlength=len(Split))
        group.all_reduce(counts)
        return [int(counts[split]) for split in _SPLITS]

    def describe(self, sizes: list[int], clock: Clock, what: str) -> str:
        facts = ["train/val/test " + "/".join(f"{size:,}" for size in sizes)]
        if sizes[1]:
            facts.append(f"val from {clock.format(self.train_end)}")
        if sizes[2]:
            facts.append(f"test from {clock.format(self.val_end)}")
        return f"Split the {what} by time: {', '.join(facts)}."


def split_by_time(pieces: TimePieces, shares: list[float], clock: Clock, what: str, group: Group) -> TimeSplit:
    """The split that divides the times in `shares`. `what` names their rows in the error for an empty split."""
    total = count_times(pieces, group)
    ranks = np.round(np.cumsum(shares) * total).astype(np.int64).tolist()
    split = TimeSplit(*(time_at_rank(pieces, rank, clock, group) if rank < total else NEVER for rank in ranks))
    for name, share, size in zip(_SPLITS, shares, split.sizes(pieces, group), strict=True):
        if share and not size:
            raise InputError(
                f"A split by time leaves no {what} for {name.name.lower()}: the {total:,} that can be split have too "
                "few distinct times, and equal times stay together. Change the shares, or give --split-by random."
            )
    return split


def count_times(pieces: TimePieces, group: Group) -> int:
    """How many of the times are real."""
    return group.sum(sum(int(np.count_nonzero(is_real(times))) for times in pieces()))


def time_at_rank(pieces: TimePieces, rank: int, clock: Clock, group: Group) -> int:
    """The time at `rank` among the real times in sorted order. Each pass narrows a histogram, so memory is fixed."""
    low = clock.earliest
    span = clock.latest - clock.earliest + 1
    while span > 1:
        width = -(-span // _BINS)
        counts = np.zeros(_BINS, np.int64)
        for times in pieces():
            offsets = times[(times >= low) & (times != NEVER)] - low
            counts += np.bincount(offsets[offsets < span] // width, minlength=_BINS)
        group.all_reduce(counts)
        chosen = int(np.searchsorted(np.cumsum(counts), rank, side="right"))
        rank -= int(counts[:chosen].sum())
        low += chosen * width
        span = width
    return low


def split_by_source(sources: np.ndarray, times: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each edge's split, if every source's edges are split by their own times. What has no time gets none.

    Edges of one source and time go to the split of the first of them, so every source has an edge to train on.
    """
    rows = np.flatnonzero(is_real(times))
    rows = rows[np.lexsort((times[rows], sources[rows]))]
    source = sources[rows]
    time = times[rows]
    position = np.arange(len(rows))
    source_start = np.searchsorted(source, source)
    source_size = np.searchsorted(source, source, side="right") - source_start
    is_new_time = (position == source_start) | (time != np.roll(time, 1))
    earlier_edges = np.maximum.accumulate(position * is_new_time) - source_start
    ends_passed = sum(earlier_edges >= np.round(end * source_size).clip(1) for end in np.cumsum(shares))
    split = np.zeros(len(times), np.uint8)
    split[rows] = SPLIT_BY_ENDS_PASSED[ends_passed]
    return split
