"""Draws from the stored and the new edges of some nodes as from one list."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.hashing import mix_each
from graphshard.server.kernels.sampling import ALL, Neighbours, Query, concatenated_ranges
from graphshard.trainer.overlay.edge_index import EdgeIndex, Spans
from graphshard.trainer.overlay.records import EdgeRecords

_TYPE_BITS = 16


class _Candidates(NamedTuple):
    """Edges that may be drawn. Those of one node and type are a group."""

    groups: np.ndarray  # the node's position, and below it the type
    src: np.ndarray
    ids: np.ndarray
    times: np.ndarray
    places: np.ndarray  # among the group's candidates of the same origin, stored or new
    drawn: np.ndarray  # the number of those candidates
    choices: np.ndarray  # the number of edges that they were drawn from


def stored_query(query: Query) -> Query:
    """What `MixedDraw` needs of the stored edges. A draw by weight looks at every edge."""
    fanout = tuple(ALL if count else 0 for count in query.fanout) if query.weighted else query.fanout
    return replace(query, fanout=fanout, details=True, undrawn=True)


def is_random(query: Query) -> bool:
    """Whether a node with many edges draws at random."""
    return not query.latest and any(count > 0 for count in query.fanout)


@dataclass(frozen=True)
class MixedDraw:
    """One query's draw for nodes that have new edges.

    Attributes:
        fanout: The query's, for each edge type.
        states: If the query `is_random`: a random state for each node, which depends on nothing else in the batch.
        first_id: The ID of new edge 0.
        weights_of: Gives the weights of edges, by their IDs.
    """

    query: Query
    fanout: np.ndarray
    states: np.ndarray
    edges: EdgeRecords
    index: EdgeIndex
    first_id: int
    weights_of: Callable[[np.ndarray], np.ndarray]

    def draw(self, stored: Neighbours, spans: Spans) -> Neighbours:
        """The query's answer. `stored` is that to its `stored_query`, for the same nodes."""
        query = self.query
        both = _Candidates(*map(np.concatenate, zip(self._stored(stored), self._new(spans), strict=True)))
        # The order in which parts keep edges: by type, then by time, and new rows after the stored ones.
        order = np.lexsort((both.times, both.groups)) if query.timed else np.argsort(both.groups, kind="stable")
        both = _Candidates(*(column[order] for column in both))
        places, sizes = _places_in_groups(both.groups)
        types = both.groups & (1 << _TYPE_BITS) - 1
        wanted = np.where(self.fanout[types] == ALL, sizes, self.fanout[types])

        if is_random(query):
            ranks = np.empty_like(places)
            ranks[np.lexsort((self._finishing_times(both, places), both.groups))] = places
        else:
            ranks = sizes - 1 - places
        kept = np.flatnonzero(ranks < wanted)

        columns = [both.src[kept]]
        if query.details:
            columns += [types[kept], both.ids[kept]]
        if query.timed:
            columns.append(both.times[kept])
        if query.undrawn:
            group_numbers = np.cumsum(places == 0) - 1
            choices = np.bincount(group_numbers, both.choices * (both.places == 0)).astype(np.int64)
            columns.append((choices[group_numbers] - np.minimum(wanted, sizes))[kept])
        return Neighbours(np.bincount(both.groups[kept] >> _TYPE_BITS, minlength=len(stored.counts)), columns)

    def _stored(self, stored: Neighbours) -> _Candidates:
        src, types, ids, *_, undrawn = stored.columns
        groups = np.repeat(np.arange(len(stored.counts)), stored.counts) << _TYPE_BITS | types
        times = stored.columns[3] if self.query.timed else np.zeros_like(src)
        places, drawn = _places_in_groups(groups)
        return _Candidates(groups, src, ids, times, places, drawn, drawn + undrawn)

    def _new(self, spans: Spans) -> _Candidates:
        """As many of each span's edges as could be drawn: the latest, or evenly spaced ones from a random start."""
        sizes = spans.stops - spans.starts
        most = self.fanout[spans.types]
        counts = sizes if self.query.weighted else np.where(most == ALL, sizes, np.minimum(sizes, most))
        span = np.repeat(np.arange(len(sizes)), counts)
        groups = (spans.owners << _TYPE_BITS | spans.types)[span]
        places = concatenated_ranges(np.zeros_like(counts), counts)
        drawn = counts[span]
        choices = sizes[span]
        if is_random(self.query):
            offsets = (places * choices + self._bits(groups, 0) % choices) // drawn
        else:
            offsets = choices - drawn + places
        edges = self.index.edges_at(spans.starts[span] + offsets)

        if self.query.weighted:
            has_weight = self.edges.weights.values[edges] > 0
            edges = edges[has_weight]
            groups = groups[has_weight]
            places, drawn = _places_in_groups(groups)
            choices = drawn
        times = self.edges.times.values[edges]
        return _Candidates(groups, self.edges.src.values[edges], edges + self.first_id, times, places, drawn, choices)

    def _finishing_times(self, both: _Candidates, places: np.ndarray) -> np.ndarray:
        """A race: each group's earliest candidates are drawn.

        With weights, a time is exponential at that rate. Without, the candidates of each origin come at even gaps,
        which are as much shorter as it has more edges, so that every edge has the same chance.
        """
        if self.query.weighted:
            return -np.log1p(-_as_unit(self._bits(both.groups, 1 + places))) / self.weights_of(both.ids)
        is_new = both.ids >= self.first_id
        turns = (both.places + self._bits(both.groups, 1 + is_new) % both.drawn) % both.drawn
        return (turns + _as_unit(self._bits(both.groups, 3 + is_new))) / both.choices

    def _bits(self, groups: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
        """Random bits for each of `groups`, which are others for each `counter`."""
        types = groups & (1 << _TYPE_BITS) - 1
        return mix_each(0, self.states[groups >> _TYPE_BITS] ^ (counter << _TYPE_BITS | types))


def _places_in_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For items whose groups are consecutive: each one's place in its group, and the size of that."""
    is_head = np.ones(len(groups) + 1, np.bool_)
    is_head[1:-1] = groups[1:] != groups[:-1]
    bounds = np.flatnonzero(is_head)
    sizes = np.diff(bounds)
    return np.arange(len(groups)) - np.repeat(bounds[:-1], sizes), np.repeat(sizes, sizes)


def _as_unit(bits: np.ndarray) -> np.ndarray:
    return (bits >> 10) * 2.0**-53
