"""The times that parts store, and the order of a node's edges by them."""

import numpy as np

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.edges import EdgeRows, edge_keys
from graphshard.partition.graph.holdout.draw_keys import DrawKeys
from graphshard.partition.graph.nodes import NodeSet, node_keys, times_by_key
from graphshard.partition.store.manifest import ALWAYS, NEVER, Clock


class Timeline:
    """Gives each node's and edge's two stored times: after which it is known, and where it stands as a seed.

    Every worker makes one at the same time, from its own rows.
    """

    def __init__(
        self,
        clock: Clock,
        nodes: list[NodeSet],
        tables: list[EdgeRows],
        edge_times: RowTimes | None,
        draw_keys: DrawKeys | None,
    ) -> None:
        """`edge_times` are by own edge key, if any table has times."""
        self.clock = clock
        self._tables = tables
        self._node_keys = node_keys(nodes)
        self._group = self._node_keys.group
        self._edge_times = edge_times
        self._node_times = times_by_key(nodes)
        if draw_keys and clock.test_from is not None:
            # These must be no negatives for earlier seeds, as only the test period tells of them.
            self._node_times.known[draw_keys.is_unnamed] = clock.test_from - 1
        are_equal = np.array_equal(self._as_seeds(self._node_times.own), self._node_times.known)
        self._nodes_have_own_times = self._group.any(not are_equal)

        self._nodes_have_times = self._group.any((self._node_times.known != ALWAYS).any())

        self.remarks: list[str] = []
        self._edges_have_own_times = False
        for table in tables:
            if table.times:
                self._review(table)

    @property
    def edge_arrays(self) -> list[str]:
        """The names of the arrays that `of_edges` gives. Own times are stored only if some differ."""
        return ["edge_time", "edge_own_time"] if self._edges_have_own_times else ["edge_time"]

    def of_nodes(self) -> dict[str, np.ndarray]:
        """The arrays of times to store for this worker's nodes, by name."""
        arrays = {"node_time": self._node_times.known}
        if self._nodes_have_own_times:
            arrays["node_own_time"] = self._as_seeds(self._node_times.own)
        return arrays

    def of_edges(self, keys: np.ndarray, sources: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays of times to store for any edges, with these keys and source keys, by name. An exchange."""
        arrays = {"edge_time": self._of_any_nodes(self._node_times.known, sources)}
        if self._edge_times:
            holders = edge_keys(self._tables)
            arrays["edge_time"] = np.maximum(arrays["edge_time"], holders.take(self._edge_times.known, keys))
            if self._edges_have_own_times:
                arrays["edge_own_time"] = self._as_seeds(holders.take(self._edge_times.own, keys))
        return arrays

    def _of_any_nodes(self, own_times: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The times of the nodes with these `keys`, in any shape, from each worker's `own_times`. An exchange."""
        if not self._nodes_have_times:
            return np.full(keys.shape, ALWAYS)
        return self._node_keys.take(own_times, keys.ravel()).reshape(keys.shape)

    def _as_seeds(self, own: np.ndarray) -> np.ndarray:
        """A row whose time is unknown can still be asked about: just after the graph's last time."""
        return np.minimum(own, self.clock.latest + 1)

    def _review(self, table: EdgeRows) -> None:
        """Note whether an edge of `table` is followed from another time than its own, and count the delayed ones."""
        sides = 2 if table.spec.reverse or table.spec.undirected else 1
        delayed = 0
        have_own_times = False
        for rows in table.slices():
            own = table.own_times(rows)
            sources = table.pairs[rows, :sides]
            sources_known = self._of_any_nodes(self._node_times.known, sources).max(axis=1)
            followed = np.maximum(table.known_times(rows), sources_known)
            have_own_times |= not np.array_equal(followed, self._as_seeds(own))
            born = self._of_any_nodes(self._node_times.own, sources)
            delayed += int(np.count_nonzero(((born > own[:, None]) & (born != NEVER)).any(axis=1)))
        self._edges_have_own_times |= self._group.any(have_own_times)
        delayed = self._group.sum(delayed)
        if delayed:
            self.remarks.append(
                f"{delayed:,} edge(s) of {table.name} are older than a node that they start from, so they can be "
                "followed only from that node's time."
            )


@kernel
def order_by_time(sizes: np.ndarray, edge_type: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The stable order by time within each node and type, of edges that come as `sizes` for one node after another."""
    order = np.arange(len(time))
    start = 0
    for size in sizes:
        end = start + size
        while start < end:
            stop = start + 1
            in_order = True
            while stop < end and edge_type[stop] == edge_type[start]:
                in_order &= time[stop - 1] <= time[stop]
                stop += 1
            if not in_order:
                order[start:stop] = start + np.argsort(time[start:stop], kind="mergesort")
            start = stop
    return order
