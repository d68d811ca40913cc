"""Passes values down from parents to children, through any number of generations. Cycles are allowed."""

import numpy as np

from graphshard.common.compiled.kernel import kernel


class Children:
    """The children of each of `count` items, from `pairs` of child and parent."""

    def __init__(self, pairs: np.ndarray, count: int) -> None:
        self._indptr = np.zeros(count + 1, np.int64)
        _count_children(pairs, self._indptr[1:])
        np.cumsum(self._indptr, out=self._indptr)
        self._children = np.empty(len(pairs), pairs.dtype)
        _list_children(pairs, self._indptr[:-1].copy(), self._children)

    def raise_descendants(self, values: np.ndarray, is_source: np.ndarray) -> None:
        """Raise each item's value, in place, to the greatest of those of its ancestors that `is_source` marks."""
        parents = np.flatnonzero((np.diff(self._indptr) > 0) & is_source)
        _raise_descendants(self._indptr, self._children, parents[np.argsort(-values[parents])], values)


@kernel
def _count_children(pairs: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(pairs)):
        counts[pairs[row, 1]] += 1


@kernel
def _list_children(pairs: np.ndarray, next_slot: np.ndarray, children: np.ndarray) -> None:
    for row in range(len(pairs)):
        parent = pairs[row, 1]
        children[next_slot[parent]] = pairs[row, 0]
        next_slot[parent] += 1


@kernel
def _raise_descendants(
    indptr: np.ndarray, children: np.ndarray, greatest_first: np.ndarray, values: np.ndarray
) -> None:
    """Since the greatest go first, an item is raised at most once."""
    stack = np.empty(len(values), np.int64)
    for start in greatest_first:
        stack[0] = start
        size = 1
        while size:
            size -= 1
            item = stack[size]
            for child in children[indptr[item] : indptr[item + 1]]:
                if values[child] < values[item]:
                    values[child] = values[item]
                    stack[size] = child
                    size += 1
