"""Reads each edge table once, and spills its rows to scratch files as pairs of node keys."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import ArrayWriter
from graphshard.common.columns import first_true
from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.spec import NO_COLUMN, EdgeSpec
from graphshard.partition.database.graph_tables import GraphTables
from graphshard.partition.encode.table_encoding import TableEncoding
from graphshard.partition.graph.clock import TimeReader
from graphshard.partition.graph.edges import EdgeRows, spill
from graphshard.partition.graph.ids.finder import IdFinder, answering
from graphshard.partition.graph.like import Like
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.graph.readers.time_columns import TimeSpill, choose_time_column
from graphshard.partition.store.manifest import MAX_EDGE_TYPES, Split, index_dtype
from graphshard.partition.tables import ids
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.tables.numbers import ColumnSpill, feature_columns, matrix_files, numbers, open_features
from graphshard.partition.tables.table import Chunk, Notes, place_among, share_segments
from graphshard.partition.targets.label_column import LabelColumn
from graphshard.partition.targets.labels import reviewed
from graphshard.partition.targets.splits import SPLIT_NAMED, split_column
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges, first_of_each
from graphshard.partition.workers.requests import Requests

_LABEL_BYTES = 64  # for each row, while a label column is made into classes or targets

SplitChunks = Generator[tuple[Split, Chunk], None, None]  # each with its file's split
Finders = Callable[[int], IdFinder]  # that of a node type. Its first use is an exchange.


class EdgeReader:
    """One entry of `edges`: a table, or one for each split. Opening and reading it are exchanges."""

    def __init__(
        self,
        name: str,
        spec: EdgeSpec,
        tables: GraphTables,
        ends: tuple[int, int],
        like: Like,
        options: AllOptions,
    ) -> None:
        """The columns that --time and --edge-label name count if the table has them."""
        self.name = name
        self.spec = spec
        self.ends = ends
        self._earlier = like.edge_set(name, bool(spec.encode))
        self.end_columns = [spec.src or "src", spec.dst or "dst"]
        splits = list(spec.file) if isinstance(spec.file, dict) else ["train"]
        self._file_splits = [SPLIT_NAMED[split] for split in splits]
        self.tables = tables.open(spec, self.end_columns)
        share_segments(self.tables)
        self._origin = ", ".join(table.name for table in self.tables)
        self.is_text = any(table.is_text for table in self.tables)
        self.about_rows = sum(table.about_rows for table in self.tables)

        has_split_files = isinstance(spec.file, dict)
        self._split_column = spec.split or ("split" if self._has("split") and not has_split_files else None)
        if spec.split == NO_COLUMN:
            self._split_column = None
        self._has_given_split = has_split_files or bool(self._split_column)
        # A table of reverses follows the split of the edges that it mirrors.
        self.is_splittable = not self._has_given_split and not isinstance(spec.reverse_of, str)

        self.time = choose_time_column(self.tables, spec, options.time)
        self._keeps_time = bool(self.time) and not (options.split_by == "source-time" and self.is_splittable)
        self._matrix = open_features(tables.base, spec.features)
        self.array_files = matrix_files(tables.base, spec.features)
        label = options.edge_label if options.edge_label and self._has(options.edge_label) else spec.label
        if label == NO_COLUMN:
            label = None
        self.label = LabelColumn(label, options.missing_label_of(spec), tables.group) if label else None
        self._refuse_label_as_input()

    @property
    def least_width(self) -> int:
        """The features that each row has at least: a column of lists, or one that is encoded, has more."""
        return self._matrix.width if self._matrix else len(feature_columns(self.spec.features))

    @property
    def used_columns(self) -> list[str]:
        """The columns that have a role other than being encoded."""
        label = self.label.name if self.label else None
        optional = [self.spec.relation, self.spec.weight, self._split_column, self.time, label]
        return [*self.end_columns, *filter(None, optional), *feature_columns(self.spec.features)]

    def encoding(self) -> TableEncoding | None:
        """How to encode the table's other columns, if any are to be."""
        if not (self.spec.encode or self._earlier.encoders):
            return None
        roles = {"split": self.spec.split, "label": self.spec.label, "id": None}
        reserved = [*self.used_columns, *(name for name, setting in roles.items() if setting != NO_COLUMN)]
        forbidden = [self.label.name] if self.label and not self._keeps_time else []
        return TableEncoding(self.name, self.tables, self.spec.encode, reserved, forbidden, self._earlier.encoders)

    def place(self, position: int) -> str:
        """The file and line of one of this worker's rows. It reads them again, so use it only for errors."""
        return place_among((chunk for table in self.tables for chunk in table.own_chunks(self.end_columns)), position)

    def end_ids(self, node_type: int) -> Iterator[pa.Array]:
        """Yield every ID of this node type that this worker's rows name."""
        names = [name for name, end in zip(self.end_columns, self.ends, strict=True) if end == node_type]
        if not names:
            return
        for table in self.tables:
            for chunk in table.own_chunks(names):
                for name in names:
                    yield ids.id_column(chunk, name)

    def read(
        self, nodes: list[NodeSet], finders: Finders, time_reader: TimeReader | None, work: Work, stage: str
    ) -> EdgeRows:
        """This worker's rows, from this run or from the finished `stage` of an earlier one."""
        edges, notes = work.stages.run(stage, partial(self._read, nodes, finders, time_reader, work))
        for table, own_notes in zip(self.tables, notes, strict=True):
            table.add_notes(own_notes)
        work.tables += self.tables
        return replace(edges, spec=self.spec, features=self._file_features(edges.rows) or edges.features)

    def _read(
        self, nodes: list[NodeSet], finders: Finders, time_reader: TimeReader | None, work: Work, folder: Path
    ) -> tuple[EdgeRows, list[Notes]]:
        spec = self.spec
        if self.label:
            own_rows = sum(table.about_own_rows for table in self.tables)
            work.require_spare(own_rows * _LABEL_BYTES, f"the labels of about {own_rows:,} edges")
        pairs = _PairSpill(folder, self.end_columns, self.ends, nodes, finders)
        relation = ArrayWriter(folder / "relation.npy", np.uint16)
        split = ArrayWriter(folder / "split.npy", np.uint8)
        weight = ArrayWriter(folder / "weight.npy", np.float32)
        times = TimeSpill(folder)
        columns = ColumnSpill(folder / "features.npy", feature_columns(spec.features), self.tables)
        relation_codes: dict[str, int] = {} if spec.relation else {self.name: 0}

        chunks = _read_ahead(self._own_chunks()) if work.cores > 1 else self._own_chunks()
        with answering(*pairs.finders) as requests, closing(chunks):
            for file_split, chunk in chunks:
                pairs.add(chunk, requests)
                relation.append(_relations(chunk, spec.relation, relation_codes))
                columns.add(chunk)
                if self._split_column:
                    split.append(split_column(chunk, self._split_column))
                else:
                    split.append(np.full(len(chunk), file_split, np.uint8))
                if spec.weight:
                    weight.append(read_weights(chunk, spec.weight))
                if self.time and time_reader:
                    times.add(time_reader.read(chunk, self.time))
                if self.label:
                    self.label.add(chunk)
                work.advance(len(chunk))
        self._agree()

        rows = Ranges.of(work.group, split.rows)
        relations, codes = self._common_relations(relation_codes, relation.finish(), rows, folder)
        features = columns.finish(rows)
        work.remarks += [*first_of_each(work.group, pairs.remarks).values(), *columns.remarks.values()]
        self._file_features(rows)
        edges = EdgeRows(
            name=self.name,
            spec=spec.model_copy(update={"file": ""}),  # a table in memory is not to be saved with the stage
            ends=self.ends,
            rows=rows,
            relations=relations,
            pairs=pairs.finish(),
            relation=codes,
            split=split.finish(),
            is_splittable=self.is_splittable,
            has_given_split=self._has_given_split,
            weight=weight.finish() if spec.weight else None,
            features=features,
            times=times.finish(work.group) if self.time else None,
            time_column=self.time or "",
        )
        if self.label:
            edges = self._with_labels(edges, self.label, work, folder)
            self._agree()
        return edges, [table.notes() for table in self.tables]

    def _own_chunks(self) -> SplitChunks:
        for split, table in zip(self._file_splits, self.tables, strict=True):
            for chunk in table.own_chunks(self.used_columns):
                yield split, chunk

    def _agree(self) -> None:
        for table in self.tables:
            table.agree()

    def _file_features(self, rows: Ranges) -> Matrix | None:
        return self._matrix.own_rows(rows, f"edge rows in {self._origin}") if self._matrix else None

    def _common_relations(
        self, own: dict[str, int], codes: np.ndarray, rows: Ranges, folder: Path
    ) -> tuple[list[str], np.ndarray]:
        """The relations of all workers' rows, and the own rows' `codes` as indices among those."""
        common = {name: code for code, name in enumerate(first_of_each(rows.group, own))}
        _require_few_relations(common, self.spec.relation, self._origin)
        new_code = np.array([common[name] for name in own], np.uint16)
        if not np.array_equal(new_code, np.arange(len(own))):
            codes = spill((new_code[codes[piece]] for piece in rows.slices()), folder / "common.npy", np.uint16)
        return list(common), codes

    def _has(self, name: str) -> bool:
        return any(table.has(name) for table in self.tables)

    def _refuse_label_as_input(self) -> None:
        """With times, the labels of earlier edges are history. Without, an edge's own label would be an input."""
        if not self.label or self._keeps_time:
            return
        spec = self.spec
        inputs = [*feature_columns(spec.features), *filter(None, [spec.weight, spec.relation]), *spec.encoded_columns]
        if any(table.is_among(self.label.name, inputs) for table in self.tables):
            raise InputError(
                f"Column {self.label.name!r} is the label of {self.name}, so as an input it would give the answer "
                "away. Leave it out of `features`, `encode`, `weight` and `relation`; or give the table a `time`, "
                "so that only earlier edges show it."
            )

    def _with_labels(self, edges: EdgeRows, column: LabelColumn, work: Work, folder: Path) -> EdgeRows:
        kind = self._earlier.label_kind(self.spec.label_kind)
        is_in_split = (edges.split != Split.NONE) & self._has_given_split
        labels = column.finish(kind, self._origin, self.place)
        if labels:
            labels = self._earlier.renumbered(reviewed(labels, is_in_split, kind, "edge"), self.spec.label_kind)
            if labels.kind == "multilabel":
                raise InputError(
                    f"Column {column.name!r} of {self._origin} has several labels a row, and an edge takes one class "
                    "or numbers. If each cell is one class, set --label-kind class."
                )
            work.remarks += [f"Labels in {self._origin}: {text}" for text in labels.remarks]
        else:
            work.remarks.append(f"Column {column.name!r} of {self._origin} is empty, so no edge has a label.")

        unlabelled = is_in_split & ~labels.known if labels else is_in_split
        count = edges.rows.count(unlabelled)
        edges.rows.refuse(
            unlabelled,
            lambda row: (
                f"{self.place(row)}: the edge is in the {Split(edges.split[row]).name.lower()} split, but its label "
                f"is empty or NaN ({count:,} in all). Label it, or leave its split empty."
            ),
        )
        return replace(edges, labels=labels).with_split(edges.split.__getitem__, folder / "labelled-split.npy")


class _PairSpill:
    """Collects the node keys at both ends of a worker's rows in a scratch file."""

    def __init__(
        self, folder: Path, columns: list[str], ends: tuple[int, int], nodes: list[NodeSet], finders: Finders
    ) -> None:
        starts = key_starts(nodes)
        self.finders = [finders(end) for end in ends]
        self.remarks: dict[str, str] = {}  # by node type
        self._columns = columns
        self._nodes = [nodes[end] for end in ends]
        self._first_keys = [int(starts[end]) for end in ends]
        self._writer = ArrayWriter(folder / "pairs.npy", index_dtype(starts[-1]), (2,))

    def add(self, chunk: Chunk, requests: Requests) -> None:
        pairs = np.empty((len(chunk), 2), self._writer.dtype)
        for side, first_key in enumerate(self._first_keys):
            np.add(self._node_rows(chunk, side, requests), first_key, out=pairs[:, side], dtype=pairs.dtype)
        self._writer.append(pairs)

    def finish(self) -> np.ndarray:
        return self._writer.finish()

    def _node_rows(self, chunk: Chunk, side: int, requests: Requests) -> np.ndarray:
        """The row among its node type of each ID at one end of the chunk's edges."""
        name = self._columns[side]
        nodes = self._nodes[side]
        finder = self.finders[side]
        mentions = ids.id_column(chunk, name)
        whole = None if nodes.ids.is_text else ids.written_as_floats(mentions)
        if whole is not None:
            mentions = whole
            self.remarks[nodes.name] = ids.FLOAT_IDS.format(nodes.name)
        rows = finder.rows_of(mentions, requests)
        if rows.min() >= 0:
            return rows

        index = int(np.argmax(rows < 0))
        value = chunk.columns[name][index].as_py()
        near = finder.near_miss(str(value), requests)
        remedy = "Add the node, or drop the edge."
        if near is not None:
            remedy = f"That has {near!a}, and this is {value!a}. IDs must match exactly: write them alike."
        raise InputError(f"{chunk.place(index)}: {name} {value!r} is not a node in {nodes.origin}. {remedy}")


def _read_ahead(chunks: SplitChunks) -> SplitChunks:
    """The same chunks. A second thread decodes the next while one is in use, and its errors come in their turn."""
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(next, chunks, None)
        while True:
            chunk = following.result()
            if chunk is None:
                return
            following = pool.submit(next, chunks, None)
            yield chunk


def _relations(chunk: Chunk, name: str | None, codes: dict[str, int]) -> np.ndarray:
    """The code of each row's relation in column `name`. New relations are added to `codes`."""
    if name is None:
        return np.zeros(len(chunk), np.uint16)
    column = chunk.columns[name].cast(pa.large_string()).fill_null("")
    index = first_true(pc.equal(column, ""))
    if index is not None:
        raise InputError(f"{chunk.place(index)}: the relation in column {name!r} is empty. Fill it in.")
    encoded = column.dictionary_encode()
    chunk_codes = [codes.setdefault(value, len(codes)) for value in encoded.dictionary.to_pylist()]
    _require_few_relations(codes, name, str(chunk.path))
    return np.array(chunk_codes, np.uint16)[np.asarray(encoded.indices)]


def _require_few_relations(codes: dict[str, int], name: str | None, origin: str) -> None:
    if len(codes) > MAX_EDGE_TYPES:
        raise InputError(
            f"{origin}: column {name!r} has over {MAX_EDGE_TYPES:,} distinct values, the limit for "
            "edge types. Is it the relation column?"
        )


def read_weights(chunk: Chunk, name: str) -> np.ndarray:
    """Column `name` as edge weights."""
    values = numbers(chunk, name)
    if values.shape[1] != 1 or values.min() < 0:
        raise InputError(
            f"{chunk.place(int(np.argmax(values.min(axis=1) < 0)))}: the weight in column {name!r} must be "
            "one number, zero or more."
        )
    return values[:, 0]
