"""The description of a graph's files, and a builder of one for formats whose nodes are simply numbered."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.arrays import ArrayWriter, map_array
from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.partition.config.options import InputOptions
from graphshard.partition.config.spec import GraphSpec
from graphshard.partition.tables.matrices import is_matrix_file
from graphshard.partition.tables.table import Table
from graphshard.partition.work import Work

Pieces = Iterable[np.ndarray]  # consecutive rows of one array
Fields = Mapping[str, Callable[[], Pieces]]  # only those that are used get read
_ROWS_AT_ONCE = 1 << 20
_FEATURE_NAMES = ("feat", "features", "feature", "x", "h", "attr")
_LABEL_NAMES = ("label", "labels", "y", "glabel")
_MASK_NAMES = (("train_mask",), ("val_mask", "valid_mask"), ("test_mask",))
_SPLIT_NAMES = pa.array(["", "train", "val", "test"])


@dataclass(frozen=True)
class Description:
    spec: GraphSpec
    base: Path
    originals: dict[str, str] = field(default_factory=dict)  # scratch file -> what it was converted from
    columns: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # scratch matrix -> the fields in it

    @contextmanager
    def naming_originals(self) -> Iterator[None]:
        """Rewrite errors so that they name the user's files, not our converted copies."""
        try:
            yield
        except InputError as error:
            raise InputError(self.with_original_names(str(error))) from None

    def with_original_names(self, message: str) -> str:
        for copy, original in self.originals.items():
            message = message.replace(copy, original)
        return message


def in_pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, 4 * _ROWS_AT_ONCE // max(array[:1].size, 1))
    return (array[start : start + step] for start in range(0, max(len(array), 1), step))


def whole(array: np.ndarray) -> Callable[[], Pieces]:
    return lambda: in_pieces(array)


class Builder:
    """Streams a format's arrays into scratch tables. Fields are chosen by their customary names."""

    def __init__(self, origin: str | Path, given: InputOptions, work: Work) -> None:
        self.origin, self._given, self._work = str(origin), given, work
        # For these formats, --features and --labels may name fields.
        self._features = given.features.split(",") if given.features and not is_matrix_file(given.features) else []
        self._label = given.labels if given.labels and not is_matrix_file(given.labels) else None
        self._unfound = {*self._features, *filter(None, [self._label])}
        self._seen: set[str] = set()
        self._spec: dict[str, Any] = {"nodes": {}, "edges": {}}
        self._ranges: dict[str, range] = {}
        self._originals: dict[str, str] = {}
        self._columns: dict[str, list[tuple[str, int]]] = {}

    def add_nodes(
        self, name: str, count: int, fields: Fields, *, first_id: int = 0, ids: Any = None, graph: Any = None
    ) -> None:
        """Edges name nodes by `first_id` and up, or by `ids` if those are given. `graph` holds their graphs' IDs."""
        self._work.require_memory(count + sum(map(len, self._ranges.values())))
        self._ranges[name] = range(first_id, first_id + count)
        columns = {"id": np.arange(first_id, first_id + count) if ids is None else ids}
        if graph is not None:
            if len(graph) != count:
                raise InputError(f"{self.origin} gives {len(graph):,} nodes a graph, but has {count:,} nodes.")
            columns["graph"] = graph
        entry = self._node_table(name, columns, dict(fields), has_features=True)
        self._spec["nodes"][name] = entry if graph is None else {**entry, "graph": "graph"}

    def add_matrix_nodes(self, height: int, width: int, first_id: int) -> tuple[str, str]:
        """The nodes of an adjacency matrix: one type if it is square, else two. Returns the types at an edge's ends."""
        ends = ("node", "node") if height == width else ("row", "column")
        for name, count in dict(zip(ends, (height, width), strict=True)).items():
            self.add_nodes(name, count, {}, first_id=first_id)
        return ends

    def require_memory(self, size: int) -> None:
        """Refuse a file that must be loaded whole, if `size` bytes do not fit the budget."""
        self._work.require_memory(0, size)

    def add_table(self, base: Path, file: str, keys: list[str]) -> Table:
        """Open one of the format's own text tables, so that what reading it skips or assumes is reported."""
        table = Table(base, file, keys, None, self._given)
        table.columns_read.update(table.columns())  # unused ones are reported as fields
        self._work.tables.append(table)
        return table

    def add_graphs(self, ids: Any, fields: Fields) -> None:
        self._spec["graphs"] = self._node_table("graph", {"id": ids}, dict(fields), has_features=False)

    def add_edges(
        self, name: str, ends: tuple[str, str], rows: Iterable[dict[str, Any]], fields: Fields, **settings: Any
    ) -> None:
        """Each of `rows` has arrays `src` and `dst`, and any columns that `settings` name."""
        path, writer = self._new_file(f"the {name} edges", ".parquet"), None
        for columns in rows:
            table = pa.table(columns)
            writer = writer or pq.ParquetWriter(path, table.schema, compression="none", use_dictionary=False)
            writer.write_table(table.cast(writer.schema))
        if writer:
            writer.close()
        else:
            path.touch()
        entry = {"file": str(path), "from": ends[0], "to": ends[1], "columns": ["src", "dst"], **settings}
        rest = dict(fields)
        if features := self._take_features(name, rest, []):
            entry["features"] = features
        self._remark_unused(name, rest)
        self._spec["edges"][name] = entry

    def finish(self) -> Description:
        if self._unfound:
            raise InputError(
                f"{self.origin} has no field {min(self._unfound)!r}. It has {', '.join(sorted(self._seen))}."
            )
        return Description(validate(GraphSpec, self._spec, self.origin), Path(), self._originals, self._columns)

    def _node_table(
        self, name: str, columns: dict[str, Any], fields: dict[str, Any], has_features: bool
    ) -> dict[str, Any]:
        self._seen.update(fields)
        path, count = self._new_file(f"type {name}", ".parquet"), len(columns["id"])
        entry: dict[str, Any] = {"file": str(path)}
        if has_features and (features := self._take_features(name, fields, self._features)):
            entry["features"] = features
        if label := next((key for key in ([self._label] if self._label else _LABEL_NAMES) if key in fields), None):
            self._unfound.discard(label)
            entry["label"] = self._save(f"{name} {label}", fields.pop(label)())
        split = np.zeros(count, np.uint8)
        for value, names in enumerate(_MASK_NAMES, 1):
            for key in set(names) & set(fields):
                mask = np.concatenate(list(fields.pop(key)())).astype(bool).ravel()
                if len(mask) != count or split[mask].any():
                    raise InputError(f"{self.origin}: {key} of {name} must have one flag a node, and overlap no other.")
                split[mask] = value
        pq.write_table(pa.table({**columns, "split": pa.DictionaryArray.from_arrays(split, _SPLIT_NAMES)}), path)
        self._remark_unused(name, fields)
        return entry

    def _take_features(self, owner: str, fields: dict[str, Any], named: list[str]) -> str | None:
        chosen = [key for key in named if key in fields] if named else [k for k in _FEATURE_NAMES if k in fields][:1]
        self._unfound.difference_update(chosen)
        paths = [self._save(f"{owner} {key}", fields.pop(key)()) for key in chosen]
        if len(paths) < 2:
            return paths[0] if paths else None
        arrays = [map_array(Path(path)) for path in paths]
        if len({len(array) for array in arrays}) > 1:
            raise InputError(f"{self.origin}: the fields {', '.join(chosen)} of {owner} differ in length.")
        step = _ROWS_AT_ONCE // sum(array[:1].size for array in arrays) + 1
        rows = (np.column_stack([a[start : start + step] for a in arrays]) for start in range(0, len(arrays[0]), step))
        path = self._save(f"{owner} features", rows)
        self._columns[path] = [(key, array.shape[1]) for key, array in zip(chosen, arrays, strict=True)]
        return path

    def _save(self, what: str, pieces: Pieces) -> str:
        path, writer = self._new_file(what, ".npy"), None
        for piece in pieces:
            piece = piece.reshape(len(piece), int(np.prod(piece.shape[1:])))
            writer = writer or ArrayWriter(path, piece.dtype, piece.shape[1:])
            if piece.shape[1:] != writer.row_shape or not np.can_cast(piece.dtype, writer.dtype, "same_kind"):
                raise InputError(f"{self.origin}: the files of {what} differ in width or type. Save them alike.")
            writer.append(piece)
        (writer or ArrayWriter(path, np.float32, (1,))).finish()
        return str(path)

    def _new_file(self, what: str, suffix: str) -> Path:
        path = self._work.scratch.absolute() / f"converted-{len(self._originals)}{suffix}"
        self._originals[str(path)] = f"{self.origin} ({what})"
        return path

    def _remark_unused(self, owner: str, fields: Mapping[str, Any]) -> None:
        if fields:
            self._work.remarks.append(f"Not stored from {self.origin}: {', '.join(fields)} of {owner}.")


def edge_type_names(triples: list[tuple[str, str, str]]) -> list[str]:
    """A relation's own name, or all three parts where several types share it."""
    relations = [relation for _, relation, _ in triples]
    return [triple[1] if relations.count(triple[1]) == 1 else "_".join(triple) for triple in triples]
