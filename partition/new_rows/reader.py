"""Reads and encodes new rows of one table. It needs the manifest alone, and writes no file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import first_true, is_text
from graphshard.errors import InputError
from graphshard.partition.config.sources import Frame
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.graph.readers.edge_reader import read_weights
from graphshard.partition.graph.readers.key_columns import read_keys
from graphshard.partition.new_rows.features import feature_inputs, read_features
from graphshard.partition.new_rows.roles import adopt_decisions
from graphshard.partition.store.manifest import ALWAYS, InputTable, Manifest
from graphshard.partition.store.new_rows import NewRows, features_of
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import TEXT, as_text, filled, mask
from graphshard.partition.values.seed_times import read_row_ticks
from graphshard.partition.values.times import kinds_of, read_times


def table_names(manifest: Manifest) -> list[str]:
    """The full name of each of `manifest.inputs`, such as `nodes.orders`."""
    names = [f"nodes.{kind.name}" for kind in manifest.node_types]
    names += [f"edges.{edge_set.name}" for edge_set in manifest.edge_sets]
    return names[: len(manifest.inputs)]


def find_table(manifest: Manifest, name: str) -> int:
    """The index in `manifest.inputs` of the table that the user calls `name`."""
    if not manifest.inputs:
        raise InputError(
            "These parts are from an earlier release, which did not record the columns of their tables, so they take "
            "no new rows. Partition the graph again with --like and these parts, and predict on that (--graph)."
        )
    full_names = table_names(manifest)
    own_names = [full_name.partition(".")[2] for full_name in full_names]
    sections = [full_name.partition(".")[0] for full_name in full_names]
    for names in (own_names, full_names, sections):
        found = [index for index, other in enumerate(names) if other == name]
        if len(found) == 1:
            return found[0]
        if found:
            choices = " or ".join(full_names[index] for index in found[:12])
            raise InputError(f"New rows of {name!r} could be of several tables. Name the table as {choices}.")
    raise InputError(f"The graph has no table {name!r} for new rows. It has {', '.join(own_names[:20])}.")


def columns_of(manifest: Manifest, index: int) -> list[str]:
    """The columns that new rows of a table must have."""
    roles = manifest.inputs[index]
    optional = [roles.graph, roles.relation, roles.weight, roles.time]
    return [*roles.ids, *roles.links, *filter(None, optional), *feature_inputs(features_of(manifest, index), roles)]


def read_new_rows(
    manifest: Manifest, index: int, source: str | Frame, text: TextOptions | None = None
) -> tuple[NewRows | None, list[str]]:
    """The rows of `source` for the table `manifest.inputs[index]`, or None if it has none; and remarks on them.

    `text` says how a text file is written. Labels and splits are not read.
    """
    roles = manifest.inputs[index]
    names = columns_of(manifest, index)
    table = Table(Path(), source, roles.ids or list(roles.links), None, _options(roles, manifest, text))
    if not table.about_rows and not table.is_text:
        return None, []
    for name in names:
        if not table.has(name):
            raise InputError(
                f"{table.name} has no column {name!r}. New rows of {table_names(manifest)[index].partition('.')[2]} "
                f"need {', '.join(dict.fromkeys(names))}. An encoded column's cells may be empty."
            )
    adopt_decisions(table, roles)
    pieces = [pa.table(_read_chunk(chunk, manifest, index)) for chunk in table.chunks(names)]
    if not pieces:
        return None, table.remarks()
    columns = pa.concat_tables(pieces).combine_chunks()
    if "order" in columns.schema.names:
        columns = columns.sort_by("order").drop_columns("order")
    return NewRows(index, f"{table.name}, {'line' if table.is_text else 'row'}", columns), table.remarks()


def _options(roles: InputTable, manifest: Manifest, text: TextOptions | None) -> TextOptions:
    """`text`, but with the order of dates and the unit of times that the table was given when it was cut."""
    stored = {"date_order": roles.date_order, "time_unit": roles.time_unit if manifest.clock else None}
    return (text or TextOptions()).model_copy(update={name: value for name, value in stored.items() if value})


def _read_chunk(chunk: Chunk, manifest: Manifest, index: int) -> dict[str, np.ndarray | pa.Array]:
    """The columns of `NewRows`."""
    roles = manifest.inputs[index]
    edge_set = index - len(manifest.node_types)
    columns = _node_columns(chunk, roles) if edge_set < 0 else _edge_columns(chunk, roles, manifest, edge_set)
    columns["line"] = chunk.rows
    columns["own"] = columns["known"] = np.full(len(chunk), ALWAYS)
    if roles.time and edge_set >= 0 and not manifest.edge_sets[edge_set].timed:
        columns["order"] = _order(chunk, roles.time)
    elif roles.time:
        assert manifest.clock
        columns["own"], columns["known"] = read_row_ticks(chunk, roles.time, manifest.clock)
    features = features_of(manifest, index)
    return columns | read_features(chunk, features, roles) if features else columns


def _node_columns(chunk: Chunk, roles: InputTable) -> dict[str, np.ndarray | pa.Array]:
    columns = {}
    if roles.ids:
        columns["id"] = ids.joined_ids(chunk, roles.ids).cast(TEXT)
    if roles.graph:
        columns["graph"] = ids.id_column(chunk, roles.graph).cast(TEXT)
    for number, name in enumerate(roles.links):
        cells = chunk.columns[name]
        is_given = mask(filled(cells).is_valid())
        if is_text(cells):
            is_doubtful = mask(pc.not_equal(cells, "")) & ~is_given
            columns[f"key {number}"] = pc.if_else(is_given | is_doubtful, cells, None)
        else:
            is_doubtful = np.zeros(len(chunk), np.bool_)
            keys = read_keys(chunk, name, is_given).cast(TEXT) if is_given.any() else pa.array([], TEXT)
            columns[f"key {number}"] = keys.take(pa.array(np.cumsum(is_given) - 1, mask=~is_given))
        columns[f"doubtful {number}"] = is_doubtful
    return columns


def _edge_columns(
    chunk: Chunk, roles: InputTable, manifest: Manifest, edge_set: int
) -> dict[str, np.ndarray | pa.Array]:
    ends = zip(("src", "dst"), roles.ids, strict=True)
    columns = {end: ids.id_column(chunk, name).cast(TEXT) for end, name in ends}
    types = np.flatnonzero(manifest.set_of_type == edge_set)
    if roles.reverse:
        types = types[: len(types) // 2]
    if roles.relation:
        columns["type"] = types[_relations(chunk, roles.relation, [manifest.edge_types[i].name for i in types])]
    else:
        columns["type"] = np.full(len(chunk), types[0])
    if roles.weight:
        columns["weight"] = read_weights(chunk, roles.weight).astype(np.float32)
    return columns


def _relations(chunk: Chunk, name: str, known: list[str]) -> np.ndarray:
    """The position among `known` of each row's relation."""
    cells = chunk.columns[name]
    cells = cells if is_text(cells) else as_text(chunk, name, cells)
    positions = pc.index_in(cells, value_set=pa.array(known, TEXT))
    row = first_true(positions.is_null())
    if row is not None:
        raise InputError(
            f"{chunk.place(row)}: the parts have no relation {cells[row].as_py()!r}, so the model knows nothing of "
            f"it. Drop the row, or give one of {', '.join(known[:12])}."
        )
    return np.asarray(positions)


def _order(chunk: Chunk, name: str) -> np.ndarray:
    """After a split by each source's times, parts keep no clock. Times then only order the new rows."""
    times = read_times(chunk, name, "date" if kinds_of(chunk, name)["date"].any() else "number")
    return np.where(times.known, times.whole + times.fraction / 1e18, np.inf)
