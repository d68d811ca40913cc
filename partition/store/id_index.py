"""Finds nodes by their users' IDs."""

import unicodedata
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.errors import InputError

MAX_NODES_PER_TYPE = 2**31 - 1  # Arrow's hash lookups return int32
ZERO_FRACTION = r"^(-?\d{1,15})\.0+$"  # longer ones may have lost digits as floats
_SCANNED_UP_TO = 1024  # IDs


class IdIndex:
    """Finds the row of each ID among those of one node type."""

    def __init__(self, ids: pa.Array) -> None:
        if len(ids) > MAX_NODES_PER_TYPE:
            raise InputError(f"A node type has {len(ids):,} nodes, and the limit is {MAX_NODES_PER_TYPE:,}.")
        self.ids = ids
        self._row_at: np.ndarray | None = None
        self._small_requests = 0
        self._counts_up = False  # the IDs are consecutive and in order, so a subtraction finds each
        if len(ids) and ids.type == pa.int64():
            values = ids.to_numpy()
            self._low = int(values.min())
            self._high = int(values.max())
            if self._high - self._low < 4 * len(ids):  # dense enough for a plain array, which beats hashing
                self._row_at = np.full(self._high - self._low + 1, -1, np.int32)
                self._row_at[values[::-1] - self._low] = np.arange(len(ids), dtype=np.int32)[::-1]
                self._counts_up = np.array_equal(self._row_at, np.arange(len(ids)))

    def rows_of(self, column: pa.Array) -> np.ndarray:
        """The first row that has each ID, or -1. Among integer IDs, `2.0` is found as 2."""
        if is_text(column) and not is_text(self.ids):
            column = pc.replace_substring_regex(column, ZERO_FRACTION, r"\1")
            whole = exact_integers(column)
            column = column if whole is None else whole
        if self._row_at is not None and column.type == pa.int64():
            values = column.to_numpy()
            if self._counts_up and len(values) and self._low <= values.min() and values.max() <= self._high:
                return (values - self._low).astype(np.int32)
            inside = np.clip(values, self._low, self._high)
            return np.where(inside == values, self._row_at[inside - self._low], -1)
        if len(column) * 16 < len(self.ids) and len(self.ids) > _SCANNED_UP_TO:
            self._small_requests += 1
            if self._small_requests > 1:  # so more will come, which are worth an index
                return self._by_hash(column.cast(pa.large_string()))
        return self._by_scan(column)

    def _by_hash(self, texts: pa.Array) -> np.ndarray:
        hashes, order = self._sorted_hashes
        wanted = _hashes_of(texts)
        nearest = np.searchsorted(hashes[:-1], wanted)
        rows = order[nearest]
        is_found = np.asarray(pc.equal(self.ids.take(rows).cast(texts.type), texts).fill_null(False))
        if (~is_found & (hashes[nearest] == wanted)).any():  # two IDs have one hash
            return self._by_scan(texts)
        return np.where(is_found, rows, np.int32(-1))

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of the IDs as text, and the row of each."""
        hashes = _hashes_of(self.ids.cast(pa.large_string()))
        order = np.argsort(hashes, kind="stable").astype(np.int32)
        return hashes[order], order

    def _by_scan(self, column: pa.Array) -> np.ndarray:
        ids = self.ids
        if column.type != ids.type:
            column = column.cast(pa.large_string())
            ids = ids.cast(pa.large_string())
        if len(column) * 16 < len(ids):  # hash the few, and scan the many
            rows = np.flatnonzero(pc.is_in(ids, value_set=column).to_numpy(zero_copy_only=False))
            among_rows = pc.index_in(column, value_set=ids.take(rows)).fill_null(-1)
            return np.append(rows, -1).astype(np.int32)[among_rows]
        return np.asarray(pc.index_in(column, value_set=ids).fill_null(-1))

    def near_miss(self, value: int | str) -> int | str | None:
        """A known ID that differs from `value` only in Unicode form, spaces, case or number format."""
        text = str(value).strip()
        spellings = [text, text.lower(), text.upper(), *(unicodedata.normalize(form, text) for form in ("NFKC", "NFD"))]
        with suppress(ValueError, OverflowError):
            number = float(text)
            if number == int(number):
                spellings += [str(int(number)), f"{int(number)}.0"]
        rows = self.rows_of(pa.array(spellings, pa.large_string()))
        return self.ids[rows[rows >= 0][0]].as_py() if rows.max() >= 0 else None


def _hashes_of(texts: pa.Array) -> np.ndarray:
    from graphshard.common.compiled.text_hashes import hashes_of  # loads numba

    return hashes_of(texts)
