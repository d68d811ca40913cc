"""Which worker holds which rows of a table, and how to reach the rows of the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.workers.group import Group

T = TypeVar("T")
Column = TypeVar("Column", np.ndarray, pa.Array)

ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Ranges:
    """Each worker holds consecutive rows of a table, in order of rank, and maybe none.

    A *row* counts through the whole table, and a *position* through one worker's array of its own rows. Several tables
    can be `joined`: rows then count on from table to table, and a worker's array has its rows of each in turn.

    Methods that take such an array, or a mask over it, are exchanges: every worker calls them.
    """

    group: Group
    starts: np.ndarray  # the first row of each rank, table after table, and then the number of rows

    @classmethod
    def of(cls, group: Group, own_count: int) -> "Ranges":
        """The ranges of a table of which this worker holds `own_count` rows. An exchange."""
        return cls(group, np.cumsum([0, *group.all_gather(int(own_count))]))

    @classmethod
    def even(cls, group: Group, total: int) -> "Ranges":
        return cls(group, np.array([group.share(total, rank).start for rank in range(group.size + 1)]))

    @classmethod
    def at(cls, group: Group, starts: Sequence[int] | np.ndarray) -> "Ranges":
        return cls(group, np.asarray(starts, np.int64))

    @classmethod
    def joined(cls, tables: Sequence["Ranges"]) -> "Ranges":
        counts = np.concatenate([[0], *(np.diff(table.starts) for table in tables)])
        return cls(tables[0].group, np.cumsum(counts))

    @property
    def total(self) -> int:
        return int(self.starts[-1])

    @property
    def own_count(self) -> int:
        return int(self._counts[:, self.group.rank].sum())

    @property
    def first(self) -> int:
        """This worker's first row, of a single table."""
        assert len(self._counts) == 1
        return int(self.starts[self.group.rank])

    @property
    def own_slice(self) -> slice:
        """This worker's rows, of a single table."""
        return slice(self.first, self.first + self.own_count)

    def slices(self, step: int | None = None) -> Iterator[slice]:
        """The own positions, `step` at a time. All workers get as many slices, so the last may be empty."""
        step = step or ROWS_AT_ONCE
        own = self.own_count
        for start in range(0, int(self._counts.sum(axis=0).max()), step):
            yield slice(min(start, own), min(start + step, own))

    def holders(self, rows: np.ndarray) -> np.ndarray:
        """The rank that holds each of `rows`."""
        return self._range_of(rows) % self.group.size

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Where each of `rows` lies in the array of its holder."""
        if self.group.size == 1:
            return rows
        return rows - self._shifts.ravel()[self._range_of(rows)]

    def numbers(self, positions: slice | np.ndarray) -> np.ndarray:
        """The rows at some of this worker's positions."""
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(self.own_count))
        rank = self.group.rank
        table = np.searchsorted(np.cumsum(self._counts[:, rank]), positions, side="right")
        return positions + self._shifts[table, rank]

    def take(self, own: Column, rows: np.ndarray) -> Column:
        """The values of any `rows`, from the workers' NumPy or Arrow arrays `own`."""
        if self.group.size == 1:
            return _taken(own, rows)
        by_holder = indices_by_rank(self.holders(rows), self.group.size)
        asked = self.group.all_to_all([rows[indices] for indices in by_holder])
        answers = self.group.all_to_all([_taken(own, self._own_positions(wanted)) for wanted in asked])
        arrival = np.empty(len(rows), np.int64)
        arrival[np.concatenate(by_holder)] = np.arange(len(rows))
        return _taken(np.concatenate(answers) if isinstance(own, np.ndarray) else pa.concat_arrays(answers), arrival)

    def reduce_at(self, operation: np.ufunc, own: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        """Combine `values` into any `rows` of the workers' arrays `own`, as `operation.at` does in one array."""
        if self.group.size > 1:
            rows, values = self.group.shuffle(self.holders(rows), rows, values)
        operation.at(own, self._own_positions(rows), values)

    def whole(self, own: np.ndarray) -> np.ndarray:
        """All rows of the workers' arrays `own`, on every worker."""
        if self.group.size == 1:
            return own
        size = self.group.size
        values = np.empty((self.total, *own.shape[1:]), own.dtype)
        pieces = np.split(own, np.cumsum(self._counts[:-1, self.group.rank]))
        for table, piece in enumerate(pieces):
            starts = self.starts[table * size : (table + 1) * size + 1]
            values[starts[self.group.rank] : starts[self.group.rank + 1]] = piece
            self.group.all_gather_into(values, starts)
        return values

    def moved(self, own: np.ndarray, to: "Ranges") -> np.ndarray:
        """This worker's array, if the same rows are held as `to` says."""
        assert to.total == self.total
        if self.group.size == 1:
            return own
        moved = np.empty((to.own_count, *own.shape[1:]), own.dtype)
        for positions in self.slices():
            rows = self.numbers(positions)
            rows, values = self.group.shuffle(to.holders(rows), rows, own[positions])
            moved[to.positions(rows)] = values
        return moved

    def count(self, mask: np.ndarray) -> int:
        """How many rows of all workers are marked."""
        return self.group.sum(int(np.count_nonzero(mask)))

    def first_where(self, mask: np.ndarray) -> int | None:
        """The first row that any worker marks."""
        own = self.numbers(np.array([mask.argmax()])).tolist() if mask.any() else []
        return min((row for rows in self.group.all_gather(own) for row in rows), default=None)

    def about(self, row: int, describe: Callable[[int], T]) -> T:
        """What `describe` says of `row`, on every worker. The holder calls it, with the row's position. An exchange."""
        rows = np.array([row])
        holder = int(self.holders(rows)[0])
        own = describe(int(self.positions(rows)[0])) if holder == self.group.rank else None
        answer: T = self.group.broadcast(own, holder)
        return answer

    def refuse(self, is_bad: np.ndarray, message: Callable[[int], str]) -> None:
        """Raise an InputError on every worker if any row is bad. `message` gets the position of the first."""
        row = self.first_where(is_bad)
        if row is not None:
            raise InputError(self.about(row, message))

    @cached_property
    def _counts(self) -> np.ndarray:
        """The number of rows, by table and rank."""
        return np.diff(self.starts).reshape(-1, self.group.size)

    @cached_property
    def _shifts(self) -> np.ndarray:
        """A row minus its position, by table and rank."""
        first_positions = np.cumsum(self._counts, axis=0) - self._counts
        return self.starts[:-1].reshape(self._counts.shape) - first_positions

    def _range_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts[1:-1], rows, side="right")

    def _own_positions(self, rows: np.ndarray) -> np.ndarray:
        """As `positions`, for rows that this worker holds."""
        return rows - self.first if len(self._counts) == 1 else self.positions(rows)


def first_of_each(group: Group, own: dict[str, T]) -> dict[str, T]:
    """The dict that one worker would fill from all rows by `setdefault`, given that of each one's own. An exchange."""
    merged: dict[str, T] = {}
    for found in group.all_gather(own):
        merged |= {key: value for key, value in found.items() if key not in merged}
    return merged


def _taken(column: Column, indices: np.ndarray) -> Column:
    return column[indices] if isinstance(column, np.ndarray) else column.take(indices)


def indices_by_rank(ranks: np.ndarray, size: int) -> list[np.ndarray]:
    """For each of `size` ranks, the indices at which it occurs in `ranks`."""
    order = np.argsort(ranks.astype(np.uint16), kind="stable")  # a radix sort, at this width
    return np.split(order, np.cumsum(np.bincount(ranks, minlength=size))[:-1])
