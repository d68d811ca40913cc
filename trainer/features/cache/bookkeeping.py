"""The cache's bookkeeping. A node can be in one set of slots only, so no operation costs more as the cache grows.

A full set gives up the row that is wanted latest. Of rows that no coming step wants, the least popular goes first.
"""

from typing import NamedTuple

import numpy as np

from graphshard.common.compiled.kernel import inlined_kernel, kernel

WAYS = 128  # slots in a set
DEMAND_PER_SLOT = 8
HIT, LOADING, KEEP, PASS = range(4)  # a wanted row is here; is being fetched by another; is to be stored; or is not
EMPTY = -1
_IN_USE = 1 << 20


class Sets(NamedTuple):
    """Each array has a row for each set. A node's set is its ID modulo their number, and its tag is the quotient."""

    tags: np.ndarray
    pins: np.ndarray  # how many fetches are using each slot
    is_loading: np.ndarray
    popularity: np.ndarray  # 0 for a row that came after the first filling
    demand: np.ndarray  # by tag: a byte with a field for each coming step, which counts the trainers that want the row


class Window(NamedTuple):
    """How far ahead loaders announce, and the bits in a step's field. Steps take turns at the fields of a byte."""

    steps: int
    bits: int


# Looking further ahead gains nothing.
ALONE = Window(steps=4, bits=1)  # for one trainer a host
SHARED = Window(steps=3, bits=2)


@inlined_kernel
def _way_of(tags: np.ndarray, index: int, tag: int) -> int:
    """The slot within set `index` that has `tag`, or -1."""
    way = np.int32(-1)
    narrow = tags.dtype.type(tag)
    for each in range(tags.shape[1]):  # with no early exit, the compiler compares many at once
        way = max(way, np.int32(each) if tags[index, each] == narrow else np.int32(-1))
    return way  # type: ignore[return-value]


@kernel
def slots_of(tags: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each node's slot, or -1."""
    slots = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        tag, index = divmod(ids[i], len(tags))
        way = _way_of(tags, index, tag)
        slots[i] = index * tags.shape[1] + way if way >= 0 else -1
    return slots


@kernel
def place(tags: np.ndarray, popularity: np.ndarray, ids: np.ndarray) -> None:
    """Fill empty sets with the first of `ids` that fit."""
    used = np.zeros(len(tags), np.int64)
    for i in range(len(ids)):
        tag, index = divmod(ids[i], len(tags))
        way = used[index]
        if way < tags.shape[1]:
            tags[index, way] = tag
            popularity[index, way] = 255 - 255 * i // len(ids)
            used[index] += 1


@kernel
def change_demand(demand: np.ndarray, ids: np.ndarray, step: int, bits: int, change: int) -> None:
    """Count one trainer more or less as wanting these rows. It takes no lock: a wrong count costs at most a miss."""
    shift = bits * step % 8
    most = (1 << bits) - 1
    for node in ids:
        tag, index = divmod(np.uint64(node), np.uint64(len(demand)))
        at = np.int64(tag) & (demand.shape[1] - 1)
        counts = demand[index, at]
        count = min(max((counts >> shift & most) + change, 0), most)
        demand[index, at] = counts & ~(most << shift) | count << shift


@kernel
def claim(sets: Sets, ids: np.ndarray, step: int, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """For each node: its slot, which is pinned, and `HIT`, `LOADING` or `KEEP`; or -1 and `PASS`.

    A `KEEP` may get the slot of one of these hits, so copy the hits out first. With a negative `step`, none is kept.
    """
    tags, pins, is_loading, popularity, demand = sets
    ways = tags.shape[1]
    mask = demand.shape[1] - 1
    slots = np.full(len(ids), -1, np.int64)
    outcomes = np.full(len(ids), PASS, np.uint8)
    order, wanted, bounds = _by_set(ids, len(tags))
    urgency = _urgencies(max(step, 0), window)
    worth = np.empty(ways, np.int32)  # of each slot's present row: its value and its way in one number
    own_pins = np.empty(ways, np.uint16)
    offered = np.empty(len(ids) + 1, np.int64)  # a set's misses that are wanted again: urgency and position in one
    for group in range(len(bounds) - 1):
        index = ids[order[bounds[group]]] % len(tags)

        # Pin the rows that the set has.
        own_pins[:] = 0
        for i in range(bounds[group], bounds[group + 1]):
            way = _way_of(tags, index, wanted[i])
            if way >= 0:
                slots[order[i]] = index * ways + way
                outcomes[order[i]] = LOADING if is_loading[index, way] else HIT
                pins[index, way] += 1
                own_pins[way] += 1
        if step < 0:
            continue

        # List the misses that a coming step wants.
        offers = 0
        for i in range(bounds[group], bounds[group + 1]):
            offered[offers] = urgency[demand[index, wanted[i] & mask]] * len(ids) + i
            offers += (offered[offers] >= len(ids)) & (outcomes[order[i]] == PASS)
        if not offers:
            continue

        # Value the rows that they could replace.
        for way in range(ways):
            value = urgency[demand[index, tags[index, way] & mask]] << 8 | popularity[index, way]
            value = 0 if tags[index, way] == EMPTY else value + 1
            is_used = (is_loading[index, way] != 0) | (pins[index, way] != own_pins[way])
            worth[way] = (_IN_USE if is_used else value) * WAYS + way

        # Each takes the slot of the least valuable row, if it is worth more. The most urgent choose first.
        for level in range(window.steps + 1, 0, -1):
            for each in range(offers):
                i = offered[each] - level * len(ids)
                if not 0 <= i < len(ids):
                    continue
                least = worth[0]
                for way in range(ways):
                    least = min(least, worth[way])
                if least // WAYS > level << 8:
                    break
                way = least % WAYS
                tags[index, way] = wanted[i]
                popularity[index, way] = 0
                is_loading[index, way] = 1
                pins[index, way] += 1
                worth[way] = _IN_USE * WAYS
                slots[order[i]] = index * ways + way
                outcomes[order[i]] = KEEP
    return slots, outcomes


@kernel
def release(pins: np.ndarray, slots: np.ndarray) -> None:
    """Take back one pin of each of `slots`."""
    for slot in slots:
        pins[slot] -= 1


@kernel
def _urgencies(step: int, window: Window) -> np.ndarray:
    """For each byte of demand: 0 if no step of the window wants the row, and more the sooner one does."""
    urgency = np.zeros(256, np.int32)
    for counts in range(256):
        for ahead in range(window.steps, -1, -1):
            if counts >> window.bits * (step + ahead) % 8 & ((1 << window.bits) - 1):
                urgency[counts] = window.steps + 1 - ahead
    return urgency


@kernel
def _by_set(ids: np.ndarray, sets: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions of `ids`, grouped by set; their tags in that order; and where each group starts."""
    tags = np.empty(len(ids), np.int64)
    indices = np.empty(len(ids), np.int64)
    cursor = np.zeros(sets + 1, np.int32)
    for i in range(len(ids)):
        tags[i], indices[i] = divmod(np.uint64(ids[i]), np.uint64(sets))
        cursor[indices[i] + 1] += 1
    bounds = np.zeros(len(ids) + 1, np.int64)
    groups = 0
    for index in range(sets):
        groups += cursor[index + 1] > 0
        cursor[index + 1] += cursor[index]
        bounds[groups] = cursor[index + 1]
    order = np.empty(len(ids), np.int64)
    moved = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        at = cursor[indices[i]]
        order[at] = i
        moved[at] = tags[i]
        cursor[indices[i]] += 1
    return order, moved, bounds[: groups + 1]
