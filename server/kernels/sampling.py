"""Draws in-edges of one part's nodes, uniformly, by weight or by LABOR, without replacement.

A draw depends only on the request's state, the node's draw key and time, and the edge type, never on the cut.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.intrinsics import prefetch
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.store.manifest import View
from graphshard.partition.store.part import Part
from graphshard.server.kernels.bits import has, members_before, nth_member
from graphshard.server.kernels.labor import draw_smallest
from graphshard.server.kernels.spans import end_of_type, span_before

ALL = -1  # as a fan-out
UNTIMED = np.empty(0, np.int64)  # in place of the nodes' times
ONE_STEP = np.empty(0, np.uint8)  # in place of the nodes' steps
_FLOYD_UP_TO = 64  # Floyd's algorithm is quadratic in the fan-out
_AHEAD = 16  # how many nodes ahead memory is prefetched

# Placeholders for arrays that a query does not read. Read-only like stored arrays, so numba compiles one kernel.
ALL_VISIBLE = np.frombuffer(b"", np.int64).reshape(0, 2)
NO_CODES = np.frombuffer(b"", np.uint32)
_NO_TIMES = np.frombuffer(b"", np.int64)
_NO_TYPES = np.frombuffer(b"", np.uint8)
_NO_WEIGHTS = np.frombuffer(b"", np.float32)


@dataclass(frozen=True)
class Query:
    """Which in-edges to draw for each node."""

    fanout: tuple[int, ...] = (ALL,)  # one for all edge types, or one each
    view: View = View.ALL
    state: int = 0  # the random state
    weighted: bool = False
    details: bool = False  # also give each edge's type and ID
    members: bool = False  # the nodes are small graphs: return their member nodes, not edges
    labor: str = ""  # for LABOR sampling: the name of the job whose scratch folder has the edges' codes
    timed: bool = False  # each node comes with a time, and sees only edges from strictly before it; needs `details`
    window: int = 0  # if not 0: and none from more than this many ticks before it
    latest: bool = False  # take the newest of those edges, not random ones
    undrawn: bool = False  # also give for each edge how many more of its destination and type there were to draw
    states: tuple[int, ...] = ()  # for the nodes of several steps, in place of `state`: each step's

    @property
    def columns(self) -> int:
        """How many columns the answer's `Neighbours` has."""
        return 1 + 2 * self.details + self.timed + self.undrawn

    def most_edges(self, edge_types: int) -> int | None:
        """The most edges that one node can give, or None if there is no bound."""
        if ALL in self.fanout or self.members:
            return None
        return sum(self.fanout) * (edge_types if len(self.fanout) == 1 else 1)

    def fanout_by_type(self, edge_types: int) -> np.ndarray:
        return np.resize(np.array(self.fanout, np.int64), max(edge_types, 1))


@dataclass(frozen=True)
class Neighbours:
    """The edges drawn, node after node. `columns` is src and, as the query asks: type and ID; time; undrawn edges."""

    counts: np.ndarray
    columns: list[np.ndarray]

    @property
    def src(self) -> np.ndarray:
        return self.columns[0]

    def split(self, node_starts: np.ndarray) -> list["Neighbours"]:
        """Views of the edges of each run of nodes. `node_starts` has each run's first node, and then their number."""
        edge_starts = np.append(0, np.cumsum(self.counts))[node_starts]
        return [
            Neighbours(self.counts[slice(*nodes)], [column[slice(*edges)] for column in self.columns])
            for nodes, edges in zip(pairwise(node_starts), pairwise(edge_starts), strict=True)
        ]


class TimeLimits(NamedTuple):
    """What a kernel needs to know of time. Without times, both arrays are empty."""

    edge_time: np.ndarray
    before: np.ndarray  # each node's time
    window: int
    latest: bool


class _Edges(NamedTuple):
    """The arrays of a part that a draw reads. Those that the query does not need are empty."""

    indptr: np.ndarray
    draw_keys: np.ndarray
    edge_type: np.ndarray
    visible: np.ndarray  # the bit set of the view's edges
    codes: np.ndarray  # for LABOR
    weight: np.ndarray


class _States(NamedTuple):
    of_step: np.ndarray
    steps: np.ndarray  # of each node, or empty if there is one


def times_at(query: Query, before: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The times of the nodes at `positions`, or `UNTIMED` if the query has none."""
    return before[positions] if query.timed else UNTIMED


def steps_at(steps: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The steps of the nodes at `positions`, or `ONE_STEP`."""
    return steps[positions] if len(steps) else ONE_STEP


def time_limits(part: Part, query: Query, before: np.ndarray) -> TimeLimits:
    edge_time = part["edge_time"] if query.timed else _NO_TIMES
    return TimeLimits(edge_time, before, query.window, query.latest)


def sample_part(
    part: Part,
    nodes: np.ndarray,
    query: Query,
    visible: np.ndarray,
    codes: np.ndarray,
    before: np.ndarray = UNTIMED,
    steps: np.ndarray = ONE_STEP,
) -> Neighbours:
    """Draw the in-edges of `nodes`, which are all in `part`.

    `visible` is the set of the view's edges, or `ALL_VISIBLE`. `codes` are the edges' for LABOR, or `NO_CODES`.
    `steps` has each node's index into `query.states`.
    """
    rows = nodes - part.start
    if query.members:
        return _members(part, rows)
    types = len(part.manifest.edge_types)
    edge_type = part["edge_type"] if types > 1 else _NO_TYPES
    weight = part["edge_weight"] if query.weighted else _NO_WEIGHTS
    edges = _Edges(part["indptr"], part.draw_keys, edge_type, visible, codes, weight)
    most = query.most_edges(types)
    limits = time_limits(part, query, before)
    states = _States(np.array(query.states or (query.state,), np.int64), steps)
    counts, positions, undrawn = _sample(
        edges, rows, query.fanout_by_type(types), ALL if most is None else most, states, limits, query.undrawn
    )
    columns = [_take(part["src"], positions)]
    if query.details:
        columns.append(part["edge_type"][positions].astype(np.int64))
        columns.append(positions + part.edge_start)
    if query.timed:
        columns.append(_take(part["edge_time"], positions))
    if query.undrawn:
        columns.append(undrawn)
    return Neighbours(counts, columns)


def _members(part: Part, rows: np.ndarray) -> Neighbours:
    """The nodes of the small graphs at `rows`."""
    starts = part["member_indptr"][rows].astype(np.int64)
    stops = part["member_indptr"][rows + 1].astype(np.int64)
    return Neighbours(stops - starts, [_take(part["members"], concatenated_ranges(starts, stops))])


def concatenated_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`np.arange(start, stop)` for each pair, one after the other."""
    sizes = stops - starts
    return np.repeat(stops - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


def merge(nodes: int, pieces: list[tuple[np.ndarray, Neighbours]], query: Query) -> Neighbours:
    """Join the samples of several owners into one of `nodes` nodes. Each comes with its nodes' positions in that."""
    if len(pieces) == 1:
        positions, piece = pieces[0]
        if np.array_equal(positions, np.arange(nodes)):
            return piece
    counts = np.zeros(nodes, np.int64)
    for positions, piece in pieces:
        counts[positions] = piece.counts
    starts = np.cumsum(counts) - counts
    columns = [np.empty(counts.sum(), np.int64) for _ in range(query.columns)]
    for positions, piece in pieces:
        for values, out in zip(piece.columns, columns, strict=True):
            _place_runs(values, piece.counts, starts[positions], out)
    return Neighbours(counts, columns)


@kernel
def _place_runs(values: np.ndarray, counts: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Copy each run of `counts[i]` values to `out[starts[i]:]`."""
    done = 0
    for i in range(len(counts)):
        if i + _AHEAD < len(counts):
            prefetch(np.int64(out.ctypes.data) + 8 * starts[i + _AHEAD])
            prefetch(np.int64(out.ctypes.data) + 8 * (starts[i + _AHEAD] + counts[i + _AHEAD]))
        for j in range(counts[i]):
            out[np.uint64(starts[i] + j)] = values[np.uint64(done + j)]
        done += counts[i]


@kernel
def _take(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`values[positions]` as int64, with prefetching."""
    out = np.empty(len(positions), np.int64)
    address = np.int64(values.ctypes.data)
    for i in range(len(positions)):
        if i + 4 * _AHEAD < len(positions):
            prefetch(address + positions[i + 4 * _AHEAD] * values.itemsize)
        out[i] = values[positions[i]]
    return out


@kernel
def _sample(
    edges: _Edges,
    rows: np.ndarray,
    fanout: np.ndarray,
    most: int,
    states: _States,
    limits: TimeLimits,
    with_undrawn: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many edges each of `rows` draws, their positions in the part, and if asked the column `Query.undrawn`.

    No row draws more than `most`.
    """
    indptr, draw_keys, edge_type, visible, codes, weight = edges
    edge_time, before, window, latest = limits
    state_of_step, steps = states
    starts, stops, keys = _look_up(indptr, draw_keys, rows)
    capacity, longest = _room_needed(starts, stops, most)

    is_filtered = len(visible) > 0
    is_weighted = len(weight) > 0
    is_labor = len(codes) > 0
    # These draws look at every edge anyway, so they list the candidates first.
    is_listed = is_weighted or (is_labor and (is_filtered or window > 0))
    listed = np.empty(longest * is_listed, np.int64)
    listed_codes = np.empty(longest * is_listed, np.uint32)
    numbers = np.empty(longest * is_labor, np.uint32)
    finalists = np.empty(longest * is_labor, np.int64)

    counts = np.empty(len(rows), np.int64)
    out = np.empty(capacity + 1, np.int64)
    undrawn = np.empty(capacity * with_undrawn, np.int64)
    size = 0
    for i in range(len(rows)):
        size_before = size
        state = state_of_step[steps[i]] if len(steps) else state_of_step[0]
        node_state = mix(state, keys[i])
        if len(before):
            node_state = mix(node_state, before[i])
        if is_labor and i + _AHEAD < len(rows):
            _prefetch_codes(np.int64(codes.ctypes.data), starts[i + _AHEAD], stops[i + _AHEAD])
        low = starts[i]
        node_end = stops[i]
        while low < node_end:
            # 1. Find the next type's edges that the node sees in time: low:high, but for a gap.
            kind = 0
            high = node_end
            if len(fanout) > 1:
                kind = edge_type[low]
                high = end_of_type(edge_type, low, node_end)
            type_end = high
            gap_start = gap_stop = low
            if len(before):
                gap_start, gap_stop, high = span_before(edge_time, low, high, before[i], window)
            before_gap = gap_start - low
            in_gap = gap_stop - gap_start
            choices = high - low - in_gap

            # 2. Count the candidates among them.
            first_member = 0
            if is_listed and fanout[kind]:
                seen = choices
                choices = 0
                for nth in range(seen):
                    edge = low + nth + in_gap * (nth >= before_gap)
                    listed[choices] = edge
                    listed_codes[choices] = codes[edge] if is_labor else 0
                    choices += (not is_filtered or has(visible, edge)) and (not is_weighted or weight[edge] > 0)
            elif is_filtered:
                first_member = members_before(visible, low)
                before_gap = members_before(visible, gap_start) - first_member
                in_gap = members_before(visible, gap_stop) - first_member - before_gap
                choices = members_before(visible, high) - first_member - in_gap

            # 3. Draw candidates by their number.
            wanted = choices if fanout[kind] == ALL else min(choices, fanout[kind])
            type_state = mix(node_state, kind)
            if wanted == choices or latest:
                for j in range(wanted):
                    out[size + j] = choices - wanted + j
            elif is_labor and is_listed:
                draw_smallest(listed_codes, 0, choices, wanted, state, numbers, finalists, out, size)
            elif is_labor:
                draw_smallest(codes, low, choices, wanted, state, numbers, finalists, out, size)
            elif wanted > _FLOYD_UP_TO or (wanted and is_weighted):
                _draw_by_race(weight, listed, choices, type_state, out[size : size + wanted])
            else:
                _draw_by_floyd(choices, wanted, type_state, out, size)

            # 4. Turn those numbers into positions of edges.
            for j in range(size, size + wanted):
                if is_listed:
                    out[j] = listed[out[j]]
                else:
                    nth = out[j] + in_gap * (out[j] >= before_gap)
                    out[j] = nth_member(visible, first_member + nth, low, high) if is_filtered else low + nth
            if with_undrawn:
                for j in range(size, size + wanted):
                    undrawn[j] = choices - wanted
            size += wanted
            low = type_end
        counts[i] = size - size_before
    return counts, out[:size], undrawn[:size]


@kernel
def _look_up(indptr: np.ndarray, draw_keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each row's edges start and stop, and its key. The loop has no branches, so the CPU overlaps its reads."""
    starts = np.empty(len(rows), np.int64)
    stops = np.empty(len(rows), np.int64)
    keys = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        starts[i] = indptr[rows[i]]
        stops[i] = indptr[rows[i] + 1]
        keys[i] = draw_keys[rows[i]]
    return starts, stops, keys


@kernel
def _room_needed(starts: np.ndarray, stops: np.ndarray, most: int) -> tuple[int, int]:
    """The most edges that all the nodes can draw together, and the largest degree."""
    capacity = 0
    longest = 0
    for i in range(len(starts)):
        degree = stops[i] - starts[i]
        capacity += degree if most == ALL else min(degree, most)
        longest = max(longest, degree)
    return capacity, longest


@inlined_kernel
def _prefetch_codes(address: np.int64, start: int, stop: int) -> None:
    for edge in range(start, min(stop, start + 64), 16):
        prefetch(address + 4 * edge)


@inlined_kernel
def _draw_by_floyd(choices: int, wanted: int, state: int, out: np.ndarray, at: int) -> None:
    """Write `wanted` distinct numbers below `choices` to `out[at:]`, by Floyd's algorithm."""
    for j in range(wanted):
        top = choices - wanted + j
        pick = np.int64(unit(mix(state, j)) * (top + 1))
        is_taken = False
        for earlier in range(j):
            is_taken |= out[at + earlier] == pick
        out[at + j] = top if is_taken else pick


@kernel
def _draw_by_race(weight: np.ndarray, listed: np.ndarray, choices: int, state: int, out: np.ndarray) -> None:
    """Fill `out` with distinct numbers below `choices`: each draws a time from Exp(its weight), and the earliest win.

    Number n has the weight of edge `listed[n]`, or 1 if `weight` is empty.
    """
    times = np.full(len(out), np.inf)  # a max-heap, which `out` follows
    for choice in range(choices):
        rate = weight[listed[choice]] if len(weight) else 1.0
        time = -np.log1p(-unit(mix(state, choice))) / rate
        if time < times[0]:
            at = 0
            while 2 * at + 1 < len(out):
                child = 2 * at + 1
                child += child + 1 < len(out) and times[child + 1] > times[child]
                if times[child] <= time:
                    break
                times[at] = times[child]
                out[at] = out[child]
                at = child
            times[at] = time
            out[at] = choice
