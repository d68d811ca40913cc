"""Adds new events to the figures of stored ones, exactly, and at a cost that does not depend on how many there are.

A new event notes once how many stored events precede it, and its day. Where the two kinds interleave, those counts say
how many of the latest events are stored ones, and which active days both kinds have.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, NEVER
from graphshard.partition.store.scales import from_stored
from graphshard.server.client import GraphClient
from graphshard.server.kernels.history import (
    ACTIVE_DAYS,
    AGE,
    COUNT,
    NO_PARTNERS,
    STATISTICS,
    HistoryQuery,
    Periods,
    without_events,
)
from graphshard.server.kernels.spans import first_from
from graphshard.server.kernels.timelines import TimelineSpec
from graphshard.server.tables import Table, features_table
from graphshard.trainer.overlay.numbering import Numbering
from graphshard.trainer.overlay.records import EdgeRecords
from graphshard.trainer.overlay.runs import Growing, Runs

# From nodes, their times, periods and partners, to figures of the stored events alone: (nodes, periods, values).
StoredFigures = Callable[[np.ndarray, np.ndarray, Periods, np.ndarray], np.ndarray]

# The columns of a new event's counts of the stored ones.
_UP_TO_IT = 0
_BEFORE_ITS_DAY = 1
_BEFORE_NEXT_DAY = 2
# The last two running sums.
_DAYS = -2
_SHARED_DAYS = -1  # those that have a stored event too


class Histories:
    """The figures of an overlay's nodes. A timeline takes in the new edges when it is next asked for."""

    def __init__(
        self, numbering: Numbering, base: GraphClient, fetch: Callable[[Table, np.ndarray], np.ndarray]
    ) -> None:
        """`base` has the stored events, and `fetch` gives the rows of old and new nodes."""
        self._numbering = numbering
        self._base = base
        self._fetch = fetch
        self._specs: dict[str, TimelineSpec] = {}
        self._lock = threading.Lock()

    def start(self, edges: EdgeRecords) -> None:
        """Forget all new events. From now on they are the `edges`."""
        self._edges = edges
        self._events: dict[str, NewEvents] = {}
        self._edges_done: Counter[str] = Counter()

    def expect(self, specs: list[TimelineSpec]) -> None:
        """Note the timelines that queries may name."""
        self._specs |= {spec.name: spec for spec in specs}

    def figures(self, nodes: np.ndarray, before: np.ndarray, query: HistoryQuery, partners: np.ndarray) -> np.ndarray:
        """As `GraphClient.history`."""
        if not len(partners):
            partners = np.zeros_like(nodes)
        figures = self._stored(query, nodes, before, partners)
        start = 0
        for name, columns in zip(query.timelines, query.columns, strict=True):
            stop = start + query.periods.width(columns)
            events = self._updated(replace(query, timelines=(name,), columns=(columns,)))
            if events:
                events.correct(figures[:, start:stop], nodes, before, query.periods, partners)
            start = stop
        return figures

    def _stored(self, query: HistoryQuery, nodes: np.ndarray, before: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """The figures of the stored events alone."""
        nodes, is_new = self._numbering.split(nodes)
        partners, has_new_partner = self._numbering.split(partners)
        is_old = ~(is_new | has_new_partner)
        partners = partners[is_old] if self._specs[query.timelines[0]].by_partner else NO_PARTNERS
        if is_old.all():
            return self._base.history(nodes, before, query, partners)
        figures = np.hstack([without_events(len(nodes), columns, query.periods) for columns in query.columns])
        if is_old.any():
            figures[is_old] = self._base.history(nodes[is_old], before[is_old], query, partners)
        return figures

    def _stored_by_period(
        self, query: HistoryQuery, nodes: np.ndarray, before: np.ndarray, periods: Periods, partners: np.ndarray
    ) -> np.ndarray:
        figures = self._stored(replace(query, periods=periods), nodes, before, partners)
        return figures.reshape(len(nodes), len(periods), -1)

    def _updated(self, query: HistoryQuery) -> "NewEvents | None":
        """The new events of the query's one timeline, or None if it has none."""
        (name,) = query.timelines
        spec = self._specs[name]
        edges = self._edges
        with self._lock:
            found = self._events_among(spec, slice(self._edges_done[name], len(edges)))
            if len(found):
                events = self._events.get(name) or NewEvents(spec, partial(self._stored_by_period, query))
                partners = edges.src.values[found] * spec.by_partner
                events.add(edges.dst.values[found], partners, edges.times.values[found], self._values(spec, found))
                self._events[name] = events
            self._edges_done[name] = len(edges)
            return self._events.get(name)

    def _events_among(self, spec: TimelineSpec, span: slice) -> np.ndarray:
        """The numbers of the edges in `span` that are of the spec's types, and have a known time."""
        if span.start == span.stop:
            return np.empty(0, np.int64)
        times = self._edges.times.values[span]
        chosen = np.isin(self._edges.types.values[span], spec.edge_types) & (times != ALWAYS) & (times < NEVER)
        if spec.weighted:
            chosen &= self._edges.weights.values[span] > 0
        return np.flatnonzero(chosen) + span.start

    def _values(self, spec: TimelineSpec, edges: np.ndarray) -> np.ndarray:
        """The spec's columns for these edges."""
        manifest = self._base.manifest
        kind = manifest.edge_types[spec.edge_types[0]]
        of_edges = manifest.edge_sets[kind.edge_set].features
        of_sources = manifest.node_types[kind.src].features
        values = [np.empty((len(edges), 0))]
        if of_edges and spec.edge_columns:
            rows = from_stored(of_edges, self._edges.features.of(kind.edge_set, edges))
            values += [column.of(rows) for column in spec.edge_columns]
        if of_sources and spec.source_columns:
            stored = self._fetch(features_table(manifest, kind.src), self._edges.src.values[edges])
            rows = from_stored(of_sources, stored)
            values += [column.of(rows) for column in spec.source_columns]
        return np.column_stack(values)


class NewEvents:
    """The new events of one timeline. `partners` are 0 unless it is one of pairs."""

    def __init__(self, spec: TimelineSpec, stored: StoredFigures) -> None:
        self.spec = spec
        self._stored = stored
        self._runs = Runs(spec.columns + 2)
        self._values = Growing(np.float64, (spec.columns,))
        self._stored_counts = Growing(np.int64, (3,))

    def add(self, nodes: np.ndarray, partners: np.ndarray, times: np.ndarray, values: np.ndarray) -> None:
        """Take in some events. Nothing changes if the stored ones cannot be read."""
        day_starts = times // self.spec.day * self.spec.day
        moments = np.concatenate([times + 1, day_starts, day_starts + self.spec.day])
        counts = self._stored(np.tile(nodes, 3), moments, Periods((), ()), np.tile(partners, 3))[:, 0, COUNT]

        items = np.arange(len(self._values), len(self._values) + len(nodes))
        self._values.append(values)
        self._stored_counts.append(counts.reshape(3, -1).T)
        self._runs.add(self._runs.named(nodes, partners), times, items, self._summed_at)

    def correct(
        self, figures: np.ndarray, nodes: np.ndarray, before: np.ndarray, periods: Periods, partners: np.ndarray
    ) -> None:
        """Change the `figures` of the stored events to those of all events, in the rows that have new ones."""
        runs = self._runs.find(nodes, partners)
        rows = np.flatnonzero(runs >= 0)
        if not len(rows):
            return
        runs = runs[rows]
        times = np.maximum(before[rows], -MAX_TICKS)
        windows = periods.windows
        if periods.horizon:
            windows = (*(min(window, periods.horizon) for window in windows), periods.horizon)
        every_latest = tuple(range(1, max(periods.latest, default=0) + 1))
        asked = replace(periods, latest=every_latest, windows=windows, horizon=0)
        stored = np.ascontiguousarray(self._stored(nodes[rows], times, asked, partners[rows]))

        events = (self._runs.times.values, self._runs.items.values, self._runs.sums.values, self._stored_counts.values)
        starts = self._runs.starts.values[runs]
        stops = self._runs.first_from(runs, times)
        latest = np.array(periods.latest, np.int64)
        merged = _merged(stored, events, starts, stops, times, latest, np.array(windows, np.int64), len(periods))
        figures[rows] = merged.reshape(len(rows), -1)

    def _summed_at(self, positions: np.ndarray) -> np.ndarray:
        times = self._runs.times.values
        items = self._runs.items.values[positions]
        counts = self._stored_counts.values[items]
        starts_day = times[positions] // self.spec.day != times[positions - 1] // self.spec.day
        is_shared = counts[:, _BEFORE_NEXT_DAY] > counts[:, _BEFORE_ITS_DAY]
        return np.column_stack([self._values.values[items], starts_day, starts_day & is_shared])


@kernel
def _merged(
    stored: np.ndarray,
    events: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    starts: np.ndarray,
    stops: np.ndarray,
    before: np.ndarray,
    latest: np.ndarray,
    windows: np.ndarray,
    periods: int,
) -> np.ndarray:
    """The figures of each row's stored events together with its new ones, which lie at `starts:stops`.

    `stored` has these periods: every number of latest events from 1, each of `windows`, and the whole past. With a
    horizon, that is the last window, and it stands for the whole past.
    """
    times, items, sums, counts = events
    first_window = stored.shape[1] - len(windows) - 1
    ever = first_window + periods - len(latest) - 1
    columns = stored.shape[2] - STATISTICS
    out = np.full((len(starts), periods, STATISTICS + columns), np.nan)
    for i in range(len(starts)):
        stop = stops[i]
        stored_stop = int(stored[i, -1, COUNT])
        oldest = starts[i]
        if ever < stored.shape[1] - 1:
            oldest = first_from(times, starts[i], stop, before[i] - windows[-1])
        for period in range(periods):
            # 1. Find the period's first new event, and the stored period that holds the rest.
            first = oldest
            source = first_window + period - len(latest)
            if period < len(latest):
                wanted = min(latest[period], int(stored[i, ever, COUNT]) + stop - oldest)
                first = stop
                while first > oldest and stop - first + stored_stop - counts[items[first - 1], _UP_TO_IT] < wanted:
                    first -= 1
                source = wanted - (stop - first) - 1
            elif period < periods - 1:
                first = first_from(times, oldest, stop, before[i] - windows[period - len(latest)])

            # 2. Start from the stored figures, and add the new events.
            out[i, period, COUNT] = out[i, period, ACTIVE_DAYS] = 0
            if source >= 0:
                for value in range(STATISTICS + columns):
                    out[i, period, value] = stored[i, source, value]
            if first == stop:
                continue
            old = int(out[i, period, COUNT])
            count = old + stop - first
            age = before[i] - times[first]
            out[i, period, COUNT] = count
            out[i, period, ACTIVE_DAYS] += _further_days(events, first, stop - 1, stored_stop - old, stored_stop)
            out[i, period, AGE] = max(out[i, period, AGE], age) if old else age
            for column in range(columns):
                total = out[i, period, STATISTICS + column] * old if old else 0.0
                out[i, period, STATISTICS + column] = (
                    total + (sums[stop - 1, column] - sums[first - 1, column])
                ) / count
    return out


@kernel
def _further_days(
    events: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray], first: int, last: int, low: int, high: int
) -> float:
    """The days of the new events `first` to `last` on which none of the stored events `low:high` lies."""
    _, items, sums, counts = events
    days = 1.0 - _has_stored_event(counts, items[first], low, high)
    later_days = sums[last, _DAYS] - sums[first, _DAYS]
    if later_days:
        # The period may cover only part of the last day, but it covers those between whole.
        days += later_days - (sums[last, _SHARED_DAYS] - sums[first, _SHARED_DAYS])
        days += counts[items[last], _BEFORE_NEXT_DAY] > counts[items[last], _BEFORE_ITS_DAY]
        days -= _has_stored_event(counts, items[last], low, high)
    return days


@inlined_kernel
def _has_stored_event(counts: np.ndarray, item: int, low: int, high: int) -> bool:
    """Whether one of the stored events `low:high` is on the day of a new one."""
    return max(counts[item, _BEFORE_ITS_DAY], low) < min(counts[item, _BEFORE_NEXT_DAY], high)
