"""The launcher's side of `predict`: reads the user's queries, and joins the ranks' rows in one file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from graphshard.errors import InputError
from graphshard.partition import ids
from graphshard.partition.files import atomic_writer
from graphshard.partition.manifest import Manifest
from graphshard.partition.tables import Table, first_true
from graphshard.trainer.choices import choose_edge_types
from graphshard.trainer.config import TrainConfig

_RELATION_COLUMNS = ("relation", "rel")


def check_target(out: Path, force: bool) -> None:
    if out.suffix.lower() not in (".parquet", ".csv") or out.is_dir():
        raise InputError(f"--out must be a .parquet or .csv file, not {out}.")
    if out.exists() and not force:
        raise InputError(f"{out} already exists. Choose another --out, or add --force to replace it.")


def write_queries(source: Path, are_pairs: bool, manifest: Manifest, config: TrainConfig, target: Path) -> None:
    ends = {"src": "src", "dst": "dst"} if are_pairs else {"src": "id"}
    table = Table(Path(), str(source), list(ends.values()), None)
    types = np.array(choose_edge_types(manifest, config.target))
    names = pa.array([manifest.edge_types[index].name for index in types], pa.large_string())
    relation = next((name for name in _RELATION_COLUMNS if table.has(name)), None)
    if relation is None and len(types) > 1:
        raise InputError(f"The model predicts {len(types)} edge types, so {source} needs a `relation` column.")
    chunks = list(table.chunks([*ends.values(), *filter(None, [relation])]))
    if not chunks:
        raise InputError(f"{source} has no rows.")
    found = []
    for chunk in chunks:
        given = chunk.columns[relation].cast(pa.large_string()) if relation else pa.repeat(names[0], len(chunk))
        found.append(pc.index_in(given, value_set=names))
        if (row := first_true(found[-1].is_null())) is not None:
            raise InputError(
                f"{chunk.place(row)}: the model was not trained to predict relation {given[row].as_py()!r}."
            )
    codes = pa.concat_arrays(found)
    columns = {end: ids.concatenate([ids.id_column(chunk, name) for chunk in chunks]) for end, name in ends.items()}
    if relation:
        columns["relation"] = names.take(codes)
    rows = np.concatenate([chunk.rows for chunk in chunks])
    pq.write_table(pa.table({**columns, "type": types[codes.to_numpy()], "row": rows}), target)


def merge(files: list[Path], out: Path, top_k: int | None) -> int:
    """Returns the number of rows. One file is in memory at a time."""
    if not files:
        raise InputError("There is nothing to predict: the graph has no nodes of the target's type.")
    tables = _alike(files)
    if top_k:
        tables = iter([_best_rows(tables, top_k)])
    is_csv, rows = out.suffix.lower() == ".csv", 0
    tables = map(_lists_as_text, tables) if is_csv else tables
    first = next(tables)
    open_writer = arrow_csv.CSVWriter if is_csv else pq.ParquetWriter
    try:
        with atomic_writer(out) as file, open_writer(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                rows += len(table)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}.") from None
    return rows


def _alike(files: list[Path]) -> Iterator[pa.Table]:
    """Where one node type has integer IDs and another text, the column is text."""
    schemas = [pq.read_schema(file) for file in files]
    mixed = {name for name in schemas[0].names if len({schema.field(name).type for schema in schemas}) > 1}
    common = pa.schema(field.with_type(pa.large_string()) if field.name in mixed else field for field in schemas[0])
    for path in files:
        with pq.ParquetFile(path) as file:
            yield file.read().cast(common)
        path.unlink()  # so that the disk never holds the rows twice


def _best_rows(tables: Iterator[pa.Table], k: int) -> pa.Table:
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
