"""Reads the tables on a route with the partitioner's readers, so that times, IDs and keys mean the same in both.

The rows of --from are streamed. Memory holds only the IDs and times of the node tables that they lead to.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.graph.clock import RowTimes, TimeReader
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.graph.ids.node_ids import NodeIds
from graphshard.partition.graph.node_times import inherit_times, timed_types
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.graph.readers.inputs import Inputs
from graphshard.partition.graph.readers.key_columns import read_keys
from graphshard.partition.questions.columns import SqlColumns
from graphshard.partition.questions.routes import Hop, Route
from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.targets.time_splits import row_slices
from graphshard.partition.values.cells import filled, mask
from graphshard.partition.work import Work

NO_NODE = -1  # for a key that is empty, or that points at nothing
_NO_KEY = -2


@dataclass(frozen=True)
class Events:
    """Consecutive rows of --from."""

    nodes: list[np.ndarray]  # the key of the node that each leads to first. An undirected edge leads to two.
    times: RowTimes
    columns: dict[str, pa.Array]


@dataclass(frozen=True)
class Links:
    """Some edges of a hop, as node keys, each with the time after which it and its start are known."""

    start: np.ndarray
    end: np.ndarray
    known: np.ndarray


@dataclass(frozen=True)
class _Key:
    """An edge set along which the node type `child` may inherit the times of `parent`."""

    edge_set: str
    child: int
    parent: int
    is_link: bool


class RouteRows:
    """The nodes and edges that a route needs.

    Attributes:
        tables: Those of --from.
        later_hops: Those that lead from the nodes of `events` to the target.
    """

    def __init__(self, inputs: Inputs, route: Route, time_reader: TimeReader, work: Work) -> None:
        self._inputs = inputs
        self._route = route
        self._time_reader = time_reader
        self._work = work
        self._number = {reader.name: index for index, reader in enumerate(inputs.node_readers)}
        readers = inputs.edge_readers if route.source_is_edges else inputs.node_readers
        self._source = next(reader for reader in readers if reader.name == route.source)
        self.tables: list[Table] = self._source.tables

        self._types, self._sets = _needed(inputs, route, self._number)
        self._streamed_keys = self._set_aside_source()
        is_first_hop_taken = route.source_is_edges or bool(self._streamed_keys)
        self.later_hops = route.hops[1:] if is_first_hop_taken else route.hops
        self._nodes: list[NodeSet] = []
        self._edges: dict[str, EdgeRows] = {}

    @property
    def target(self) -> NodeSet:
        return self._nodes[self._number[self._route.target]]

    @property
    def first_target_key(self) -> int:
        return self._first_key(self._number[self._route.target])

    def read(self) -> None:
        """Read all but the streamed rows, and pass times along their keys. Raises if --from then has no times."""
        inputs = self._inputs
        work = self._work
        self._read_nodes()
        for index, edge_reader in enumerate(inputs.edge_readers):
            if edge_reader.name in self._sets:
                work.watcher.stage(f"Reading {edge_reader.name}", edge_reader.about_rows)
                edges = edge_reader.read(self._nodes, self._finder, self._time_reader, work, f"edges-{index}")
                self._edges[edges.name] = edges
        for index, link_reader in enumerate(inputs.link_readers):
            if link_reader.name in self._sets:
                self._edges[link_reader.name] = link_reader.read(self._nodes, self._finder, work, f"links-{index}")
        inherit_times(self._nodes, list(self._edges.values()), work)
        if not self._source_has_times():
            raise InputError(
                f"The rows of {self._route.source} have no time, and their keys lead to none, so no window holds them. "
                "Set `time` on that table in graph.yaml, or give another --from."
            )

    def events(self, columns: SqlColumns) -> Iterator[Events]:
        """Every row of --from, with these columns."""
        self._work.watcher.stage(f"Reading {self._route.source}", self._source.about_rows)
        pieces = self._streamed_events(columns) if self._streamed_keys else self._held_events(columns)
        for events in pieces:
            yield events
            self._work.advance(len(events.times.own))
        self._inputs.drop_finders()

    def links(self, hop: Hop) -> Iterator[Links]:
        """The edges of one of `later_hops`."""
        edges = self._edges[hop.step.edge_set]
        for rows in edges.slices():
            for end_side in _end_sides(edges, hop):
                start = edges.pairs[rows, 1 - end_side]
                start_known = self._times_at(edges.ends[1 - end_side], start).known
                yield Links(start, edges.pairs[rows, end_side], np.maximum(edges.known_times(rows), start_known))

    def _set_aside_source(self) -> dict[str, int]:
        """If no table needs the IDs or the times of a node table --from, take it out of those to hold.

        Returns its keys that matter then, each with the type that it points at. The route's own comes first.
        """
        first = self._route.hops[0]
        if first.start is None or not first.follows_key or first.start in [hop.end for hop in self._route.hops]:
            return {}
        source = self._number[first.start]
        touching = [reader for reader in self._inputs.edge_sets if reader.name in self._sets and source in reader.ends]
        own_links = [reader for reader in self._inputs.link_readers if reader.ends[0] == source]
        if any(reader not in own_links or reader.ends[1] == source for reader in touching):
            return {}
        keys = {first.name: self._number[first.end]}
        for column, reader in zip(self._inputs.node_readers[source].spec.links, own_links, strict=True):
            if reader in touching:
                keys[column] = reader.ends[1]
        self._types.remove(source)
        self._sets -= {reader.name for reader in touching}
        return keys

    def _read_nodes(self) -> None:
        work = self._work
        readers = self._inputs.node_readers
        listed = sum(readers[index].about_rows for index in self._types)
        work.require_memory(listed)
        work.watcher.stage("Reading nodes", listed)
        for index, reader in enumerate(readers):
            stage = f"nodes-{index}"
            if index not in self._types:
                no_ids = NodeIds.spilled([], work.group, work.scratch / stage)
                self._nodes.append(NodeSet(reader.name, reader.name, no_ids, np.zeros(0, np.uint8)))
            elif reader.table:
                self._nodes.append(reader.read_table(self._time_reader, work, stage))
            else:
                is_untyped = any(edges.is_text for edges in self._inputs.edge_sets if index in edges.ends)
                self._nodes.append(reader.read_mentions(self._mentions(index), is_untyped, work, stage))
        work.require_memory(sum(map(len, self._nodes)), sum(nodes.extra_bytes for nodes in self._nodes))

    def _mentions(self, node_type: int) -> Iterator[pa.Array]:
        """The IDs of a type with no table, from every edge and key of the graph that names one."""
        for edge_reader in self._inputs.edge_readers:
            yield from edge_reader.end_ids(node_type)
        for reader in self._inputs.node_readers:
            columns = [column for column, parent in reader.spec.links.items() if self._number[parent] == node_type]
            chunks = reader.table.chunks(columns) if reader.table and columns else ()
            for chunk in chunks:
                for column in columns:
                    is_given = _is_given(chunk, column)
                    if is_given.any():
                        yield read_keys(chunk, column, is_given)

    def _finder(self, node_type: int) -> IdFinder:
        return self._inputs.node_readers[node_type].finder(self._nodes[node_type])

    def _first_key(self, node_type: int) -> int:
        return int(key_starts(self._nodes)[node_type])

    def _times_at(self, node_type: int, keys: np.ndarray) -> RowTimes:
        times = self._nodes[node_type].times
        if times is None:
            return RowTimes(np.full(len(keys), ALWAYS), np.full(len(keys), ALWAYS))
        rows = keys - self._first_key(node_type)
        return RowTimes(times.own[rows], times.known[rows])

    def _source_has_times(self) -> bool:
        if self._source.time:
            return True
        if self._streamed_keys:
            return any(self._nodes[parent].times for parent in self._streamed_keys.values())
        if self._route.source_is_edges:
            return any(self._nodes[end].times for end in self._edges[self._route.source].ends)
        return self._nodes[self._number[self._route.source]].times is not None

    def _held_events(self, columns: SqlColumns) -> Iterator[Events]:
        """The rows of an edge table, or of a node table that other tables need too."""
        for rows, cells in self._column_pieces(columns):
            if self._route.source_is_edges:
                edges = self._edges[self._route.source]
                ends = [edges.pairs[rows, side] for side in _end_sides(edges, self._route.hops[0])]
                yield Events(ends, self._edge_times(edges, rows), cells)
            else:
                node_type = self._number[self._route.source]
                keys = self._first_key(node_type) + self._nodes[node_type].rows.numbers(rows)
                yield Events([keys], self._times_at(node_type, keys), cells)

    def _column_pieces(self, columns: SqlColumns) -> Iterator[tuple[slice, dict[str, pa.Array]]]:
        """The rows of a held table in pieces, each with its cells."""
        if not columns.schema.names:
            source = self._route.source
            count = len(self._edges[source] if self._route.source_is_edges else self._nodes[self._number[source]])
            yield from ((slice(rows.start, min(rows.stop, count)), {}) for rows in row_slices(count))
            return
        start = 0
        for chunk in chain.from_iterable(table.chunks(columns.schema.names) for table in self.tables):
            yield slice(start, start + len(chunk)), columns.read(chunk)
            start += len(chunk)

    def _edge_times(self, edges: EdgeRows, rows: slice) -> RowTimes:
        """An edge is known once its ends are. If it has no time of its own, it is as old as its newer end."""
        src, dst = (self._times_at(end, edges.pairs[rows, side]) for side, end in enumerate(edges.ends))
        own = edges.own_times(rows) if edges.times else np.maximum(src.own, dst.own)
        return RowTimes(own, np.maximum.reduce([edges.known_times(rows), src.known, dst.known]))

    def _streamed_events(self, columns: SqlColumns) -> Iterator[Events]:
        (table,) = self.tables
        key_names = list(self._streamed_keys)
        first_key = self._first_key(self._streamed_keys[key_names[0]])
        for chunk in table.chunks([*key_names, *filter(None, [self._source.time]), *columns.schema.names]):
            parent_rows = {name: self._look_up(chunk, name) for name in key_names}
            if self._source.time:
                times = self._time_reader.read(chunk, self._source.time)
            else:
                times = self._inherited_times(parent_rows, len(chunk))
            rows = parent_rows[key_names[0]]
            yield Events([np.where(rows >= 0, rows + first_key, NO_NODE)], times, columns.read(chunk))

    def _look_up(self, chunk: Chunk, name: str) -> np.ndarray:
        """For each of the chunk's rows: the row that its key `name` points at, `_NO_KEY` or `NO_NODE`."""
        parent = self._streamed_keys[name]
        finder = self._finder(parent)
        cells = chunk.columns[name]
        is_given = _is_given(chunk, name)
        found = np.full(len(chunk), _NO_KEY)
        if is_given.any():
            found[is_given] = finder.rows_of_all(read_keys(chunk, name, is_given))
        if is_text(cells) and self._nodes[parent].ids.is_text:  # a word such as `NA` is a key if it is an ID
            is_doubtful = mask(cells.is_valid()) & ~is_given
            matched = finder.rows_of_all(cells.filter(is_doubtful))
            found[is_doubtful] = np.where(matched >= 0, matched, _NO_KEY)
        return found

    def _inherited_times(self, parent_rows: dict[str, np.ndarray], count: int) -> RowTimes:
        """By the rule of `inherit_times`, for rows that nothing points at."""
        own = np.full(count, ALWAYS)
        known = np.full(count, ALWAYS)
        for name, rows in parent_rows.items():
            times = self._nodes[self._streamed_keys[name]].times
            if times is None:
                continue
            is_found = rows >= 0
            own[is_found] = np.maximum(own[is_found], times.own[rows[is_found]])
            known[is_found] = np.maximum(known[is_found], times.known[rows[is_found]])
            own[rows == NO_NODE] = NEVER
        own[own == ALWAYS] = NEVER
        return RowTimes(own, np.maximum(own, known))


def _is_given(chunk: Chunk, name: str) -> np.ndarray:
    return mask(filled(chunk.columns[name]).is_valid())


def _end_sides(edges: EdgeRows, hop: Hop) -> list[int]:
    """The columns of `pairs` at which a hop arrives."""
    return [0, 1] if edges.spec.undirected else [int(hop.step.is_forward)]


def _needed(inputs: Inputs, route: Route, number: dict[str, int]) -> tuple[set[int], set[str]]:
    """The node types and edge sets of the route, and those from which its types take their times."""
    sets = {hop.step.edge_set for hop in route.hops}
    types = {end for reader in inputs.edge_sets if reader.name in sets for end in reader.ends}
    types.add(number[route.target])

    with_own_times = {index for index, reader in enumerate(inputs.node_readers) if reader.time}
    keys = [_Key(reader.name, *reader.ends, is_link=True) for reader in inputs.link_readers] + _junction_keys(inputs)
    timed = timed_types(with_own_times, [(key.child, key.parent) for key in keys])
    heirs = timed - with_own_times
    while True:
        # It takes all of a table's edges to tell whether they are keys.
        of_heirs = [key for key in keys if key.child in types & heirs and (key.parent in timed or not key.is_link)]
        new = [key for key in of_heirs if key.edge_set not in sets or key.parent not in types]
        if not new:
            return types, sets
        sets |= {key.edge_set for key in new}
        types |= {key.parent for key in new}


def _junction_keys(inputs: Inputs) -> list[_Key]:
    """The edge tables that `inherit_times` may take for foreign keys."""
    untimed = [reader for reader in inputs.edge_readers if not reader.time and len(set(reader.ends)) == 2]
    keys = []
    for index, nodes in enumerate(inputs.node_readers):
        leaving = [reader for reader in untimed if index in reader.ends]
        if nodes.table and not nodes.time and len(leaving) >= 2:
            keys += [_Key(reader.name, index, sum(reader.ends) - index, is_link=False) for reader in leaving]
    return keys
