"""Splits by time: the earliest rows train and the latest test. Equal times stay together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, Clock, Split

ROWS_AT_ONCE = 1 << 20
_BINS = 1 << 16
_SPLITS = (Split.TRAIN, Split.VAL, Split.TEST)
Pieces = Callable[[], Iterator[np.ndarray]]


@dataclass(frozen=True)
class TimeSplit:
    ends: np.ndarray  # for train, val and test: the first time that is too late for it
    remark: str

    def of(self, times: np.ndarray) -> np.ndarray:
        """Each time's split. What has no time gets none: it is history for all."""
        split = np.array([*_SPLITS, Split.NONE], np.uint8)[np.searchsorted(self.ends, times, side="right")]
        return np.where(times == ALWAYS, np.uint8(Split.NONE), split)


def split_by_time(
    columns: Sequence[tuple[np.ndarray, np.ndarray | None]], shares: list[float], clock: Clock, what: str
) -> TimeSplit:
    """Common ends for several columns of times, each with a mask of the rows that count, or None for all."""

    def pieces() -> Iterator[np.ndarray]:
        for times, counted in columns:
            for start in range(0, len(times), ROWS_AT_ONCE):
                piece = times[start : start + ROWS_AT_ONCE]
                yield piece[(piece != ALWAYS) & (True if counted is None else counted[start : start + ROWS_AT_ONCE])]

    total = sum(map(len, pieces()))
    found = [
        _at_rank(pieces, rank, clock) if rank < total else (clock.latest + 1, total)
        for rank in np.round(np.cumsum(shares) * total).astype(np.int64).tolist()
    ]
    ends, sizes = [end for end, _ in found], np.diff([0, *(earlier for _, earlier in found)])
    for split, share, size in zip(_SPLITS, shares, sizes, strict=True):
        if share and not size:
            raise InputError(
                f"--split-by time leaves no {what} for {split.name.lower()}: the {total:,} that can be split have too "
                "few distinct times, and equal times stay together. Change the shares, or split at random."
            )
    starts = [f"{s.name.lower()} from {clock.format(ends[i])}" for i, s in enumerate(_SPLITS[1:]) if sizes[i + 1]]
    counts = "/".join(f"{size:,}" for size in sizes)
    return TimeSplit(
        np.array(ends), f"Split the {what} by time: " + ", ".join([f"train/val/test {counts}", *starts]) + "."
    )


def _at_rank(pieces: Pieces, rank: int, clock: Clock) -> tuple[int, int]:
    """The time at `rank` in sorted order, and how many are earlier. Each pass narrows a histogram."""
    low, span, earlier = clock.earliest, clock.latest - clock.earliest + 1, 0
    while span > 1:
        width, counts = -(-span // _BINS), np.zeros(_BINS, np.int64)
        for times in pieces():
            offsets = times[times >= low] - low
            counts += np.bincount(offsets[offsets < span] // width, minlength=_BINS)
        chosen = int(np.searchsorted(np.cumsum(counts), rank - earlier, side="right"))
        low, span, earlier = low + chosen * width, width, earlier + int(counts[:chosen].sum())
    return low, earlier


def split_by_source(sources: np.ndarray, times: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each edge's split, if every source's edges are split by their own times. What has no time gets none.

    Edges of one source and time go to the split of the first of them, so every source has an edge to train on.
    """
    rows = np.flatnonzero(times != ALWAYS)
    rows = rows[np.lexsort((times[rows], sources[rows]))]
    source, time, position = sources[rows], times[rows], np.arange(len(rows))
    first, last = np.searchsorted(source, source), np.searchsorted(source, source, side="right")
    is_new = (position == first) | (time != np.roll(time, 1))
    earlier = np.maximum.accumulate(position * is_new) - first
    passed = sum(earlier >= np.round(end * (last - first)).clip(1) for end in np.cumsum(shares))
    split = np.zeros(len(times), np.uint8)
    split[rows] = np.array([*_SPLITS, Split.NONE], np.uint8)[passed]
    return split
