"""Scratch tables for a graph with new rows: all in memory, or in a job only the rows of the new nodes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from graphshard.common.arrays import windows
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.scratch import Scratch, ScratchTable
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.runtime.ranks import Ranks

_NODES_AT_ONCE = 1 << 20
_ONE_EDGE_OF_EACH_TYPE = Query((1,), undrawn=True)


class MemoryScratch(Scratch):
    """For a lone process. It writes no file, and its work depends only on the nodes that it is given.

    Attributes:
        learned_tables: By node type, those that the client serves already. A new table of that type is only this one.
    """

    client: Overlay

    def __init__(self, client: Overlay, ranks: Ranks) -> None:
        self.client = client
        self.ranks = ranks
        self._numbers = itertools.count(1)
        self.learned_tables: dict[int, Table] = {}
        self._made: list[TableName] = []

    def new_table(self, purpose: str, dtype: np.dtype, rows: int, node_type: int | None = None) -> ScratchTable:
        if node_type in self.learned_tables:
            return _ServedTable(self.learned_tables[node_type])
        self._made.append(TableName(f"{purpose}_{next(self._numbers)}", node_type, self.ranks.placement.job))
        return _TableInMemory(self.client, self._made[-1], dtype)

    def keep_tables(self) -> None:
        """Spare the tables that there are now from `drop_tables`."""
        self._made.clear()

    def drop_tables(self) -> None:
        """Remove those that are left, as after a call that failed."""
        while self._made:
            self.client.stop_serving(self._made.pop())

    def own_share(self, marks: np.ndarray | None = None) -> np.ndarray:
        return np.arange(self.client.manifest.part_starts[-1]) if marks is None else np.flatnonzero(marks)

    def share_of(self, pieces: Iterable[np.ndarray]) -> np.ndarray:
        return _sorted_distinct(pieces)

    def in_windows(self, nodes: np.ndarray, edges: int) -> Iterator[np.ndarray]:
        return _in_windows(self.client, nodes, edges)


class JobScratch(Scratch):
    """For a job's trainers, which all have the same new rows. They share out the new nodes, which no host owns."""

    client: Overlay

    def new_table(self, purpose: str, dtype: np.dtype, rows: int, node_type: int | None = None) -> ScratchTable:
        files = super().new_table(purpose, dtype, rows, node_type)
        return files if self.client.is_empty else _TableBesideFiles(self.client, self.ranks, files)

    def share_of(self, pieces: Iterable[np.ndarray]) -> np.ndarray:
        first_new = self.client.numbering.first_node
        new = []

        def stored_pieces() -> Iterator[np.ndarray]:
            for nodes in pieces:
                new.append(nodes[nodes >= first_new])
                yield nodes[nodes < first_new]

        stored = super().share_of(stored_pieces())
        of_all_ranks = np.unique(self.ranks.concatenate(_sorted_distinct(new)))
        return np.concatenate([stored, of_all_ranks[self.ranks.rank :: self.ranks.size]])

    def in_windows(self, nodes: np.ndarray, edges: int) -> Iterator[np.ndarray]:
        return _in_windows(self.client, nodes, edges)


class _Rows:
    """Rows of some nodes, which can be looked up."""

    def __init__(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        self._order = np.argsort(nodes)
        self._nodes = nodes[self._order]
        self._rows = rows

    def of(self, nodes: np.ndarray) -> np.ndarray:
        return self._rows[self._order[np.searchsorted(self._nodes, nodes)]]


class _ServedTable(ScratchTable):
    """A table that has all its rows, and stays."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        assert not len(nodes)

    def publish(self) -> Table:
        return self._table

    def remove(self) -> None:
        pass


class _TableInMemory(ScratchTable):
    def __init__(self, graph: Overlay, name: TableName, dtype: np.dtype) -> None:
        self._graph = graph
        self._name = name
        self._dtype = dtype
        self._pieces: list[tuple[np.ndarray, np.ndarray]] = []

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        self._pieces.append((nodes, rows))

    def publish(self) -> Table:
        width = self._pieces[0][1].shape[1] if self._pieces else 0
        self._graph.serve(self._name, _Rows(*_joined(self._pieces, self._dtype, width)).of)
        return Table(self._name, self._dtype, (width,))

    def remove(self) -> None:
        self._graph.stop_serving(self._name)


class _TableBesideFiles(ScratchTable):
    """The stored nodes' rows go to `files`. Every rank gets those of the new nodes."""

    def __init__(self, graph: Overlay, ranks: Ranks, files: ScratchTable) -> None:
        self._graph = graph
        self._ranks = ranks
        self._files = files
        self._pieces: list[tuple[np.ndarray, np.ndarray]] = []
        self._width = 0

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        is_new = nodes >= self._graph.numbering.first_node
        self._width = rows.shape[1]
        self._files.write(nodes[~is_new], rows[~is_new])
        self._pieces.append((nodes[is_new], rows[is_new]))

    def publish(self) -> Table:
        stored = self._files.publish()
        table = Table(stored.name, stored.dtype, (self._ranks.largest(self._width),))
        new = _Rows(*map(self._ranks.concatenate, _joined(self._pieces, table.dtype, *table.row_shape)))

        def rows_of(nodes: np.ndarray) -> np.ndarray:
            is_new = nodes >= self._graph.numbering.first_node
            rows = np.empty((len(nodes), *table.row_shape), table.dtype)
            rows[~is_new] = self._graph.base.fetch(table, nodes[~is_new])
            rows[is_new] = new.of(nodes[is_new])
            return rows

        self._name = table.name
        self._graph.serve(table.name, rows_of)
        return table

    def remove(self) -> None:
        self._files.remove()
        self._graph.stop_serving(self._name)


def _joined(pieces: list[tuple[np.ndarray, np.ndarray]], dtype: np.dtype, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and the rows of all `pieces`. The list is emptied."""
    nodes = np.concatenate([np.empty(0, np.int64), *(nodes for nodes, _ in pieces)])
    rows = np.concatenate([np.empty((0, width), dtype), *(rows for _, rows in pieces)])
    pieces.clear()
    return nodes, rows


def _sorted_distinct(pieces: Iterable[np.ndarray]) -> np.ndarray:
    found = np.empty(0, np.int64)
    for nodes in pieces:
        both = np.sort(np.concatenate([found, nodes]))
        found = both[np.diff(both, prepend=-1) != 0]
    return found


def _in_windows(graph: Overlay, nodes: np.ndarray, edges: int) -> Iterator[np.ndarray]:
    """As `Scratch.in_windows`, for any nodes. A sample says how many edges it left out, and so how many there are."""
    for first in range(0, len(nodes), _NODES_AT_ONCE):
        some = nodes[first : first + _NODES_AT_ONCE]
        drawn = graph.sample(some, _ONE_EDGE_OF_EACH_TYPE)
        edges_before = np.append(0, np.cumsum(drawn.columns[-1] + 1))[np.append(0, np.cumsum(drawn.counts))]
        for start, stop in windows(edges_before + np.arange(len(some) + 1), edges):
            yield some[start:stop]
