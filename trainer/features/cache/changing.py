"""Copies of remote feature rows, in mapped files that a host's trainers share.

It starts with the most popular rows. Loaders then announce the rows of their coming steps, and it keeps those.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, reading_header, save_array
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import copy_rows
from graphshard.server.sources import RowCounts, Wanted
from graphshard.server.tables import Table
from graphshard.trainer.features.cache import bookkeeping
from graphshard.trainer.features.cache.bookkeeping import DEMAND_PER_SLOT, EMPTY, HIT, KEEP, LOADING, WAYS, Sets, Window
from graphshard.trainer.runtime.host_files import POLL_SECONDS, holding

_FILL_BYTES = 16 << 20


def slot_bytes(table: Table, id_dtype: np.dtype) -> int:
    """What one cached row costs, with its bookkeeping."""
    return table.row_bytes + id_dtype.itemsize + 4 + DEMAND_PER_SLOT


def write_cache(client: GraphClient, table: Table, slots: int, popular: np.ndarray, folder: Path) -> None:
    """Make a cache of at most `slots` rows in the new `folder`, and fill it with the first of `popular` that fit."""
    sets = _empty_sets(slots, client.manifest.id_dtype)
    bookkeeping.place(sets.tags, sets.popularity, popular)
    folder.mkdir()
    for name, array in sets._asdict().items():
        save_array(folder / f"{name}.npy", array)
    count = len(sets.tags)
    ids = (sets.tags.astype(np.int64) * count + np.arange(count)[:, None]).ravel()  # negative for an empty slot
    rows = ArrayWriter(folder / "rows.npy", table.dtype, table.row_shape)
    for some in np.array_split(ids, len(ids) * table.row_bytes // _FILL_BYTES + 1):
        chunk = np.zeros((len(some), *table.row_shape), table.dtype)
        chunk[some >= 0] = client.fetch(table, some[some >= 0])
        rows.append(chunk)
    rows.finish()


def _empty_sets(slots: int, id_dtype: np.dtype) -> Sets:
    count = slots // WAYS if slots >= 16 * WAYS else -(-slots // WAYS)  # sets are whole where that loses little
    ways = min(slots // count, WAYS)
    demand_bytes = 1 << ((DEMAND_PER_SLOT * ways).bit_length() - 1)  # rounded down to a power of two
    return Sets(
        tags=np.full((count, ways), EMPTY, id_dtype),
        pins=np.zeros((count, ways), np.uint16),
        is_loading=np.zeros((count, ways), np.uint8),
        popularity=np.zeros((count, ways), np.uint8),
        demand=np.zeros((count, demand_bytes), np.uint8),
    )


def _map_for_writing(path: Path) -> np.ndarray:
    with reading_header():
        return np.asarray(np.load(path, "r+"))


class _Announcement:
    """Runs `take_back` once: when it is called, or else when it is freed."""

    def __init__(self, take_back: Callable[[], object]) -> None:
        self._finalizer = weakref.finalize(self, take_back)

    def __call__(self) -> None:
        self._finalizer()


class RowCache:
    """One table's cache, as `write_cache` made it. Safe to use from several threads and processes."""

    def __init__(self, folder: Path, window: Window, timeout: float) -> None:
        self.rows = _map_for_writing(folder / "rows.npy")
        self.sets = Sets(*(_map_for_writing(folder / f"{name}.npy") for name in Sets._fields))
        self.window = window
        self.timeout = timeout
        self._threads = threading.Lock()
        self._file = open(folder / "lock", "w")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """For each node, whether its row is in the cache now."""
        return bookkeeping.slots_of(self.sets.tags, ids) >= 0

    def announce(self, ids: np.ndarray, step: int) -> Callable[[], object]:
        """Say that `step` will want these rows. Call the result, or drop it, to take that back."""
        change = partial(bookkeeping.change_demand, self.sets.demand, ids, step, self.window.bits)
        change(1)
        return _Announcement(partial(change, -1))

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Guards the bookkeeping. Yields False on a file system without locks, where no trainer may change a row."""
        with self._threads, holding(self._file, self.timeout, "release the cache") as is_held:
            yield is_held


def fill(
    client: GraphClient, cache: RowCache | None, wanted: Wanted, out: np.ndarray, counts: RowCounts, step: int = -1
) -> None:
    """As `GraphClient.fill`. Given the `step` that it is for, the cache keeps the rows that are soon wanted again."""
    if not cache:
        client.fill(wanted, out, counts)
        return
    visit = _Visit(cache, step)
    try:
        client.fill(wanted, out, counts, [visit])
        visit.store(out)
        overdue = visit.copy_loaded(out)
    finally:
        visit.leave()
    if len(overdue):
        out[visit.at[overdue]] = client.fetch(wanted.table, visit.ids[overdue])
        counts.update(cached=-len(overdue), remote=len(overdue))


class _Visit:
    """A `FeatureSource` for one fetch. The slots that it reads or writes stay pinned until it leaves."""

    def __init__(self, cache: RowCache, step: int) -> None:
        self._cache = cache
        self._step = step
        self._tags = cache.sets.tags.reshape(-1)  # these three are by slot
        self._pins = cache.sets.pins.reshape(-1)
        self._is_loading = cache.sets.is_loading.reshape(-1)
        nothing = np.empty(0, np.int64)
        self.at = nothing  # for each wanted row: its position in the output, its node, its slot and its outcome
        self.ids = nothing
        self._slots = nothing
        self._outcomes = nothing
        self._unstored = nothing  # the wanted rows that have a slot, and are not in it yet

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[np.ndarray], object], Wanted]:
        if not wanted.by_part:
            return lambda out: None, wanted
        self.at = np.concatenate([at for at, _ in wanted.by_part.values()])
        self.ids = np.concatenate([ids for _, ids in wanted.by_part.values()])
        with self._cache.locked() as may_change:
            step = self._step if may_change else -1
            self._slots, self._outcomes = bookkeeping.claim(self._cache.sets, self.ids, step, self._cache.window)
        self._unstored = np.flatnonzero(self._outcomes == KEEP)
        hits = np.flatnonzero(self._outcomes == HIT)
        lacking = {}
        start = 0
        for part, (at, ids) in wanted.by_part.items():
            missed = np.flatnonzero(self._outcomes[start : start + len(at)] >= KEEP)
            start += len(at)
            lacking[part] = at[missed], ids[missed]
            counts["cached"] += len(at) - len(missed)
        return lambda out: self._copy_out(hits, out), Wanted(wanted.table, lacking)

    def store(self, out: np.ndarray) -> None:
        """Copy the fetched rows that are to be kept from `out` into their slots."""
        slots = self._slots[self._unstored]
        if not len(slots):
            return
        copy_rows(out, self.at[self._unstored], self._cache.rows, slots)
        with self._cache.locked():
            self._is_loading[slots] = 0
            self._unstored = slots[:0]

    def copy_loaded(self, out: np.ndarray) -> np.ndarray:
        """Wait for the rows that other fetches were loading, and copy them. Returns those that did not come."""
        late = np.flatnonzero(self._outcomes == LOADING)
        if not len(late):
            return late
        slots = self._slots[late]
        deadline = time.monotonic() + self._cache.timeout
        while self._is_loading[slots].any() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        with self._cache.locked():
            has_come = (self._is_loading[slots] == 0) & (self._tags[slots] != EMPTY)
        self._copy_out(late[has_come], out)
        return late[~has_come]

    def leave(self) -> None:
        """Unpin the slots, and empty those whose rows never came."""
        with self._cache.locked():
            failed = self._slots[self._unstored]
            self._tags[failed] = EMPTY
            self._is_loading[failed] = 0
            bookkeeping.release(self._pins, self._slots[self._slots >= 0])

    def _copy_out(self, chosen: np.ndarray, out: np.ndarray) -> None:
        copy_rows(self._cache.rows, self._slots[chosen], out, self.at[chosen])
