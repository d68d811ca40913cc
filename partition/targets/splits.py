"""Training, validation and test sets: read from a column, or drawn from stable keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import first_true
from graphshard.common.compiled.hashing import mix, shuffled_range, unit
from graphshard.common.compiled.kernel import kernel
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import filled
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.ranges import Ranges

SPLIT_NAMED = {
    "": Split.NONE,
    "train": Split.TRAIN,
    "training": Split.TRAIN,
    "val": Split.VAL,
    "valid": Split.VAL,
    "validation": Split.VAL,
    "test": Split.TEST,
    "testing": Split.TEST,
}
SPLIT_BY_ENDS_PASSED = np.array([Split.TRAIN, Split.VAL, Split.TEST, Split.NONE], np.uint8)


def split_column(chunk: Chunk, name: str) -> np.ndarray:
    """The `Split` that each cell of column `name` names."""
    column = chunk.columns[name]
    try:
        text = pc.utf8_rtrim(pc.utf8_lower(filled(column.cast(pa.large_string())).fill_null("")), ".")
    except pa.ArrowException:
        raise InputError(f"{chunk.path}: column {name!r} must hold train, val or test.") from None
    found = pc.index_in(text, value_set=pa.array(list(SPLIT_NAMED), pa.large_string()))
    index = first_true(found.is_null())
    if index is not None:
        raise InputError(
            f"{chunk.place(index)}: {column[index].as_py()!r} is not a split. "
            f"Column {name!r} must hold train, val, test or nothing."
        )
    return np.array(list(SPLIT_NAMED.values()), np.uint8)[np.asarray(found)]


def draw_node_split(eligible: np.ndarray, shares: list[float], state: int, group: Group) -> np.ndarray:
    """Split the eligible nodes of all workers in exactly these shares, and return the own nodes' split. An exchange."""
    candidates = Ranges.of(group, int(np.count_nonzero(eligible)))
    ends = np.round(np.cumsum(shares) * candidates.total).astype(np.int64)
    drawn = np.zeros(candidates.own_count, np.uint8)
    for piece in candidates.slices():
        start = candidates.first + piece.start
        stop = candidates.first + piece.stop
        chosen = shuffled_range(state, candidates.total, start, stop)
        ends_passed = np.searchsorted(ends, np.arange(start, stop), side="right")
        candidates.reduce_at(np.maximum, drawn, chosen, SPLIT_BY_ENDS_PASSED[ends_passed])
    split = np.zeros(len(eligible), np.uint8)
    split[eligible] = drawn
    return split


@kernel
def draw_edge_split(pairs: np.ndarray, ends: np.ndarray, state: int) -> np.ndarray:
    """Each pair's split, given the running sum of the shares. An edge, its reverse and its repeats fall together."""
    split = np.zeros(len(pairs), np.uint8)
    for i in range(len(pairs)):
        low = min(pairs[i, 0], pairs[i, 1])
        high = max(pairs[i, 0], pairs[i, 1])
        draw = unit(mix(mix(state, low), high))
        for index in range(3):
            if draw < ends[index]:
                split[i] = index + 1
                break
    return split
