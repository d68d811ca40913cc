"""Reads the file that `train --labels` names."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.graph.like import Earlier
from graphshard.partition.store.manifest import ALWAYS, LabelKind, Labels, Manifest, Split
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import Table
from graphshard.partition.targets.label_column import LabelColumn
from graphshard.partition.targets.labels import LabelRows, reviewed
from graphshard.partition.targets.splits import split_column
from graphshard.partition.values.times import TIME_COLUMNS, read_ticks
from graphshard.trainer.config.choices import labelled_type
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.run_labels import RunLabels

MAX_LABELS = 50_000_000  # every trainer holds them all


def read_labels(
    manifest: Manifest, config: TrainConfig, text: TextOptions, learned: Labels | None = None
) -> tuple[RunLabels, list[str]]:
    """The labels in `config.labels`, and remarks on what reading them skipped or assumed.

    `learned` are those of the --init-from run, whose classes keep their numbers.
    """
    table = Table(Path(), str(config.labels), ["label", "split"], None, text)
    if table.about_rows > MAX_LABELS:
        raise InputError(f"{table.name} has over {MAX_LABELS:,} rows, the limit. Put the labels in the node table.")
    node_type = _node_type(table, manifest, config)
    key, time, clock = _id_column(table, manifest, node_type), _time_column(table, manifest), manifest.clock
    label, found, splits, ticks, rows = LabelColumn("label"), [], [], [], []
    for chunk in table.chunks([key, "label", "split", *filter(None, [time])]):
        label.add(chunk)
        found.append(ids.id_column(chunk, key))
        splits.append(split_column(chunk, "split"))
        rows.append(chunk.rows)
        if clock and time:
            ticks.append(read_ticks(chunk, time, clock))
            for row in np.flatnonzero((ticks[-1] == ALWAYS) & (splits[-1] != Split.NONE))[:1]:
                raise InputError(f"{chunk.place(row)}: the label has no time. Fill in {time!r}, or clear its split.")
    split = np.concatenate([np.empty(0, np.uint8), *splits])
    if not (split == Split.TRAIN).any():
        raise InputError(f"{table.name} has no row whose `split` is train. Add some.")
    earlier = Earlier(labels=learned, origin="the --init-from run")
    labels = _checked(label, split, table, earlier.label_kind(config.label_kind), earlier)
    values = np.concatenate([values for _, values in labels.chunks()])
    as_bytes = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(values[0].nbytes), len(values), [None, pa.py_buffer(values)]
    )
    columns = {"id": ids.concatenate(found), "split": split, "y": as_bytes}
    if ticks:
        columns["ticks"] = np.concatenate(ticks)
    if unused := np.count_nonzero(split == Split.NONE):
        table.remark(f"{table.name}: {unused:,} row(s) have no split, so they are not used.")
    described = labels.describe(split == Split.TRAIN).model_copy(update={"timed": bool(ticks)})
    every = RunLabels(node_type, described, pa.table(columns), pa.array(np.concatenate(rows)), table.name)
    used = replace(
        every, columns=every.columns.filter(split != Split.NONE), rows=every.rows.filter(split != Split.NONE)
    )
    _remark_on_overlap(used.columns, table)
    return used, [*table.remarks(), *(f"{table.name}: {remark}" for remark in labels.remarks)]


def _node_type(table: Table, manifest: Manifest, config: TrainConfig) -> int:
    """That of --target. Without it, the file's ID column may tell."""
    named = [i for i, kind in enumerate(manifest.vertex_types) if kind.id_column and table.has(kind.id_column)]
    return named[0] if len(named) == 1 and not config.target else labelled_type(manifest, config)


def _id_column(table: Table, manifest: Manifest, node_type: int) -> str:
    kind = manifest.node_types[node_type]
    if kind.id_column and table.has(kind.id_column):
        return kind.id_column
    others = {name for _, name in table.columns() if not table.is_among(name, ["label", "split", *TIME_COLUMNS])}
    if kind.id_column or table.has("id") or len(others) != 1:
        if not table.has("id"):
            names = " or ".join(filter(None, ["id", kind.id_column]))
            raise InputError(f"{table.name} has no column of {kind.name} IDs. Name that column {names}.")
        return "id"
    table.remark(f"{table.name} has no column `id`. Took {min(others)!r} as the IDs of {kind.name}.")
    return min(others)


def _time_column(table: Table, manifest: Manifest) -> str | None:
    names = [name for name in TIME_COLUMNS if table.has(name)]
    if len(names) > 1:
        raise InputError(
            f"{table.name} has both {names[0]!r} and {names[1]!r}. Keep the labels' time, and rename the other."
        )
    if names and not manifest.clock:
        table.remark(
            f"{table.name} has times, and the graph has none, so every label sees the whole graph. To hide each "
            "label's future, partition with `time` columns."
        )
    return names[0] if names and manifest.clock else None


def _checked(
    column: LabelColumn, split: np.ndarray, table: Table, kind: LabelKind | None, earlier: Earlier
) -> LabelRows:
    labels = column.finish(kind, table.name, lambda row: table.place(row, "label"))
    labels = labels and earlier.renumbered(reviewed(labels, split != Split.NONE, kind, "row"))
    for row in np.flatnonzero((split != Split.NONE) & (~labels.known if labels else True))[:1]:
        raise InputError(
            f"{table.place(row, 'label')}: the row is in the {Split(split[row]).name.lower()} split, but its label is "
            "empty or NaN. Label it, or leave its split empty."
        )
    assert labels
    return labels


def _remark_on_overlap(columns: pa.Table, table: Table) -> None:
    seeds = columns.group_by([name for name in ("id", "ticks") if name in columns.column_names])
    splits = seeds.aggregate([("split", "count_distinct")])["split_count_distinct"].to_numpy()
    if shared := np.count_nonzero(splits > 1):
        when = " at the same time" if "ticks" in columns.column_names else ""
        table.remark(
            f"{table.name}: {shared:,} ID(s) are in several splits{when}, so held-out scores will be too high."
        )
