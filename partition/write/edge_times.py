"""The time from which each stored edge can be followed, and the order of a node's edges by it."""

from dataclasses import dataclass

import numpy as np

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.manifest import ALWAYS, Clock
from graphshard.partition.targets.time_splits import ROWS_AT_ONCE


@dataclass(frozen=True)
class Timeline:
    clock: Clock
    node_time: np.ndarray  # by node key
    row_time: np.ndarray  # by edge key; empty if no edge table has times
    delayed: dict[str, int]  # for each timed edge set: its rows that are older than a node that they can start from

    @classmethod
    def of(cls, clock: Clock, nodes: list[NodeSet], tables: list[EdgeRows], row_time: np.ndarray) -> "Timeline":
        node_time = np.concatenate([np.full(len(n), ALWAYS) if n.time is None else n.time for n in nodes])
        delayed = {table.name: count for table in tables if (count := _delayed_rows(table, node_time))}
        return cls(clock, node_time, row_time, delayed)

    def times(self, keys: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For edges with these keys and source keys: from when they can be followed, and their own times."""
        own = self.row_time[keys] if len(self.row_time) else np.full(len(keys), ALWAYS)
        return np.maximum(own, self.node_time[sources]), own

    def remarks(self) -> list[str]:
        return [
            f"{count:,} edge(s) of {name} are older than a node that they start from, so they can be followed only "
            "from that node's time."
            for name, count in self.delayed.items()
        ]


def _delayed_rows(table: EdgeRows, node_time: np.ndarray) -> int:
    if table.time is None:
        return 0
    sides, count = 2 if table.spec.reverse or table.spec.undirected else 1, 0
    for start in range(0, len(table.pairs), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        count += int(np.count_nonzero(node_time[table.pairs[rows, :sides]].max(axis=1) > table.time[rows]))
    return count


@kernel
def order_by_time(sizes: np.ndarray, edge_type: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The stable order by time within each node and type, of edges that come as `sizes` for one node after another."""
    order, start = np.arange(len(time)), 0
    for size in sizes:
        end = start + size
        while start < end:
            stop, in_order = start + 1, True
            while stop < end and edge_type[stop] == edge_type[start]:
                in_order &= time[stop - 1] <= time[stop]
                stop += 1
            if not in_order:
                order[start:stop] = start + np.argsort(time[start:stop], kind="mergesort")
            start = stop
    return order
