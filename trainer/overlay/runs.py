"""Arrays that grow, and lists in time order that take new items at a cost which does not depend on their number."""

from collections.abc import Callable, Hashable, Iterable
from itertools import repeat

import numpy as np
import numpy.typing as npt

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import ALWAYS
from graphshard.server.kernels.history import running_sums
from graphshard.server.kernels.sampling import concatenated_ranges
from graphshard.server.kernels.spans import first_from


class Growing:
    """An array that takes more rows. `values` is a view, which a later `append` may leave behind."""

    def __init__(self, dtype: npt.DTypeLike = np.int64, row_shape: tuple[int, ...] = ()) -> None:
        self._room = np.empty((0, *row_shape), dtype)
        self.values = self._room

    def __len__(self) -> int:
        return len(self.values)

    def append(self, rows: np.ndarray) -> None:
        start = len(self.values)
        self.extend(len(rows))
        self.values[start:] = rows

    def extend(self, count: int) -> None:
        """Add `count` rows of zeros."""
        size = len(self.values) + count
        if size > len(self._room):
            self._room = np.zeros((max(size, 2 * len(self._room)), *self._room.shape[1:]), self._room.dtype)
            self._room[: len(self.values)] = self.values
        self.values = self._room[:size]


def look_up(numbers: dict, keys: Iterable[Hashable]) -> np.ndarray:
    """The number of each key, or -1."""
    return np.fromiter(map(numbers.get, keys, repeat(-1)), np.int64)


class Runs:
    """Runs of items, each in time order and with running sums of some values. Equal times stay in the order added.

    All runs lie in the same arrays. Each has a slot before its first item, whose sums are 0, and room after its last.

    Attributes:
        starts: The position of each run's first item.
        stops: The position after its last.
    """

    def __init__(self, width: int) -> None:
        """Each item has `width` values."""
        self.starts = Growing()
        self.stops = Growing()
        self._ends = Growing()  # of each run's room
        self.times = Growing()
        self.items = Growing()
        self.sums = Growing(np.float64, (width,))
        self._numbers: dict[tuple[int, int], int] = {}

    def find(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The run that each pair of numbers names, or -1."""
        return look_up(self._numbers, zip(first.tolist(), second.tolist(), strict=True))

    def named(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """As `find`, with a new and empty run for each pair that has none."""
        lacking = self.find(first, second) < 0
        names = dict.fromkeys(zip(first[lacking].tolist(), second[lacking].tolist(), strict=True))
        self._numbers.update(zip(names, range(len(self.starts), len(self.starts) + len(names)), strict=True))
        for bounds in (self.starts, self.stops, self._ends):
            bounds.extend(len(names))
        return self.find(first, second)

    def first_from(self, runs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The position of each run's first item whose time is at least this, or else the run's stop."""
        return _first_from_each(self.times.values, self.starts.values[runs], self.stops.values[runs], times)

    def add(
        self, runs: np.ndarray, times: np.ndarray, items: np.ndarray, values_at: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Put each item in its run. Only the items that come after it there are moved.

        `values_at` gives the values of the items at some positions, once those are in place.
        """
        order = np.lexsort((times, runs))
        touched, firsts, added = np.unique(runs[order], return_index=True, return_counts=True)
        self._make_room(touched, added)
        changed = self.first_from(touched, times[order[firsts]] + 1)
        stops = self.stops.values[touched]
        moved = concatenated_ranges(changed, stops)
        times = np.concatenate([self.times.values[moved], times])
        items = np.concatenate([self.items.values[moved], items])
        order = np.lexsort((times, np.concatenate([np.repeat(touched, stops - changed), runs])))

        positions = concatenated_ranges(changed, stops + added)
        self.times.values[positions] = times[order]
        self.items.values[positions] = items[order]
        self.stops.values[touched] += added

        values = np.ascontiguousarray(values_at(positions), np.float64)
        counts = stops + added - changed
        is_head = np.zeros(len(positions), np.bool_)
        is_head[np.cumsum(counts) - counts] = True
        values[is_head] += self.sums.values[changed - 1]
        self.sums.values[positions] = running_sums(values, is_head, np.zeros(values.shape[1]))

    def _make_room(self, runs: np.ndarray, added: np.ndarray) -> None:
        """Move the runs that cannot take so many more to the end, with twice the room that they had."""
        is_full = self.stops.values[runs] + added > self._ends.values[runs]
        runs = runs[is_full]
        if not len(runs):
            return
        starts = self.starts.values[runs]
        sizes = self.stops.values[runs] - starts
        rooms = sizes + np.maximum(sizes, added[is_full])
        ends = len(self.times) + np.cumsum(rooms + 1)
        old = concatenated_ranges(starts, starts + sizes)
        starts = ends - rooms
        new = concatenated_ranges(starts, starts + sizes)
        for array in (self.times, self.items, self.sums):
            array.extend(int(ends[-1]) - len(array))
            array.values[new] = array.values[old]
        self.times.values[starts - 1] = ALWAYS
        self.starts.values[runs] = starts
        self.stops.values[runs] = starts + sizes
        self._ends.values[runs] = ends


@kernel
def _first_from_each(times: np.ndarray, starts: np.ndarray, stops: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        found[i] = first_from(times, starts[i], stops[i], wanted[i])
    return found
