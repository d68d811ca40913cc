"""Users' node IDs: read from tables exactly as they are written."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, first_true, is_text
from graphshard.errors import InputError
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.tables.table import Chunk

FLOAT_IDS = "Read the IDs of {} that are written like 2.0 as integers."
_TEXT = pa.large_string()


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


def written_as_floats(column: pa.Array) -> pa.Array | None:
    """The column as int64, if it is integers of which some are written like `2.0`, as pandas does."""
    if not is_text(column) or not pc.any(pc.ends_with(column, "0")).as_py():
        return None
    if not pc.all(pc.match_substring_regex(column[:64], r"^-?[\d.]+$")).as_py():  # spares text IDs the rest
        return None
    whole = pc.replace_substring_regex(column, ZERO_FRACTION, r"\1")
    return None if whole.equals(column) else exact_integers(whole)


def concatenate(columns: list[pa.Array]) -> pa.Array:
    """Join ID columns in the narrowest type that holds them all."""
    types = {column.type for column in columns} or {pa.int64()}
    common = next(iter(types)) if len(types) == 1 else _TEXT
    if types == {pa.int64(), pa.uint64()} and all((pc.min(column).as_py() or 0) >= 0 for column in columns):
        common = pa.uint64()
    return pa.chunked_array([column.cast(common) for column in columns], common).combine_chunks()


def sorted_distinct(columns: Iterable[pa.Array], on_count: Callable[[int], object] = int) -> pa.Array:
    """The distinct IDs, sorted. `on_count` is called with their number so far, which is what memory grows with."""
    pending: list[pa.Array] = []
    for column in columns:
        pending.append(pc.unique(column))
        if sum(map(len, pending[1:])) > max(len(pending[0]), 1 << 20):
            pending = [pc.unique(concatenate(pending))]
            on_count(len(pending[0]))
    distinct = pc.unique(concatenate(pending))
    return distinct.take(pc.sort_indices(distinct))
