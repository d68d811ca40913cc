"""`Overlay`: a client for a graph together with rows that it lacks. The graph below it stays as it is."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.common.compiled.hashing import mix_each
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.store.manifest import ALWAYS, Clock
from graphshard.server.client import GraphClient
from graphshard.server.kernels.history import NO_PARTNERS, HistoryQuery
from graphshard.server.kernels.sampling import UNTIMED, Neighbours, Query, merge, times_at
from graphshard.server.sources import FeatureSource, RowCounts, Wanted
from graphshard.server.tables import Table, TableName, edge_weight_table, node_draw_key_table
from graphshard.trainer.overlay.edge_index import EdgeIndex
from graphshard.trainer.overlay.lookup import Lookup, Timelines
from graphshard.trainer.overlay.numbering import GrownManifest, Numbering
from graphshard.trainer.overlay.records import Addition, EdgeRecords, Edges, NodeRecords
from graphshard.trainer.overlay.sampling import MixedDraw, is_random, stored_query
from graphshard.trainer.overlay.tables import degree_columns, new_values
from graphshard.trainer.overlay.timelines import Histories
from graphshard.trainer.runtime.placement import Placement

RowsOf = Callable[[np.ndarray], np.ndarray]  # from IDs to their rows of a table
VectorsOf = Callable[[int, pa.Array], np.ndarray]  # from a node type and the user's IDs, to learned vectors


class Overlay(GraphClient):
    """Answers as `base` would if its parts also held the rows that were added. It is a `Lookup` too.

    Rows are added to a scope, and are seen only from the node IDs of that scope: see `Numbering`. So the samples of
    several scopes can share a batch. An overlay can lie on another, which must then keep to scope 0, and take no rows
    until this one is cleared. Reading is safe from several threads, but not while rows are added.

    Attributes:
        stored: The client of the parts alone.
        is_empty: Whether it has no rows and no further scopes.
        nodes: Its own new nodes.
        edges: Its own new edges.
        saved_vectors: Set if the model may have learned vectors for nodes that the parts lack.
    """

    def __init__(self, base: GraphClient, lookup: Lookup, placement: Placement) -> None:
        """`lookup` is that of `base`."""
        super().__init__(base.local, [])
        self.base = base
        self._below = base if isinstance(base, Overlay) else None
        self.stored: GraphClient = self._below.stored if self._below else base
        self.numbering: Numbering = Numbering.above(self._below.numbering if self._below else base.manifest)
        self.manifest = GrownManifest.of(base.manifest, self.numbering)
        self.saved_vectors: VectorsOf | None = None
        self._lookup = lookup
        self._placement = placement
        self._histories = Histories(self.numbering, base, self.fetch)
        self._id_types: dict[int, pa.DataType] = {}
        self._tables: dict[TableName, RowsOf] = {}
        self._tables_below: dict[TableName, RowsOf] = {}  # made while there were no new rows
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Drop all rows and scopes."""
        manifest = self.stored.manifest
        types = len(manifest.edge_types)
        self.is_empty = True
        self.nodes = NodeRecords(manifest)
        self.edges = EdgeRecords(manifest)
        self._members = EdgeRecords(manifest)  # from each new node to its small graph
        self._incoming = EdgeIndex(self.edges, types)
        self._outgoing = EdgeIndex(self.edges, types, is_outgoing=True)
        self._of_graphs = EdgeIndex(self._members, types)
        self._latest = [ALWAYS]  # by scope
        self.numbering.types = self.nodes.types
        self._histories.start(self.edges)

    def new_scope(self) -> int:
        self.is_empty = False
        self._latest.append(ALWAYS)
        return len(self._latest) - 1

    def next_node(self, scope: int) -> int:
        """The ID that the next node added to `scope` will get."""
        return self.numbering.offset(scope) + self.numbering.first_node + len(self.nodes)

    def add(self, addition: Addition) -> None:
        scope = addition.scope
        self.is_empty = False
        for nodes in addition.nodes:
            self.nodes.append(scope, nodes, self._count_below(nodes.node_type))
        for edges in addition.edges:
            self.edges.append(edges)
        for members, graphs in addition.members:
            always = np.full(len(members), ALWAYS)
            weights = np.ones(len(members))
            self._members.append(Edges(0, members, graphs, np.zeros_like(members), always, always, weights, None))
        self._latest[scope] = max(self._latest[scope], addition.latest)

    def clock(self, scope: int = 0) -> Clock | None:
        """The graph's clock, whose last time is that of all rows that `scope` sees."""
        clock = self._below.clock() if self._below else self.manifest.clock
        if clock is None or self._latest[scope] <= clock.latest:
            return clock
        return clock.model_copy(update={"latest": self._latest[scope]})

    def scopes_of(self, nodes: np.ndarray) -> np.ndarray:
        return nodes // self.numbering.stride

    def stored_ids(self, nodes: np.ndarray) -> np.ndarray:
        """Each node's ID in the parts, or -1 if it is new."""
        in_first_scope, _ = self.numbering.split(nodes)
        return np.where(in_first_scope < self.manifest.part_starts[-1], in_first_scope, -1)

    def some_node(self, node_type: int) -> np.ndarray:
        """One stored node of the type, or none if the parts have none."""
        ranges = (self.manifest.node_range(part, node_type) for part in range(len(self.manifest.parts)))
        return np.array([span.start for span in ranges if span][:1], np.int64)

    def own_nodes(self, node_type: int) -> np.ndarray:
        """This host's nodes of the type, in scope 0. The first host has the new ones."""
        if self._below:
            pieces = [self._below.own_nodes(node_type)]
        else:
            parts = self._placement.endpoints[self._placement.host].parts
            ranges = [self.manifest.node_range(part, node_type) for part in parts]
            pieces = [np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in ranges)]
        if self._placement.host == 0:
            pieces.append(self.new_nodes(node_type))
        return np.concatenate(pieces)

    def new_nodes(self, node_type: int) -> np.ndarray:
        """This overlay's own nodes of the type, in scope 0."""
        return self.nodes.all_of(0, node_type) + self.numbering.first_node

    def find(self, node_type: int, ids: pa.Array, scope: int = 0) -> np.ndarray:
        found = self._lookup.find(node_type, ids)
        if self.nodes.count(scope, node_type) and (found < 0).any():
            lacking = found < 0
            numbers = self.nodes.find(scope, node_type, self.spelled(node_type, ids.filter(lacking)))
            found[lacking] = np.where(numbers >= 0, numbers + self.numbering.first_node, -1)
        return np.where(found >= 0, found + self.numbering.offset(scope), -1) if scope else found

    def spelled(self, node_type: int, ids: pa.Array) -> pa.Array:
        """IDs as the text that new nodes are known by. Among integer IDs, `2.0` is 2."""
        if is_text(ids) and self._id_type(node_type) != pa.large_string():
            return pc.replace_substring_regex(ids, ZERO_FRACTION, r"\1")
        return ids.cast(pa.large_string())

    def user_ids(self, node_type: int, nodes: np.ndarray) -> pa.Array:
        below, is_new = self.numbering.split(nodes)
        old = self.base.user_ids(node_type, below[~is_new])
        if not is_new.any():
            return old
        new = pa.array(self.nodes.ids.values[below[is_new] - self.numbering.first_node], pa.large_string())
        whole = exact_integers(new) if self._id_type(node_type) == pa.int64() and not is_text(old) else None
        pieces = [old.cast(new.type), new] if whole is None else [old, whole]
        return pa.concat_arrays(pieces).take(np.argsort(np.argsort(is_new, kind="stable")))

    def new_vectors(self, node_type: int, nodes: np.ndarray) -> np.ndarray | None:
        """The learned vectors of some new nodes. None stands for zeros."""
        return self.saved_vectors(node_type, self.user_ids(node_type, nodes)) if self.saved_vectors else None

    def sample(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> Neighbours:
        if self.is_empty:
            return self.base.sample(nodes, query, before)
        index = self._updated(self._of_graphs if query.members else self._incoming)
        spans = index.spans(nodes, query, before)
        if not len(spans.owners):
            return self._sample_below(nodes, query, before)
        mixed, owners = np.unique(spans.owners, return_inverse=True)
        others = np.delete(np.arange(len(nodes)), mixed)
        times = times_at(query, before, mixed)
        draw = MixedDraw(
            query=query,
            fanout=query.fanout_by_type(len(self.manifest.edge_types)),
            states=self._random_states(nodes[mixed], query, times),
            edges=self._members if query.members else self.edges,
            index=index,
            first_id=self.numbering.first_edge,
            weights_of=partial(self.fetch, edge_weight_table()),
        )
        stored = self._sample_below(nodes[mixed], stored_query(query), times)
        pieces = [(mixed, draw.draw(stored, spans._replace(owners=owners)))]
        if len(others):
            pieces.append((others, self._sample_below(nodes[others], query, times_at(query, before, others))))
        return merge(len(nodes), pieces, query)

    def degrees(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> np.ndarray:
        if self.is_empty:
            return self.base.degrees(nodes, query, before)
        below, is_new = self.numbering.split(nodes)
        degrees = self._updated(self._incoming).counts(nodes, query, before)
        degrees[~is_new] += self.base.degrees(below[~is_new], query, times_at(query, before, ~is_new))
        return degrees

    def prepare_timelines(self, job: str, timelines: Timelines) -> None:
        self._lookup.prepare_timelines(job, timelines)
        self._histories.expect([spec for _, spec in timelines])

    def history(
        self, nodes: np.ndarray, before: np.ndarray, query: HistoryQuery, partners: np.ndarray = NO_PARTNERS
    ) -> np.ndarray:
        if self.is_empty or not query.timelines:
            return self.base.history(nodes, before, query, partners)
        return self._histories.figures(nodes, before, query, partners)

    def fetch(self, table: Table, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if table.name in self._tables:
            rows = self._tables[table.name](ids)
        elif self.is_empty:
            return self._fetch_below(table, ids, out)
        else:
            rows = self._fetch_both(table, ids)
        if out is None:
            return rows
        out[:] = rows
        return out

    def wanted(self, table: Table, ids: np.ndarray) -> Wanted:
        """All rows as if of one part. `fill` finds out where they are."""
        return Wanted(table, {0: (np.arange(len(ids)), ids)})

    def fill(
        self, wanted: Wanted, out: np.ndarray, counts: RowCounts, caches: Sequence[FeatureSource[Any]] = ()
    ) -> None:
        assert not caches, "only training fills a cache"
        ((_, ids),) = wanted.by_part.values()
        self.fetch(wanted.table, ids, out)

    def serve(self, name: TableName, rows_of: RowsOf) -> None:
        """Answer `fetch` for a table with `rows_of`. If there are no new rows yet, later ones get zeros in it."""
        if self.is_empty and self._below:
            self._below.serve(name, rows_of)
        elif self.is_empty:
            self._tables_below[name] = rows_of
        else:
            self._tables[name] = rows_of

    def stop_serving(self, name: TableName) -> None:
        self._tables.pop(name, None)
        self._tables_below.pop(name, None)
        if self._below:
            self._below.stop_serving(name)

    def node_count(self, node_type: int) -> int:
        """How many nodes of the type scope 0 sees."""
        return self._count_below(node_type) + self.nodes.count(0, node_type)

    def _count_below(self, node_type: int) -> int:
        return self._below.node_count(node_type) if self._below else self.manifest.node_types[node_type].count

    def _id_type(self, node_type: int) -> pa.DataType:
        """The type of the stored nodes' IDs."""
        if node_type not in self._id_types:
            self._id_types[node_type] = self.stored.user_ids(node_type, self.some_node(node_type)).type
        return self._id_types[node_type]

    def _updated(self, index: EdgeIndex) -> EdgeIndex:
        with self._lock:
            index.update()
        return index

    def _random_states(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> np.ndarray:
        if not is_random(query):
            return np.empty(0, np.int64)
        states = mix_each(query.state, self.fetch(node_draw_key_table(self.manifest), nodes).astype(np.int64))
        return mix_each(0, states ^ before) if query.timed else states

    def _sample_below(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> Neighbours:
        """The sample without this overlay's edges. A source is in the scope of its destination."""
        below, is_new = self.numbering.split(nodes)
        counts = np.zeros(len(nodes), np.int64)
        if is_new.all():
            return Neighbours(counts, [counts[:0]] * query.columns)
        found = self.base.sample(below[~is_new], query, times_at(query, before, ~is_new))
        counts[~is_new] = found.counts
        return Neighbours(counts, [found.src + np.repeat(nodes - below, counts), *found.columns[1:]])

    def _fetch_below(self, table: Table, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if table.name in self._tables_below:
            rows = self._tables_below[table.name](ids)
            if out is not None:
                out[:] = rows
            return rows if out is None else out
        if table.name.name.endswith("own_time"):
            table = replace(table, name=TableName(self.base.manifest.array_name(table.name.name)))
        return self.base.fetch(table, ids, out)

    def _fetch_both(self, table: Table, ids: np.ndarray) -> np.ndarray:
        numbering = self.numbering
        below, is_new = (ids, ids >= numbering.first_edge) if table.name.is_by_edge else numbering.split(ids)
        if is_new.any():
            rows = np.empty((len(ids), *table.row_shape), table.dtype)
            rows[~is_new] = self._fetch_below(table, below[~is_new])
            numbers = below[is_new] - (numbering.first_edge if table.name.is_by_edge else numbering.first_node)
            rows[is_new] = new_values(table.name, numbers, self.nodes, self.edges, self.manifest)
            learned_type = table.name.node_type if table.name.job else None  # no other table of a job has one type
            if learned_type is not None and self.saved_vectors:
                rows[is_new] = self.new_vectors(learned_type, ids[is_new])
        else:
            rows = self._fetch_below(table, below)

        for column, counted in enumerate(degree_columns(table)):
            index = self._updated(self._outgoing if counted.is_outgoing else self._incoming)
            rows[:, column] += index.counts(ids, counted.query, UNTIMED, counted.with_loops).astype(rows.dtype)
        if table.name.name == "node_own_time":
            self._place_unknown_times(rows, ids, is_new)
        return rows

    def _place_unknown_times(self, times: np.ndarray, nodes: np.ndarray, is_new: np.ndarray) -> None:
        """A node whose time is unknown stands just after the last time, which new rows may have moved."""
        clock = self._below.clock() if self._below else self.manifest.clock
        assert clock
        latest = np.maximum(np.array(self._latest), clock.latest)[self.scopes_of(nodes)]
        is_unknown = times > np.where(is_new, latest, clock.latest)
        times[is_unknown] = latest[is_unknown] + 1
