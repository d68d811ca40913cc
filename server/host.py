"""Reads the parts on one host. Both its server and its trainers use this class."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.common.arrays import map_array
from graphshard.partition.store.manifest import SPLIT_SHIFT, Manifest, Split
from graphshard.partition.store.part import Part
from graphshard.server.kernels.gather import IN_ORDER, copy_rows, route
from graphshard.server.kernels.sampling import Neighbours, Query, merge, sample_part
from graphshard.server.tables import STORED, BadRequest, TableName

_SEED_LISTS_PER_PART = 8
_SCAN_ROWS = 1 << 22


@dataclass(frozen=True)
class Selection:
    """Which nodes or edges are seeds. With no split: every node, or every edge that has a split."""

    types: tuple[int, ...]
    split: Split | None
    edges: bool = False

    @property
    def row_width(self) -> int:
        """A node's row is (key, type, ID), and an edge's is (key, type, src, dst)."""
        return 4 if self.edges else 3


class HostParts:
    def __init__(self, root: Path, manifest: Manifest, indices: Iterable[int], scratch: Path) -> None:
        self.manifest = manifest
        self.parts = {index: Part(root, manifest, index) for index in indices}
        self.scratch = scratch
        self._lock = threading.Lock()
        self._published: dict[Path, np.ndarray] = {}
        self._seed_lists: dict[tuple[int, Selection], np.ndarray] = {}

    def require_not_overwritten(self) -> None:
        for part in self.parts.values():
            part.require_not_overwritten()

    def sample(self, nodes: np.ndarray, query: Query) -> Neighbours:
        if query.weighted and not any(edge_set.weighted for edge_set in self.manifest.edge_sets):
            raise BadRequest("this graph has no edge weights")
        if query.members and (query.details or self.manifest.graph_type is None):
            raise BadRequest("members have no details, and only a set of small graphs has members")
        pieces = [(at, sample_part(part, nodes[at], query)) for part, at in self._route(nodes)]
        return merge(len(nodes), pieces, query)

    def stored_degrees(self, nodes: np.ndarray, members: bool = False) -> np.ndarray:
        """Each node's number of stored in-edges, self loops included.

        With `members`, each small graph's number of nodes.
        """
        degrees = np.empty(len(nodes), np.int64)
        for part, at in self._route(nodes):
            rows = nodes[at] - part.start
            indptr = part["member_indptr" if members and part.has("members") else "indptr"]
            degrees[at] = indptr[rows + 1] - indptr[rows]
        return degrees

    def gather(self, table: TableName, ids: np.ndarray, out: np.ndarray) -> None:
        for part, at in self._route(ids, table.is_by_edge):
            self.gather_part(part.index, table, ids[at], out, IN_ORDER if len(at) == len(ids) else at)

    def gather_part(self, index: int, table: TableName, ids: np.ndarray, out: np.ndarray, at: np.ndarray) -> None:
        """Set `out[at]` to the rows of `ids`, which all belong to part `index`."""
        part = self.parts[index]
        values = self.array(index, table)
        if table.is_by_edge:
            in_set = self.manifest.set_of_type[part["edge_type"][ids - part.edge_start]] == table.index
            rows = np.where(in_set, part["edge_row"][ids - part.edge_start], -1).astype(np.int64)
        elif table.node_type is None:
            rows = ids - part.start
        else:
            rows = ids - self.manifest.node_range(index, table.node_type).start
        try:
            copy_rows(values, rows, out, at)
        except IndexError:
            raise BadRequest(f"an ID has no row in table {table.stem}") from None

    def array(self, index: int, table: TableName) -> np.ndarray:
        """Part `index`'s rows of a table."""
        if not table.job:
            if table.name not in STORED or not self.parts[index].has(table.stem):
                raise BadRequest(f"there is no table {table.stem[:100]!r}")
            return self.parts[index][table.stem]
        path = table.scratch_path(self.scratch, index)
        with self._lock:
            if path not in self._published:
                # A mapped file keeps its disk space after it is deleted, so unmap deleted ones first.
                self._published = {old: rows for old, rows in self._published.items() if old.exists()}
                if not path.exists():
                    raise BadRequest(f"job {table.job} has published no table {table.stem!r}")
                self._published[path] = map_array(path)
            return self._published[path]

    def seeds(self, index: int, selection: Selection, indices: np.ndarray) -> tuple[int, np.ndarray]:
        """How many seeds the part has, and the rows of those at `indices`."""
        part = self._part(index)
        listed = self._seed_list(part, selection)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(listed):
            raise BadRequest(f"a seed index is not in 0..{len(listed) - 1}")
        at = listed[indices]
        if selection.edges:
            dst = np.searchsorted(part["indptr"], at, side="right") - 1 + np.int64(part.start)
            columns = [part["edge_key"][at], part["edge_type"][at], part["src"][at], dst]
        else:
            nodes = at + np.int64(part.start)
            columns = [part["node_key"][at], self.manifest.types_of(nodes), nodes]
        return len(listed), np.stack(columns, axis=1, dtype=np.int64)

    def _seed_list(self, part: Part, selection: Selection) -> np.ndarray:
        with self._lock:
            if (part.index, selection) not in self._seed_lists:
                if len(self._seed_lists) >= _SEED_LISTS_PER_PART * len(self.parts):
                    del self._seed_lists[next(iter(self._seed_lists))]
                self._seed_lists[part.index, selection] = _list_seeds(part, selection)
            return self._seed_lists[part.index, selection]

    def _part(self, index: int) -> Part:
        if index not in self.parts:
            raise BadRequest(f"part {index} is not on this host")
        return self.parts[index]

    def _route(self, ids: np.ndarray, by_edge: bool = False) -> list[tuple[Part, np.ndarray]]:
        try:
            groups = route(ids, self.manifest.edge_starts if by_edge else self.manifest.part_starts)
        except IndexError as error:
            raise BadRequest(str(error)) from None
        return [(self._part(index), at) for index, at in groups.items()]


def _list_seeds(part: Part, selection: Selection) -> np.ndarray:
    size = len(part["src"] if selection.edges else part["split"])
    dtype = (part["indptr"] if selection.edges else part["node_key"]).dtype
    found = [np.empty(0, dtype)]
    for start in range(0, size, _SCAN_ROWS):
        span = slice(start, min(start + _SCAN_ROWS, size))
        if selection.edges:
            split, types = part["edge_flags"][span] >> SPLIT_SHIFT, part["edge_type"][span]
        else:
            split = part["split"][span]
            types = part.manifest.types_of(np.arange(span.start, span.stop) + part.start)
        chosen = np.isin(types, selection.types)
        if selection.split is not None:
            chosen &= split == selection.split
        elif selection.edges:
            chosen &= split != Split.NONE
        found.append((np.flatnonzero(chosen) + start).astype(dtype))
    return np.concatenate(found)
