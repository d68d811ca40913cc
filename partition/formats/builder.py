"""Converts a format's nodes, edges and fields to scratch tables, and writes the graph.yaml that describes them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphshard.common.arrays import map_array
from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.partition.config.options import InputOptions
from graphshard.partition.config.spec import GRAPH_TYPE, GraphSpec
from graphshard.partition.formats.description import Description
from graphshard.partition.formats.fields import (
    FEATURE_NAMES,
    LABEL_NAMES,
    RELATION_NAMES,
    SPLIT_OF_MASK,
    TIME_NAMES,
    WEIGHT_NAMES,
    Field,
    Fields,
    NamedFields,
    Pieces,
    field_of,
    first_of,
    in_pieces,
    row_slices,
    split_of_masks,
)
from graphshard.partition.formats.scratch import ConvertedFiles
from graphshard.partition.store.manifest import LabelKind
from graphshard.partition.tables import ids as id_columns
from graphshard.partition.tables.table import Table
from graphshard.partition.work import Work

Entry = dict[str, Any]  # of graph.yaml
Columns = dict[str, Any]  # arrays of equal length, by name
_SPLIT_NAMES = pa.array(["", "train", "val", "test"])
_UNTYPED_EDGES = ("edge", "_E")


class Builder:
    """A reader adds each node type, then each edge type. Fields get their roles from their names."""

    def __init__(self, origin: str | Path, given: InputOptions, work: Work) -> None:
        """`origin` names the graph in messages."""
        self.origin = str(origin)
        self.work = work
        self._given = given
        self._named = NamedFields.of(given)
        self._files = ConvertedFiles(self.origin, work.scratch)
        self._spec: dict[str, Any] = {"nodes": {}, "edges": {}}
        self._joined_fields: dict[str, list[tuple[str, int]]] = {}
        self._node_count = 0
        self._node_fields: set[str] = set()
        self._edge_fields: set[str] = set()
        self._has_graphs = False

    def add_nodes(
        self, name: str, count: int, fields: Fields, *, first_id: int = 0, ids: Any = None, graph: Any = None
    ) -> None:
        """Add a node type. Its IDs are `ids`, or count from `first_id`. `graph` has each node's small graph."""
        self._node_count += count
        self.work.require_memory(self._node_count)
        self._node_fields.update(fields)
        unused = dict(fields)
        columns = {"id": np.arange(first_id, first_id + count) if ids is None else ids}
        entry = self._take_features(name, unused, self._named.features) | self._take_label(name, unused)
        if self._given.nodes is not None and entry:
            self._require_same_order(columns["id"])
        if graph is not None:
            if len(graph) != count:
                raise InputError(f"{self.origin} gives {len(graph):,} nodes a graph, but has {count:,} nodes.")
            self._has_graphs = True
            columns["graph"] = graph
            entry["graph"] = "graph"
            if "features" not in entry:  # a vector learned for each node would say nothing of an unseen graph
                entry |= self._take_features(name, {"feat": field_of(np.ones(count, np.uint8))})
        if self._given.nodes is None:  # otherwise that table replaces this one
            time = self._time_field(unused)
            if time:
                entry["time"] = time
                columns[time] = self._one_column(name, time, unused.pop(time), count)[:, 0]
            columns["split"] = self._take_split(name, unused, count)
        entry["file"] = str(self._files.save_table(f"type {name}", [columns]))
        self.remark_unused(name, unused)
        self._spec["nodes"][name] = entry

    def add_matrix_nodes(self, height: int, width: int, first_id: int) -> tuple[str, str]:
        """The nodes of an adjacency matrix: one type if it is square, else two. Returns the types at an edge's ends."""
        if height == width:
            self.add_nodes("node", height, {}, first_id=first_id)
            return "node", "node"
        self.add_nodes("row", height, {}, first_id=first_id)
        self.add_nodes("column", width, {}, first_id=first_id)
        return "row", "column"

    def add_graphs(self, ids: Any, fields: Fields, label_kinds: Mapping[str, LabelKind] | None = None) -> None:
        """Add the table of small graphs. `label_kinds` has what the format says of some fields as labels."""
        self._node_fields.update(fields)
        unused = dict(fields)
        entry = self._take_label(GRAPH_TYPE, unused, label_kinds)
        columns = {"id": ids, "split": self._take_split(GRAPH_TYPE, unused, len(ids))}
        entry["file"] = str(self._files.save_table(f"type {GRAPH_TYPE}", [columns]))
        self.remark_unused(GRAPH_TYPE, unused)
        self._spec["graphs"] = entry

    def add_edges(
        self, name: str, ends: tuple[str, str], pieces: Iterable[Columns], fields: Fields, **settings: Any
    ) -> None:
        """Add an edge type between the node types `ends`.

        Each of `pieces` has the arrays `src` and `dst`, and any that `settings`, which are keys of graph.yaml, name.
        """
        self._edge_fields.update(fields)
        unused = dict(fields)
        roles, arrays = self._take_edge_columns(name, unused)
        masks = self._take_masks(name, unused)
        rows = self._with_columns(name, pieces, arrays, masks)
        file = self._files.save_table(f"the {name} edges", rows)
        entry = {"file": str(file), "from": ends[0], "to": ends[1], "columns": ["src", "dst"], **roles, **settings}
        self._spec["edges"][name] = entry | self._take_features(name, unused)
        self.remark_unused(name, unused)

    def open_table(self, base: Path, file: str, keys: list[str], delimiter: str | None) -> Table:
        """Open one of the format's own text tables, so that what reading it skips or assumes is reported."""
        options = self._given.model_copy(update={"delimiter": self._given.delimiter or delimiter})
        table = Table(base, file, keys, None, options)
        table.names_read.update(table.names)  # unused ones are reported as fields
        self.work.tables.append(table)
        return table

    def mapped(self, what: str, pieces: Pieces) -> np.ndarray:
        """The pieces as one array of two dimensions, mapped from a scratch file."""
        return map_array(self._files.save_array(what, pieces))

    def remark_unused(self, owner: str, names: Iterable[str]) -> None:
        listed = ", ".join(names)
        if listed:
            self.work.remarks.append(f"Not stored from {self.origin}: {listed} of {owner}.")

    def finish(self) -> Description:
        named = self._named
        self._require_fields([*named.features, named.label], self._node_fields)
        if self._edge_fields:
            self._require_fields([named.edge_label], self._edge_fields)
        if self._given.nodes is None and (self._node_fields or self._edge_fields):
            self._require_fields([named.time], self._node_fields | self._edge_fields)
        spec = validate(GraphSpec, self._spec, self.origin)
        return Description(spec, Path(), self._files.originals, self._joined_fields)

    def _require_fields(self, names: list[str | None], present: set[str]) -> None:
        for name in names:
            if name and name not in present:
                raise InputError(f"{self.origin} has no field {name!r}. It has {', '.join(sorted(present)) or 'none'}.")

    # Each `_take` method removes from `fields` those that it uses.

    def _take_features(self, owner: str, fields: dict[str, Field], named: tuple[str, ...] = ()) -> Entry:
        """The entry's `features`: the `named` fields side by side, or else the customary one."""
        if named:
            chosen = [key for key in dict.fromkeys(named) if key in fields]
        else:
            chosen = [key for key in FEATURE_NAMES if key in fields][:1]
        paths = [self._files.save_array(f"{owner} {key}", fields.pop(key)()) for key in chosen]
        if not paths:
            return {}
        if len(paths) == 1:
            return {"features": str(paths[0])}
        arrays = [map_array(path) for path in paths]
        if len({len(array) for array in arrays}) > 1:
            raise InputError(f"{self.origin}: the fields {', '.join(chosen)} of {owner} differ in length.")
        widths = [array.shape[1] for array in arrays]
        pieces = (np.hstack([array[rows] for array in arrays]) for rows in row_slices(len(arrays[0]), sum(widths)))
        path = str(self._files.save_array(f"{owner} features", pieces))
        self._joined_fields[path] = list(zip(chosen, widths, strict=True))
        return {"features": path}

    def _take_label(self, owner: str, fields: dict[str, Field], kinds: Mapping[str, LabelKind] | None = None) -> Entry:
        """The entry's `label` and `label_kind`, for nodes or graphs."""
        key = first_of([self._named.label] if self._named.label else LABEL_NAMES, fields)
        if key is None:
            return {}
        path = self._files.save_array(f"{owner} {key}", fields.pop(key)())
        return {"label": str(path), "label_kind": kinds.get(key) if kinds else None}

    def _take_masks(self, owner: str, fields: dict[str, Field]) -> dict[str, np.ndarray]:
        return {key: self.mapped(f"{owner} {key}", fields.pop(key)()) for key in SPLIT_OF_MASK if key in fields}

    def _take_split(self, owner: str, fields: dict[str, Field], count: int) -> pa.Array:
        masks = self._take_masks(owner, fields)
        self._require_rows(owner, masks, count)
        return self._split_column(owner, masks, slice(0, count))

    def _take_edge_columns(self, owner: str, fields: dict[str, Field]) -> tuple[Entry, dict[str, np.ndarray]]:
        """The fields that become columns of an edge table: the one for each role, and the arrays by name.

        A field with a customary name is left out if it does not fit its role.
        """
        roles = {}
        arrays = {}
        time = self._time_field(fields)
        if time:
            roles["time"] = time
            arrays[time] = self._one_column(owner, time, fields.pop(time))
        named_label = self._named.edge_label
        if named_label and named_label in fields:
            roles["label"] = named_label
            arrays[named_label] = self.mapped(f"{owner} {named_label}", fields.pop(named_label)())

        customary = {"weight": first_of(WEIGHT_NAMES, fields)}
        if not named_label:
            customary["label"] = first_of(LABEL_NAMES, fields)
        if owner in _UNTYPED_EDGES:
            customary["relation"] = first_of(RELATION_NAMES, fields)
        for role, key in customary.items():
            if key is None:
                continue
            array = self.mapped(f"{owner} {key}", fields[key]())
            if array.shape[1] == 1 and (role != "weight" or _are_weights(array)):
                roles[role] = key
                arrays[key] = array
                del fields[key]
        return roles, arrays

    def _time_field(self, fields: Fields) -> str | None:
        """Small graphs are read whole, so a field of theirs is a time only if --time names it."""
        customary = () if self._has_graphs else TIME_NAMES
        return first_of([self._named.time, *customary], fields)

    def _one_column(self, owner: str, key: str, field: Field, count: int | None = None) -> np.ndarray:
        """A field of times, with the shape (rows, 1)."""
        array = self.mapped(f"{owner} {key}", field())
        if array.shape[1] != 1:
            raise InputError(
                f"{self.origin}: {key} of {owner} has {array.shape[1]} values a row, and a time is one. "
                "Keep one of them, or rename the field if it holds no times."
            )
        if count is not None:
            self._require_rows(owner, {key: array}, count)
        return array

    def _with_columns(
        self, owner: str, pieces: Iterable[Columns], arrays: dict[str, np.ndarray], masks: dict[str, np.ndarray]
    ) -> Iterator[Columns]:
        """Each piece of edges, with its rows of `arrays` and the split that `masks` give."""
        fields = arrays | masks
        count = 0
        for piece in pieces:
            rows = slice(count, count + len(piece["src"]))
            count = rows.stop
            if any(len(array) < count for array in fields.values()):
                continue  # the error needs the full count
            columns = {key: _as_column(array[rows]) for key, array in arrays.items()}
            if masks:
                columns["split"] = self._split_column(owner, masks, rows)
            yield piece | columns
        self._require_rows(owner, fields, count)

    def _split_column(self, owner: str, masks: dict[str, np.ndarray], rows: slice) -> pa.Array:
        split = split_of_masks(masks, rows, f"{self.origin}, {owner}")
        return pa.DictionaryArray.from_arrays(split, _SPLIT_NAMES)

    def _require_rows(self, owner: str, arrays: dict[str, np.ndarray], count: int) -> None:
        for key, array in arrays.items():
            if len(array) != count:
                raise InputError(f"{self.origin}: {key} of {owner} has {len(array):,} rows, and needs {count:,}.")

    def _require_same_order(self, own_ids: Any) -> None:
        """The format's features and labels go by row, so the table of --nodes must list the same nodes in order."""
        assert self._given.nodes is not None
        table = Table(Path(), self._given.nodes, ["id"], None, self._given)
        listed = id_columns.concatenate([id_columns.id_column(chunk, "id") for chunk in table.chunks(["id"])])
        if not listed.cast(pa.large_string()).equals(pa.array(own_ids).cast(pa.large_string())):
            raise InputError(
                f"{self.origin} has a row of features or labels for each node, so {table.name} must list the same "
                "nodes in the same order. Sort it by `id`, or drop --nodes."
            )


def _are_weights(array: np.ndarray) -> bool:
    return array.dtype.kind != "U" and all(
        (piece >= 0).all() and np.isfinite(piece).all() for piece in in_pieces(array)
    )


def _as_column(rows: np.ndarray) -> pa.Array:
    """Rows of one cell as a plain column, and wider ones as lists."""
    cells = rows.ravel()
    if cells.dtype == np.float16:
        cells = cells.astype(np.float32)
    column = pa.array(cells)
    return column if rows.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(column, rows.shape[1])
