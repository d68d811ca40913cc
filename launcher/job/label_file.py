"""Reads the file that `--labels` names, for `train` and for `evaluate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from graphshard.errors import InputError
from graphshard.partition.config.sources import Frame
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.graph.holdout.draw_keys import with_test_classes_last
from graphshard.partition.graph.like import Earlier
from graphshard.partition.store.manifest import ALWAYS, Clock, LabelKind, Labels, Manifest, NodeType, Split
from graphshard.partition.store.question import MAX_LABELS, QUESTION_KEY, Question
from graphshard.partition.tables import ids
from graphshard.partition.tables.columnar import ParquetFile
from graphshard.partition.tables.storage.location import open_binary, reading
from graphshard.partition.tables.table import Table
from graphshard.partition.targets.label_column import LabelColumn
from graphshard.partition.targets.labels import LabelRows, reviewed
from graphshard.partition.targets.splits import split_column
from graphshard.partition.values.seed_times import (
    feature_sources,
    named_time_column,
    read_seed_ticks,
    suspected_time_column,
)
from graphshard.partition.values.times import TIME_COLUMNS
from graphshard.trainer.config.choices import listed
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.config.target import labelled_type
from graphshard.trainer.config.times import last_near_time
from graphshard.trainer.run.run_labels import RunLabels


@dataclass(frozen=True)
class _Rows:
    """The file's columns, but for the labels."""

    ids: pa.Array
    split: np.ndarray
    ticks: np.ndarray | None
    lines: np.ndarray


def read_labels(
    manifest: Manifest,
    config: TrainConfig,
    text: TextOptions,
    learned: Labels | None = None,
    frame: Frame | None = None,
) -> tuple[RunLabels, list[str]]:
    """The labels in `frame` or else in `config.labels`, and remarks on what reading them skipped or assumed.

    `learned` are those of the --init-from run, whose classes keep their numbers.
    """
    table = Table(Path(), frame or str(config.labels), ["label", "split"], None, text)
    return _read(table, manifest, config, learned, is_for_training=True)


def read_labels_to_score(
    manifest: Manifest, config: TrainConfig, text: TextOptions, learned: Labels
) -> tuple[RunLabels, list[str]]:
    """As `read_labels`, for a model that has `learned` others. Without a `split` column, all rows are of the test."""
    table = Table(Path(), str(config.labels), ["label"], None, text)
    return _read(table, manifest, config, learned, is_for_training=False)


def _read(
    table: Table, manifest: Manifest, config: TrainConfig, learned: Labels | None, is_for_training: bool
) -> tuple[RunLabels, list[str]]:
    if table.about_rows > MAX_LABELS:
        raise InputError(f"{table.name} has over {MAX_LABELS:,} rows, the limit. Put the labels in the node table.")
    question = _recorded_question(table)
    node_type = _node_type(table, manifest, config, question)
    id_name = _id_column(table, manifest, manifest.node_types[node_type])
    time_name = _time_column(table, manifest, manifest.node_types[node_type], id_name, config.ignore_time)

    label_column = LabelColumn("label", config.missing_label)
    rows = _read_rows(table, id_name, time_name, manifest.clock, label_column)
    if is_for_training and not (rows.split == Split.TRAIN).any():
        raise InputError(f"{table.name} has no row whose `split` is train. Add some.")
    if not rows.split.any():
        raise InputError(f"{table.name} has no row whose `split` is val or test. Add some, or drop that column.")
    labels = _finish_labels(label_column, rows.split, table, config, learned, question)
    if rows.ticks is not None and learned is None:
        labels = with_test_classes_last(labels, rows.split) or labels
    columns = pa.table({"id": rows.ids, "split": rows.split, "y": _as_bytes(labels)})
    if rows.ticks is not None:
        if is_for_training:
            _require_history(table, rows.ticks, rows.split, manifest.node_types[node_type], manifest.clock)
        _require_earlier_encoders(table, rows.ticks, rows.split, manifest)
        _remark_on_far_times(table, rows.ticks[rows.split != Split.NONE], manifest.clock)
        columns = columns.append_column("ticks", [rows.ticks])

    is_used = rows.split != Split.NONE
    if not is_used.all():
        table.remark(f"{table.name}: {np.count_nonzero(~is_used):,} row(s) have no split, so they are not used.")
    described = labels.describe(rows.split == Split.TRAIN)
    if rows.ticks is not None:
        described = described.model_copy(update={"timed": True, "question": question})
    used = RunLabels(node_type, described, columns.filter(is_used), pa.array(rows.lines[is_used]), table.name)
    _require_one_split_each(used)
    return used, [*table.remarks(), *(f"{table.name}: {remark}" for remark in labels.remarks)]


def _recorded_question(table: Table) -> Question | None:
    """The question that `graphshard labels` has recorded in the table's file, if it wrote that."""
    if len(table.files) != 1 or not isinstance(table.files[0], ParquetFile):
        return None
    path = table.files[0].path
    with reading(path), open_binary(path, read_ahead=False) as file:
        recorded = (pq.read_schema(file).metadata or {}).get(QUESTION_KEY)
    try:
        return Question.model_validate_json(recorded) if recorded else None
    except pydantic.ValidationError:
        raise InputError(f"The question in {table.name} cannot be read. Run `graphshard labels` again.") from None


def _node_type(table: Table, manifest: Manifest, config: TrainConfig, question: Question | None) -> int:
    """That of the file's question, or of --target. Without either, the file's ID column may tell."""
    if question:
        names = [kind.name for kind in manifest.vertex_types]
        if question.target not in names:
            raise InputError(
                f"The labels in {table.name} are for {question.target}, and the parts have {listed(names)}. Make both "
                "from one graph.yaml."
            )
        if config.target and config.target != [question.target]:
            raise InputError(
                f"The labels in {table.name} are for {question.target}, and the target is {listed(config.target)}. "
                "Leave --target out, or give labels that were made --for it."
            )
        return names.index(question.target)
    named = [i for i, kind in enumerate(manifest.vertex_types) if kind.id_column and table.has(kind.id_column)]
    return named[0] if len(named) == 1 and not config.target else labelled_type(manifest, config)


def _id_column(table: Table, manifest: Manifest, nodes: NodeType) -> str:
    """The node table's own name for its IDs, or `id`, or the one column that has no other role."""
    if nodes.id_column and table.has(nodes.id_column):
        return nodes.id_column
    if table.has("id"):
        return "id"
    roles = ["label", "split", *TIME_COLUMNS, *manifest.time_columns]
    others = [name for name in table.names if not table.is_among(name, roles)]
    if nodes.id_column or len(others) != 1:
        names = f"id or {nodes.id_column}" if nodes.id_column else "id"
        raise InputError(f"{table.name} has no column of {nodes.name} IDs. Name that column {names}.")
    table.remark(f"{table.name} has no column `id`. Took {others[0]!r} as the IDs of {nodes.name}.")
    return others[0]


def _time_column(table: Table, manifest: Manifest, nodes: NodeType, id_name: str, ignore_time: bool) -> str | None:
    """The column of the labels' times. Raises an InputError rather than pass one over."""
    if ignore_time and not manifest.clock:
        return None
    name = named_time_column(table, manifest)
    if name in TIME_COLUMNS and manifest.clock:
        return name
    used = [id_name, "label", "split", *manifest.time_columns, *feature_sources(nodes.features)]
    suspect = None if ignore_time else suspected_time_column(table, used, manifest.clock)
    if not manifest.clock and (name or suspect):
        raise InputError(
            f"{table.name} has times in column {name or suspect!r}, and the graph has none, so each label would see "
            "its own future. Partition with `time` columns; or, if the labels do not depend on time, add --ignore-time."
        )
    if suspect:
        raise InputError(
            f"Column {suspect!r} of {table.name} seems to hold times. If it says when each forecast is made, rename "
            "it `time`; if not, leave it out of the file."
        )
    if name:
        table.remark(f"{table.name}: took column {name!r} as the labels' times.")
    return name


def _read_rows(table: Table, id_name: str, time_name: str | None, clock: Clock | None, labels: LabelColumn) -> _Rows:
    """Read the file once, and give its labels to `labels`."""
    node_ids = []
    splits = []
    ticks = []
    lines = []
    split_name = "split" if table.has("split") else None
    for chunk in table.chunks([id_name, "label", *filter(None, [split_name, time_name])]):
        labels.add(chunk)
        node_ids.append(ids.id_column(chunk, id_name))
        splits.append(split_column(chunk, split_name) if split_name else np.full(len(chunk), Split.TEST, np.uint8))
        lines.append(chunk.rows)
        if clock and time_name:
            ticks.append(read_seed_ticks(chunk, time_name, clock))
            for row in np.flatnonzero((ticks[-1] == ALWAYS) & (splits[-1] != Split.NONE))[:1]:
                raise InputError(
                    f"{chunk.place(row)}: the label has no time. Fill in {time_name!r}, or clear its split."
                )
    if not splits:
        raise InputError(f"{table.name} has no rows. Add some.")
    all_ticks = np.concatenate(ticks) if ticks else None
    return _Rows(ids.concatenate(node_ids), np.concatenate(splits), all_ticks, np.concatenate(lines))


def _finish_labels(
    column: LabelColumn,
    split: np.ndarray,
    table: Table,
    config: TrainConfig,
    learned: Labels | None,
    question: Question | None,
) -> LabelRows:
    """The labels as they are stored. Raises an InputError if a row in a split has none."""
    earlier = Earlier(labels=learned, origin="the earlier run")
    given_kind = cast(LabelKind | None, config.label_kind)
    kind = earlier.label_kind(given_kind) or (question.kind if question else None)
    is_in_split = split != Split.NONE
    labels = column.finish(kind, table.name, lambda row: table.place(row, "label"))
    if labels:
        labels = earlier.renumbered(reviewed(labels, is_in_split, kind, "row"), given_kind)
    lacks_label = is_in_split & ~labels.known if labels else is_in_split
    for row in np.flatnonzero(lacks_label)[:1]:
        raise InputError(
            f"{table.place(row, 'label')}: the row is in the {Split(split[row]).name.lower()} split, but its label is "
            "empty or NaN. Label it, or leave its split empty."
        )
    assert labels
    return labels.for_storage(split == Split.TRAIN)


def _as_bytes(labels: LabelRows) -> pa.Array:
    values = np.concatenate([values for _, values in labels.chunks()])
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(values[0].nbytes), len(values), [None, pa.py_buffer(values)])


def _require_history(table: Table, ticks: np.ndarray, split: np.ndarray, nodes: NodeType, clock: Clock | None) -> None:
    """Raise if no training label has anything before it to learn from."""
    assert clock
    last = int(ticks[split == Split.TRAIN].max())
    if nodes.timed and last < clock.earliest:
        return  # the trainers name the first label that precedes its node
    if last <= clock.earliest:
        raise InputError(
            f"The training labels in {table.name} end at {clock.format(last)}, and the graph begins at "
            f"{clock.format(clock.earliest)}, so no label would see anything. Correct the times; or, if they have "
            "another unit than the graph's, give it as --time-unit."
        )


def _remark_on_far_times(table: Table, ticks: np.ndarray, clock: Clock | None) -> None:
    assert clock
    count = np.count_nonzero(ticks > last_near_time(clock))
    if count:
        table.remark(
            f"{table.name}: {count:,} label(s) are from long after the graph's end, {clock.format(clock.latest)}, up "
            f"to {clock.format(ticks.max())}. They are forecast from nothing newer than that end."
        )


def _require_earlier_encoders(table: Table, ticks: np.ndarray, split: np.ndarray, manifest: Manifest) -> None:
    """Raise if the graph's encoders were fitted on rows from the labels' validation or test period."""
    is_held_out = split >= Split.VAL
    if manifest.clock is None or manifest.fitted_before is None or not is_held_out.any():
        return
    end_of_training = int(ticks[split == Split.TRAIN].max(initial=ticks[is_held_out].min()))
    if end_of_training < manifest.fitted_before:
        start = manifest.clock.format(end_of_training)
        raise InputError(
            f"The labels in {table.name} are held out from {start}, and the graph's columns were encoded with rows "
            f"from up to {manifest.clock.format(manifest.fitted_before)}, which tell of that period. Partition again "
            f"with --val-from '{start}'."
        )


def _require_one_split_each(labels: RunLabels) -> None:
    """Raise if a node is in two splits; with times, at the same time."""
    keys = [name for name in ("id", "ticks") if name in labels.columns.column_names]
    rows = labels.columns.select([*keys, "split"]).append_column("row", labels.rows)
    seeds = rows.group_by(keys).aggregate([("split", "count_distinct"), ("row", "min")])
    shared = seeds.filter(seeds["split_count_distinct"].to_numpy() > 1).sort_by("row_min")
    if len(shared):
        when = " at the same time" if "ticks" in keys else ""
        remedy = "" if "ticks" in keys else ", or add a `time` column if its labels are of different times"
        raise InputError(
            f"{labels.origin}, row {shared['row_min'][0]}: ID {shared['id'][0].as_py()!r} is in several splits{when} "
            f"({len(shared):,} in all), so a score would be of what was learned. Keep each in one split{remedy}."
        )
