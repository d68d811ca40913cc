"""Recounts node degrees when the model sees fewer edges than are stored, as with a fan-out of 0."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.tables import Table, degree_table
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.sampling.seen_graph import every_edge

_EDGES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class DegreeColumn:
    """Which edges of a node one column of degrees counts."""

    query: Query
    is_outgoing: bool
    with_loops: bool = False


@dataclass(frozen=True)
class DegreeTable(Table):
    """A table of degrees that says what it counts, so that edges which the parts lack can be added to it."""

    columns: tuple[DegreeColumn, ...]


def in_and_out_columns(query: Query) -> tuple[DegreeColumn, ...]:
    return DegreeColumn(query, is_outgoing=False), DegreeColumn(query, is_outgoing=True)


class Degrees:
    """Counts degrees into tables that any rank can fetch from. Every method is a collective. Tables are reused."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._client = scratch.client
        self._tables: dict[object, Table] = {}

    def in_and_out(self, queries: Sequence[Query]) -> list[Table]:
        """For each hop: rows of (in-degree, out-degree) over the edges that it could draw, without self loops."""
        for query in map(every_edge, queries):
            if query.fanout == (ALL,) and not query.weighted:
                self._tables[query] = degree_table(query.view)
            elif query not in self._tables:
                self._tables[query] = self._publish(self._count(query, with_loops=False), in_and_out_columns(query))
        return [self._tables[every_edge(query)] for query in queries]

    def out_by_type(self, query: Query, is_typed: bool) -> Table:
        """Out-degrees over the edges that `query` gives, self loops too: one column, or one for each edge type."""
        if (query, is_typed) not in self._tables:
            queries = [query]
            if is_typed:
                types = np.eye(len(self._client.manifest.edge_types), dtype=np.int64)
                queries = [replace(query, fanout=tuple((only * query.fanout).tolist())) for only in types]
            columns = [self._count(each, with_loops=True)[:, 1] for each in queries]
            counted = tuple(DegreeColumn(each, is_outgoing=True, with_loops=True) for each in queries)
            self._tables[query, is_typed] = self._publish(np.stack(columns, axis=1), counted)
        return self._tables[query, is_typed]

    def _count(self, query: Query, with_loops: bool) -> np.ndarray:
        """In- and out-degrees of this rank's nodes."""
        own = self._scratch.own_share()
        incoming = [np.empty(0, np.int64)]
        outgoing = np.zeros(self._client.manifest.part_starts[-1], np.int32)
        for nodes in self._scratch.in_windows(own, _EDGES_AT_ONCE):
            edges = self._client.sample(nodes, replace(query, details=False))
            owner = np.repeat(np.arange(len(nodes)), edges.counts)
            counted = with_loops | (edges.src != nodes[owner])
            incoming.append(np.bincount(owner[counted], minlength=len(nodes)))
            np.add.at(outgoing, edges.src[counted], np.int32(1))
        in_degrees = np.concatenate(incoming)
        out_degrees = self._scratch.ranks.sum(outgoing)[own]
        return np.stack([in_degrees, out_degrees], axis=1).astype(np.int32)

    def _publish(self, rows: np.ndarray, columns: tuple[DegreeColumn, ...]) -> DegreeTable:
        table = self._scratch.new_table("degree", rows.dtype, len(rows))
        table.write(self._scratch.own_share(), rows)
        published = table.publish()
        return DegreeTable(published.name, published.dtype, published.row_shape, columns)
