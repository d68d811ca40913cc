"""The times of a target's seeds: whether they have any, where they come from, and the graph that they see."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, Clock, Manifest, View
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_draw_key_table, edge_time_table, node_own_time_table
from graphshard.trainer.config.times import last_near_time, window_ticks
from graphshard.trainer.history.reader import History, HistoryReader
from graphshard.trainer.overlay.lookup import Grown
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seen_graph import SeenGraph

if TYPE_CHECKING:  # training does without pyarrow
    import pyarrow as pa

    from graphshard.trainer.run.run_labels import RunLabels


class SeedTimes:
    """Gives seeds their times. This base class is for seeds that have none."""

    timed = False

    def of_seeds(self, seeds: SeedBatch) -> SeedBatch:
        """Seeds of a split, each with the time at which its label was asked for."""
        return seeds

    def of_queries(self, seeds: SeedBatch, given: np.ndarray | int | None) -> SeedBatch:
        """Seeds of a query, with the given time or times, or else with the default."""
        return seeds

    def remark(self, given: np.ndarray | None) -> str | None:
        """A sentence on the times that `of_queries` uses, and any `warning`."""
        return None

    def warning(self, given: np.ndarray | int | None, scope: int = 0) -> str | None:
        """What the user must know if one of the given times is far past the end of the graph that `scope` sees."""
        return None


class _Timed(SeedTimes):
    """Seeds that have times. A query without one is answered as of just after the graph's last event."""

    timed = True

    def __init__(self, client: GraphClient, stops_at_end: bool) -> None:
        """With `stops_at_end`, so is a seed far past that event. Its history would tell of a silence that never was."""
        self._stops_at_end = stops_at_end
        self._client = client
        self._grown = client if isinstance(client, Grown) else None

    def of_queries(self, seeds: SeedBatch, given: np.ndarray | int | None) -> SeedBatch:
        times = np.full(len(seeds), ALWAYS if given is None else given, np.int64)
        scopes = self._grown.scopes_of(seeds.ids) if self._grown else np.zeros(len(seeds), np.int64)
        for scope in np.flatnonzero(np.bincount(scopes)).tolist():
            clock = self._clock(scope)
            is_own = scopes == scope
            times[is_own] = clock.latest + 1 if given is None else self._within_graph(times[is_own], clock)
        return replace(seeds, times=times)

    def _clock(self, scope: int = 0) -> Clock:
        """The graph's clock. New rows may move its last time."""
        clock = self._grown.clock(scope) if self._grown else self._client.manifest.clock
        assert clock
        return clock

    def _within_graph(self, times: np.ndarray, clock: Clock) -> np.ndarray:
        if not self._stops_at_end:
            return times
        return np.where(times > last_near_time(clock), clock.latest + 1, times)

    def remark(self, given: np.ndarray | None) -> str:
        clock = self._clock()
        if given is None:
            return f"Predicting as of just after the graph's last event, {clock.format(clock.latest)}."
        first = clock.format(given.min())
        last = clock.format(given.max())
        when = first if first == last else f"each row's time, from {first} to {last}"
        return " ".join(filter(None, [f"Predicting as of {when}.", self.warning(given)]))

    def warning(self, given: np.ndarray | int | None, scope: int = 0) -> str | None:
        clock = self._clock(scope)
        if given is None or np.max(given, initial=ALWAYS) <= last_near_time(clock):
            return None
        effect = "The model takes that for a time in which nothing happened, which training never showed it"
        if self._stops_at_end:
            effect = "Forecasts so far ahead are made as of the graph's end"
        return (
            f"The graph ends at {clock.format(clock.latest)}, long before {clock.format(np.max(given))}. {effect}. "
            "For better ones, predict on newer parts (--graph), or give the rows that came since (--new)."
        )


class _NodeTimes(_Timed):
    """A node's label is of the node's own time, and so by default is a query."""

    def of_seeds(self, seeds: SeedBatch) -> SeedBatch:
        return replace(seeds, times=_own_times(self._client, seeds.ids))

    def of_queries(self, seeds: SeedBatch, given: np.ndarray | int | None) -> SeedBatch:
        return self.of_seeds(seeds) if given is None else super().of_queries(seeds, given)

    def remark(self, given: np.ndarray | None) -> str:
        return "Predicting each node as of its own time." if given is None else super().remark(given)


class _EdgeTimes(_Timed):
    def of_seeds(self, seeds: SeedBatch) -> SeedBatch:
        assert seeds.edge_ids is not None
        manifest = self._client.manifest
        times = self._client.fetch(edge_time_table(manifest), seeds.edge_ids)
        draw_keys = self._client.fetch(edge_draw_key_table(manifest), seeds.edge_ids)
        return replace(seeds, times=times, draw_keys=draw_keys.astype(np.int64))


class _LabelTimes(_Timed):
    """Each label of a list has a time. A seed's key is its label's position there."""

    def __init__(self, client: GraphClient, ticks: np.ndarray, stops_at_end: bool) -> None:
        super().__init__(client, stops_at_end)
        self._ticks = self._within_graph(ticks, self._clock())

    def of_seeds(self, seeds: SeedBatch) -> SeedBatch:
        return replace(seeds, times=self._ticks[seeds.keys])


def node_times(client: GraphClient, timed: bool, timed_labels: bool = False, stops_at_end: bool = False) -> SeedTimes:
    """The times of seed nodes. A model that was trained on `timed_labels` forecasts from the graph's end."""
    if not timed:
        return SeedTimes()
    return _Timed(client, stops_at_end) if timed_labels else _NodeTimes(client, stops_at_end)


def edge_times(client: GraphClient, timed: bool, stops_at_end: bool = False) -> SeedTimes:
    """The times of seed edges."""
    return _EdgeTimes(client, stops_at_end) if timed else SeedTimes()


def listed_times(client: GraphClient, listed: "RunLabels", nodes: np.ndarray, stops_at_end: bool = False) -> SeedTimes:
    """The times of the labels of `train --labels`: their own, or else those of their `nodes`."""
    nodes_have_times = client.manifest.node_types[listed.node_type].timed
    if not listed.labels.timed:
        return node_times(client, nodes_have_times)
    if nodes_have_times:
        _require_nodes_exist(client, listed, listed.ticks, _own_times(client, nodes))
    return _LabelTimes(client, listed.ticks, stops_at_end)


def _own_times(client: GraphClient, nodes: np.ndarray) -> np.ndarray:
    return client.fetch(node_own_time_table(client.manifest), nodes)


def _require_nodes_exist(client: GraphClient, listed: "RunLabels", ticks: np.ndarray, node_ticks: np.ndarray) -> None:
    """Refuse a label that is older than its node."""
    clock = client.manifest.clock
    assert clock
    is_known = node_ticks <= clock.latest
    early = np.flatnonzero(is_known & (ticks < node_ticks))
    if len(early):
        first = early[0]
        raise InputError(
            f"{listed.origin}, row {listed.rows[first]}: the label is of {clock.format(ticks[first])}, and its node "
            f"exists only from {clock.format(node_ticks[first])} ({len(early):,} such row(s)). The node's features "
            "would come from the future. Drop the rows, or correct the times."
        )


@dataclass(frozen=True)
class _SeenGraphInTime(SeenGraph):
    """The graph of seeds that have times. It differs for each seed, so evaluation samples it as training does."""

    window: int = 0  # in ticks
    latest: bool = False
    history: History | None = None

    def degree_query(self, view: View) -> Query:
        return Query(view=view, details=True, timed=True, window=self.window)

    def training_queries(self) -> list[Query]:
        return self._queries(self.training_view)

    def evaluation_queries(self) -> list[Query]:
        return self._queries(self.evaluation_view)

    def _queries(self, view: View) -> list[Query]:
        query = Query(view=view, weighted=self.weighted, details=True, timed=True)
        return [replace(query, fanout=fanout, window=self.window, latest=self.latest) for fanout in self.fanouts]


def in_time(
    seen: SeenGraph,
    manifest: Manifest,
    times: SeedTimes,
    sampling: str,
    window: str | float | None,
    history: History | None = None,
) -> SeenGraph:
    """`seen` as seeds with `times` see it. Held-out edges are then history for the held-out seeds that follow them."""
    ticks = window_ticks(manifest, times.timed, sampling, None if window is None else str(window))
    if not times.timed:
        return seen
    latest = sampling == "latest"
    return _SeenGraphInTime(seen.fanouts, seen.training_view, View.ALL, seen.weighted, ticks, latest, history)


def history_types(seen: SeenGraph) -> tuple[str, ...]:
    """The names of the node types that have a history in `seen`."""
    if not isinstance(seen, _SeenGraphInTime) or seen.history is None:
        return ()
    return tuple(seen.history.layout.node_figures())


def history_reader(seen: SeenGraph, view: View, ranks: Ranks) -> HistoryReader | None:
    """A collective: the reader of the history that `seen` has in one of its views, or None if it has none."""
    if not isinstance(seen, _SeenGraphInTime) or seen.history is None:
        return None
    return HistoryReader(seen.history, view, seen.weighted, seen.window, ranks)


def given_times(asked: "pa.Table | None") -> np.ndarray | None:
    """The time of each row of the launcher's table of queries, if the user gave times."""
    if asked is None or "ticks" not in asked.column_names:
        return None
    return asked["ticks"].to_numpy()


def require_no_labels_in_time(manifest: Manifest, ignore_time: bool) -> None:
    """Refuse to give node labels together with the graph of all times, unless the user has set `ignore_time`."""
    if manifest.clock and not ignore_time and any(kind.labels for kind in manifest.vertex_types):
        raise InputError(
            "The graph has times, so in the whole graph each node would see what happened after its label was known. "
            "Use a NodeLoader, which shows each node its past. If the labels do not depend on time, add "
            "ignore_time=True."
        )
