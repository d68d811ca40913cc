"""Reads the pairs or nodes that `predict` is asked about, into a table for the trainers."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.common.columns import first_true, is_text
from graphshard.common.files import needing_room
from graphshard.errors import InputError
from graphshard.partition.config.sources import Frame
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import ALWAYS, Clock, EdgeSet, Manifest, NodeType
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import as_text
from graphshard.partition.values.seed_times import (
    feature_sources,
    named_time_column,
    read_seed_ticks,
    suspected_time_column,
)
from graphshard.partition.values.times import TIME_COLUMNS
from graphshard.trainer.config.choices import choose_edge_types
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.config.target import labelled_type
from graphshard.trainer.config.times import has_timed_seeds

_RELATION_COLUMNS = ("relation", "rel")


def write_queries(
    source: Path,
    are_pairs: bool,
    manifest: Manifest,
    config: TrainConfig,
    target: Path,
    text: TextOptions | None = None,
    clock: Clock | None = None,
    node_type: int | None = None,
) -> list[str]:
    """Write the table of `read_queries` in the Parquet file `target`, and return its remarks."""
    queries, remarks = read_queries(str(source), are_pairs, manifest, config, text, clock, node_type)
    with needing_room(target):
        pq.write_table(queries, target)
    return remarks


def read_queries(
    source: str | Frame,
    are_pairs: bool,
    manifest: Manifest,
    config: TrainConfig,
    text: TextOptions | None = None,
    clock: Clock | None = None,
    node_type: int | None = None,
) -> tuple[pa.Table, list[str]]:
    """The user's queries as the trainers take them, and remarks on what reading them skipped or assumed.

    Args:
        source: A file, or a table in memory.
        are_pairs: Whether it lists pairs and not nodes.
        manifest: Of the training graph.
        config: The run's settings.
        text: How a text file is written.
        clock: That of the graph to predict on, if that is another.
        node_type: Asks a link model for the embeddings of such nodes.
    """
    clock = (clock or manifest.clock) if has_timed_seeds(manifest, config) else None
    if config.task in ("node", "graph") or node_type is not None:
        nodes = manifest.node_types[labelled_type(manifest, config) if node_type is None else node_type]
        table, id_name = _open_node_list(source, nodes, text)
        ends = {"id": id_name}
        relation = None
        time = _time_of_nodes(table, id_name, nodes, manifest, config, clock)
    else:
        ends = {"src": "src", "dst": "dst"} if are_pairs else {"src": "id"}
        table = Table(Path(), source, list(ends.values()), None, text)
        relation = next((name for name in _RELATION_COLUMNS if table.has(name)), None)
        time = _time_of_pairs(table, manifest, config, clock) if are_pairs else None
        if clock and not are_pairs:
            _refuse_time(table, manifest, clock)

    chunks = list(table.chunks([*ends.values(), *filter(None, [relation, time])]))
    if not chunks:
        raise InputError(f"{source} has no rows.")
    columns = {end: ids.concatenate([ids.id_column(chunk, name) for chunk in chunks]) for end, name in ends.items()}
    if "src" in ends:
        columns |= _relations(chunks, relation, manifest, config)
    elif node_type is not None:
        columns["type"] = pa.repeat(node_type, len(columns["id"]))
    if clock and time:
        columns |= _times(table, chunks, time, clock)
    columns["row"] = np.concatenate([chunk.rows for chunk in chunks])
    return pa.table(columns), table.remarks()


def _open_node_list(source: str | Frame, nodes: NodeType, text: TextOptions | None) -> tuple[Table, str]:
    """The table and its column of IDs, which is `id` or has the node table's name for them."""
    if nodes.id_column:
        with suppress(InputError):  # a fault of the file comes again below
            return Table(Path(), source, [nodes.id_column], None, text), nodes.id_column
    return Table(Path(), source, ["id"], None, text), "id"


def _time_of_nodes(
    table: Table, id_name: str, nodes: NodeType, manifest: Manifest, config: TrainConfig, clock: Clock | None
) -> str | None:
    has_timed_labels = bool(nodes.labels and nodes.labels.timed)
    name = _time_column(table, [id_name], [nodes], manifest, config, clock)
    others = [other.time_column for other in manifest.node_types if other is not nodes]
    others += [edge_set.time_column for edge_set in manifest.edge_sets]
    if has_timed_labels and name == nodes.time_column and name not in (*TIME_COLUMNS, *others):
        raise InputError(
            f"In the graph, column {name!r} says when each {nodes.name} came to exist, and {table.name} has it too. "
            "To predict as of those times, rename it `time`; to predict as of now, leave it out."
        )
    return name


def _time_of_pairs(table: Table, manifest: Manifest, config: TrainConfig, clock: Clock | None) -> str | None:
    sets = sorted({int(manifest.set_of_type[index]) for index in choose_edge_types(manifest, config.target)})
    used = ["src", "dst", *_RELATION_COLUMNS]
    return _time_column(table, used, [manifest.edge_sets[index] for index in sets], manifest, config, clock)


def _time_column(
    table: Table,
    used: list[str],
    targets: list[NodeType] | list[EdgeSet],
    manifest: Manifest,
    config: TrainConfig,
    clock: Clock | None,
) -> str | None:
    """The column of the queries' times. Raises an InputError rather than pass one over."""
    features = [name for target in targets for name in feature_sources(target.features)]
    if clock is None:
        for usual in TIME_COLUMNS:
            if table.has(usual) and not table.is_among(usual, features) and not config.ignore_time:
                raise InputError(
                    f"{table.name} has times in column {usual!r}, and this model was trained without times, so it "
                    "would see what came after them. Leave the column out, or train on parts with times."
                )
        return None
    name = named_time_column(table, manifest, targets[0].time_column)
    if name in (*TIME_COLUMNS, targets[0].time_column):
        return name
    suspect = suspected_time_column(table, [*used, *features, *manifest.time_columns], clock)
    if suspect:
        raise InputError(
            f"Column {suspect!r} of {table.name} seems to hold times. To predict as of them, rename it `time`; "
            "otherwise leave it out of the file."
        )
    return name


def _refuse_time(table: Table, manifest: Manifest, clock: Clock) -> None:
    """Partners are found for one time only. A node table's own column of times is no request for another."""
    of_nodes = [name for nodes in manifest.node_types for name in (nodes.time_column, *feature_sources(nodes.features))]
    name = next((name for name in TIME_COLUMNS if table.has(name)), None)
    name = name or suspected_time_column(table, ["id", *_RELATION_COLUMNS, *filter(None, of_nodes)], clock)
    if name:
        raise InputError(f"--nodes finds partners after the graph's last time. Drop column {name!r} from {table.name}.")


def _times(table: Table, chunks: list[Chunk], name: str, clock: Clock) -> dict[str, pa.Array]:
    """Each row's `time` as it was written, and its `ticks`. An empty one is just after the graph's last time."""
    ticks = np.concatenate([read_seed_ticks(chunk, name, clock) for chunk in chunks])
    is_empty = ticks == ALWAYS
    if is_empty.any() and not is_empty.all():
        table.remark(
            f"{table.name}: {np.count_nonzero(is_empty):,} row(s) have no time, so they are predicted as of just "
            f"after {clock.format(clock.latest)}, the graph's last time."
        )
    return {
        "time": pa.concat_arrays([chunk.columns[name] for chunk in chunks]),
        "ticks": pa.array(np.where(is_empty, clock.latest + 1, ticks)),
    }


def _relations(
    chunks: list[Chunk], relation: str | None, manifest: Manifest, config: TrainConfig
) -> dict[str, pa.Array]:
    """Each row's edge `type`, and its `relation` by name if the file has that column."""
    types = np.array(choose_edge_types(manifest, config.target))
    if relation is None:
        if len(types) > 1:
            raise InputError(
                f"The model predicts {len(types)} edge types, so {chunks[0].path} needs a `relation` column."
            )
        return {"type": pa.array(np.repeat(types, sum(map(len, chunks))))}

    names = pa.array([manifest.edge_types[index].name for index in types], pa.large_string())
    pieces = []
    for chunk in chunks:
        given = chunk.columns[relation]
        given = given if is_text(given) else as_text(chunk, relation, given)
        pieces.append(pc.index_in(given, value_set=names))
        row = first_true(pieces[-1].is_null())
        if row is not None:
            raise InputError(
                f"{chunk.place(row)}: the model was not trained to predict relation {given[row].as_py()!r}."
            )
    codes = pa.concat_arrays(pieces)
    return {"relation": names.take(codes), "type": pa.array(types[codes.to_numpy()])}
