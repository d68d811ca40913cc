"""Reads the parts on one host. Both its server and its trainers use this class."""

import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.arrays import map_array
from graphshard.partition.store.manifest import SPLIT_SHIFT, Manifest, Split
from graphshard.partition.store.part import Part
from graphshard.partition.store.scales import Scales
from graphshard.server.kernels.bits import bits_where, count_members, members_at
from graphshard.server.kernels.degrees import are_counted, count_part
from graphshard.server.kernels.gather import copy_rows, route
from graphshard.server.kernels.history import NO_PARTNERS, HistoryQuery, Timeline, figures
from graphshard.server.kernels.sampling import (
    ALL_VISIBLE,
    NO_CODES,
    ONE_STEP,
    UNTIMED,
    Neighbours,
    Query,
    merge,
    sample_part,
    steps_at,
    times_at,
)
from graphshard.server.kernels.timelines import map_timeline
from graphshard.server.tables import STORED, BadRequest, TableName, labor_table, timeline_folder

if TYPE_CHECKING:
    import pyarrow as pa

_SETS_PER_PART = 12  # of seeds, or of a view's edges


@dataclass(frozen=True)
class Selection:
    """Which nodes or edges are seeds. With no split: every node, or every edge that has a split."""

    types: tuple[int, ...]
    split: Split | None
    edges: bool = False
    with_edge_ids: bool = False

    @property
    def row_width(self) -> int:
        """A node's row is (key, type, ID), and an edge's is (key, type, src, dst), and then its ID if asked for."""
        return 4 + self.with_edge_ids if self.edges else 3


class HostParts:
    """The parts `indices`, mapped. Safe to use from several threads. A wrong argument raises BadRequest."""

    def __init__(self, root: Path, manifest: Manifest, indices: Iterable[int], scratch: Path) -> None:
        self.manifest = manifest
        self.parts = {index: Part(root, manifest, index) for index in indices}
        self.scratch = scratch
        self._lock = threading.Lock()
        self._job_tables: dict[Path, np.ndarray] = {}
        self._timelines: dict[tuple[str, str, int, int], Timeline] = {}
        self._sets: dict[tuple[int, Hashable], np.ndarray] = {}

    def require_not_overwritten(self) -> None:
        for part in self.parts.values():
            part.require_not_overwritten()

    def sample(
        self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED, steps: np.ndarray = ONE_STEP
    ) -> Neighbours:
        """The in-edges that `query` draws for each node.

        `before` has each node's time, for a timed query. `steps` has its index into `query.states`, if there are any.
        """
        self._check(nodes, query, before)
        if len(steps) != (len(nodes) if query.states else 0) or (steps >= len(query.states)).any():
            raise BadRequest("with several states, each node needs the number of one")
        pieces = [
            (at, self.sample_part(part.index, nodes[at], query, times_at(query, before, at), steps_at(steps, at)))
            for part, at in self._route(nodes)
        ]
        return merge(len(nodes), pieces, query)

    def sample_part(
        self, index: int, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED, steps: np.ndarray = ONE_STEP
    ) -> Neighbours:
        """Sample `nodes`, which all belong to part `index`."""
        part = self.parts[index]
        visible = ALL_VISIBLE
        if self.manifest.view_edges[query.view] < self.manifest.num_edges:
            flags = part["edge_flags"]
            visible = self._bit_set(index, query.view, len(flags), lambda span: flags[span] & int(query.view) != 0)
        codes = self.array(index, labor_table(query.labor)) if query.labor else NO_CODES
        return sample_part(part, nodes, query, visible, codes, before, steps)

    def degrees(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> np.ndarray:
        """How many in-edges of each node the query could draw, without self loops."""
        self._check(nodes, query, before)
        degrees = np.empty(len(nodes), np.int64)
        for part, at in self._route(nodes):
            name = (query.view, query.weighted)
            counted = self._bit_set(part.index, name, len(part["src"]), partial(are_counted, part, query))
            degrees[at] = count_part(part, nodes[at], query, counted, times_at(query, before, at))
        return degrees

    def history(
        self, nodes: np.ndarray, before: np.ndarray, query: HistoryQuery, partners: np.ndarray = NO_PARTNERS
    ) -> np.ndarray:
        """A row of figures for each node at its time or, with `partners`, for the edges from each to its node."""
        if len(before) != len(nodes) or len(partners) not in (0, len(nodes)):
            raise BadRequest("a history needs a time for each node, and a partner for each or for none")
        groups = self._route(nodes)
        if (self.manifest.types_of(nodes) != query.node_type).any():
            raise BadRequest(f"give nodes that are all of type {query.node_type}")
        out = np.empty((len(nodes), query.width))
        for part, at in groups:
            rows = nodes[at] - self.manifest.node_range(part.index, query.node_type).start
            own_partners = partners[at] if len(partners) else NO_PARTNERS
            start = 0
            for name, columns in zip(query.timelines, query.columns, strict=True):
                timeline = self._timeline(query.job, name, query.node_type, part.index)
                partners_stored = len(timeline.times) if len(partners) else 0
                if timeline.sums.shape[1] != columns or len(timeline.partners) != partners_stored:
                    raise BadRequest(f"timeline {name!r} has other columns or partners")
                stop = start + query.periods.width(columns)
                out[at, start:stop] = figures(timeline, rows, before[at], query.periods, own_partners)
                start = stop
        return out

    def hold_timeline(self, job: str, name: str, node_type: int, part: int, timeline: Timeline) -> None:
        """Answer from a timeline in memory, in place of one in the scratch folder."""
        with self._lock:
            self._timelines[job, name, node_type, part] = timeline

    def _timeline(self, job: str, name: str, node_type: int, part: int) -> Timeline:
        key = (job, name, node_type, part)
        with self._lock:
            if key not in self._timelines:
                folder = timeline_folder(self.scratch, *key)
                if not folder.exists():
                    raise BadRequest(f"job {job} has published no timeline {name!r}")
                self._timelines[key] = map_timeline(folder)
            return self._timelines[key]

    def _check(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> None:
        has_times = self.manifest.clock or any(edge_set.ordered for edge_set in self.manifest.edge_sets)
        if query.timed and not (has_times and query.details and len(before) == len(nodes)):
            raise BadRequest("a timed sample needs a graph with times, details, and a time for each node")
        if (query.window and not query.timed) or (query.latest and not has_times):
            raise BadRequest("only a timed sample has a window, and only a graph with times has latest edges")
        if query.weighted and not any(edge_set.weighted for edge_set in self.manifest.edge_sets):
            raise BadRequest("this graph has no edge weights")
        if query.members and (query.details or query.undrawn or self.manifest.graph_type is None):
            raise BadRequest("members have no details, and only a set of small graphs has members")
        if query.labor and query.weighted:
            raise BadRequest("LABOR sampling takes no weights")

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

    def user_ids(self, node_type: int, nodes: np.ndarray) -> "pa.Array":
        """The user's ID of each of `nodes`, which must be some, and all of this type."""
        import pyarrow as pa

        groups = self._route(nodes)
        if not groups or (self.manifest.types_of(nodes) != node_type).any():
            raise BadRequest(f"give one or more nodes, all of type {node_type}")
        pieces = [
            part.user_ids(node_type).take(nodes[at] - self.manifest.node_range(part.index, node_type).start)
            for part, at in groups
        ]
        positions = np.concatenate([at for _, at in groups])
        return pa.concat_arrays(pieces).take(np.argsort(positions))

    def gather_part(self, index: int, table: TableName, ids: np.ndarray, out: np.ndarray, at: np.ndarray) -> None:
        """Set `out[at]` to the rows of `ids`, which all belong to part `index`."""
        try:
            copy_rows(self.array(index, table), self._rows_of(index, table, ids), out, at)
        except IndexError:
            raise BadRequest(f"an ID has no row in table {table.stem}") from None

    def locate(self, table: TableName, ids: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each row's address in memory, and the arrays that hold them. Keep those while the addresses are in use."""
        addresses = np.empty(len(ids), np.int64)
        arrays = []
        for part, at in self._route(ids, table.is_by_edge):
            values = self.array(part.index, table)
            arrays.append(values)
            rows = self._rows_of(part.index, table, ids[at])
            if not 0 <= rows.min() <= rows.max() < len(values):
                raise BadRequest(f"an ID has no row in table {table.stem}")
            addresses[at] = rows * values[:1].nbytes + values.ctypes.data
        return addresses, arrays

    def _rows_of(self, index: int, table: TableName, ids: np.ndarray) -> np.ndarray:
        """Each ID's row in the part's array of `table`. It is out of range for an ID that has none."""
        part = self.parts[index]
        if table.is_by_edge and table.index is None:
            return ids - part.edge_start
        if table.is_by_edge:
            edges = ids - part.edge_start
            in_set = self.manifest.set_of_type[part["edge_type"][edges]] == table.index
            return np.where(in_set, part["edge_row"][edges], -1).astype(np.int64)
        if table.node_type is None:
            return ids - part.start
        return ids - self.manifest.node_range(index, table.node_type).start

    def array(self, index: int, table: TableName) -> np.ndarray:
        """Part `index`'s rows of a table."""
        if not table.job:
            if table.name not in STORED or not self.parts[index].has(table.stem):
                raise BadRequest(f"there is no table {table.stem[:100]!r}")
            return self.parts[index][table.stem]
        path = table.scratch_path(self.scratch, index)
        with self._lock:
            if path not in self._job_tables:
                # A mapped file keeps its disk space after it is deleted, so unmap deleted ones first.
                self._job_tables = {old: rows for old, rows in self._job_tables.items() if old.exists()}
                if not path.exists():
                    raise BadRequest(f"job {table.job} has published no table {table.stem!r}")
                self._job_tables[path] = map_array(path)
            return self._job_tables[path]

    def scales(self, table: TableName) -> Scales | None:
        """The scales of a table that exists, if it holds features as int8."""
        if table.job or table.index is None or table.name not in ("features", "edge_features"):
            return None
        if table.is_by_edge:
            return Scales.of(self.manifest.edge_sets[table.index].features)
        return Scales.of(self.manifest.node_types[table.index].features)

    def seeds(self, index: int, selection: Selection, indices: np.ndarray) -> tuple[int, np.ndarray]:
        """How many seeds the part has, and the rows of those at `indices`."""
        part = self._part(index)
        size = len(part["src" if selection.edges else "split"])
        chosen = self._bit_set(index, selection, size, partial(_are_seeds, part, selection))
        total = count_members(chosen)
        if len(indices) and not 0 <= indices.min() <= indices.max() < total:
            raise BadRequest(f"a seed index is not in 0..{total - 1}")
        at = members_at(chosen, indices)
        if selection.edges:
            indptr = part["indptr"]
            dst = np.searchsorted(indptr, at.astype(indptr.dtype), side="right") - 1 + np.int64(part.start)
            columns = [part["edge_key"][at], part["edge_type"][at], part["src"][at], dst]
            if selection.with_edge_ids:
                columns.append(at + part.edge_start)
        else:
            nodes = at + np.int64(part.start)
            columns = [part["node_key"][at], self.manifest.types_of(nodes), nodes]
        return total, np.stack(columns, axis=1, dtype=np.int64)

    def _bit_set(self, index: int, name: Hashable, size: int, chosen: Callable[[slice], np.ndarray]) -> np.ndarray:
        """`bits_where(size, chosen)`, kept under the part's index and `name`. The oldest set makes room."""
        with self._lock:
            if (index, name) not in self._sets:
                if len(self._sets) >= _SETS_PER_PART * len(self.parts):
                    del self._sets[next(iter(self._sets))]
                self._sets[index, name] = bits_where(size, chosen)
            return self._sets[index, name]

    def _part(self, index: int) -> Part:
        if index not in self.parts:
            raise BadRequest(f"part {index} is not on this host")
        return self.parts[index]

    def _route(self, ids: np.ndarray, by_edge: bool = False) -> list[tuple[Part, np.ndarray]]:
        """Each part that has some of `ids`, with their positions."""
        try:
            groups = route(ids, self.manifest.edge_starts if by_edge else self.manifest.part_starts)
        except IndexError as error:
            raise BadRequest(str(error)) from None
        return [(self._part(index), at) for index, at in groups.items()]


def _are_seeds(part: Part, selection: Selection, span: slice) -> np.ndarray:
    """Which of the part's nodes or edges in `span` the selection takes."""
    if selection.edges:
        split = part["edge_flags"][span] >> SPLIT_SHIFT
        types = part["edge_type"][span]
    else:
        split = part["split"][span]
        types = part.manifest.types_of(np.arange(span.start, span.stop) + part.start)
    chosen = np.isin(types, selection.types)
    if selection.split is not None:
        chosen &= split == selection.split
    elif selection.edges:
        chosen &= split != Split.NONE
    return chosen
