"""The nodes that one addition brings, while its keys are being resolved."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.partition.store.new_rows import NewRows, blank_row, features_at
from graphshard.server.tables import node_own_time_table, node_time_table
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.records import Nodes
from graphshard.trainer.overlay.runs import Growing, look_up


@dataclass(frozen=True)
class _Block:
    """Consecutive nodes of one type. Without `rows` they are blank: nothing is known of them but their IDs."""

    node_type: int
    span: slice
    ids: list[str] | None
    rows: NewRows | None


class Draft:
    """Gives new nodes the IDs that the overlay will, and finds them beside its own. The overlay does not change.

    Attributes:
        first: The ID of its first node. A later one's position here is its ID less this.
    """

    def __init__(self, graph: Overlay, scope: int) -> None:
        self.graph = graph
        self.scope = scope
        self.first = graph.next_node(scope)
        self.types = Growing()
        self.own_times = Growing()
        self.known_times = Growing()
        self._blocks: list[_Block] = []
        self._positions: dict[int, dict[str, int]] = {}  # by type, and then by the user's ID

    def find(self, node_type: int, ids: pa.Array) -> np.ndarray:
        """The node that has each ID, in the graph or here, or -1."""
        nodes = self.graph.find(node_type, ids, self.scope)
        lacking = nodes < 0
        if node_type in self._positions and lacking.any():
            spelled = self.graph.spelled(node_type, ids.filter(lacking))
            positions = look_up(self._positions[node_type], spelled.to_pylist())
            nodes[lacking] = np.where(positions >= 0, positions + self.first, -1)
        return nodes

    def add(self, rows: NewRows) -> np.ndarray:
        """Take the rows of a node table, and return their nodes. Raises an InputError if an ID is taken."""
        ids = None
        if rows.has("id"):
            spelled = self.graph.spelled(rows.index, rows.text("id"))
            self._require_new(rows, spelled)
            ids = spelled.to_pylist()
        return self._append(rows.index, ids, rows, rows.numbers("own"), rows.numbers("known"))

    def add_blank(self, node_type: int, ids: pa.Array) -> np.ndarray:
        """Make a node for each distinct one of `ids`, as if from a row of empty cells. Returns the node of each."""
        encoded = self.graph.spelled(node_type, ids).dictionary_encode()
        times = np.full(len(encoded.dictionary), NEVER if self.graph.manifest.node_types[node_type].timed else ALWAYS)
        nodes = self._append(node_type, encoded.dictionary.to_pylist(), None, times, times)
        return nodes[np.asarray(encoded.indices)]

    def known_times_of(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        """The time after which each of these nodes of one type is known."""
        times = np.full(len(nodes), ALWAYS)
        if self.graph.manifest.node_types[node_type].timed:
            is_own = nodes >= self.first
            times[is_own] = self.known_times.values[nodes[is_own] - self.first]
            times[~is_own] = self.graph.fetch(node_time_table(), nodes[~is_own])
        return times

    def times_in_graph(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The own and the known time of nodes that the graph has already. Both are `NEVER` if they are unknown."""
        known = self.graph.fetch(node_time_table(), nodes)
        own = self.graph.fetch(node_own_time_table(self.graph.manifest), nodes)
        return np.where(known == NEVER, NEVER, own), known

    def finish(self) -> list[Nodes]:
        """The nodes with their features, once their times are final."""
        manifest = self.graph.manifest
        finished = []
        for block in self._blocks:
            own = self.own_times.values[block.span]
            features = manifest.node_types[block.node_type].features
            values = None
            if features and block.rows is None:
                values = np.tile(blank_row(features), (len(own), 1))
            elif features and block.rows:
                values = features_at(block.rows, features, own, manifest.clock)
            finished.append(Nodes(block.node_type, block.ids, own, self.known_times.values[block.span], values))
        return finished

    def _append(
        self, node_type: int, ids: list[str] | None, rows: NewRows | None, own: np.ndarray, known: np.ndarray
    ) -> np.ndarray:
        span = slice(len(self.types), len(self.types) + len(own))
        self._blocks.append(_Block(node_type, span, ids, rows))
        if ids is not None:
            self._positions.setdefault(node_type, {}).update(zip(ids, range(span.start, span.stop), strict=True))
        self.types.append(np.full(len(own), node_type))
        self.own_times.append(own)
        self.known_times.append(known)
        return np.arange(span.start, span.stop) + self.first

    def _require_new(self, rows: NewRows, ids: pa.Array) -> None:
        name = self.graph.manifest.node_types[rows.index].name
        taken = np.flatnonzero(self.find(rows.index, ids) >= 0)
        if len(taken):
            raise InputError(
                f"{rows.place(taken[0])}: the graph already has {name} {ids[taken[0]].as_py()!r} ({len(taken):,} such "
                "row(s)). New rows cannot change a node. Drop them, or partition again with --like."
            )
        firsts = np.asarray(pc.index_in(ids, value_set=ids))
        for row in np.flatnonzero(firsts != np.arange(len(ids)))[:1]:
            raise InputError(
                f"{rows.place(row)}: ID {ids[row].as_py()!r} is already at {rows.place(firsts[row])}. List each node "
                "once."
            )
