"""Users' node IDs: kept exactly, and mapped to stable keys."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.tables.table import Chunk, first_true, is_text

MAX_NODES_PER_TYPE = 2**31 - 1  # Arrow's hash lookups return int32
FLOAT_IDS = "Read the IDs of {} that are written like 2.0 as integers."
_TEXT = pa.large_string()
_ZERO_FRACTION = r"^(-?\d{1,15})\.0+$"  # longer ones may have lost digits as floats


def id_column(chunk: Chunk, name: str) -> pa.Array:
    """A checked ID column, as integers where the file has no types and nothing is lost by it."""
    column = chunk.columns[name]
    if not (is_text(column) or pa.types.is_integer(column.type)):
        raise InputError(
            f"{chunk.path}: column {name!r} holds {column.type} values, and IDs must be integers or text. "
            "Save it as one of those."
        )
    missing = pc.equal(column, "").fill_null(True) if is_text(column) else column.is_null()
    if (index := first_true(missing)) is not None:
        raise InputError(f"{chunk.place(index)}: the ID in column {name!r} is empty. Fill it or drop the row.")
    if is_text(column) and not chunk.is_text:
        return column
    integers = exact_integers(column)
    if integers is not None:
        return integers
    if chunk.is_text and (index := first_true(pc.match_substring(column, "\n"))) is not None:
        raise InputError(f"{chunk.place(index)}: the ID in column {name!r} spans lines. Is a quote left open?")
    return column


def exact_integers(column: pa.Array) -> pa.Array | None:
    """The column as int64, if that gives back the very same values: `7` does and `007` does not."""
    try:
        integers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    if is_text(column) and pc.any(pc.not_equal(integers.cast(_TEXT), column)).as_py():
        return None
    return integers


def written_as_floats(column: pa.Array) -> pa.Array | None:
    """The column as int64, if it is integers of which some are written like `2.0`, as pandas does."""
    if not is_text(column) or not pc.any(pc.ends_with(column, "0")).as_py():
        return None
    if not pc.all(pc.match_substring_regex(column[:64], r"^-?[\d.]+$")).as_py():  # spares text IDs the rest
        return None
    whole = pc.replace_substring_regex(column, _ZERO_FRACTION, r"\1")
    return None if whole.equals(column) else exact_integers(whole)


def concatenate(columns: list[pa.Array]) -> pa.Array:
    """Join ID columns in the narrowest type that holds them all."""
    types = {column.type for column in columns} or {pa.int64()}
    common = next(iter(types)) if len(types) == 1 else _TEXT
    if types == {pa.int64(), pa.uint64()} and all((pc.min(column).as_py() or 0) >= 0 for column in columns):
        common = pa.uint64()
    return pa.chunked_array([column.cast(common) for column in columns], common).combine_chunks()


def sorted_distinct(columns: Iterable[pa.Array], on_count: Callable[[int], object] = int) -> pa.Array:
    """The distinct IDs in order, in memory that grows with their number, of which `on_count` hears."""
    pending: list[pa.Array] = []
    for column in columns:
        pending.append(pc.unique(column))
        if sum(map(len, pending[1:])) > max(len(pending[0]), 1 << 20):
            pending = [pc.unique(concatenate(pending))]
            on_count(len(pending[0]))
    distinct = pc.unique(concatenate(pending))
    return distinct.take(pc.sort_indices(distinct))


class IdIndex:
    """Finds the row of each ID among those of one node type."""

    def __init__(self, ids: pa.Array) -> None:
        if len(ids) > MAX_NODES_PER_TYPE:
            raise InputError(f"A node type has {len(ids):,} nodes, and the limit is {MAX_NODES_PER_TYPE:,}.")
        self.ids = ids
        self._row_at: np.ndarray | None = None
        if len(ids) and ids.type == pa.int64():
            values = ids.to_numpy()
            self._low, self._high = int(values.min()), int(values.max())
            if self._high - self._low < 4 * len(ids):  # dense enough for a plain array, which beats hashing
                self._row_at = np.full(self._high - self._low + 1, -1, np.int32)
                self._row_at[values[::-1] - self._low] = np.arange(len(ids), dtype=np.int32)[::-1]

    @property
    def cheap_lookup_size(self) -> int:
        """Arrow hashes all the IDs anew for each lookup, so one should be about this large."""
        return 0 if self._row_at is not None else len(self.ids)

    def rows_of(self, column: pa.Array) -> np.ndarray:
        """The first row that has each ID, or -1. Among integer IDs, `2.0` is found as 2."""
        if is_text(column) and not is_text(self.ids):
            column = pc.replace_substring_regex(column, _ZERO_FRACTION, r"\1")
            column = column if (whole := exact_integers(column)) is None else whole
        if self._row_at is not None and column.type == pa.int64():
            values = column.to_numpy()
            inside = np.clip(values, self._low, self._high)
            return np.where(inside == values, self._row_at[inside - self._low], -1)
        ids = self.ids
        if column.type != ids.type:
            column, ids = column.cast(_TEXT), ids.cast(_TEXT)
        return np.asarray(pc.index_in(column, value_set=ids).fill_null(-1))

    def first_repeat(self) -> tuple[int, int] | None:
        """Two rows with the same ID, if there are any."""
        first = self.rows_of(self.ids)
        repeats = np.flatnonzero(first != np.arange(len(first), dtype=np.int32))
        return (int(first[repeats[0]]), int(repeats[0])) if len(repeats) else None

    def near_miss(self, value: int | str) -> int | str | None:
        """An ID that is here, and is `value` but for its Unicode form, spaces, case or number format."""
        text = str(value).strip()
        spellings = [text, text.lower(), text.upper(), *(unicodedata.normalize(form, text) for form in ("NFKC", "NFD"))]
        with suppress(ValueError, OverflowError):
            if (number := float(text)) == int(number):
                spellings += [str(int(number)), f"{int(number)}.0"]
        rows = self.rows_of(pa.array(spellings, _TEXT))
        return self.ids[rows[rows >= 0][0]].as_py() if rows.max() >= 0 else None

    def stray(self) -> int | None:
        """The row of an ID that looks like no node's: a closing total, or rare text among integers."""
        if not len(self.ids) or not is_text(self.ids):
            return None
        if self.ids[-1].as_py().casefold().rstrip(":") in ("total", "totals", "grand total", "sum"):
            return len(self.ids) - 1
        is_other = pc.invert(pc.match_substring_regex(self.ids, r"^-?\d+$"))
        return first_true(is_other) if pc.mean(is_other).as_py() <= 0.2 else None

    def twin(self) -> str | None:
        """A text ID like `2.0`, if `2` is an ID too."""
        if not is_text(self.ids):
            return None
        dotted = self.ids.filter(pc.ends_with(self.ids, ".0"))
        rows = self.rows_of(pc.utf8_slice_codeunits(dotted, 0, -2)) if len(dotted) else np.empty(0)
        return next((dotted[row].as_py() for row in np.flatnonzero(rows >= 0)[:1]), None)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, len(self.ids), 1 << 20):
            text = self.ids[start : start + (1 << 20)].cast(_TEXT)
            offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset : text.offset + len(text) + 1]
            digest.update(np.diff(offsets).data)
            digest.update(text.buffers()[2][offsets[0] : offsets[-1]])
        return digest.hexdigest()
