"""Draws in-edges of one part's nodes, uniformly, by weight or by LABOR, without replacement.

A draw depends only on the request's state, the node's key and time, and the edge type, never on the cut.
"""

from dataclasses import dataclass

import numpy as np

from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.intrinsics import prefetch
from graphshard.common.compiled.kernel import inlined_kernel, kernel
from graphshard.partition.store.manifest import ALWAYS, View
from graphshard.partition.store.part import Part
from graphshard.server.kernels.bits import has, members_before, nth_member
from graphshard.server.kernels.labor import draw_smallest

ALL = -1  # as a fan-out
_FLOYD_UP_TO = 64  # Floyd's algorithm is quadratic in the fan-out
_AHEAD = 16
# Placeholders for arrays that a query does not read. Read-only like stored arrays, so numba compiles one kernel.
_NO_WEIGHTS, _NO_BYTES = np.frombuffer(b"", np.float32), np.frombuffer(b"", np.uint8)
NO_CODES, ALL_VISIBLE = np.frombuffer(b"", np.uint32), np.frombuffer(b"", np.int64).reshape(0, 2)
NO_TIMES, UNTIMED = np.frombuffer(b"", np.int64), np.empty(0, np.int64)


@dataclass(frozen=True)
class Query:
    fanout: tuple[int, ...] = (ALL,)  # one for all edge types, or one each
    view: View = View.ALL
    state: int = 0
    weighted: bool = False
    details: bool = False  # also give each edge's type and ID
    members: bool = False  # the nodes are small graphs: return their member nodes, not edges
    labor: str = ""  # for LABOR sampling: the job that has published the edges' codes
    timed: bool = False  # each node comes with a time, and sees only edges from strictly before it; needs `details`
    window: int = 0  # if not 0: and none from more than this many ticks before it
    latest: bool = False  # take the newest of those edges, not random ones

    @property
    def columns(self) -> int:
        return 1 + 2 * self.details + self.timed

    def most_edges(self, edge_types: int) -> int | None:
        """The most edges that one node can give, if there is a bound."""
        if ALL in self.fanout or self.members:
            return None
        return sum(self.fanout) * (edge_types if len(self.fanout) == 1 else 1)


@dataclass(frozen=True)
class Neighbours:
    """The edges drawn, node after node. `columns` is src; with details, edge type and ID; and if timed, time."""

    counts: np.ndarray
    columns: list[np.ndarray]

    @property
    def src(self) -> np.ndarray:
        return self.columns[0]


def sample_part(
    part: Part, nodes: np.ndarray, query: Query, visible: np.ndarray, codes: np.ndarray, before: np.ndarray = UNTIMED
) -> Neighbours:
    """`visible` is the set of the view's edges, or `ALL_VISIBLE`. `codes` are the edges' for LABOR, or `NO_CODES`."""
    if query.members:
        starts, stops = (part["member_indptr"][nodes - part.start + end].astype(np.int64) for end in (0, 1))
        return Neighbours(stops - starts, [_take(part["members"], concatenated_ranges(starts, stops))])
    manifest = part.manifest
    types = len(manifest.edge_types)
    most = query.most_edges(types)
    counts, positions = _sample(
        (part["indptr"], part["node_key"], part["edge_type"] if types > 1 else _NO_BYTES, visible, codes),
        part["edge_weight"] if query.weighted else _NO_WEIGHTS,
        nodes - part.start,
        np.resize(np.array(query.fanout, np.int64), max(types, 1)),
        ALL if most is None else most,
        query.state,
        (part["edge_time"] if query.timed else NO_TIMES, before, query.window, query.latest),
    )
    columns = [_take(part["src"], positions)]
    if query.details:
        columns += [part["edge_type"][positions].astype(np.int64), positions + part.edge_start]
    if query.timed:
        columns.append(_take(part["edge_time"], positions))
    return Neighbours(counts, columns)


def concatenated_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    sizes = stops - starts
    return np.repeat(stops - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


def merge(nodes: int, pieces: list[tuple[np.ndarray, Neighbours]], query: Query) -> Neighbours:
    """Join the samples of several owners. Each comes with its nodes' positions in the whole."""
    if len(pieces) == 1 and np.array_equal(pieces[0][0], np.arange(nodes)):
        return pieces[0][1]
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
    out, base = np.empty(len(positions), np.int64), np.int64(values.ctypes.data)
    for i in range(len(positions)):
        if i + 4 * _AHEAD < len(positions):
            prefetch(base + positions[i + 4 * _AHEAD] * values.itemsize)
        out[i] = values[positions[i]]
    return out


@kernel
def _sample(
    graph: tuple, weight: np.ndarray, rows: np.ndarray, fanout: np.ndarray, most: int, state: int, in_time: tuple
) -> tuple[np.ndarray, np.ndarray]:
    indptr, node_key, edge_type, visible, codes = graph
    edge_time, before, window, latest = in_time
    # Random reads come first, in a loop with no branches, so that the CPU overlaps them.
    spans, room, longest = np.empty((len(rows), 3), np.int64), 0, 0
    for i in range(len(rows)):
        spans[i, 0], spans[i, 1], spans[i, 2] = indptr[rows[i]], indptr[rows[i] + 1], node_key[rows[i]]
    for i in range(len(rows)):
        degree = spans[i, 1] - spans[i, 0]
        room += degree if most < 0 else min(degree, most)
        longest = max(longest, degree)

    is_filtered, is_weighted, is_labor = len(visible) > 0, len(weight) > 0, len(codes) > 0
    is_listed = is_weighted or (is_labor and (is_filtered or window > 0))  # these look at every edge anyway
    listed, own_codes = np.empty(longest * is_listed, np.int64), np.empty(longest * is_listed, np.uint32)
    numbers, candidates = np.empty(longest * is_labor, np.uint32), np.empty(longest * is_labor, np.int64)
    counts, out, size = np.empty(len(rows), np.int64), np.empty(room + 1, np.int64), 0
    for i in range(len(rows)):
        low, end, size_before = spans[i, 0], spans[i, 1], size
        node_state = mix(state, spans[i, 2])
        if len(before):
            node_state = mix(node_state, before[i])
        if is_labor and i + _AHEAD < len(rows):
            for edge in range(spans[i + _AHEAD, 0], min(spans[i + _AHEAD, 1], spans[i + _AHEAD, 0] + 64), 16):
                prefetch(np.int64(codes.ctypes.data) + 4 * edge)
        while low < end:
            kind, high = 0, end
            if len(fanout) > 1:
                kind = edge_type[low]
                high = end_of_type(edge_type, low, end)
            # The node sees low:high, but for a gap: the edges that have a time, and are older than the window.
            following, gap, after_gap = high, low, low
            if len(before):
                timed_from = first_from(edge_time, low, high, ALWAYS + 1)
                high = first_from(edge_time, timed_from, high, before[i])
                if window:
                    gap, after_gap = timed_from, first_from(edge_time, timed_from, high, before[i] - window)
            choices, first, until_gap, skipped = high - low - (after_gap - gap), 0, gap - low, after_gap - gap
            if is_listed and fanout[kind]:
                seen, choices = choices, 0
                for nth in range(seen):
                    edge = low + nth + skipped * (nth >= until_gap)
                    listed[choices], own_codes[choices] = edge, codes[edge] if is_labor else 0
                    choices += (not is_filtered or has(visible, edge)) and (not is_weighted or weight[edge] > 0)
            elif is_filtered:
                first = members_before(visible, low)
                until_gap = members_before(visible, gap) - first
                skipped = members_before(visible, after_gap) - first - until_gap
                choices = members_before(visible, high) - first - skipped
            wanted = choices if fanout[kind] < 0 else min(choices, fanout[kind])
            draws = mix(node_state, kind)
            if wanted == choices or latest:
                for j in range(wanted):
                    out[size + j] = choices - wanted + j
            elif is_labor and is_listed:
                draw_smallest(own_codes, 0, choices, state, (wanted, numbers, candidates), out, size)
            elif is_labor:
                draw_smallest(codes, low, choices, state, (wanted, numbers, candidates), out, size)
            elif wanted > _FLOYD_UP_TO or (wanted and is_weighted):
                _draw_by_race(weight, listed, choices, draws, out[size : size + wanted])
            else:
                for j in range(wanted):  # Floyd's algorithm
                    top = choices - wanted + j
                    pick, taken = np.int64(unit(mix(draws, j)) * (top + 1)), False
                    for earlier in range(j):
                        taken |= out[size + earlier] == pick
                    out[size + j] = top if taken else pick
            for j in range(size, size + wanted):
                if is_listed:
                    out[j] = listed[out[j]]
                else:
                    nth = out[j] + skipped * (out[j] >= until_gap)
                    out[j] = nth_member(visible, first + nth, low, high) if is_filtered else low + nth
            size += wanted
            low = following
        counts[i] = size - size_before
    return counts, out[:size]


@kernel
def first_from(times: np.ndarray, low: int, high: int, time: int) -> int:
    """The first position in `low:high` whose time is at least `time`, or `high`."""
    while low < high and times[low] < time:
        middle = (low + high) >> 1
        if times[middle] < time:
            low = middle + 1
        else:
            high = middle
    return low


@inlined_kernel
def end_of_type(edge_type: np.ndarray, low: int, high: int) -> int:
    kind = edge_type[low]
    while high - low > 1:
        middle = (low + high) >> 1
        if edge_type[middle] == kind:
            low = middle
        else:
            high = middle
    return high


@kernel
def _draw_by_race(weight: np.ndarray, listed: np.ndarray, choices: int, draws: int, out: np.ndarray) -> None:
    """Weighted sampling without replacement: each edge draws Exp(weight), and a heap keeps the smallest."""
    times = np.full(len(out), np.inf)
    for choice in range(choices):
        time = -np.log1p(-unit(mix(draws, choice))) / (weight[listed[choice]] if len(weight) else 1.0)
        if time < times[0]:
            at = 0
            while 2 * at + 1 < len(out):
                child = 2 * at + 1
                child += child + 1 < len(out) and times[child + 1] > times[child]
                if times[child] <= time:
                    break
                times[at], out[at], at = times[child], out[child], child
            times[at], out[at] = time, choice
