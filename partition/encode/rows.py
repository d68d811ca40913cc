"""What encoding knows about a table's rows besides their cells: which may be fitted on, their times and labels."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from graphshard.partition.store.manifest import MAX_TICKS, UNIT_DECIMALS, Clock, LabelKind
from graphshard.partition.store.new_rows import latest_known_dates
from graphshard.partition.tables.table import Chunk
from graphshard.partition.workers.group import Group

_ENOUGH_ROWS = 500  # to fit the encoders of a table that begins late


class RowLabels(Protocol):
    """A label for each row of a table."""

    @property
    def kind(self) -> LabelKind: ...

    @property
    def known(self) -> np.ndarray: ...

    def take(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class RowFacts:
    """Each array has one entry for each row of the table."""

    fitted: np.ndarray | None = None  # the rows that encoders may depend on; None for all
    ticks: np.ndarray | None = None  # each row's time, where a day is its start; ALWAYS or NEVER if it is not known
    clock: Clock | None = None
    labels: RowLabels | None = None
    is_training: np.ndarray | None = None
    horizon: int | None = None  # in ticks: fitted rows are from before it. It stands in for a table's lack of times.
    blank_until: int | None = None  # in ticks: rows up to this time must get no features

    def fitted_in(self, span: slice) -> np.ndarray:
        """Which of these rows may be fitted on."""
        if self.fitted is None:
            return np.ones(span.stop - span.start, np.bool_)
        return np.asarray(self.fitted[span], np.bool_)

    def own_times(self, span: slice) -> np.ndarray:
        """The times of these rows as floats in the clock's unit, with NaN for none."""
        if self.clock is None or self.ticks is None:
            return np.full(span.stop - span.start, np.nan)
        ticks = np.asarray(self.ticks[span])
        is_known = (ticks > -MAX_TICKS) & (ticks < MAX_TICKS)
        return np.where(is_known, ticks / 10**self.clock.decimals, np.nan)

    def in_seconds(self, ticks: np.ndarray) -> np.ndarray:
        """Times as floats: in seconds or, if the clock's unit is not known, in that unit."""
        assert self.clock
        return ticks / 10.0 ** (self.clock.decimals + UNIT_DECIMALS[self.clock.unit or "s"])

    def deadlines(self, span: slice) -> np.ndarray:
        """For each of these rows, in seconds since 1970: the latest date that it can know of. NaN for no limit."""
        if self.clock is None or self.clock.unit is None:
            return np.full(span.stop - span.start, np.nan)
        per_second = 10 ** UNIT_DECIMALS[self.clock.unit]
        if self.ticks is None and self.horizon is not None:
            seconds = self.horizon / 10**self.clock.decimals / per_second
            return np.full(span.stop - span.start, np.nextafter(seconds, -np.inf))
        return latest_known_dates(self.own_times(span) / per_second)


@dataclass(frozen=True)
class Piece:
    """A chunk of a table, with the facts of its rows."""

    chunk: Chunk
    start: int  # the position of its first row among this worker's
    fitted: np.ndarray
    own_times: np.ndarray
    deadlines: np.ndarray

    @classmethod
    def of(cls, chunk: Chunk, start: int, facts: RowFacts) -> "Piece":
        span = slice(start, start + len(chunk))
        return cls(chunk, start, facts.fitted_in(span), facts.own_times(span), facts.deadlines(span))

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.chunk))

    def select(self, is_kept: np.ndarray) -> "Piece":
        """The rows that a mask keeps."""
        arrays = (self.fitted[is_kept], self.own_times[is_kept], self.deadlines[is_kept])
        return Piece(self.chunk.select(is_kept), self.start, *arrays)


def with_first_rows(facts: RowFacts, known: np.ndarray, group: Group) -> RowFacts:
    """A collective: if the table has hardly any row to fit on, take its earliest rows, and leave those blank.

    A row that has features then comes after all the rows that they depend on, wherever validation will begin.
    `known` has the time after which each row is known.
    """
    assert facts.fitted is not None
    wanted = min(_ENOUGH_ROWS, group.sum(len(known)) // 4)
    if 4 * group.sum(int(np.count_nonzero(facts.fitted))) >= wanted:
        return facts
    earliest = np.concatenate(group.all_gather(_least(known, wanted)))
    last = int(_least(earliest, wanted).max())
    has_later_rows = group.any(bool(((known > last) & (known < MAX_TICKS)).any()))
    if not has_later_rows:
        return facts
    return replace(facts, fitted=known <= last, blank_until=last)


def _least(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, count)[:count] if len(values) > count else np.asarray(values)
