"""Reads the new rows that a caller holds in lists, dicts or frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.sources import Frame, is_frame
from graphshard.partition.new_rows.reader import find_table, read_new_rows, table_names
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.store.new_rows import NewRows

# Arrow would infer these, but that takes it longer than all else that is done with one row.
PLAIN_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string()}


@dataclass(frozen=True)
class GivenRows:
    """The rows of one table as they were given and as they were read. `name` is the table's full one."""

    name: str
    raw: pa.Table
    rows: NewRows


def read_given(manifest: Manifest, new: Mapping[str, Any]) -> tuple[list[GivenRows], list[str]]:
    """Each table of `new` that has rows, and remarks on them."""
    if not isinstance(new, Mapping):
        raise InputError(f'`new` is a {type(new).__name__}. Give each table\'s rows by name, like {{"orders": rows}}.')
    given = []
    remarks = []
    for name, values in new.items():
        index = find_table(manifest, name)
        frame = _as_frame(values, f"The new rows of {name}")
        if frame.table.num_rows:
            rows, own_remarks = read_new_rows(manifest, index, frame)
            assert rows
            given.append(GivenRows(table_names(manifest)[index], frame.table, rows))
            remarks += own_remarks
    return given, remarks


def _as_frame(values: Any, origin: str) -> Frame:
    if isinstance(values, Sequence) and not isinstance(values, str) and all(isinstance(row, Mapping) for row in values):
        if not all(values):
            raise InputError(f"{origin} hold one with no cells. Drop it.")
        names = dict.fromkeys(chain.from_iterable(values))
        values = {name: [row.get(name) for row in values] for name in names}
    if isinstance(values, Mapping):
        return Frame(_of_columns(values, origin), origin)
    if not is_frame(values):
        raise InputError(f"{origin} must be a list of dicts, a dict of columns, a DataFrame or an Arrow table.")
    try:
        return Frame(values, origin)
    except ValueError as error:
        raise InputError(f"{origin}: {error}.") from None


def _of_columns(columns: Mapping[Any, Any], origin: str) -> pa.Table:
    arrays = {}
    for name, cells in columns.items():
        if isinstance(cells, str) or not hasattr(cells, "__len__"):
            raise InputError(f"{origin}: column {name!r} is one value. Give a list of rows, like [{{...}}].")
        try:
            kind = PLAIN_TYPES.get(type(cells[0])) if type(cells) is list and len(cells) == 1 else None
            arrays[str(name)] = pa.array(cells, kind, from_pandas=True)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{origin}: column {name!r} must hold values of one type: {error}.") from None
    try:
        return pa.table(arrays)
    except ValueError as error:
        raise InputError(f"{origin} make no table: {error}.") from None
