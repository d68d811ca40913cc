"""Puts a copied table's rows in an order that depends on their values alone, within a memory budget."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers
from graphshard.partition.database.copies import CopiedFile, joined
from graphshard.partition.tables.decimals import NUMBER
from graphshard.partition.values.cells import TEXT, filled


class RowOrder:
    """Rows go by the first of `columns`, ties by the second, and so on. Gaps come last.

    Text goes by its bytes, unless the whole column is numbers. So the order is the same for any type that a database
    or a file gives a column, and for any collation.
    """

    def __init__(self, copy: CopiedFile, columns: list[int]) -> None:
        sortable = [index for index in dict.fromkeys(columns) if _is_sortable(copy.types[index])]
        self._types = {str(index): _compared_type(copy, index) for index in sortable}
        self._columns = sortable

    def indices(self, rows: pa.Table) -> np.ndarray:
        """The indices that put `rows` in order. Equal rows keep theirs."""
        keys = [filled(rows[name]).cast(kind) for name, kind in self._types.items()]
        keys += [rows[name] for name in self._types if rows[name].type == TEXT]  # 1.0 and 1 are different rows
        if not keys:
            return np.arange(len(rows))
        names = [str(index) for index in range(len(keys))]
        batch = pa.record_batch([key.combine_chunks() for key in keys], names)
        return np.asarray(pc.sort_indices(batch, [(name, "ascending") for name in names]), np.int64)

    def holds_in(self, copy: CopiedFile) -> bool:
        """Whether the rows of `copy` are in this order already."""
        last_row: list[pa.Table] = []
        for table in copy.tables(self._columns):
            rows = pa.concat_tables([*last_row, table])
            if not np.array_equal(self.indices(rows), np.arange(len(rows))):
                return False
            last_row = [table.slice(len(table) - 1)]
        return True


def in_order(copy: CopiedFile, columns: list[int], folder: Path, run_bytes: int) -> CopiedFile:
    """`copy` if it is in the order of `columns`, and else a sorted one in `folder`. It takes about six `run_bytes`."""
    order = RowOrder(copy, columns)
    if order.holds_in(copy):
        return copy
    if copy.size > run_bytes:
        return copy.holding(_merge_sorted(copy, order, folder / "runs.arrow", run_bytes), folder)
    rows = pa.concat_tables(copy.tables()).combine_chunks()
    return copy.holding([rows.take(order.indices(rows))], folder)


def _merge_sorted(copy: CopiedFile, order: RowOrder, spill: Path, run_bytes: int) -> Iterator[pa.Table]:
    """Sorts runs of rows, and spills each in blocks. The blocks are then loaded in the order of their first rows.

    All rows before the next block's first are then at hand, and at most one block of each run is left waiting.
    """
    run_count = ceil(copy.size / run_bytes)
    heads = _spill_runs(copy, order, spill, run_bytes, run_count)
    blocks = order.indices(heads)
    waiting = copy.schema.empty_table()
    with pa.OSFile(str(spill)) as file, pa.ipc.open_file(file) as reader:
        for start in range(0, len(blocks), run_count):
            stop = start + run_count
            loaded = pa.Table.from_batches(map(reader.get_batch, blocks[start:stop].tolist()))
            next_head = heads.take(blocks[stop : stop + 1])
            rows = pa.concat_tables([waiting, loaded, next_head]).combine_chunks()
            indices = order.indices(rows)
            end = int(np.argmax(indices)) if len(next_head) else len(rows)
            waiting = rows.take(indices[end + 1 :])
            yield rows.take(indices[:end])
    spill.unlink()


def _spill_runs(copy: CopiedFile, order: RowOrder, spill: Path, run_bytes: int, blocks_in_a_run: int) -> pa.Table:
    """Write each sorted run as blocks of rows. Returns the first row of every block."""
    heads = []
    with pa.OSFile(str(spill), "wb") as file, pa.ipc.new_file(file, copy.schema) as writer:
        for run in joined(copy.tables(), run_bytes):
            indices = order.indices(run)
            step = ceil(len(run) / blocks_in_a_run)
            heads.append(run.take(indices[::step]))
            for start in range(0, len(run), step):
                writer.write_table(run.take(indices[start : start + step]))
    return pa.concat_tables(heads).combine_chunks()


def _is_sortable(kind: pa.DataType) -> bool:
    is_extension = isinstance(kind, pa.BaseExtensionType)
    return not (is_extension or pa.types.is_nested(kind) or pa.types.is_interval(kind))


def _compared_type(copy: CopiedFile, index: int) -> pa.DataType:
    """The type in which the cells of a column are compared."""
    kind = copy.types[index]
    if kind != TEXT:
        return pa.float64() if pa.types.is_floating(kind) else kind
    kind = pa.int64()
    for table in copy.tables([index]):
        cells = filled(table.column(0))
        if exact_integers(cells) is None:
            if not pc.all(pc.match_substring_regex(cells, NUMBER)).as_py():
                return TEXT
            kind = pa.float64()
    return kind
