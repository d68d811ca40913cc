"""Users' node IDs: read from tables exactly as they are written."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, first_true, is_text
from graphshard.errors import InputError
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.tables.table import Chunk
from graphshard.partition.tables.table_file import joined_key
from graphshard.partition.workers.group import Group

FLOAT_IDS = "Read the IDs of {} that are written like 2.0 as integers."
_TEXT = pa.large_string()
# While text IDs are made distinct: the copies of each, and its bytes in Arrow's hash table.
_TEXT_COPIES = 5
_HASHING_BYTES = 100

Reserve = Callable[[int, int], object]  # takes a number of IDs, and the bytes that they need beyond those of any node


def id_column(chunk: Chunk, name: str) -> pa.Array:
    """A checked ID column, as integers where the file has no types and nothing is lost by it."""
    column = _as_integers_or_text(chunk.columns[name])
    is_missing = pc.equal(column, "").fill_null(True) if is_text(column) else column.is_null(nan_is_null=True)
    missing = first_true(is_missing)
    if missing is not None:
        raise InputError(f"{chunk.place(missing)}: the ID in column {name!r} is empty. Fill it or drop the row.")
    if not (is_text(column) or pa.types.is_integer(column.type)):
        raise InputError(
            f"{chunk.path}: column {name!r} holds {column.type} values, and IDs must be integers or text. "
            "Save it as one of those."
        )
    if is_text(column) and not chunk.is_text:
        return column
    integers = exact_integers(column)
    if integers is not None:
        return integers
    broken = first_true(pc.match_substring(column, "\n")) if chunk.is_text else None
    if broken is not None:
        raise InputError(f"{chunk.place(broken)}: the ID in column {name!r} spans lines. Is a quote left open?")
    return column


def joined_ids(chunk: Chunk, names: list[str]) -> pa.Array:
    """The chunk's IDs: one column, or several joined by `|`."""
    columns = [id_column(chunk, name) for name in names]
    return columns[0] if len(columns) == 1 else joined_key(columns)


def _as_integers_or_text(column: pa.Array) -> pa.Array:
    """The other types that databases give keys, converted where that loses nothing."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_decimal(column.type):
            digits = column.cast(pa.decimal256(76, 0)).cast(_TEXT)
            integers = exact_integers(digits)
            return digits if integers is None else integers
        if column.type in (pa.binary(), pa.large_binary(), pa.date32()):
            return column.cast(_TEXT)
    return column


def written_as_floats(column: pa.Array) -> pa.Array | None:
    """The column as int64, if it is integers of which some are written like `2.0`, as pandas does."""
    if not is_text(column) or not pc.any(pc.ends_with(column, "0")).as_py():
        return None
    if not pc.all(pc.match_substring_regex(column[:64], r"^-?[\d.]+$")).as_py():  # spares text IDs the rest
        return None
    whole = pc.replace_substring_regex(column, ZERO_FRACTION, r"\1")
    return None if whole.equals(column) else exact_integers(whole)


def common_type(columns: list[pa.Array], group: Group) -> pa.DataType:
    """The narrowest type that holds the ID `columns` of all workers. An exchange."""
    types = set().union(*group.all_gather({column.type for column in columns})) or {pa.int64()}
    if len(types) == 1:
        return types.pop()
    if types != {pa.int64(), pa.uint64()} or group.any(any((pc.min(each).as_py() or 0) < 0 for each in columns)):
        return _TEXT
    return pa.uint64()


def concatenate(columns: list[pa.Array], group: Group | None = None) -> pa.Array:
    """Join ID columns in the narrowest type that holds them all, and with a `group` those of its other workers too."""
    common = common_type(columns, group or Group())
    return pa.chunked_array([column.cast(common) for column in columns], common).combine_chunks()


def sorted_distinct(columns: Iterable[pa.Array], reserve: Reserve | None = None) -> pa.Array:
    """The distinct IDs, sorted. `reserve` is told now and then how many there are so far."""
    pending: list[pa.Array] = []
    merged = 0  # how many IDs the last merge left
    added = 0  # and how many have come since
    for column in columns:
        pending.append(distinct([column]))
        added += len(pending[-1])
        if added > max(merged, 1 << 20):
            pending = [distinct(pending)]
            merged = len(pending[0])
            added = 0
            if reserve:
                text_bytes = _TEXT_COPIES * pending[0].nbytes + _HASHING_BYTES * merged
                reserve(merged, text_bytes if is_text(pending[0]) else 0)
    found = distinct(pending)
    return found.take(pc.sort_indices(found)) if is_text(found) else found


def distinct(columns: list[pa.Array]) -> pa.Array:
    """Each ID of `columns` once, and integers in order. The list is emptied meanwhile, to save memory."""
    kind = common_type(columns, Group())
    if kind == _TEXT:
        text = pa.chunked_array([column.cast(kind) for column in columns], kind)
        columns.clear()
        return pc.unique(text)
    # Sorting takes a fifth of the memory of Arrow's hash table.
    values = np.concatenate([np.empty(0, str(kind)), *(np.asarray(column.cast(kind)) for column in columns)])
    columns.clear()
    values.sort()
    is_new = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return pa.array(values[is_new])
