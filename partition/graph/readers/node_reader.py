"""Reads each node type's IDs, labels, times and split into scratch files, and opens its features."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.common.arrays import ArrayWriter
from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.spec import NO_COLUMN, NodeSpec, Threshold
from graphshard.partition.database.graph_tables import GraphTables
from graphshard.partition.encode.table_encoding import TableEncoding
from graphshard.partition.graph.clock import TimeReader
from graphshard.partition.graph.ids import review
from graphshard.partition.graph.ids.distinct import sorted_ids
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.graph.ids.node_ids import NodeIds
from graphshard.partition.graph.like import Like
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.graph.readers.key_columns import KeyColumns
from graphshard.partition.graph.readers.time_columns import TimeSpill, choose_time_column
from graphshard.partition.store.manifest import Split
from graphshard.partition.tables import ids
from graphshard.partition.tables.matrices import Matrix, is_matrix_file, load_matrix
from graphshard.partition.tables.numbers import ColumnSpill, feature_columns, matrix_files, open_features
from graphshard.partition.tables.table import Notes, Table, place_among
from graphshard.partition.targets.label_column import LabelColumn
from graphshard.partition.targets.labels import LabelRows, labels_from_matrix, reviewed
from graphshard.partition.targets.splits import split_column
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges


class NodeReader:
    """One node type's table, or its IDs in the edges if it has none. Opening and reading it are exchanges."""

    keys: KeyColumns  # the table's foreign keys, once it has been read

    def __init__(
        self, name: str, spec: NodeSpec, tables: GraphTables, like: Like, options: AllOptions, is_pointed_at: bool
    ) -> None:
        """A table needs no ID column if it has `links`, and `is_pointed_at` by no edge or key."""
        self.name = name
        self.spec = spec
        self._base = tables.base
        self._earlier = like.node_type(name, bool(spec.encode))
        self._missing_label = options.missing_label_of(spec)
        self.table, self.id_columns = _open_table(name, spec, tables, is_pointed_at)
        self.tables = [self.table] if self.table else []
        self.about_rows = self.table.about_rows if self.table else 0
        self.is_text = bool(self.table and self.table.is_text)
        self.time = choose_time_column(self.tables, spec, options.time)
        self._finder: IdFinder | None = None
        self._split_column = self._column_for("split", spec.split)

        self._label_file = None
        self._label = None
        label = spec.label if isinstance(spec.label, Threshold) else self._column_for("label", spec.label)
        if isinstance(label, str) and is_matrix_file(label):
            self._label_file = tables.base / label
        elif label:
            self._label = LabelColumn(label, self._missing_label, tables.group)

        named = [spec.split, spec.id, spec.graph, spec.columns, spec.encode, spec.links, self.time, self._label]
        if not self.table and (any(named) or feature_columns(spec.features)):
            raise InputError(
                f"Columns are named for type {name!r}, but no table that holds them (`file` or `table`, or --nodes)."
            )

    @property
    def used_columns(self) -> list[str]:
        """The columns that have a role other than being encoded."""
        label = self._label.name if self._label else None
        optional = [label, self._split_column, self.spec.graph, self.time]
        keys = [part for table in self.tables for link in self.spec.links for part in (link, *table.parts_of(link))]
        return [*self.id_columns, *filter(None, optional), *dict.fromkeys(keys), *feature_columns(self.spec.features)]

    def encoding(self) -> TableEncoding | None:
        """How to encode the table's other columns, if any are to be."""
        if not (self.spec.encode or self._earlier.encoders):
            return None
        roles = {"split": self.spec.split, "label": self.spec.label}
        reserved = [*self.used_columns, *(name for name, setting in roles.items() if setting != NO_COLUMN)]
        label = [self._label.name] if self._label else []
        return TableEncoding(self.name, self.tables, self.spec.encode, reserved, label, self._earlier.encoders)

    @property
    def array_files(self) -> list[Path]:
        """The .npy and .npz files of its features and labels."""
        return [*matrix_files(self._base, self.spec.features), *filter(None, [self._label_file])]

    def read_table(self, time_reader: TimeReader | None, work: Work, stage: str) -> NodeSet:
        """This worker's nodes of the type's table, from this run or from the finished `stage` of an earlier one."""
        assert self.table is not None
        nodes, self.keys, notes = work.stages.run(stage, partial(self._read_table, time_reader, work))
        pa.default_memory_pool().release_unused()
        self.table.add_notes(notes)
        work.tables.append(self.table)
        nodes.features = self._file_features(nodes) or nodes.features
        return nodes

    def read_mentions(self, mentions: Iterable[pa.Array], is_text: bool, work: Work, stage: str) -> NodeSet:
        """The nodes of a type with no table: the distinct IDs in `mentions`. `is_text` if any are from text files."""
        nodes = work.stages.run(stage, partial(self._read_mentions, mentions, is_text, work))
        pa.default_memory_pool().release_unused()
        nodes.features = self._file_features(nodes)
        return nodes

    def finder(self, nodes: NodeSet) -> IdFinder:
        """What finds the rows of `nodes`, which this reader has read. It is kept until `drop_finder`."""
        self._finder = self._finder or IdFinder(nodes.ids.own, nodes.rows)
        return self._finder

    def drop_finder(self) -> None:
        self._finder = None

    def _read_table(
        self, time_reader: TimeReader | None, work: Work, folder: Path
    ) -> tuple[NodeSet, KeyColumns, Notes]:
        table = self.table
        assert table is not None
        keys = KeyColumns.empty(list(self.spec.links), folder / "keys.arrow")
        features = ColumnSpill(folder / "features.npy", feature_columns(self.spec.features), [table])
        split = ArrayWriter(folder / "split.npy", np.uint8)
        times = TimeSpill(folder)
        id_chunks = []
        graph_chunks = []
        for chunk in table.own_chunks(self.used_columns):
            if self.id_columns:
                id_chunks.append(ids.joined_ids(chunk, self.id_columns))
            split.append(split_column(chunk, self._split_column) if self._split_column else np.zeros(len(chunk)))
            if self._label:
                self._label.add(chunk)
            if self.time and time_reader:
                times.add(time_reader.read(chunk, self.time))
            if self.spec.graph:
                graph_chunks.append(ids.id_column(chunk, self.spec.graph))
            keys.add(chunk)
            features.add(chunk)
            work.advance(len(chunk))
        table.agree()

        rows = Ranges.of(work.group, split.rows)
        if not self.id_columns:
            id_chunks = [pa.array(rows.numbers(piece)) for piece in rows.slices()]
        matrix = features.finish(rows)
        work.remarks += features.remarks.values()
        nodes = NodeSet(self.name, table.name, self._checked_ids(id_chunks, work, folder), split.finish())
        nodes.features = matrix
        if isinstance(self.spec.id, str) and self.spec.id not in ("id", NO_COLUMN):
            nodes.id_column = self.spec.id
        if self.spec.graph:
            nodes.graph_ids = ids.concatenate(graph_chunks, work.group)
        if self.time:
            nodes.times = times.finish(work.group)
            nodes.time_column = self.time
        self._complete(nodes, work)
        table.agree()
        return nodes, keys, table.notes()

    def _read_mentions(self, mentions: Iterable[pa.Array], is_text: bool, work: Work, folder: Path) -> NodeSet:
        distinct = sorted_ids(mentions, work.group, work.require_memory)
        whole = review.as_integers(distinct, work.group) if is_text else None
        if whole is not None:
            distinct = sorted_ids([whole], work.group)
            work.remarks.append(ids.FLOAT_IDS.format(self.name))
        node_ids = NodeIds.spilled([distinct], work.group, folder / "ids")
        nodes = NodeSet(self.name, "the edges, in sorted order", node_ids, np.zeros(len(distinct), np.uint8))
        nodes.has_table = False
        self._complete(nodes, work)
        return nodes

    def _column_for(self, role: str, setting: str | None) -> str | None:
        """The column that `setting` names, or else the one that is named `role`, if the table has one."""
        if setting:
            return None if setting == NO_COLUMN else setting
        return role if self.table and self.table.has(role) else None

    def _place(self, position: int) -> str:
        """The file and line of one of this worker's nodes. It reads them again, so use it only for messages."""
        return place_among(self.table.own_chunks(self.used_columns[:1]), position) if self.table else "The edges"

    def _checked_ids(self, columns: list[pa.Array], work: Work, folder: Path) -> NodeIds:
        """The table's IDs, in scratch files. Raises if one is listed twice."""
        node_ids = NodeIds.spilled(columns, work.group, folder / "ids")
        pa.default_memory_pool().release_unused()
        rows = node_ids.rows
        finder = IdFinder(node_ids.own, rows)
        whole = review.as_integers(node_ids.own, work.group) if self.is_text else None
        if whole is not None:
            of_whole = IdFinder(whole, rows)
            if of_whole.distinct == finder.distinct:  # a table that lists both 2 and 2.0 means two nodes
                node_ids = NodeIds.spilled([whole], work.group, folder / "whole-ids")
                finder = of_whole
                work.remarks.append(ids.FLOAT_IDS.format(self.name))
        if review.ends_in_total(node_ids):
            last = rows.total - 1
            raise InputError(
                f"{rows.about(last, self._place)}: ID {node_ids.at(last)!r} comes last and after integers, so the "
                "row looks like a total. If it is one, drop it. If it is a node, move it up."
            )
        if finder.first_repeat:
            first, second = finder.first_repeat
            raise InputError(
                f"{rows.about(second, self._place)}: ID {node_ids.at(first)!r} is already at "
                f"{rows.about(first, self._place)}. List each node once."
            )
        self._finder = finder
        return node_ids

    def _complete(self, nodes: NodeSet, work: Work) -> None:
        """Give `nodes` their labels, once their IDs and their file of features have been checked."""
        work.remarks += self._remarks_on_ids(nodes)
        self._file_features(nodes)
        labels = self._read_labels(nodes, work)
        if labels:
            nodes.labels = self._earlier.renumbered(labels, self.spec.label_kind)
            work.remarks += [f"Labels in {self._label_file or nodes.origin}: {text}" for text in nodes.labels.remarks]
        if self._label or self._label_file:
            self._require_labels(nodes)

    def _file_features(self, nodes: NodeSet) -> Matrix | None:
        matrix = open_features(self._base, self.spec.features)
        return matrix.own_rows(nodes.rows, f"nodes in {nodes.origin}") if matrix else None

    def _remarks_on_ids(self, nodes: NodeSet) -> list[str]:
        if not nodes.ids.is_text:
            return []
        remarks = []
        stray = review.stray_row(nodes.ids)
        if stray is not None:
            remarks.append(
                f"{nodes.rows.about(stray, self._place)}: ID {nodes.ids.at(stray)!r} is unlike the others, and is kept "
                "as a node, with all IDs as text. If it is a total or a note, drop it."
            )
        twin = review.twin(nodes.ids, self.finder(nodes))
        if twin is not None:
            remarks.append(
                f"{self.table.name if self.table else 'The edges'}: {twin!r} and {twin[:-2]!r} are kept as two nodes, "
                "since the IDs are text. If they are one, write them alike."
            )
        return remarks

    def _read_labels(self, nodes: NodeSet, work: Work) -> LabelRows | None:
        kind = self._earlier.label_kind(self.spec.label_kind)
        is_in_split = nodes.split != Split.NONE
        if self._label:
            labels = self._label.finish(kind, nodes.origin, self._place)
            return reviewed(labels, is_in_split, kind) if labels else None
        if not self._label_file:
            return None
        values = load_matrix(self._label_file)
        count = nodes.rows.total
        if values.shape[:1] != (count,):
            raise InputError(
                f"{self._label_file} has shape {values.shape}, but there are {count:,} nodes in {nodes.origin}."
            )
        reserve = partial(work.require_memory, len(nodes))
        origin = str(self._label_file)
        return labels_from_matrix(values, nodes.rows, origin, kind, reserve, self._missing_label, is_in_split)

    def _require_labels(self, nodes: NodeSet) -> None:
        unlabelled = nodes.split != Split.NONE
        if nodes.labels:
            unlabelled &= ~nodes.labels.known
        count = nodes.rows.count(unlabelled)
        nodes.rows.refuse(
            unlabelled,
            lambda row: (
                f"{self._place(row)}: {self.name} {nodes.ids.own[row].as_py()!r} is in the "
                f"{Split(nodes.split[row]).name.lower()} split, but its label is empty or NaN "
                f"({count:,} in all). Label it, or leave its split empty."
            ),
        )


def _open_table(name: str, spec: NodeSpec, tables: GraphTables, is_pointed_at: bool) -> tuple[Table | None, list[str]]:
    """The type's table, and the columns that make its IDs."""
    id_columns = spec.id_columns or ["id"]
    if not spec.has_rows:
        return None, id_columns
    needs_ids = is_pointed_at or not spec.links
    if spec.id == NO_COLUMN and needs_ids:
        raise InputError(f"nodes.{name} has `id: none`, which is for a table with `links` that nothing points at.")
    if spec.id_columns or needs_ids:
        return tables.open(spec, id_columns)[0], id_columns
    (table,) = tables.open(spec, list(spec.links))
    return table, id_columns if table.has("id") and spec.id != NO_COLUMN else []
