"""Moves nodes between parts, to cut fewer edges and to even out nodes, edges and training nodes.

A move is judged by the edges that it cuts, plus a price for the squared overload of its two parts. Early sweeps also
allow a random loss, as in simulated annealing. The price then rises until all parts are within the limit.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.intrinsics import prefetch_row
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.cut.level import SLICE_NODES, Level, prefetch_next, sweep
from graphshard.partition.work import Work

LIMIT = 1.03  # the most that a part may have of each load, over the mean

_MARGIN = 0.01  # of the mean: overload counts from this far below the limit
_ANNEALED_ENTRIES = 60_000_000  # over all annealing sweeps of a level
_LEAST_SWEEPS = 4
_MOST_SWEEPS = 100
_NODES_PER_SWEEP = 100  # a smaller level gets fewer
_RISE = 1.5  # of the price, after an annealing sweep that ends over the limit
_FALL = 1.2
_DEAREST = 1e6  # over the first price
_MOST_BALANCING_SWEEPS = 100
_POLISHING_SWEEPS = 4
_GAIN_UNIT = 1024  # a move's gain travels as an integer
_HEAVIEST_SQUARED = 1 << 20  # so that the sum is an exact integer, in any order
_AHEAD = 32  # how many entries ahead memory is prefetched


class Quality(NamedTuple):
    """Of two cuts, the lesser is the better."""

    excess: float  # the furthest that a part is over the limit, as a share of the mean
    cut: int  # the weight of the entries between parts


class _Bound(NamedTuple):
    """What a part may have of one load."""

    limit: float
    aim: float  # what it has above this is overload
    scale: float  # 1 over the mean


class _Rule(NamedTuple):
    """How one sweep judges moves."""

    price: float  # of squared overload. At 0, no move may pass the limit
    heat: float  # the largest loss allowed, over the root of a node's squared edge weights
    state: int


def refine(level: Level, owner: np.ndarray, parts: int, state: int, work: Work) -> Quality:
    """Improve `owner`, the part of each of the level's nodes, in place. No part loses its last node."""
    refiner = _Refiner(level, owner, parts, state, work)
    own_before = owner[level.own].copy()
    before = refiner.quality()
    refiner.anneal(before.cut)
    refiner.polish()
    after = refiner.quality()
    if after <= before:
        return after

    owner[level.own] = own_before
    work.group.all_gather_into(owner, level.nodes.starts)
    refiner = _Refiner(level, owner, parts, state, work)
    refiner.polish()
    return refiner.quality()


def part_loads(level: Level, owner: np.ndarray, parts: int, work: Work) -> np.ndarray:
    """The sum of each load in each part."""
    totals = np.zeros((parts, level.loads.shape[1]), np.int64)
    for rows in level.nodes.slices(SLICE_NODES):
        for total, column in zip(totals.T, level.loads[rows].T, strict=True):
            np.add.at(total, owner[level.own][rows], column)
    return work.group.all_reduce(totals)


class _Refiner:
    """Every worker keeps the same `owner` and the same sums of the parts' loads."""

    def __init__(self, level: Level, owner: np.ndarray, parts: int, state: int, work: Work) -> None:
        self._level = level
        self._owner = owner
        self._state = state
        self._work = work
        self._first = level.nodes.first
        self._totals = part_loads(level, owner, parts, work)
        self._mean = np.maximum(self._totals.sum(axis=0), 1) / parts
        # No cut does better than whole numbers allow, or than its heaviest node.
        heaviest = work.group.all_reduce(level.loads.max(axis=0, initial=0), np.maximum)
        self._limit = np.maximum.reduce([np.floor(LIMIT * self._mean), np.ceil(self._mean), heaviest])
        aim = self._limit - _MARGIN * self._mean
        self._bounds = tuple(map(_Bound, self._limit.tolist(), aim.tolist(), (1 / self._mean).tolist()))

    def quality(self) -> Quality:
        own_cut = _cut_weight(self._level.graph, self._first, self._owner)
        return Quality(self._excess(), self._work.group.sum(own_cut))

    def anneal(self, cut: int) -> None:
        """Cool down over as many sweeps as the level's size allows, and then balance the parts."""
        level = self._level
        sweeps = min(_ANNEALED_ENTRIES // level.size, level.nodes.total // _NODES_PER_SWEEP, _MOST_SWEEPS)
        sweeps = max(sweeps, _LEAST_SWEEPS)
        first_price = (cut + 1) / len(self._totals)
        dearest = _DEAREST * first_price
        price = first_price
        for left in reversed(range(sweeps)):
            self._sweep(price, (left + 1) / sweeps)
            price = min(price * _RISE, dearest) if self._excess() else max(price / _FALL, first_price)

        for _ in range(_MOST_BALANCING_SWEEPS):
            excess = self._excess()
            if not excess:
                break
            self._sweep(price, 0.0)
            is_stuck = self._excess() > 0.99 * excess
            if is_stuck and price == dearest:
                break
            price = min(price * (4 if is_stuck else 2), dearest)

    def polish(self) -> None:
        """Make the moves that shrink the cut and keep the limit."""
        for _ in range(_POLISHING_SWEEPS):
            if self._sweep(0.0, 0.0) <= self._level.nodes.total // 10_000:
                break

    def _excess(self) -> float:
        return max(float(((self._totals - self._limit) / self._mean).max()), 0.0)

    def _sweep(self, price: float, heat: float) -> int:
        """Give every node a turn. Returns how many moved."""
        level = self._level
        self._state = mix(self._state, 0)
        rule = _Rule(price, heat, mix(self._state, 1))
        cut = (self._owner, self._totals, self._bounds)
        lightest = self._totals.argmin(axis=0)
        propose = partial(_propose, level.graph, self._first, level.loads, cut, lightest, rule)
        moved = 0
        for moves in sweep(level, propose, self._state, self._work):
            moved += _admit(moves, cut, price)
            lightest[:] = self._totals.argmin(axis=0)
        return moved


@kernel
def _cost(total: int, load: int, bound: _Bound, price: float) -> float:
    """What it costs to add `load`, which may be negative, to one of a part's totals."""
    if price == 0:
        return np.inf if load > 0 and total + load > bound.limit else 0.0
    before = max(total - bound.aim, 0.0) * bound.scale
    after = max(total + load - bound.aim, 0.0) * bound.scale
    return price * (after * after - before * before)


@kernel
def _propose(
    graph: tuple, first: int, loads: np.ndarray, cut: tuple, lightest: np.ndarray, rule: _Rule, rows: np.ndarray
) -> np.ndarray:
    """For each of `rows` with a move worth making: the node, its new part, its gain and its loads.

    A node considers its neighbours' parts. One whose part is overloaded also tries `lightest` and a random part.
    """
    indptr, neighbour, edge_weight = graph
    owner, totals, bounds = cut
    columns = loads.shape[1]
    links = np.zeros(len(totals), np.int64)  # the weight of one node's edges to each part
    choices = np.empty(len(totals) + columns + 1, np.int64)
    moves = np.empty((len(rows), 3 + columns), np.int64)
    move_count = 0
    for at in range(len(rows)):
        prefetch_next(indptr, neighbour, owner, rows, at)
        row = rows[at]
        node = first + row
        home = owner[node]
        count = 0
        squares = 0
        for entry in range(indptr[row], indptr[row + 1]):
            if neighbour[entry] != node:
                part = owner[neighbour[entry]]
                weight = edge_weight[entry] if len(edge_weight) else 1
                choices[count] = part
                count += links[part] == 0
                links[part] += weight
                squares += min(weight, _HEAVIEST_SQUARED) ** 2

        draw = mix(rule.state, node)
        allowance = rule.heat * np.sqrt(squares) * unit(draw)
        relief = 0.0
        for column in range(columns):
            relief -= _cost(totals[home, column], -loads[row, column], bounds[column], rule.price)
        if relief > links[home]:
            for column in range(columns):
                choices[count + column] = lightest[column]
            choices[count + columns] = draw % len(totals)
            count += columns + 1

        best = -1
        best_score = 0.0
        for i in range(count):
            part = choices[i]
            score = links[part] - links[home] + allowance + relief
            if part != home and score >= best_score:
                for column in range(columns):
                    score -= _cost(totals[part, column], loads[row, column], bounds[column], rule.price)
                wins_tie = score == best_score and best >= 0 and mix(draw, part) > mix(draw, best)
                if score > best_score or wins_tie:
                    best = part
                    best_score = score
        if best >= 0:
            moves[move_count, 0] = node
            moves[move_count, 1] = best
            moves[move_count, 2] = np.int64((links[best] - links[home] + allowance) * _GAIN_UNIT)
            for column in range(columns):
                moves[move_count, 3 + column] = loads[row, column]
            move_count += 1
        for i in range(count):
            links[choices[i]] = 0
    return moves[:move_count]


@kernel
def _admit(moves: np.ndarray, cut: tuple, price: float) -> int:
    """Make the moves in turn, if they are still worth it at the parts' present loads. Returns how many were made."""
    owner, totals, bounds = cut
    moved = 0
    for index in range(len(moves)):
        node = moves[index, 0]
        part = moves[index, 1]
        home = owner[node]
        score = moves[index, 2] / _GAIN_UNIT
        for column in range(totals.shape[1]):
            load = moves[index, 3 + column]
            score -= _cost(totals[home, column], -load, bounds[column], price)
            score -= _cost(totals[part, column], load, bounds[column], price)
        if score > 0 and totals[home, 0] > moves[index, 3]:
            for column in range(totals.shape[1]):
                totals[home, column] -= moves[index, 3 + column]
                totals[part, column] += moves[index, 3 + column]
            owner[node] = part
            moved += 1
    return moved


@kernel
def _cut_weight(graph: tuple, first: int, owner: np.ndarray) -> int:
    """The weight of this worker's entries that join two parts."""
    indptr, neighbour, edge_weight = graph
    total = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch_row(owner, neighbour, entry + _AHEAD)
            weight = edge_weight[entry] if len(edge_weight) else 1
            total += weight * (owner[neighbour[entry]] != owner[first + row])
    return total
