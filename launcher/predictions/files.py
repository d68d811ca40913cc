"""The launcher's side of `predict`: joins the ranks' rows in one file."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from graphshard.common.files import atomic_writer, write_error
from graphshard.errors import InputError
from graphshard.launcher.predictions.spreadsheets import SheetWriter, first_formula, require_sheet_rows


def check_target(out: Path, force: bool, least_rows: int) -> None:
    if out.suffix.lower() not in (".parquet", ".csv", ".xlsx") or out.is_dir():
        raise InputError(f"--out must be a .parquet, .csv or .xlsx file, not {out}.")
    if out.exists() and not force:
        raise InputError(f"{out} already exists. Choose another --out, or add --force to replace it.")
    if out.suffix.lower() == ".xlsx":
        require_sheet_rows(least_rows)


def merge(files: list[Path], out: Path, top_k: int | None, warn: Callable[[str], object] = print) -> int:
    """Join the ranks' files into `out`, one in memory at a time. Returns the number of rows."""
    if not files:
        raise InputError("There is nothing to predict: the graph has no nodes of the target's type.")
    tables = _alike(files)
    if top_k:
        tables = iter([best_rows(tables, top_k)])
    suffix, rows, formula = out.suffix.lower(), 0, None
    flat = (lambda table: table) if suffix == ".parquet" else _lists_as_text
    writers = {".csv": arrow_csv.CSVWriter, ".xlsx": partial(SheetWriter, scratch=str(files[0].parent))}
    first = next(tables)
    try:
        with atomic_writer(out) as file, writers.get(suffix, pq.ParquetWriter)(file, flat(first[:0]).schema) as writer:
            for table in chain([first], tables):
                writer.write_table(flat(table))
                rows += len(table)
                formula = formula or (first_formula(table) if suffix == ".csv" else None)
    except OSError as error:
        raise write_error(error, out) from None
    if formula:
        warn(
            f"{out} has cells such as {formula[:60]!r}, which a spreadsheet would run as a formula. To open the "
            f"predictions in one, write --out {out.with_suffix('.xlsx')}."
        )
    return rows


def _alike(files: list[Path]) -> Iterator[pa.Table]:
    """Make the ID columns text if one node type has integer IDs and another has text."""
    schemas = [pq.read_schema(file) for file in files]
    mixed = {name for name in schemas[0].names if len({schema.field(name).type for schema in schemas}) > 1}
    common = pa.schema(field.with_type(pa.large_string()) if field.name in mixed else field for field in schemas[0])
    for path in files:
        with pq.ParquetFile(path) as file:
            yield file.read().cast(common)
        path.unlink()  # so that the disk never holds the rows twice


def best_rows(tables: Iterator[pa.Table], k: int) -> pa.Table:
    best = next(tables)
    for table in chain([best.slice(0, 0)], tables):
        best = pa.concat_tables([best, table]).sort_by(
            [("query", "ascending"), ("score", "descending"), ("dst", "ascending")]
        )
        query = best["query"].to_numpy()
        rank = np.arange(len(query)) - np.searchsorted(query, query) + 1
        best, rank = best.filter(rank <= k), rank[rank <= k]
    return best.drop_columns("query").append_column("rank", [rank])


def _lists_as_text(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if pa.types.is_nested(field.type):
            items = table[index].cast(pa.large_list(pa.string()))
            table = table.set_column(index, field.name, pc.binary_join(items, "|"))
    return table
