"""The values of a column that may be a key, as hashes in a scratch file. So a table may be of any length."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.common.compiled.hashing import mix_each
from graphshard.partition.graph.ids.hash_table import codes_of
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.values.cells import NULL_WORDS, TEXT, filled, mask

FIRST_ROWS = 2000
_BUCKET_BITS = 10
_BUCKETS = 1 << _BUCKET_BITS
_HASHES_AT_ONCE = 2 << 20
_ENTRY = np.dtype([("hash", np.uint64), ("rows", np.int64)])


class KeySet:
    """Takes a column chunk by chunk. Integers, and text or floats that spell them, are the same values."""

    def __init__(self, path: Path) -> None:
        self.rows = 0
        self.gaps = 0
        self.is_usable = True  # False once a cell is neither an integer nor text
        self.is_rising = True
        self.span: tuple[int, int] | None = None  # the least and the greatest value, if all are integers
        self.first_hashes = np.zeros(0, np.uint64)  # of the first rows, with 0 for a gap
        self._has_text = False
        self._last: pa.Array | None = None
        self._path = path
        self._bucket_starts: list[np.ndarray] = []  # for each chunk: where its buckets lie in the file, in entries
        self._entries = 0

    def add(self, column: pa.Array) -> None:
        self.rows += len(column)
        cells = _as_keys(column) if self.is_usable else None
        if cells is None:
            self.is_usable = False
            return
        if self.rows == len(column):
            first = cells[:FIRST_ROWS]
            self.first_hashes = _hashes(first.cast(TEXT).fill_null("")) * mask(first.is_valid())
        self.gaps += cells.null_count
        cells = cells.drop_null()
        if len(cells):
            self._note_order(cells)
            self._store(cells)

    @cached_property
    def distinct(self) -> int:
        """How many different values there are, once all chunks have been added."""
        return sum(len(np.unique(self._read(buckets)["hash"])) for buckets in _bucket_ranges(self._entries))

    @property
    def is_unique(self) -> bool:
        """Whether every row has a value of its own."""
        return self.is_usable and self._entries == self.rows and self.distinct == self.rows

    def missing_from(self, other: "KeySet") -> tuple[int, int]:
        """How many of these values `other` lacks, and how many rows have them."""
        values = 0
        rows = 0
        for buckets in _bucket_ranges(self._entries + other.rows):
            own = self._read(buckets)
            if len(own):
                lost = own[~np.isin(own["hash"], other._read(buckets)["hash"])]  # noqa: SLF001
                values += len(np.unique(lost["hash"]))
                rows += int(lost["rows"].sum())
        return values, rows

    def _note_order(self, cells: pa.Array) -> None:
        self._has_text |= is_text(cells)
        if self._has_text:
            self.span = None
        else:
            extremes = [*pc.min_max(cells).as_py().values(), *(self.span or ())]
            self.span = (min(extremes), max(extremes))
        if self._last is not None and self.is_rising:
            self.is_rising = self._last.type == cells.type and pc.less(self._last[0], cells[0]).as_py()
        self.is_rising = self.is_rising and not pc.less_equal(cells[1:], cells[:-1]).true_count
        self._last = cells.take([len(cells) - 1])

    def _store(self, cells: pa.Array) -> None:
        counted = cells.value_counts()
        hashes = _hashes(counted.field("values").cast(TEXT))
        order = np.argsort(hashes)
        entries = np.empty(len(order), _ENTRY)
        entries["hash"] = hashes[order]
        entries["rows"] = np.asarray(counted.field("counts"))[order]
        buckets = (entries["hash"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)
        self._bucket_starts.append(self._entries + np.searchsorted(buckets, np.arange(_BUCKETS + 1)))
        self._entries += len(entries)
        with open(self._path, "ab") as file:
            file.write(entries.tobytes())

    def _read(self, buckets: range) -> np.ndarray:
        pieces = [np.empty(0, _ENTRY)]
        for starts in self._bucket_starts:
            first = starts[buckets.start]
            pieces.append(np.fromfile(self._path, _ENTRY, starts[buckets.stop] - first, offset=first * _ENTRY.itemsize))
        return np.concatenate(pieces)


def _bucket_ranges(entries: int) -> Iterator[range]:
    """All buckets, in runs that fit in memory if they have this many entries in all."""
    step = max(1, _BUCKETS * _HASHES_AT_ONCE // max(entries, 1))
    return (range(start, min(start + step, _BUCKETS)) for start in range(0, _BUCKETS, step))


def _as_keys(column: pa.Array) -> pa.Array | None:
    """The cells as integers if all are, and else as text, with null for each gap. None if they cannot be IDs."""
    kind = column.type
    if pa.types.is_floating(kind):
        return exact_integers(filled(column))
    is_other_key = pa.types.is_decimal(kind) or kind in (pa.date32(), pa.binary(), pa.large_binary())
    if not (is_text(column) or pa.types.is_integer(kind) or is_other_key):
        return None
    integers = None if is_other_key else exact_integers(column)
    if integers is not None:
        return integers
    try:
        text = pc.replace_substring_regex(filled(column.cast(TEXT), NULL_WORDS), ZERO_FRACTION, r"\1")
    except pa.ArrowInvalid:  # bytes that are no text
        return None
    integers = exact_integers(text)
    return text if integers is None else integers


def _hashes(text: pa.Array) -> np.ndarray:
    return mix_each(0, codes_of(text)).view(np.uint64)
