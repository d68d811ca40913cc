"""Reads the pairs or nodes that `predict` is asked about, into a file for the trainers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.common.columns import first_true
from graphshard.common.files import needing_room
from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.store.manifest import ALWAYS, Clock, Manifest
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Table
from graphshard.partition.values.times import read_ticks
from graphshard.trainer.config.choices import choose_edge_types, has_timed_seeds
from graphshard.trainer.config.settings import TrainConfig

_RELATION_COLUMNS = ("relation", "rel")
_TIME_COLUMNS = ("time", "date", "timestamp")


def write_queries(
    source: Path,
    are_pairs: bool,
    manifest: Manifest,
    config: TrainConfig,
    target: Path,
    text: TextOptions | None = None,
    clock: Clock | None = None,
) -> list[str]:
    """`manifest` is of the training graph, and `clock` of the one to predict on, if that is another.

    Returns remarks on what reading `source` skipped or assumed.
    """
    ends = {"src": "src", "dst": "dst"} if are_pairs else {"src": "id"}
    table = Table(Path(), str(source), list(ends.values()), None, text)
    types = np.array(choose_edge_types(manifest, config.target))
    names = pa.array([manifest.edge_types[index].name for index in types], pa.large_string())
    relation = next((name for name in _RELATION_COLUMNS if table.has(name)), None)
    if relation is None and len(types) > 1:
        raise InputError(f"The model predicts {len(types)} edge types, so {source} needs a `relation` column.")
    clock = (clock or manifest.clock) if has_timed_seeds(manifest, config) else None
    time = next((name for name in _TIME_COLUMNS if clock and table.has(name)), None)
    if time and not are_pairs:
        raise InputError(f"--nodes finds partners after the graph's last time. Drop column {time!r} from {source}.")
    chunks = list(table.chunks([*ends.values(), *filter(None, [relation, time])]))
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
    if clock and time:
        ticks = np.concatenate([read_ticks(chunk, time, clock) for chunk in chunks])
        columns["time"] = pa.concat_arrays([chunk.columns[time] for chunk in chunks])
        columns["ticks"] = pa.array(np.where(ticks == ALWAYS, clock.latest + 1, ticks))
    rows = np.concatenate([chunk.rows for chunk in chunks])
    with needing_room(target):
        pq.write_table(pa.table({**columns, "type": types[codes.to_numpy()], "row": rows}), target)
    return table.remarks()
