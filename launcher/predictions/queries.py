"""Reads the pairs or nodes that `predict` is asked about, into a file for the trainers."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.common.columns import first_true
from graphshard.common.files import needing_room
from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import ALWAYS, Clock, Manifest, NodeType
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.times import TIME_COLUMNS, read_ticks
from graphshard.trainer.config.choices import choose_edge_types, has_timed_seeds, labelled_type
from graphshard.trainer.config.settings import TrainConfig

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
    """`manifest` is of the training graph, and `clock` of the one to predict on, if that is another.

    With `node_type`, a link model is asked for the embeddings of such nodes.
    Returns remarks on what reading `source` skipped or assumed.
    """
    is_node_model = config.task in ("node", "graph") or node_type is not None
    clock = (clock or manifest.clock) if has_timed_seeds(manifest, config) else None
    if is_node_model:
        kind = labelled_type(manifest, config) if node_type is None else node_type
        table, column = _open_node_list(source, manifest.node_types[kind], text)
        ends = {"id": column}
    else:
        ends = {"src": "src", "dst": "dst"} if are_pairs else {"src": "id"}
        table = Table(Path(), str(source), list(ends.values()), None, text)
    relation = None if is_node_model else next((name for name in _RELATION_COLUMNS if table.has(name)), None)
    time = next((name for name in TIME_COLUMNS if clock and table.has(name)), None)
    if time and not (are_pairs or is_node_model):
        raise InputError(f"--nodes finds partners after the graph's last time. Drop column {time!r} from {source}.")
    chunks = list(table.chunks([*ends.values(), *filter(None, [relation, time])]))
    if not chunks:
        raise InputError(f"{source} has no rows.")
    columns = {end: ids.concatenate([ids.id_column(chunk, name) for chunk in chunks]) for end, name in ends.items()}
    if not is_node_model:
        columns |= _relations(chunks, relation, manifest, config)
    elif node_type is not None:
        columns["type"] = pa.repeat(node_type, len(columns["id"]))
    if clock and time:
        ticks = np.concatenate([read_ticks(chunk, time, clock) for chunk in chunks])
        columns["time"] = pa.concat_arrays([chunk.columns[time] for chunk in chunks])
        columns["ticks"] = pa.array(np.where(ticks == ALWAYS, clock.latest + 1, ticks))
    with needing_room(target):
        pq.write_table(pa.table({**columns, "row": np.concatenate([chunk.rows for chunk in chunks])}), target)
    return table.remarks()


def _open_node_list(source: Path, kind: NodeType, text: TextOptions | None) -> tuple[Table, str]:
    """The table and its column of IDs, which is `id` or has the node table's name for them."""
    if kind.id_column:
        with suppress(InputError):  # a fault of the file comes again below
            return Table(Path(), str(source), [kind.id_column], None, text), kind.id_column
    return Table(Path(), str(source), ["id"], None, text), "id"


def _relations(
    chunks: list[Chunk], relation: str | None, manifest: Manifest, config: TrainConfig
) -> dict[str, pa.Array]:
    """Each row's edge `type`, and its `relation` by name if the file has that column."""
    types = np.array(choose_edge_types(manifest, config.target))
    names = pa.array([manifest.edge_types[index].name for index in types], pa.large_string())
    if relation is None and len(types) > 1:
        raise InputError(f"The model predicts {len(types)} edge types, so {chunks[0].path} needs a `relation` column.")
    found = []
    for chunk in chunks:
        given = chunk.columns[relation].cast(pa.large_string()) if relation else pa.repeat(names[0], len(chunk))
        found.append(pc.index_in(given, value_set=names))
        if (row := first_true(found[-1].is_null())) is not None:
            raise InputError(
                f"{chunk.place(row)}: the model was not trained to predict relation {given[row].as_py()!r}."
            )
    codes = pa.concat_arrays(found)
    return {**({"relation": names.take(codes)} if relation else {}), "type": pa.array(types[codes.to_numpy()])}
