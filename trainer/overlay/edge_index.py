"""Finds a node's new edges by binary search, as a part finds its stored ones."""

from typing import NamedTuple

import numpy as np

from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.overlay.records import EdgeRecords
from graphshard.trainer.overlay.runs import Growing, Runs, look_up

_COUNTS = 4  # of all edges; without self loops; with weight; and with weight but without self loops


class Spans(NamedTuple):
    """For each node and type that has new edges which a query could draw: their positions in an `EdgeIndex`."""

    owners: np.ndarray  # the node's position among those asked for
    types: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class EdgeIndex:
    """The new edges that end at each node or, if `is_outgoing`, start there. It has a run for each node and type."""

    def __init__(self, edges: EdgeRecords, edge_types: int, is_outgoing: bool = False) -> None:
        self._edges = edges
        self._edge_types = edge_types
        self._ends = edges.src if is_outgoing else edges.dst
        self._runs = Runs(_COUNTS)
        self._last_run: dict[int, int] = {}  # by node
        self._earlier_run = Growing()  # for each run: another of its node, or -1
        self._types = Growing()  # of each run
        self._done = 0

    def update(self) -> None:
        """Take in the edges that were added since the last call."""
        new = slice(self._done, len(self._edges))
        if new.start == new.stop:
            return
        nodes = self._ends.values[new]
        types = self._edges.types.values[new]
        runs = self._runs.named(nodes, types)
        _, firsts = np.unique(runs, return_index=True)
        firsts = firsts[runs[firsts] >= len(self._types)]
        self._chain(nodes[firsts], runs[firsts])
        self._types.append(types[firsts])
        self._runs.add(runs, self._edges.times.values[new], np.arange(new.start, new.stop), self._counted_at)
        self._done = new.stop

    def edges_at(self, positions: np.ndarray) -> np.ndarray:
        """The number of the edge at each position of a span."""
        return self._runs.items.values[positions]

    def spans(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> Spans:
        """`before` has each node's time, for a timed query. Edges of weight 0 are among the spans."""
        owners, runs = self._runs_of(nodes)
        types = self._types.values[runs]
        starts = self._runs.starts.values[runs]
        stops = self._runs.stops.values[runs]
        if query.timed:
            stops = self._runs.first_from(runs, before[owners])
        if query.window:
            have_times = self._runs.times.values[starts] != ALWAYS
            oldest = np.maximum(before[owners], -MAX_TICKS) - query.window
            starts = np.where(have_times, self._runs.first_from(runs, oldest), starts)
        is_seen = (stops > starts) & (query.fanout_by_type(self._edge_types)[types] != 0)
        return Spans(owners[is_seen], types[is_seen], starts[is_seen], stops[is_seen])

    def counts(self, nodes: np.ndarray, query: Query, before: np.ndarray, with_loops: bool = False) -> np.ndarray:
        """How many of each node's new edges the query could draw."""
        spans = self.spans(nodes, query, before)
        sums = self._runs.sums.values[:, (not with_loops) + 2 * query.weighted]
        return np.bincount(spans.owners, sums[spans.stops - 1] - sums[spans.starts - 1], len(nodes)).astype(np.int64)

    def _runs_of(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run of any of `nodes`, after the position of its node."""
        runs = look_up(self._last_run, nodes.tolist())
        owners = np.arange(len(nodes))
        found = [(owners[:0], runs[:0])]
        while runs.max(initial=-1) >= 0:
            owners = owners[runs >= 0]
            runs = runs[runs >= 0]
            found.append((owners, runs))
            runs = self._earlier_run.values[runs]
        owners, runs = np.concatenate(found, axis=1)
        return owners, runs

    def _chain(self, nodes: np.ndarray, runs: np.ndarray) -> None:
        """Link new `runs`, which are in rising order, to the other runs of their nodes."""
        earlier = look_up(self._last_run, nodes.tolist())
        order = np.argsort(nodes, kind="stable")
        follows = np.flatnonzero(np.diff(nodes[order]) == 0)
        earlier[order[follows + 1]] = runs[order[follows]]
        self._earlier_run.append(earlier)
        self._last_run.update(zip(nodes.tolist(), runs.tolist(), strict=True))

    def _counted_at(self, positions: np.ndarray) -> np.ndarray:
        edges = self.edges_at(positions)
        is_link = self._edges.src.values[edges] != self._edges.dst.values[edges]
        has_weight = self._edges.weights.values[edges] > 0
        return np.column_stack([np.ones(len(edges)), is_link, has_weight, has_weight & is_link])
